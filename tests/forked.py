"""Real ranks that start at once: each is forked from a server that has already imported torch."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([
    "torch._dynamo", "torchvision", "nvidia.dali.fn", "matplotlib.figure", "pytest", "omegaconf",
    "cv2", "tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer",
    "train.commands.train",
])  # fmt: skip

LIMIT_S = 300

ONE_WORKER = {"SLURM_CPUS_PER_TASK": "1"}
"""A rank starts a worker for each of its CPUs, and that takes longer than a test's few views."""


def hpc(*words, prelude="", **how):
    """Run a command on each rank, as a launcher like torchrun would. Return all that they print."""
    return call(_command, list(map(str, words)), prelude, **how)


def call(function, *arguments, ranks=1, expect=0, env=None, nodes=1):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    with tempfile.NamedTemporaryFile() as log:
        children = []
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            place |= {"SLURMD_NODENAME": f"node{rank % nodes}"} if nodes > 1 else {}
            variables = os.environ | meeting | place | ONE_WORKER | (env or {})
            start = (function, arguments, variables, log.name)
            children.append(_context.Process(target=_rank, args=start, daemon=False))
            children[-1].start()
        try:
            children[0].join(LIMIT_S)
            for child in children[1:]:
                child.join(30 if children[0].exitcode == 0 else 0.5)
        finally:
            for child in children:
                child.kill()
        output = Path(log.name).read_text(errors="replace")
    checked = children if expect == 0 else children[:1]
    assert [child.exitcode for child in checked] == [expect] * len(checked), output
    return output


def _rank(function, arguments, variables, log):
    gc.freeze()  # A collection would copy all the memory that is shared with the server.
    os.environ.clear()
    os.environ.update(variables)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.exit(function(*arguments))


def _command(words, prelude):
    from hpc import cli

    exec(prelude, {"os": os})
    return cli.main(words)
