"""The test cluster, started once. It has its own name and network, so a user's can stay up."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.driver import ROOT, run, wait_until

SCRIPT = ROOT / "slurm/test-cluster.sh"


class Cluster:
    def __init__(self, name, net, proctrack):
        self.nodes = [f"{name}1", f"{name}2"]
        self.addresses = [f"{net}.11", f"{net}.12"]
        self._settings = {"TEST_CLUSTER_NAME": name, "TEST_CLUSTER_NET": net}
        self._settings["TEST_CLUSTER_PROCTRACK"] = proctrack
        lines = run(
            ["bash", "-c", 'eval "$("$0" env)"; env', SCRIPT], env=self._settings
        ).splitlines()
        pairs = (line.partition("=") for line in lines)
        wanted = ("SLURM_CONF", "APPTAINER_NO_PRIVS", "PATH")
        self.env = {name: value for name, _, value in pairs if name in wanted}

    def command(self, *words):
        return ["env", *(f"{k}={v}" for k, v in self._settings.items()), SCRIPT, *words]

    def do(self, *words):
        return run(self.command(*words))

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
def _cgroup():
    yield from _started(Cluster("pytest", "10.231.1", "cgroup"))


@pytest.fixture(scope="session")
def _linuxproc():
    yield from _started(Cluster("pyproc", "10.231.2", "linuxproc"))


@pytest.fixture
def cluster(request, monkeypatch):
    """Points the test's commands at the cluster. Parametrize it to choose a proctrack plug-in."""
    chosen = request.getfixturevalue("_" + getattr(request, "param", "cgroup"))
    for name, value in chosen.env.items():
        monkeypatch.setenv(name, value)
    yield chosen
    run(["scancel", "--user=root"])
    wait_until(lambda: not run(["squeue", "--noheader"]))


@pytest.fixture(scope="session")
def _image(_cgroup, pytestconfig):
    return _cgroup.need("image" if pytestconfig.getoption("--real-image") else "thin-image")


@pytest.fixture
def image(_image, monkeypatch):
    if (binds := Path(_image).with_suffix(".yaml")).exists():
        monkeypatch.setenv("SIMCLR_HPC_SITE", str(binds))
    return _image
