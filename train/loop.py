"""The training loop."""

import logging
import time
from functools import partial

from hpc import heartbeat, lifecycle, stopping
from hpc.errors import DONE, STOPPED
from hpc.runfolder import RunFolder
from pipelines.plan import Plan
from train import checkpoints, optim, scoring
from train.config import TrainingRecipe
from train.data import Data
from train.learner import Learner
from train.monitor import Monitor
from train.stragglers import Stragglers
from train.world import World

log = logging.getLogger(__name__)


class _Stop(Exception):
    """The ranks have agreed to stop."""


class Training:
    def __init__(self, recipe: TrainingRecipe, data: Data, folder: RunFolder, world: World) -> None:
        self.recipe, self.data, self.world = recipe, data, world
        self.plan = Plan(
            seed=recipe.run.seed, images=len(data.train), batch_size=recipe.train.batch_size
        )
        self.total_steps = recipe.train.steps or recipe.train.epochs * self.plan.steps_per_epoch
        self.learning_rate = partial(
            optim.learning_rate,
            peak=recipe.optim.peak_lr(recipe.train.batch_size),
            warmup_steps=round(recipe.optim.warmup_epochs * self.plan.steps_per_epoch),
            total_steps=self.total_steps,
        )
        heartbeat.beat(f"{heartbeat.STARTING}: building the model")
        self.learner = Learner(recipe, world)
        self._resume(folder)
        step = self.learner.step
        self.monitor = Monitor(recipe.log, folder, self.plan, world, step, self.total_steps)
        self.saver = checkpoints.Saver(
            recipe.checkpoint, folder, self.learner, world, self.plan.steps_per_epoch
        )

    def run(self) -> int:
        """Train until the end or a request to stop, and return the exit status."""
        try:
            self._train()
        except _Stop:
            self.saver.save_now()
            self.monitor.close(self.learner.step)
            if self.learner.step:
                log.info(f"Saved step {self.learner.step}.")
            return STOPPED
        self.monitor.close(self.learner.step)
        first, last = (self.monitor.scores.get(step) for step in (0, self.learner.step))
        if first and last:
            gain = 100 * (last["linear_top1"] - first["linear_top1"])
            log.info(f"Linear accuracy changed by {gain:+.1f} points from step 0.")
        return DONE

    def _train(self) -> None:
        learner, world = self.learner, self.world
        steps = range(learner.step, self.total_steps)
        loader = self.data.loader(self.data.train, world)
        batches = loader.training(self.plan, steps, world.rank, world.size)
        stragglers = Stragglers(learner.network, world)

        self._stop_if_asked()
        self._score_if_due()
        for views, waited_s in self.monitor.timed(batches):
            lr = self.learning_rate(learner.step)
            loss = learner.backward(views)
            learner.update(lr)
            self.monitor.record(learner.step, loss, lr)
            stragglers.note_step(views, waited_s)
            if learner.step < self.total_steps:
                self.saver.save_if_due()
                self._stop_if_asked()
                self._score_if_due()
        self.saver.save_now()
        self._score_if_due()

    def _stop_if_asked(self) -> None:
        self.monitor.keep_status_fresh(self.learner.step)
        if self.world.any(stopping.reason() is not None or self.monitor.cancelled):
            raise _Stop

    def _score_if_due(self) -> None:
        step = self.learner.step
        every = (self.recipe.eval.every_epochs or 0) * self.plan.steps_per_epoch
        due = step == 0 or step >= self.total_steps or (every and step % every == 0)
        if due and self.data.val and step not in self.monitor.scores:
            began = time.monotonic()
            scores = scoring.score(self.learner.network, self.data, self.world, self._stop_if_asked)
            self.monitor.record_scores(step, scores, time.monotonic() - began)
            log.info(f"Scores at step {step}: {scoring.in_words(scores)}")

    def _resume(self, folder: RunFolder) -> None:
        learning = self.recipe.learning_settings()
        learning["data.path's list of images"] = self.data.identity()["the list of images"]
        if self.world.rank == 0:
            lifecycle.refuse_changes(folder, learning)
        if state := checkpoints.load(folder, self.world):
            self.learner.load_state_dict(state)
            log.info(f"Going on from step {self.learner.step}.")
        if self.world.rank == 0:
            checkpoints.set_aside_later_ones(folder, self.learner.step)
            lifecycle.record_learning(folder, learning)
