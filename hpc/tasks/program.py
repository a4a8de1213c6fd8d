"""The program of one task: its command line and environment, in the container or out of it."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hpc.node import container, gpus, nccl, runtimes
from hpc.node.runtimes import Container, Program
from hpc.scheduler import ranks
from hpc.scheduler.ranks import Place
from hpc.settings.config import Recipe
from hpc.state import snapshot
from hpc.storage.runfolder import RUN_DIR_VARIABLE, RunFolder


def for_task(
    recipe: Recipe, folder: RunFolder, place: Place, master: str, extra: Mapping[str, str],
    scratch: Path,
) -> Program:  # fmt: skip
    """Return the command and the environment of one rank's program.

    `master` is rank 0's "address:port", `extra` holds more variables, and `scratch` is bound too.
    """
    address, _, port = master.rpartition(":")
    own = place.variables() | {"MASTER_ADDR": address, "MASTER_PORT": port, **extra}
    own |= {RUN_DIR_VARIABLE: str(folder.path), "PYTHONUNBUFFERED": "1"}

    words: Sequence[str] = recipe.run.command or ("hpc", "train", str(folder.path))
    if recipe.runs_own_code:
        # -P keeps the working folder off the path, where a user's files would hide ours.
        python = "python3" if recipe.container.image else sys.executable
        words, code = [python, "-P", "-m", *words], [folder.code]
    else:
        own |= ranks.variables_for_users_program(place, _host_variables())
        words = [snapshot.in_snapshot(folder, word) for word in words]
        if words[0] in ("python", "python3") and not recipe.container.image:
            words = [sys.executable, *words[1:]]
        code = [snapshot.user_root(folder)] if recipe.run.code else []
        if "OMP_NUM_THREADS" not in os.environ:
            own["OMP_NUM_THREADS"] = os.environ.get("SLURM_CPUS_PER_TASK", "1")
    return wrap(
        recipe, words, own, code, shown=[folder.path, scratch], master=address, scratch=scratch
    )


def warnings(recipe: Recipe, place: Place, env: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each setting that is allowed but is probably a mistake."""
    count = len(ranks.given_gpus(env) or ())
    if count > place.tasks_on_node and recipe.runs_own_code and recipe.device != "cpu":
        yield f"{count} GPUs have only {place.tasks_on_node} tasks. Pass --ntasks-per-node={count}."
    if count == 1 < place.tasks_on_node and not recipe.runs_own_code:
        yield "each task sees only its own GPU, so LOCAL_RANK is 0 in all of them."
    if not recipe.runs_own_code:  # Our own code says this itself, also under torchrun.
        yield from nccl.debugging_warnings(env, recipe.nccl, nccl.inspect_node(None))


def wrap(
    recipe: Recipe,
    words: Sequence[str],
    own: Mapping[str, str],
    code: Sequence[Path],
    *,
    shown: Sequence[Path],
    master: str | None,
    scratch: Path | None = None,
) -> Program:
    """Give a command the recipe's container, variables and NCCL settings, and `code` to import."""
    host = _host_variables()
    # The supervisor's own path starts with the snapshot, which a user's program must not see.
    inherited = [] if recipe.container.image else host.get("PYTHONPATH", "").split(os.pathsep)
    inherited = [
        entry for entry in inherited if entry and not Path(entry, snapshot.RECORD).exists()
    ]
    written = recipe.node_folders() if recipe.runs_own_code else {}
    for folder in written.values():
        with contextlib.suppress(OSError):  # If the program needs the folder, it reports the error.
            folder.mkdir(parents=True, exist_ok=True)
    variables = {name: str(folder) for name, folder in written.items()}
    variables |= {**own, **recipe.container.env}
    if "SLURM_JOB_ID" in host:  # Slurm numbers GPUs in PCI order, and CUDA by speed.
        host.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    chosen = nccl.settings_here(recipe.nccl, master, host | variables)
    variables |= {setting.name: setting.value for setting in chosen}
    path = [*map(str, code), *filter(None, [variables.get("PYTHONPATH")]), *inherited]
    host.pop("PYTHONPATH", None)
    if path:
        variables["PYTHONPATH"] = os.pathsep.join(path)

    image = recipe.container.image
    if image is None:
        return Program(list(words), host | variables)
    inputs = recipe.input_paths()
    paths = [Path.cwd(), *shown, *code, *inputs, *written.values()]
    paths += [target for path in inputs for target in container.link_targets(path)]
    mounts = container.mounts(recipe.container, paths, nccl.configured(host) | host | variables)
    inside = Container(
        image=Path(image),
        program=words,
        mounts=mounts,
        variables=runtimes.variables_inside(host, variables),
        gpus=None if recipe.device == "cpu" else gpus.vendor(),
        scratch=scratch,
    )
    host.pop("LD_PRELOAD", None)
    return container.runtime_for(recipe.container).start(inside, host)


def _host_variables() -> dict[str, str]:
    return gpus.as_cuda_sees_them(os.environ, gpus.vendor())
