import json
import os
import socket
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from hpc.settings import recipe
from hpc.storage import tracking
from hpc.storage.runfolder import RunFolder
from tests import driver, forked
from tests.driver import EXACT, STOP_AT_FOUR, hpc, losses
from tests.train.trackers import wandb_server
from train import trackers
from train.commands import track

ON_CPUS = [*EXACT, "train.device=cpu"]


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    """A client of one MLflow database, which takes seconds to make."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.getbasetemp()}/runs.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    from mlflow import MlflowClient

    return MlflowClient()


def runs_of(store, experiment):
    return store.search_runs([store.get_experiment_by_name(experiment).experiment_id])


def values_of(store, run, key):
    history = store.get_metric_history(run.info.run_id, key)
    return [(x.step, x.value) for x in sorted(history, key=lambda x: (x.step, x.timestamp))]


CRASH_AT_SEVEN = """
import time
from train import trackers
from train.learning.learner import Learner
trackers.SEND_EVERY_S = 0.05
def send(*arguments, feed=trackers.feed):
    open(f"connected-{arguments[0].__module__}", "w").close()
    feed(*arguments)
trackers.feed = send
def update(self, lr, update=Learner.update):
    update(self, lr)
    if self.step == 7:
        while sum(name.startswith("connected") for name in os.listdir()) < 2:
            time.sleep(0.1)
        time.sleep(1.5)
        os._exit(9)
