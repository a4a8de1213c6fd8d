"""Rootless Podman. Its client passes signals on, but the program is not the client's child."""

import functools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hpc.errors import InputError, Problem
from hpc.node.definition import Definition
from hpc.node.runtimes import Container, Line, Program, by_env_options
from hpc.storage.single_writer import find_or_make

SUFFIX = ".tar"

# Under systemd's cgroup manager the container would leave the job's cgroup and its limits.
_PODMAN = ["podman", "--cgroup-manager=cgroupfs"]
_LIKE_THE_HOST = [
    *("--network=host", "--ipc=host", "--pid=host", "--uts=host"),
    *("--group-add=keep-groups", "--security-opt=label=disable"),
]
_GPUS = {"nvidia": ["nvidia.com/gpu=all"], "amd": ["/dev/kfd", "/dev/dri"], None: []}


def start(container: Container, host: Mapping[str, str]) -> Program:
    # A job inherits this variable from the login node, and the folder exists only there.
    host = {k: v for k, v in host.items() if k != "XDG_RUNTIME_DIR" or Path(v).is_dir()}
    options, env = by_env_options(container.variables, host)
    options += [f"--mount={mount.option()}" for mount in container.mounts]
    fabric = map(str, [*Path("/dev").glob("infiniband"), *Path("/dev").glob("cxi*")])
    options += [f"--device={device}" for device in (*_GPUS[container.gpus], *fabric)]
    pid_file = container.scratch and container.scratch / "pid"
    options += [f"--pidfile={pid_file}"] if pid_file else ["--tty"] * sys.stdin.isatty()
    line = [*_PODMAN, "run", "--rm", "--interactive", "--log-driver=none", "--entrypoint="]
    line += [*_LIKE_THE_HOST, f"--workdir={Path.cwd()}", *options]
    return Program([*line, _loaded(container.image, host), *container.program], env, pid_file)


def is_loaded(archive: Path, env: Mapping[str, str]) -> bool:
    return _podman(env, "image", "exists", _id_of(archive)).returncode == 0


def _id_of(archive: Path) -> str:
    try:
        with tarfile.open(archive) as tar:
            manifest = tar.extractfile("manifest.json")
            assert manifest
            return Path(json.load(manifest)[0]["Config"]).stem
    except (IsADirectoryError, KeyError, tarfile.TarError):
        raise InputError(
            f"container.image is {archive}, which `podman save` did not write."
        ) from None


def _podman(env: Mapping[str, str], *words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*_PODMAN, *words], env=env, capture_output=True, text=True)


def _loaded(archive: Path, env: Mapping[str, str]) -> str:
    """Return the image's id, once it is in this node's store. One task of each node loads it."""
    image, podman = _id_of(archive), functools.partial(_podman, env)

    def find() -> str | None:
        return image if podman("image", "exists", image).returncode == 0 else None

    def load() -> str:
        # After a job was killed with its containers, Podman refuses everything until it is reset.
        # It says this only if none of the user's containers is alive, so the reset stops no other.
        if "could not find any running process" in podman("image", "exists", image).stderr:
            podman("system", "migrate")
            if find():
                return image
        done = podman("load", "--quiet", f"--input={archive}")
        if done.returncode != 0:
            raise Problem(f"Podman could not load {archive}: {done.stderr.strip()}")
        return image

    claim = f"simclr-hpc-{os.getuid()}-{os.uname().nodename}-{image[:12]}"
    return find_or_make(Path(tempfile.gettempdir(), claim), find, load)


def pull(address: str, out: Path) -> Iterator[Line]:
    yield ["podman", "pull", address]
    yield ["podman", "save", f"--output={out}", address.removeprefix("docker://")]


def build(
    definition: Definition, out: Path, options: Sequence[str], scratch: Path
) -> Iterator[Line]:
    base = definition.base if "://" in definition.base else f"docker-archive:{definition.base}"
    lines = [f"FROM {base}", f"RUN {json.dumps(['sh', '-c', definition.script])}"]
    lines += [f"ENV {name}={json.dumps(value)}" for name, value in definition.environment.items()]
    (scratch / "Containerfile").write_text("\n".join(lines) + "\n")
    tag, partial = "localhost/simclr-hpc", f"{out}.partial"
    yield [
        "podman",
        "build",
        "--network=host",
        "--layers=false",
        f"--tag={tag}",
        *options,
        str(scratch),
    ]
    yield ["rm", "-f", partial]  # Podman won't write over an archive.
    yield ["podman", "save", f"--output={partial}", tag]
    yield ["mv", "-f", partial, str(out)]
