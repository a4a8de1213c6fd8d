"""enroot, which sites with Pyxis have. It replaces itself with the program, so signals arrive."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hpc.errors import InputError
from hpc.node.definition import Definition
from hpc.node.runtimes import Container, Line, Mount, Program, by_env_options

SUFFIX = ".sqsh"


def start(container: Container, host: Mapping[str, str]) -> Program:
    variables = dict(container.variables)
    # These turn on enroot's hooks, which bind the drivers. The host's /dev is shared anyway.
    if container.gpus == "nvidia":
        variables.setdefault("NVIDIA_VISIBLE_DEVICES", "all")
        # nvJPEG's hardware decoder is in the driver's video libraries.
        variables.setdefault("NVIDIA_DRIVER_CAPABILITIES", "compute,utility,video")
    # The image is read-only, and libraries keep their caches and tokens in the home folder.
    mounts = list(container.mounts)
    if (home := Path(host.get("HOME", "/"))) != Path("/") and home.is_dir():
        variables.setdefault("HOME", str(home))
        mounts.insert(0, Mount(home.resolve(), home))
    for name, value in variables.items():
        if "\n" in value or re.fullmatch(r"""["'].*["']\s*""", value):
            raise InputError(f"enroot would change {name}, which is quoted or has several lines.")
    options, env = by_env_options(variables, host)
    options += [f"--mount={_fstab_entry(mount)}" for mount in mounts]
    # A login shell would replace the image's PATH and the user's umask with Debian's defaults.
    env["ENROOT_LOGIN_SHELL"] = "no"
    # Unless the site names another place, enroot works in this folder, which nodes seldom have.
    if not os.access(env.get("XDG_RUNTIME_DIR", ""), os.W_OK):
        env["XDG_RUNTIME_DIR"] = str(container.scratch or tempfile.mkdtemp(prefix="simclr-hpc-"))
    # enroot has no option for the working folder.
    program = ["sh", "-c", 'cd "$0" && exec "$@"', str(Path.cwd()), *container.program]
    return Program(["enroot", "start", *options, "--", str(container.image), *program], env)


def _fstab_entry(mount: Mount) -> str:
    paths = [str(mount.source), str(mount.destination)]
    if unfit := next((path for path in paths if ":" in path), None):
        raise InputError(f"enroot can't bind {unfit}, because its name has a colon.")
    escaped = [re.sub(r"[ \t\n\\]", lambda mark: f"\\{ord(mark[0]):03o}", path) for path in paths]
    return ":".join([*escaped, "none", "x-create=auto,rbind" + ",ro" * mount.read_only])


def pull(address: str, out: Path) -> Iterator[Line]:
    # Every version of enroot takes a # after the registry's name.
    address = re.sub(r"^(docker://[^/#]*[.:][^/#]*)/", r"\1#", address)
    yield ["enroot", "import", f"--output={out}", address]


def build(
    definition: Definition, out: Path, options: Sequence[str], scratch: Path
) -> Iterator[Line]:
    base, name = definition.base, f"simclr-hpc-build-{os.getuid()}"
    if "://" in base:
        yield from pull(base, scratch / "base.sqsh")
        base = str(scratch / "base.sqsh")
    variables = "".join(f"{k}={value}\n" for k, value in definition.environment.items())
    script = f'{definition.script}\nprintf %s "$1" >>/etc/environment'
    yield ["enroot", "create", "--force", f"--name={name}", base]
    yield ["enroot", "start", "--root", "--rw", *options, name, "sh", "-c", script, "sh", variables]
    yield ["enroot", "export", "--force", f"--output={out}", name]
    yield ["enroot", "remove", "--force", name]