Learner.update = update
"""


@pytest.mark.slow
def test_tensorboard_and_mlflow_have_each_step_once_across_a_crash(store):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = ["log.trackers=[tensorboard, mlflow]", "checkpoint.every_steps=4", "log.report=true"]
    forked.hpc("train", *ON_CPUS, *words, "run.dir=run", prelude=CRASH_AT_SEVEN, expect=9)
    assert runs_of(store, "simclr-hpc")[0].data.metrics["train/loss"] == losses("run")[5]
    assert "Going on from step 4" in forked.hpc("train", "run", ranks=2)

    expected = list(enumerate(map(pytest.approx, losses("run")), 1))
    events = EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == expected
    (run,) = runs_of(store, "simclr-hpc")
    assert values_of(store, run, "train/loss") == expected
    assert (run.info.status, run.data.params["train.steps"]) == ("FINISHED", "10")
    kept = {artifact.path for artifact in store.list_artifacts(run.info.run_id)}
    assert {"config.yaml", "encoder.safetensors", "report.html", "loss.svg"} <= kept


@pytest.mark.slow
def test_weights_and_biases_gets_one_run_across_a_stop():
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    patient = "from train import trackers; trackers.PATIENCE_AT_A_STOP_S = 60"
    words = ["train", *ON_CPUS, "log.trackers=wandb", "run.dir=run"]
    output = forked.hpc(*words, env=env, prelude=patient + STOP_AT_FOUR, expect=75)
    assert "warning" not in output + forked.hpc(*words, env=env)
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    assert repr(losses("run")[-1]).encode() in files[-1].read_bytes()


@pytest.mark.slow
def test_a_tracker_that_never_answers_costs_no_training_and_is_sent_the_run_later(
    exact_run, store, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "127.0.0.1"}
        hasty = "import mlflow; from train import trackers; trackers.PATIENCE_AT_THE_END_S = 1"
        output = forked.hpc(
            "train", *ON_CPUS, "log.trackers=mlflow", "run.dir=run", env=env, prelude=hasty
        )
    assert "mlflow may lack a part of the run: it does not answer" in output
    assert losses("run") == losses(exact_run)

    assert f"-m hpc track {Path.cwd()}/run" in hpc("status", "run")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.tracking_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "late")
    assert track.main(Namespace(run=Path("run"), overrides=[])) == 0
    (run,) = runs_of(store, "late")
    assert (run.info.status, values_of(store, run, "train/loss")) == (
        "FINISHED",
        list(enumerate(losses("run"), 1)),
    )
    assert "encoder.safetensors" in {file.path for file in store.list_artifacts(run.info.run_id)}
    assert tracking.behind(RunFolder(Path("run"))) == {}


def follow(lines, *words, results=()):
    """Be an attempt that ends with these lines in metrics.jsonl. Return the trackers behind."""
    (folder := RunFolder(Path("run").absolute())).path.mkdir(exist_ok=True)
    folder.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    settings = recipe.load("simclr.yaml", ["container.env.HF_TOKEN=hunter2", *words])
    folder.config.write_text(recipe.dump(settings))
    trackers.Followers(settings, folder).close(results)
    return tracking.behind(folder)


def steps(numbers, loss=1.0):
    return [{"step": step, "loss": loss} for step in numbers]


@pytest.mark.slow
def test_mlflow_takes_any_name_a_changed_setting_and_a_step_done_again(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "odd")
    scores = {"step": 2, "top@1 (%)": 50, "a/../b": 1, "unknown": None, "set": "val"}
    assert follow([*steps([1, 2]), scores], "log.trackers=mlflow", "train.steps=2") == {}
    again = [*steps([1]), *steps(range(2, 1200), loss=0.5)]  # It takes 1,000 metrics at a time.
    assert follow(again, "log.trackers=mlflow", "train.steps=1199") == {}

    (run,) = runs_of(store, "odd")
    assert run.data.metrics == {"train/loss": 0.5, "eval/top_1 ___": 50, "eval/a/_./b": 1}
    expected = [(1, 1.0), (2, 1.0), *((step, 0.5) for step in range(2, 1200))]
    assert values_of(store, run, "train/loss") == expected
    changed = {name: text for name, text in run.data.tags.items() if name.startswith("now.")}
    assert (run.data.params["train.steps"], changed) == ("2", {"now.train.steps": "1199"})
    sent = Path(store.download_artifacts(run.info.run_id, "config.yaml", ".")).read_text()
    assert "steps: 1199" in sent
    assert "hunter2" not in sent


@pytest.mark.slow
def test_mlflow_gets_the_metrics_where_its_files_cannot_be_written(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "no files")
    Path("file").touch()
    store.create_experiment("no files", artifact_location=f"{Path.cwd()}/file/folder")
    assert "Not a directory" in follow(steps([1]), "log.trackers=mlflow")["mlflow"]
    assert runs_of(store, "no files")[0].data.metrics == {"train/loss": 1.0}


@pytest.mark.slow
def test_a_password_in_mlflows_address_is_not_repeated(store, monkeypatch, warnings_logged):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{address}")
        assert f"http://***@{address}" in follow(steps([1]), "log.trackers=mlflow")["mlflow"]
    assert "hpc track" in warnings_logged[-1]
    assert "hunter2" not in str(warnings_logged)


def test_tensorboard_leaves_the_events_of_a_users_own_writer():
    (theirs := Path("run/tensorboard/events.out.tfevents.1700000000.node7.42.0")).parent.mkdir(
        parents=True
    )
    theirs.touch()
    assert follow(steps([1])) == follow(steps([1, 2])) == {}
    assert len(set(theirs.parent.iterdir()) - {theirs}) == 1
    assert theirs.exists()


def _three_attempts_with_wandb():
    with wandb_server.serving() as (server, env):
        os.environ.update(env, SLURM_JOB_NAME="hunter2")
        sys.argv += ["container.env.HF_TOKEN=hunter2"]
        assert follow(steps([1, 2, 3]), "log.trackers=wandb") == {}
        # The run goes on from step 1, and logs less often.
        lines = [*steps([1, 10]), {"step": 10, "knn_top1": 0.5}]
        server.refusal = 403
        assert list(follow(lines, "log.trackers=wandb")) == ["wandb"]
        server.refusal = None
        assert follow(lines, "log.trackers=wandb") == {}
    assert [row["step"] for row in server.history] == [1, 2, 3, 10, 10]
    assert server.history[-1]["eval/knn_top1"] == 0.5
    assert b"train.batch_size" in server.heard
    assert b"hunter2" not in server.heard


def test_wandb_is_sent_each_step_once_and_no_secret_and_its_refusal_is_noticed():
    assert "hunter2" not in forked.call(_three_attempts_with_wandb)
    assert Path("run/wandb").stat().st_mode & 0o077 == 0


STOP_ONCE_CONNECTED = """
from pathlib import Path
from hpc.settings import recipe
from hpc.storage.runfolder import RunFolder
from train import trackers
tracker = trackers.connect("wandb", recipe.load("simclr.yaml"), RunFolder(Path.cwd()))
tracker.send([{"step": 1, "loss": 1.0}])
"""


@pytest.mark.slow
def test_a_process_can_exit_while_wandb_is_down():
    with wandb_server.serving() as (server, env):
        server.refusal = 500
        driver.run([sys.executable, "-c", STOP_ONCE_CONNECTED], env=env)
    assert server.exists
