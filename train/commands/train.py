"""`hpc train`: one rank of the trainer, under a supervisor, under torchrun, or alone."""

import argparse
import contextlib
import importlib.metadata
import logging
import os
import platform
import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from hpc.errors import STOPPED, InputError, Problem
from hpc.process import heartbeat, logs, stopping
from hpc.scheduler.ranks import Place
from hpc.settings import recipe
from hpc.state import attempts, diagnosis, lifecycle, ownership
from hpc.state.attempts import Ending
from hpc.storage import files, patience
from hpc.storage.runfolder import Attempt, RunFolder
from hpc.tasks import launch
from hpc.tasks.task import ECHO_DELAY_S
from pipelines.formats import patterns
from train.commands import arguments
from train.data import facts, scored_sets, view_backend
from train.data.sets import Data
from train.distributed import device, flight_recorder, process, world
from train.distributed.world import World
from train.loop import Training
from train.monitoring import data_notes
from train.planning import in_the_job
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipe.add_arguments(parser)
    arguments.add_rendezvous(parser)
    parser.add_argument("--force", action="store_true", help="accept changed learning settings")


def main(args: argparse.Namespace) -> int:
    heartbeat.start(flight_recorder.read)
    place = world.find_place()
    logs.to_stderr(timed=True, quiet=place.rank != 0)
    settings = facts.load_recipe(args.recipe, args.overrides)
    recipe.refuse_empty(args.recipe, args.overrides)
    attempt = process.supervised_attempt()
    run_state = None if attempt else _OwnRunState(place)
    if run_state and place.rank == 0:
        recipe.check_idle_keys([settings], args.recipe, args.overrides)
        settings, attempt = run_state.open(settings, args)

    with process.exit_on_failure(run_state.fail) if run_state else process.exit_on_failure():
        settings.check_packages()
        patience.set_limit(settings.watchdog.storage_s)
        if settings.run.dir and RunFolder(settings.run.dir).learning.exists():
            _wait_for_the_data(settings)
        bound = device.bind(settings, place)
        data = Data.open(
            settings, scoring=settings.eval.enabled, device=bound.device, as_begun=True
        )
        scored_sets.check_best(settings, data.sets)
        same = settings.shared_settings() | data.identity()
        with world.join(
            settings, place, bound, same=same, attempt=attempt, rendezvous=args.rendezvous
        ) as ranks:
            attempt = Attempt(Path(str(ranks.cards[0].attempt)))
            if run_state:
                run_state.attempt = attempt
            data = data.as_on_rank_zero(ranks)
            settings = replace(data.recipe, data=settings.data)
            view_backend.explain(settings, bound.device, data.backend)
            _introduce(data, ranks, attempt)
            data = data.on_this_node(ranks)
            if place.rank == 0 and (copies := data.staged_copies()):
                with contextlib.suppress(OSError):  # `hpc clean` looks there.
                    files.write_json(attempt.path / "staged.json", copies, durable=False)
            folder = RunFolder(settings.run.dir or attempt.run)
            settings, plan = in_the_job.settled(settings, data.outputs, ranks)
            flop = plan.flop if plan and plan.on_gpu else None
            exit_status = Training(settings, data, folder, attempt, ranks, flop).run()
            if run_state and place.rank == 0:
                ending = Ending(agreed=exit_status, stop_reason=stopping.reason())
                attempts.close_attempt(folder, ending)
                if exit_status == STOPPED:
                    log.info(f"To go on, run this again with run.dir={folder.path}")
    return process.exit_quickly(exit_status)


def _wait_for_the_data(settings: TrainingRecipe) -> None:
    """The run has trained before, so a path that is missing now is away, and is no mistake."""
    scored = (settings.data, *settings.eval.sets.values()) if settings.eval.enabled else ()
    for path in (settings.data.path, *(x for each in scored for x in (each.path, each.val_path))):
        if isinstance(path, Path) and not patterns.is_pattern(path):
            patience.patiently(path.stat, path)


def _introduce(data: Data, ranks: World, attempt: Attempt) -> None:
    settings = data.recipe
    precision = device.choose_precision(settings.train.precision, ranks.bound)
    log.info(
        f"Training {settings.model.backbone} on {len(data.train):,} images ({settings.data.path}), "
        f"{settings.train.objective}, batch {settings.train.batch_size}: "
        f"{ranks.size} x {ranks.bound.name}, "
        f"{str(precision).removeprefix('torch.')}, "
        + ("no views." if settings.views.kind == "none" else f"views by {data.backend}.")
    )
    if settings.eval.enabled and not data.sets:
        log.info("Skipping evaluation, because neither data.val_path nor eval.sets is set.")
    if ranks.rank == 0:
        data_notes.tell(data)
        versions = {"python": platform.python_version(), **dict(sorted(_packages()))}
        with contextlib.suppress(OSError):
            files.write_json(attempt.path / "versions.json", versions, durable=False)


def _packages() -> Iterator[tuple[str, str]]:
    """Yield names and versions. Parsing all of the metadata would take ten times as long."""
    for each in importlib.metadata.distributions():
        text = each.read_text("METADATA") or each.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"(?m)^{key}: (.*)", text) for key in ("Name", "Version"))
        if name and version:
            yield name[1], version[1]


class _OwnRunState:
    """Does the supervisor's work on the run folder, for a trainer that has no supervisor."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self.attempt: Attempt | None = None

    def open(
        self, settings: TrainingRecipe, args: argparse.Namespace
    ) -> tuple[TrainingRecipe, Attempt]:
        if settings.run.command:
            raise InputError("run.command is started by hpc submit or hpc run, not by hpc train.")
        if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and not settings.run.dir:
            raise InputError("with --max-restarts, set run.dir, or each restart begins a new run.")
        settings.check_inputs(self._place.world_size)
        folder = RunFolder(
            settings.run.dir or lifecycle.unused_folder(settings.run.name, reserve=True)
        )
        settings = settings.in_folder(folder.path)
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if restarted and folder.cancel_request.exists():
            raise Problem(f"{folder.path} was cancelled.")
        lifecycle.check_folder(settings, folder, force=args.force)
        ownership.claim(folder, ownership.Owner.this_process())
        named = recipe.names_its_data(args.recipe, args.overrides)
        lifecycle.prepare_folder(settings, folder, force=args.force, names_its_data=named)
        on_gpus = settings.device != "cpu" and torch.cuda.device_count() > 0
        status = attempts.begin_attempt(
            folder,
            launch=secrets.token_hex(4),
            master=None,
            job_id=None,
            gpus=self._place.world_size * on_gpus,
        )
        self.attempt = folder.attempt(status.attempt)
        logs.also_to(self.attempt.log(0))
        log.info(f"Run folder: {folder.path}")
        return settings, self.attempt

    def fail(self, output: str, exit_status: int) -> None:
        if self.attempt is None or not self.attempt.path.is_dir():  # The machines share no disk.
            return
        cause = diagnosis.diagnose(output, exit_status)
        time.sleep(ECHO_DELAY_S if cause.kind == "echo" and not self.attempt.failure() else 0)
        host = launch.host_name(os.environ)
        self.attempt.report(cause.failure(self._place.rank, host, trained_before=False))
        if self._place.rank == 0:
            attempts.close_attempt(RunFolder(self.attempt.run), Ending())
