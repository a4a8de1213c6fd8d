"""`hpc pack`: write a data set as WebDataset shards."""

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpc.commands import as_job
from hpc.errors import DONE, InputError
from hpc.process import logs
from hpc.settings import yaml_reader
from hpc.tasks import launch
from pipelines import formats
from pipelines.choices import READING_KEYS as DATA_KEYS
from pipelines.commands import arguments
from pipelines.formats import inputs, published

log = logging.getLogger(__name__)

READING_KEYS = (
    *(f"data.{key}" for key in DATA_KEYS),
    "data.val_fraction", "data.group_by", "data.channel_axis", "data.nodata", "data.tile_",
    "views.kind", "run.code",
)  # fmt: skip
JOB_KEYS = ("run.", "cluster.", "container.", "nccl.", "watchdog.", "train.device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_source(parser, "SOURCE")
    add("dest", metavar="DEST", type=Path, help="where to write the shards, or to resume")
    add("overrides", metavar="key=value", nargs="*", help="keys such as data.labels, and the job's")
    add("--shard-size", type=int, default=2000, metavar="N", help="images in a shard (2000)")
    add("--max-side", type=int, metavar="PIXELS", help="shrink larger images to this longer side")
    add("--seed", type=int, default=0, help="the seed of the shuffle (0)")
    add("--no-shuffle", action="store_true", help="keep the order of SOURCE")
    add("--workers", type=int, metavar="N", help="shards to write at once (2 a CPU, up to 32)")
    as_job.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    for name, least in (("shard_size", 1), ("max_side", 1), ("workers", 1), ("seed", 0)):
        if (value := getattr(args, name)) is not None and not least <= value < 2**63:
            raise InputError(
                f"--{name.replace('_', '-')} is {value}, but must be at least {least}."
            )
    settings = arguments.settings_for(args.source, args.overrides)
    choices = settings.choices_for(args.split)
    read_as: formats.Split = "train" if settings.data.val_fraction else args.split
    inputs.quick_check("SOURCE", args.source, read_as, 1, choices)
    dest = args.dest.absolute()
    if dest == args.source:
        raise InputError("DEST is SOURCE. Choose a new folder.")
    if dest.exists() and not dest.is_dir():
        raise InputError(f"DEST is {dest}, which is not a folder.")
    given = yaml_reader.from_overrides(args.overrides, type(settings))
    heeded = (*READING_KEYS, *JOB_KEYS * args.submit)
    if unused := [key for key in given if not key.startswith(heeded)]:
        raise InputError(
            f"{unused[0]} would have no effect. The shards hold the images as they are.\n"
            f"pack takes {', '.join(READING_KEYS)}, and with --submit the keys of a job."
        )
    if args.submit:
        return _submit(args, settings, dest)

    from pipelines.reading import packing
    from pipelines.reading.holding_out import open_split

    options = packing.Options(
        args.shard_size, args.max_side, None if args.no_shuffle else args.seed
    )
    logs.to_stderr(timed=launch.ATTEMPT_VARIABLE in os.environ)  # --wait relays timed lines.
    source = open_split(args.source, args.split, settings.data, choices, settings.run)
    for sentence in source.remarks.sentences():
        log.info(sentence)
    log.info(packing.pack(source, dest, options, args.workers, settings.data))
    return DONE


def _submit(args: argparse.Namespace, settings: Any, dest: Path) -> int:
    if not isinstance(args.source, Path):
        published.fetch(args.source)
    dest.mkdir(parents=True, exist_ok=True)
    # The other overrides describe the job. The packing that runs in it has no use for them.
    of_the_job = [word for word in args.overrides if word.partition("=")[0] not in READING_KEYS]
    args.argv = [word for word in args.argv if word not in of_the_job]
    one_task = replace(settings.cluster, nodes=1, gpus_per_node=0, tasks_per_node=1)
    shown = [dest, *formats.folders(args.source, args.split, settings.data.choices)]
    return as_job.submit(replace(settings, cluster=one_task), args, as_job.folder_for(args), shown)
