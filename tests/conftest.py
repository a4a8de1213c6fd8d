import contextlib
import fcntl
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hpc.state import user_code
from tests.driver import EXACT, TINY, as_user, hpc

with contextlib.suppress(ImportError):  # The GPU tests run without it.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=60
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _plain_environment(tmp_path_factory):
    """Tests must not depend on the shell that starts them, nor use a real cluster."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("SLURM", "SBATCH", "SIMCLR_HPC", "NCCL", "MASTER_", "PYTHONPATH")):
                patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Hundreds of commands are run.
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        patch.setenv("OMP_NUM_THREADS", "1")  # The order of sums depends on it.
        patch.setenv("SIMCLR_HPC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """The modules that a test has written are forgotten after it: the next has its own mine.py."""
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]
    user_code._imported.cache_clear()


@pytest.fixture
def warnings_logged(monkeypatch):
    said = []
    monkeypatch.setattr(
        logging.Logger, "warning", lambda _, text, *more, **options: said.append(text)
    )
    return said


@pytest.fixture
def lightly(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # Or it would ask its makers' server.
    return pytest.importorskip("lightly")


@pytest.fixture
def alone():
    """Make this process the only rank."""
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def start():
    """Start a process in the background. It is ended with the test."""
    started = []

    def start(words, env=None):
        process = subprocess.Popen(
            as_user(words, env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def _local_run(factory, name, settings, ranks):
    """Of the workers of pytest-xdist, the first that needs the run trains it for all."""
    top = factory.getbasetemp()
    folder = (top.parent if "PYTEST_XDIST_WORKER" in os.environ else top) / name / "run"
    folder.parent.mkdir(exist_ok=True)
    where = ["cluster.launcher=local", "train.device=cpu", f"cluster.tasks_per_node={ranks}"]
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done := folder.parent / "done").exists():
            hpc("submit", *settings, *where, f"run.dir={folder}")
            done.touch()
    return folder


@pytest.fixture(scope="session")
def exact_run(tmp_path_factory):
    return _local_run(tmp_path_factory, "exact", EXACT, ranks=1)


@pytest.fixture(scope="session")
def unbroken_run(tmp_path_factory):
    return _local_run(tmp_path_factory, "unbroken", TINY, ranks=2)


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run test_gpu.py's tests on the CPU")
    parser.addoption(
        "--real-image", action="store_true", help="run only the tests that use an image, in ours"
    )
    parser.addoption("--record-losses", action="store_true", help="record the methods' losses anew")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"forked", "exact_run"} & {*item.function.__code__.co_names, *item.fixturenames}:
            item.add_marker("slow")  # It starts trainers.
    if config.getoption("--real-image"):
        items[:] = [item for item in items if "image" in item.fixturenames]
    # The files with long tests go first, so that no worker is left with one at the end.
    long_files = {item.path for item in items if item.get_closest_marker("long")}
    items.sort(key=lambda item: item.path not in long_files)


def pytest_runtest_setup(item):
    rehearsed = item.config.getoption("--rehearse") and item.path.name == "test_gpu.py"
    if item.get_closest_marker("gpu") and not rehearsed:
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
