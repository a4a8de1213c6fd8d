"""Keeps released import paths working after a module has moved or a function has been renamed.

An old path gives the same module object as the new one. Our own code uses only the new paths.
"""

import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "hpc.storage": "files runfolder cache once>single_writer download",
    "hpc.process": "logs progress heartbeat stopping",
    "hpc.nccl_profiles": "fabric>hardware",
    "hpc.settings": "schema layers>yaml_reader config recipe",
    "hpc.node": "network nccl container cgroups children",
    "hpc.scheduler": "layout ranks slurm batch>batch_script partitions",
    "hpc.state": "ownership causes>diagnosis postmortem snapshot lifecycle observe>live_status "
    "follow",
    "hpc.tasks": "program launch stacks watchdog task local>local_launcher",
    "hpc.commands": "submission>submit jobs>as_job status cancel doctor shell image copy_out>copy "
    "supervisor>run finish",
    "pipelines.datasets": "published inputs arrays index",
    "pipelines.reading": "images storage sources staging reader feed packing",
    "pipelines.rendering": "views foveation",
    "pipelines.rendering.dali": "dali_backend>crops dali_decoding>decoding dali_foveation>foveated",
    "pipelines.rendering.torchvision": "torchvision_backend>crops torchvision_foveation>foveated",
    "train.distributed": "process device meeting>handshake world collectives batchnorm "
    "flight_recorder bandwidth",
    "train.architectures": "backbones",
    "train.encoders": "network checkpoints weights export trained",
    "train.evaluation": "features probes metrics scoring online_probe health",
    "train.learning": "learner chunks optim memory>out_of_memory profiling",
    "train.monitoring": "monitor journal>metrics_log bad_files stragglers timing "
    "conclusion>completion",
    "train": "batchnorm_cpu>retired models>objectives",
}
"""For each package, the modules that lay at the top of hpc, pipelines or train, as `old>new`."""

_RENAMED = {
    "hpc.container": "PASSED_IN find_runtime command environment",
    "hpc.files": "record>to_dataclass",
    "hpc.follow": "ASK_SLURM_S",
    "hpc.lifecycle": "fill>prepare_folder verdict>next_status cancelled>record_cancellation "
    "queued_as>record_job",
    "hpc.observe": "observe>read",
    "hpc.once": "once>find_or_make",
    "hpc.postmortem": "last_words>last_log_line",
    "hpc.slurm": "insist>call_with_retries LIVE_STATES",
    "pipelines.foveation": "random_scene fixed_scene",
    "pipelines.inputs": "glance>quick_check Glance>QuickCheck",
    "train.conclusion": "conclude>wrap_up",
    "train.journal": "Journal>MetricsLog",
    "train.learner": "Figures>Metrics",
    "train.memory": "activations_per_view HEADROOM COPIES_OF_WEIGHTS",
    "train.process": "leave>exit_quickly",
}
"""For each old module, its names that have changed. One with no new name is in a `retired.py`."""

MODULES = {
    f"{package.partition('.')[0]}.{entry.partition('>')[0]}": f"{package}.{entry.split('>')[-1]}"
    for package, entries in _MOVED.items()
    for entry in entries.split()
} | {f"train.objectives.{name}": f"train.methods.{name}" for name in ("simclr", "supervised")}


class Finder:
    """Python asks this only for a module that it has found nowhere else."""

    def find_spec(self: Any, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        moved = sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])
        for entry in _RENAMED.get(module.__name__, "").split():
            old, _, new = entry.partition(">")
            retired = "hpc.retired" if module.__name__.startswith("hpc.") else "train.retired"
            home = moved.__name__ if new else retired
            setattr(moved, old, pkgutil.resolve_name(f"{home}:{new or old}"))

    def get_code(self, name: str) -> Any:
        """`python -m` runs what this returns."""
        spec: Any = importlib.util.find_spec(MODULES[name])
        return spec.loader.get_code(spec.name)
