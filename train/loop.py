"""The training loop."""

import contextlib
import logging
import time
from collections.abc import Iterator
from functools import partial

from hpc.errors import DONE, STOPPED, Problem
from hpc.process import heartbeat, stopping
from hpc.state import lifecycle
from hpc.storage.patience import StorageFailed, patiently
from hpc.storage.runfolder import Attempt, RunFolder
from pipelines.loader import Batch
from train import measurements, moved_data, view_backend
from train.architectures import released
from train.data import Data
from train.distributed import batchnorm
from train.distributed.world import World
from train.encoders import checkpoints, weights
from train.evaluation import scoring
from train.learning import profiling
from train.learning.learner import Learner
from train.learning.schedule import Schedule
from train.monitoring import completion
from train.monitoring.bad_files import BadFiles, TooManyBad
from train.monitoring.monitor import Monitor
from train.monitoring.stragglers import Stragglers
from train.recipe import TrainingRecipe

log = logging.getLogger(__name__)


RANK_ZERO_FIRST_S = 30


class _DataIsAway(StorageFailed):
    """Raised on every rank at the same step."""


class _Stop(Exception):
    """The ranks have agreed to stop."""


class Training:
    def __init__(
        self, recipe: TrainingRecipe, data: Data, folder: RunFolder, attempt: Attempt, world: World
    ) -> None:
        self.recipe, self.data, self.folder, self.world = recipe, data, folder, world
        self.plan = data.plan()
        heartbeat.beat(f"{heartbeat.STARTING}: building the model")
        self.learner = Learner(recipe, world, data.outputs, self.plan.steps_per_epoch)
        self.total_steps = self.learner.total_steps
        self.learning_rate = Schedule.of(recipe, self.plan.steps_per_epoch, self.total_steps)
        self._trace = attempt.path / "trace.json"
        heartbeat.beat(f"{heartbeat.STARTING}: loading the weights")
        self._resume()
        self.bad_files = BadFiles(folder, world, len(data.train), recipe.data.max_bad_fraction)
        self.stragglers = Stragglers(self.learner.network, world, recipe.eval.batch_size)
        self.monitor = Monitor(recipe, folder, self.plan, world, self.learner, self.total_steps)
        self.saver = checkpoints.Saver(
            recipe.checkpoint,
            folder,
            self.learner,
            world,
            self.plan.steps_per_epoch,
            self._before_saving,
        )

    def run(self) -> int:
        """Train until the end or a request to stop, and return the exit status."""
        try:
            self._train()
        except _Stop:
            self._save_and_pause()
            return STOPPED
        except (TooManyBad, _DataIsAway) as problem:
            if not (isinstance(problem, TooManyBad) and self.bad_files.are_mostly_missing):
                self._save_and_pause()
            self.world.wait()  # The first rank to fail ends the rest, so let rank 0 save.
            raise
        except checkpoints.Diverged as problem:
            raise self._after_diverging(problem) from None
        self.monitor.flush()
        if self.monitor.journal:
            completion.wrap_up(self.folder, self.data, self.learner, self.monitor, self.world)
        return DONE

    def _train(self) -> None:
        learner, world = self.learner, self.world
        steps = range(learner.step, self.total_steps)
        loader = self.data.loader(self.data.train, world.device, world.threads)
        timed = self.monitor.timed(loader.training(self.plan, steps, world.rank, world.size))
        batches = self._while_all_go_on(timed)
        profiled = self.recipe.log.profile_steps if world.rank == 0 else 0

        self._stop_if_asked()
        self._score_if_due()
        for batch, waited_s in profiling.recorded(batches, profiled, len(steps), self._trace):
            lr = self.learning_rate(learner.step)
            metrics = learner.learn(batch.views, self.data.labels(batch.indices), lr, batch.groups)
            logged = self.monitor.record(metrics, lr)
            self.stragglers.note_step(batch.views, waited_s, may_wait=logged)
            if learner.step < self.total_steps:
                self.saver.save_if_due()
                self._score_if_due()
        self.saver.save_now()
        self.world.wait()  # The save may have had to wait for the storage.
        self._score_if_due()
        self.bad_files.share()

    def _while_all_go_on(
        self, batches: Iterator[tuple[Batch, float]]
    ) -> Iterator[tuple[Batch, float]]:
        """The ranks agree once each has its batch, so one whose data is away can stop them all
        between two steps, where they can save."""
        while self.learner.step < self.total_steps:
            try:
                batch, waited_s = next(batches)
            except StorageFailed as problem:
                self._stop_if_asked(str(problem))
                raise
            self.bad_files.note(batch.bad)  # Rank 0 must know of them before it saves this step.
            self._stop_if_asked()
            heartbeat.beat("training")
            yield batch, waited_s

    def _stop_if_asked(self, trouble: str | None = None) -> None:
        self.monitor.keep_status_fresh()
        asked = stopping.reason() is not None or self.monitor.cancelled
        stop, news, failed = self.world.any(asked, self.bad_files.has_news, bool(trouble))
        if news:
            self.bad_files.share()
        if stop:
            raise _Stop
        if failed:
            raise _DataIsAway(next(filter(None, self.world.from_all(trouble))))

    def _before_saving(self) -> None:
        self.bad_files.check_that_none_is_back()
        self.monitor.write_results()

    def _after_diverging(self, problem: checkpoints.Diverged) -> Problem:
        if self.world.rank != 0:
            time.sleep(RANK_ZERO_FIRST_S)  # The first rank to fail ends the rest.
            return problem
        with contextlib.suppress(checkpoints.Diverged):
            self.saver.finish_writing()
        return Problem(f"{problem}\n{checkpoints.go_back_to_a_healthy_one(self.folder)}")

    def _save_and_pause(self) -> None:
        self.saver.save_now()
        self.monitor.flush()
        if self.learner.step:
            log.info(f"Saved step {self.learner.step}.")
        if self.monitor.journal:
            self.monitor.journal.trackers.close(None)

    def _score_if_due(self) -> None:
        step, recipe, network = self.learner.step, self.recipe, self.learner.network
        every = (recipe.eval.every_epochs or 0) * self.plan.steps_per_epoch
        due = step == 0 or step >= self.total_steps or (every and step % every == 0)
        if not (due and self.data.val) or step in self.monitor.scores:
            return
        began = time.monotonic()
        if recipe.train.batch_norm in ("node", "gpu"):
            batchnorm.copy_buffers_of_rank_zero(network.model)
        bank_size = 0 if network.model.classifies else recipe.eval.bank_size
        scores = scoring.score(network, self.data, self.world, bank_size, self._stop_if_asked)
        self.world.wait()  # Wait for rank 0 here, on the CPU, and not in the next step.
        self.monitor.record_scores(scores, time.monotonic() - began)
        for split, bad in scores.bad.items():
            self.bad_files.note(bad, split)
        log.info(f"Scores at step {step}: {scoring.in_words(scores.summary)}")

    def _resume(self) -> None:
        folder, world, model = self.folder, self.world, self.recipe.model
        learning = self.recipe.learning_settings()
        learning["data.path's list of images"] = self.data.identity()["the list of images"]
        if world.rank == 0:
            lifecycle.refuse_changes(folder, learning)
        if state := checkpoints.load(folder, world):
            self.learner.load_state_dict(state)
            log.info(f"Going on from step {self.learner.step}.")
        elif model.first_weights:
            first = world.from_rank_zero(weights.read(model) if world.rank == 0 else {})
            part = weights.load_into(self.learner.network.model, first)
            log.info(f"Starting from the weights {model.first_weights}{part}.")
        if world.rank == 0:
            self.learning_rate = self.learning_rate.going_on(folder, self.learner.step)
            learning["data.path"] = str(self.recipe.data.path)
            patiently(partial(self._record_start, learning), folder.path)
        self.learning_rate = world.from_rank_zero(self.learning_rate)

    def _record_start(self, learning: dict[str, object]) -> None:
        folder = self.folder
        checkpoints.set_aside_later_ones(folder, self.learner.step)
        folder.sample.parent.mkdir(exist_ok=True)
        self.data.keep_indexes(folder)
        # Its learning settings are gone if the user has accepted other data with --force.
        sources = {"train": self.data.train, "val": self.data.val}
        moved_data.record(folder, sources, anew=not folder.learning.exists())
        self.learning_rate.record(folder)
        view_backend.record(folder, self.data.backend)
        measurements.record(folder, self.recipe)
        released.record(folder, self.recipe)
        lifecycle.record_learning(folder, learning)
