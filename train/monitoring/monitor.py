"""Recording a run's progress in metrics.jsonl, status.json and the log."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch

from hpc.process import heartbeat, logs
from hpc.scheduler import gpu_types
from hpc.state.scores import by_set, keep, of_run
from hpc.storage.patience import patiently
from hpc.storage.runfolder import RunFolder
from pipelines.loader import Batch
from pipelines.plan import Plan
from train.checkpoints.saving import Diverged
from train.distributed.collectives import sum_over_ranks
from train.distributed.world import World
from train.evaluation import health
from train.evaluation.online_probe import LABELLED
from train.evaluation.scoring import Scores, in_words
from train.learning import profiling
from train.learning.learner import Learner, Metrics
from train.monitoring.metrics_log import MetricsLog
from train.settings.recipe import TrainingRecipe

log = logging.getLogger(__name__)

STATUS_EVERY_S = 1.0
PRINT_EVERY_S = 5.0
PRINTS_IN_A_RUN = 1000

STARVED_SHARE, STARVED_OVER_STEPS = 0.2, 100


class Monitor:
    def __init__(
        self, recipe: TrainingRecipe, folder: RunFolder, plan: Plan, world: World,
        learner: Learner, flop: int | None = None,
    ) -> None:  # fmt: skip
        self._config = recipe.log
        self._folder = folder
        self._plan = plan
        self._world = world
        self._learner = learner
        self._total = learner.total_steps
        self._flop = flop
        opened = partial(MetricsLog, recipe, folder, learner.step)
        self.journal = patiently(opened, folder.metrics) if world.rank == 0 else None
        kept = self.journal.scores if self.journal else []
        self.scores: dict[int, dict[str, Any]] = world.from_rank_zero(
            {line["step"]: line for line in kept}
        )
        """The evaluations so far, by step."""

        self.cancelled = False
        """Whether `hpc cancel` has been called. Under torchrun, nothing else would notice."""

        self._unwritten_scores: dict[str, Any] | None = None
        self._logged_step = learner.step
        self._waited_s = 0.0
        self._recent: list[tuple[int, float]] = []
        self._warned: set[str] = set()
        self._first_line = {"startup_s": round(time.time() - psutil.Process().create_time(), 1)}
        self._logged_at = self._status_at = self._printed_at = time.monotonic()
        self._status_writer = ThreadPoolExecutor(1)
        self._status_write = self._status_writer.submit(self._write_status, learner.step)

    def timed(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, float]]:
        """Yield each batch with the seconds spent waiting for it."""
        while True:
            heartbeat.beat("waiting for a batch")
            began = time.monotonic()
            with profiling.span("waiting for a batch"):
                batch = next(batches, None)
            waited_s = time.monotonic() - began
            self._waited_s += waited_s
            if batch is None:
                return
            heartbeat.beat("waiting for the other ranks")
            yield batch, waited_s

    def record(self, figures: Metrics, lr: float) -> bool:
        """Record a finished step, and return whether it was logged. Only a logged step waits for
        the GPU."""
        step = self._learner.step
        heartbeat.beat(f"after step {step}")
        logged = step % self._config.every_steps == 0 or step in (1, self._total)
        if logged:
            line = self._measure(step, figures, lr)
            if self.journal:
                self.journal.append(line)
                self._tell(line)
        return logged

    def keep_status_fresh(self) -> None:
        if time.monotonic() - self._status_at >= STATUS_EVERY_S and self._status_write.done():
            # This runs in the background, because a synced write to a file server would delay every
            # rank.
            self._status_write = self._status_writer.submit(self._write_status, self._learner.step)

    def record_scores(self, scores: Scores, took_s: float) -> None:
        step = self._learner.step
        self._logged_at += took_s
        self.scores[step] = {"step": step, **scores.summary, "eval_s": round(took_s, 2)}
        if self.journal:
            self._unwritten_scores = scores.record(step)
            earlier = of_run(self._folder)
            for own in by_set(self._unwritten_scores).values():
                for line in in_words(own, earlier):
                    log.info(line)
            self.journal.append(self.scores[step])
            with contextlib.suppress(OSError):
                self.write_results()

    def write_results(self) -> None:
        """Write the scores and the metrics that a full disk has held up."""
        if scores := self._unwritten_scores:
            keep(self._folder, scores, as_newest=True)
            if scores is self._unwritten_scores:  # The thread that saves calls this too.
                self._unwritten_scores = None
        if self.journal:
            self.journal.flush()

    def flush(self) -> None:
        patiently(self.write_results, self._folder.path, urgent=True)
        self._status_writer.submit(self._write_status, self._learner.step).result()

    def _write_status(self, step: int) -> None:
        self._status_at = time.monotonic()
        if self._world.rank == 0:
            with contextlib.suppress(OSError):  # It is written again in a second.
                self.cancelled = self._folder.cancel_request.exists()
                self._folder.update_status(step=step, total_steps=self._total)

    def _measure(self, step: int, figures: Metrics, lr: float) -> dict[str, Any]:
        figures = {"loss": figures["loss"]} | figures
        parts = torch.stack([figure.double() for figure in figures.values()])
        loss, *others = sum_over_ranks(parts).tolist()
        if not math.isfinite(loss):
            raise Diverged(f"the loss is {loss} at step {step}.")
        line = {"step": step, "epoch": self._plan.epoch(step - 1) + 1, "loss": loss, "lr": lr}
        sums = dict(zip(list(figures)[1:], others, strict=True))
        if labelled := sums.pop(LABELLED, 0):
            sums["online_top1"] /= labelled
        else:
            sums.pop("online_top1", None)
        line |= {name: round(value, 5) for name, value in sums.items()}
        crossed = step // health.EVERY_STEPS > self._logged_step // health.EVERY_STEPS
        if crossed or step in (1, self._total):
            learner, batch_size = self._learner, self._plan.batch_size
            line |= health.signs(learner.features, learner.projections, batch_size)

        now, steps = time.monotonic(), step - self._logged_step
        took_s = now - self._logged_at
        line |= {
            "images_per_s": round(steps * self._plan.batch_size / took_s, 1),
            "step_s": round(took_s / steps, 5),
            "data_wait_fraction": round(min(1.0, self._waited_s / took_s), 4),
            "world_size": self._world.size,
            **self._arithmetic(took_s / steps),
            **self._first_line,
        }
        self._logged_step, self._logged_at, self._waited_s, self._first_line = step, now, 0.0, {}
        return line

    def _arithmetic(self, step_s: float) -> dict[str, float]:
        """Return each GPU's rate, and its share of the peak where that is known."""
        if not self._flop:
            return {}
        rate = self._flop / self._world.size / step_s / 1e12
        is_16_bits = self._learner.network.precision.itemsize == 2
        peak = gpu_types.peak_tflop_per_s(self._world.bound.name) if is_16_bits else None
        rates = {"tflop_per_s": rate} | ({"peak_fraction": rate / peak} if peak else {})
        return {name: float(f"{value:.4g}") for name, value in rates.items()}

    def _tell(self, line: dict[str, Any]) -> None:
        step, now = line["step"], time.monotonic()
        interval_s = max(PRINT_EVERY_S, self._total * line["step_s"] / PRINTS_IN_A_RUN)
        if now - self._printed_at >= interval_s or step in (1, self._total):
            self._printed_at = now
            left = logs.duration((self._total - step) * line["step_s"])
            pace = f", {_speed_in_words(line)}, {left} left" if step > 1 else ""
            log.info(f"step {step}/{self._total} loss {line['loss']:.4f}{pace}")
        method = self._learner.network.model
        sign = health.collapse(line, self._plan.batch_size, self._total)
        if sign and not method.classifies:  # Two classes need features on only one line.
            self._warn_once(
                "collapse",
                f"the features may have collapsed: at step {step}, {sign}.\n"
                f"{method.against_collapse} `hpc preview` shows whether the views are sound.",
            )
        self._recent.append((step, line["data_wait_fraction"]))
        if step - self._recent[0][0] >= STARVED_OVER_STEPS:
            share = sum(each for _, each in self._recent[1:]) / (len(self._recent) - 1)
            self._recent = self._recent[-1:]
            if share > STARVED_SHARE:
                advice = "`hpc bench` says what to change."
                self._warn_once(
                    "data", f"{share:.0%} of the time goes on waiting for data. {advice}"
                )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(text)


def _speed_in_words(line: dict[str, Any]) -> str:
    words = f"{line['images_per_s']:,.0f} images/s"
    if "tflop_per_s" in line:
        words += f", {line['tflop_per_s']:,.1f} TFLOP/s a GPU"
    return words + (
        f" ({line['peak_fraction']:.0%} of its peak)" if "peak_fraction" in line else ""
    )
