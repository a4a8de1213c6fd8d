"""The training loop."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cached_property, partial

from hpc.errors import DONE, STOPPED, InputError, Problem
from hpc.process import heartbeat, stopping
from hpc.state import best
from hpc.storage import files
from hpc.storage.patience import StorageFailed, patiently
from hpc.storage.runfolder import Attempt, RunFolder
from pipelines.loader import Batch
from train.checkpoints import saving
from train.data import recognition
from train.data.sets import Data
from train.distributed import batchnorm
from train.distributed.world import World
from train.evaluation import held_out, scoring
from train.learning import profiling, start
from train.monitoring import completion, divergence
from train.monitoring.bad_files import BadFiles, TooManyBad
from train.monitoring.monitor import Monitor
from train.monitoring.stragglers import Stragglers
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

COMPARE_IMAGES_EVERY_S = 60


class _DataIsAway(StorageFailed):
    """Raised on every rank at the same step."""


class _DataHasChanged(Problem):
    """Raised on every rank at the same step."""


class _Stop(Exception):
    """The ranks have agreed to stop."""


class Training:
    def __init__(
        self, recipe: TrainingRecipe, data: Data, folder: RunFolder, attempt: Attempt, world: World,
        flop: int | None = None,
    ) -> None:  # fmt: skip
        """`flop` is the arithmetic of a step, if the log is to give its rate."""
        self.recipe, self.data, self.folder, self.world = recipe, data, folder, world
        self.plan = data.plan()
        self.learner = start.learner(recipe, data, folder, world)
        self.total_steps = self.learner.total_steps
        self._attempt = attempt
        self._losses = divergence.RecentLosses(world, recipe.log.every_steps + 1)
        self._compare_images_at = 0.0
        self._trouble: Problem | None = None
        """What this rank has met alone. Every rank raises it, the next time that they agree."""

        self.bad_files = BadFiles(folder, world, len(data.train), recipe.data.max_bad_fraction)
        self.stragglers = Stragglers(self.learner.network, world, recipe.eval.batch_size)
        self.monitor = Monitor(recipe, folder, self.plan, world, self.learner, flop)
        self.saver = saving.Saver(
            recipe.checkpoint,
            folder,
            self.learner,
            world,
            self.plan.steps_per_epoch,
            self._before_saving,
            self.learner.network.parallel.part,
        )

    def run(self) -> int:
        """Train until the end or a request to stop, and return the exit status."""
        try:
            self._train()
        except _Stop:
            self._save_and_pause()
            return STOPPED
        except (TooManyBad, _DataIsAway, _DataHasChanged) as problem:
            if not (isinstance(problem, TooManyBad) and self.bad_files.are_mostly_missing):
                self._save_and_pause()
            self.world.wait()  # The first rank to fail ends the rest, so let rank 0 save.
            raise
        except saving.Diverged as problem:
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
        trace = self._attempt.path / "trace.json"
        for batch, waited_s in profiling.recorded(batches, profiled, len(steps), trace):
            lr = learner.schedule(learner.step)
            metrics = learner.learn(batch.views, self.data.labels(batch.indices), lr, batch.groups)
            self._losses.note(learner.step, metrics["loss"])
            if logged := self.monitor.record(metrics, lr):
                self.saver.note_good_step()
            self.stragglers.note_step(batch.views, waited_s, may_wait=logged)
            if learner.step < self.total_steps:
                self._saving(self.saver.save_if_due)
                self._score_if_due()
        self._saving(self.saver.save_now)
        self.world.wait()  # The save may have had to wait for the storage.
        self._raise_any_trouble()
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
                self._trouble = _DataIsAway(str(problem))
                self._stop_if_asked()
                raise
            self.bad_files.note(batch.bad)  # Rank 0 must know of them before it saves this step.
            self._look_for_changed_images()
            self._stop_if_asked()
            heartbeat.beat("training")
            yield batch, waited_s

    def _stop_if_asked(self) -> None:
        self.monitor.keep_status_fresh()
        asked = stopping.reason() is not None or self.monitor.cancelled
        stop, news, failed = self.world.any(asked, self.bad_files.has_news, bool(self._trouble))
        if news:
            self.bad_files.share()
        if stop:
            raise _Stop
        if failed:
            self._raise_any_trouble()

    def _raise_any_trouble(self) -> None:
        if trouble := next(filter(None, self.world.from_all(self._trouble)), None):
            raise trouble

    def _saving(self, save: Callable[[], None]) -> None:
        try:
            save()
        except saving.Diverged as problem:
            self._trouble = problem

    def _look_for_changed_images(self) -> None:
        """A file's times can't tell new content from a `touch`, so the content is compared."""
        listed = self.data.train.files
        is_due = self.world.rank == 0 and time.monotonic() >= self._compare_images_at
        if is_due and listed and listed.changes.are_seen:
            listed.changes.are_seen = False
            self._compare_images_at = time.monotonic() + COMPARE_IMAGES_EVERY_S
            try:
                recognition.check_unchanged(self.recipe, self.data.train)
            except InputError as problem:
                self._trouble = _DataHasChanged(str(problem))

    def _before_saving(self) -> None:
        self.bad_files.check_that_none_is_back()
        self.monitor.write_results()

    def _after_diverging(self, problem: saving.Diverged) -> Problem:
        world, advice = self.world, ""
        self.saver.save_last_good_step()
        if world.rank == 0:
            advice = saving.go_back_to_a_healthy_one(self.folder)
        world.wait()
        step = self._losses.first_bad_step() or self.learner.step
        loader = self.data.loader(self.data.train, world.device, world.threads)
        listed = self._attempt.path / "not-finite.txt"
        named = divergence.name_the_files(loader, self.plan, step, world, listed)
        return Problem(f"{problem}\n{named}\n{world.from_rank_zero(advice)}")

    def _save_and_pause(self) -> None:
        self.saver.save_now()
        self.monitor.flush()
        if self.learner.step:
            log.info(f"Saved step {self.learner.step}.")
        if self.monitor.journal:
            self.monitor.journal.trackers.close(None)

    def _score_if_due(self) -> None:
        step, recipe, network = self.learner.step, self.recipe, self.learner.network
        epochs = recipe.eval.every_epochs
        every = epochs and max(1, round(epochs * self.plan.steps_per_epoch))
        due = step == 0 or step >= self.total_steps or (every and step % every == 0)
        if not (due and self.data.sets) or step in self.monitor.scores:
            return
        began = time.monotonic()
        if recipe.train.batch_norm in ("node", "gpu"):
            batchnorm.copy_buffers_of_rank_zero(network.model)
        scores = scoring.score(network, recipe, self.world, self._selections, self._stop_if_asked)
        if step == 0:
            scoring.note_the_start(scores, recipe)
        if recipe.eval.best:
            self._keep_the_best(scores, recipe.eval.best)
        self.monitor.record_scores(scores, time.monotonic() - began)
        for split, bad in scores.bad.items():
            self.bad_files.note(bad, split)

    def _keep_the_best(self, scores: scoring.Scores, wanted: str) -> None:
        """This comes before the scores are recorded, so that a run that ends here scores again."""
        folder, step, world = self.folder, self.learner.step, self.world
        choose = partial(best.choose, folder, scores.record(step), wanted)
        chosen = patiently(choose, folder.kept_scores) if world.rank == 0 else None
        world.wait()
        chosen = world.from_rank_zero(chosen)
        if chosen and chosen.step == step:
            self._saving(partial(self.saver.save_now, even_at_the_start=True))
            world.wait()
            self._raise_any_trouble()
        if chosen and world.rank == 0:
            patiently(partial(files.write_json, folder.best_file, asdict(chosen)), folder.best_file)
        world.wait()

    @cached_property
    def _selections(self) -> list[held_out.Selection]:
        """A classifier is scored on its own data by its own answers alone."""
        model, size = self.learner.network.model, self.recipe.eval.bank_size
        selector = held_out.Selector(
            self.recipe, model, self.world, self.data.train, self._stop_if_asked
        )
        return [
            selector.select(each, 0 if model.classifies and not each.name else size)
            for each in self.data.sets
        ]
