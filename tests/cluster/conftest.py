"""The test clusters, each started once. They have their own names and networks, so a user's can
stay up, and each worker of pytest-xdist has its own pair. The tests run as root, and their commands
run as an ordinary user."""

import os
import re
import shlex
import string
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests import driver
from tests.driver import CLUSTER_SCRIPT, run, wait_until

WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))


class Cluster:
    def __init__(self, name, number, slurm, proctrack):
        name, net = name + string.ascii_lowercase[WORKER], f"10.231.{2 * WORKER + number}"
        self.name = name
        self.nodes = [f"{name}1", f"{name}2"]
        self.addresses = [f"{net}.11", f"{net}.12"]
        self.config = Path(f"/run/simclr-hpc-{name}/slurm.conf")
        settings = {"NAME": name, "NET": net, "SLURM": slurm, "PROCTRACK": proctrack}
        self._settings = [f"TEST_CLUSTER_{key}={value}" for key, value in settings.items()]

    def command(self, *words):
        return ["env", *self._settings, CLUSTER_SCRIPT, *words]

    def do(self, *words):
        return run(self.command(*words))

    def as_admin(self, *words):
        return self.do("on", f"{self.name}0", *words)

    def questions(self):
        """Count the requests that the ordinary user has sent to the controller."""
        found = re.search(r"simclr-test .* count:(\d+)", self.as_admin("sdiag"))
        return int(found[1]) if found else 0

    def need(self, *words):
        """Do something without which no cluster test can run, and return what it printed."""
        done = subprocess.run(self.command(*words), capture_output=True, text=True)
        if done.returncode != 0:
            reason = f"no test cluster: {done.stderr.strip()[-2000:]}"
            pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason.splitlines()[-1])
        return done.stdout.strip()


def _started(cluster):
    cluster.need("down")
    cluster.need("up")
    yield cluster
    cluster.do("down")


@pytest.fixture(scope="session")
def _current():
    yield from _started(Cluster("pytest", 1, "24.11", "cgroup"))


@pytest.fixture(scope="session")
def _old():
    yield from _started(Cluster("pyold", 2, "22.05", "linuxproc"))


@pytest.fixture(scope="session")
def _users_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("users-cache")
    folder.chmod(0o777)
    for parent in folder.parents:
        if Path(tempfile.gettempdir()) in parent.parents:
            parent.chmod(0o711)
    return folder


@pytest.fixture
def cluster(request, monkeypatch, tmp_path, _users_cache):
    """Runs the test's commands on the cluster, as its user. Parametrize it with "old" for 22.05."""
    chosen = request.getfixturevalue("_" + getattr(request, "param", "current"))
    monkeypatch.setattr(driver, "LOGIN", chosen.command("login"))
    monkeypatch.setenv("SIMCLR_HPC_CACHE", str(_users_cache))
    tmp_path.chmod(0o777)
    umask = os.umask(0)
    yield chosen
    os.umask(umask)
    chosen.as_admin("scancel", "--user=simclr-test")
    wait_until(lambda: not chosen.as_admin("squeue", "--noheader"), every=0.3)


@pytest.fixture
def wrap_program():
    """Put a shell script in place of one of Slurm's programs. `real` in it runs the true one."""

    def wrap(name, script):
        real = shlex.quote(run(["which", name]).strip())
        Path("wrappers").mkdir(exist_ok=True)
        Path("wrappers", name).write_text(f'#!/bin/sh\nreal() {{ {real} "$@"; }}\n{script}\n')
        Path("wrappers", name).chmod(0o755)
        return {"PATH": f"{Path('wrappers').absolute()}:{run(['printenv', 'PATH']).strip()}"}

    return wrap


@pytest.fixture(scope="session")
def _image(_current, pytestconfig):
    return _current.need("image" if pytestconfig.getoption("--real-image") else "thin-image")


@pytest.fixture
def image(request, _image, monkeypatch):
    """A SIF file. Parametrize it with ".tar" for Podman's kind."""
    file = Path(_image).with_suffix(getattr(request, "param", ".sif"))
    if not file.exists():
        pytest.skip("the real image is built only for Apptainer")
    if (binds := file.with_suffix(".yaml")).exists():
        monkeypatch.setenv("SIMCLR_HPC_SITE", str(binds))
    return str(file)
