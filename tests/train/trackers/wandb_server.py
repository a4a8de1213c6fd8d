"""A server on loopback that the real client of Weights & Biases talks to."""

import contextlib
import http.server
import json
import threading
from pathlib import Path


class WandbServer:
    """It answers what the client needs for one run, and keeps what it is sent."""

    def __init__(self):
        self.heard = b""
        self.history = []
        self.refusal = None
        """The status with which it answers when it is sent metrics."""

        self.exists = False
        self.url = None

    def answer(self, path, body):
        self.heard += body
        if path.endswith("/file_stream"):
            if self.refusal:
                return self.refusal, {}
            if sent := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
                self.history[sent["offset"] :] = map(json.loads, sent["content"])
            return 200, {}
        if path != "/graphql":
            return 200, {}
        query = json.loads(body)["query"]
        project = {"id": "1", "name": "simclr-hpc", "entity": {"id": "1", "name": "me"}}
        run = {"id": "1", "name": "run", "project": project, "config": "{}", "eventsTail": "[]"}
        run |= {"historyLineCount": len(self.history), "eventsLineCount": 0, "logLineCount": 0}
        run |= {"historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]])}
        run |= {"summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
        if "upsertBucket" in query:
            self.exists = True
            return 200, {"data": {"upsertBucket": {"bucket": run}}}
        if "RunResumeStatus" in query:
            return 200, {"data": {"model": project | {"bucket": run if self.exists else None}}}
        if "CreateRunFiles" in query:
            names = json.loads(body)["variables"]["files"]
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in names]
            return 200, {"data": {"createRunFiles": {"uploadHeaders": [], "files": files}}}
        return 200, {"data": {"viewer": {"id": "1", "entity": "me", "username": "me"}}}


@contextlib.contextmanager
def serving():
    """Yield a server, and the variables that send the client to it and to nowhere else."""
    state = WandbServer()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = state.answer(self.path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        do_GET = do_PUT = do_POST

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        env = {"WANDB_BASE_URL": state.url.replace("//", "//me:hunter2@"), "no_proxy": "127.0.0.1"}
        env |= {"WANDB__STATS_COREWEAVE_METADATA_BASE_URL": state.url, "HOME": str(Path.cwd())}
        yield state, env | {"WANDB_API_KEY": "k" * 40, "WANDB_ERROR_REPORTING": "false"}
        server.shutdown()
