import functools
import http.server
import os
import shutil
import socket
import threading
import time
from pathlib import Path

import pytest

from hpc.errors import InputError
from hpc.storage import single_writer
from pipelines.formats import published
from tests import forked
from tests.driver import hpc, losses

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def mirror(monkeypatch):
    """Serves the folder "served", slowly, and yields the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)
            time.sleep(0.3)

    Path("served").mkdir()
    handler = functools.partial(Handler, directory=Path("served").absolute())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("SIMCLR_HPC_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("SIMCLR_HPC_CACHE", str(Path("cache").absolute()))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        server.shutdown()


def test_four_ranks_that_start_at_once_fetch_a_set_once(mirror):
    if not FASHION.exists() and not os.environ.get("CI"):
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    Path("served/fashion-mnist").symlink_to(FASHION)
    words = ["data.path=fashion-mnist", "train.steps=1", "eval.enabled=false", "log.report=false"]
    output = forked.hpc("train", "simclr.yaml", "train.device=cpu", "run.dir=run", *words, ranks=4)
    assert "60,000 images" in output
    assert sorted(mirror) == sorted(f"/fashion-mnist/{file.name}" for file in FASHION.iterdir())
    assert len(list(Path("cache/datasets/fashion-mnist").iterdir())) == 4
    assert len(losses("run")) == 1


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror):
    shutil.copytree(published.DEMO_FOLDER, "served/mnist")
    with pytest.raises(InputError, match="wrong checksum"):
        published.fetch("mnist")
    assert list(Path("cache/datasets/mnist").iterdir()) == []


def test_without_internet_submit_says_what_to_fetch_and_where_to_put_it(mirror, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("SIMCLR_HPC_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        output = hpc("submit", "simclr-cifar10.yaml", "cluster.launcher=local", expect=2)
    assert "cifar-10-python.tar.gz could not be fetched" in output
    assert f"save it as {Path.cwd()}/cache/datasets/cifar10/cifar-10-python.tar.gz" in output
    assert not Path("runs").exists()


def test_a_mirrors_password_is_not_repeated(mirror, monkeypatch):
    address = os.environ["SIMCLR_HPC_MIRROR"].replace("//", "//me:hunter2@")
    monkeypatch.setenv("SIMCLR_HPC_MIRROR", address.rpartition(":")[0])
    with pytest.raises(InputError, match=r"http://\*\*\*@127") as refusal:
        published.fetch("mnist")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "holder", ["another-host 1 0 0", f"{socket.gethostname()} 999999999 0 0", ""]
)
def test_the_work_of_a_dead_maker_is_taken_over(monkeypatch, holder):
    monkeypatch.setattr(single_writer, "ABANDONED_S", 0.3)
    Path(".thing.claim").write_text(holder)
    Path(".thing.ab12.partial").touch()
    assert single_writer.find_or_make(Path("thing"), lambda: None, lambda: "made") == "made"
    assert list(Path().iterdir()) == []
