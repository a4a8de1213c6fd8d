"""Keeping the record of a run: metrics.jsonl, the step in status.json, and lines in the log."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from hpc import files, heartbeat, logs
from hpc.errors import Problem
from hpc.runfolder import FORMAT_VERSION, RunFolder
from pipelines.plan import Plan
from train.config import LogConfig
from train.world import World

log = logging.getLogger(__name__)

STATUS_EVERY_S = 1.0
PRINT_EVERY_S = 5.0
PRINTS_IN_A_RUN = 1000


class Monitor:
    def __init__(
        self, config: LogConfig, folder: RunFolder, plan: Plan, world: World, step: int, total: int
    ) -> None:
        self._config = config
        self._folder = folder
        self._plan = plan
        self._world = world
        self._total = total
        self._writes = world.rank == 0
        self._logged_step = step
        self._waited_s = 0.0
        self._unwritten = b""
        self._logged_at = self._status_at = self._printed_at = time.monotonic()
        self.cancelled = False
        """Whether `hpc cancel` has been called. Under torchrun, nothing else would notice."""
        self._status_writer = ThreadPoolExecutor(1)
        self._status_write = self._status_writer.submit(self._write_status, step)

        kept = _rewind(folder, step) if self._writes else []
        scored = [line for line in kept if "knn_top1" in line]
        self.scores: dict[int, dict[str, Any]] = world.from_rank_zero(
            {s["step"]: s for s in scored}
        )
        """The evaluations so far, by step."""

    def timed(self, batches: Iterator[torch.Tensor]) -> Iterator[tuple[torch.Tensor, float]]:
        """Yield each batch with the seconds spent waiting for it."""
        while True:
            heartbeat.beat("waiting for a batch")
            began = time.monotonic()
            batch = next(batches, None)
            waited_s = time.monotonic() - began
            self._waited_s += waited_s
            if batch is None:
                return
            heartbeat.beat("training")
            yield batch, waited_s

    def record(self, step: int, own_loss: torch.Tensor, lr: float) -> None:
        """Note a finished step. Only one that is logged reads a value from the GPU."""
        heartbeat.beat(f"after step {step}")
        if step % self._config.every_steps == 0 or step in (1, self._total):
            self._log(step, own_loss, lr)

    def keep_status_fresh(self, step: int) -> None:
        if time.monotonic() - self._status_at >= STATUS_EVERY_S and self._status_write.done():
            # Off this thread: a synced write to a file server would hold up every rank.
            self._status_write = self._status_writer.submit(self._write_status, step)

    def record_scores(self, step: int, scores: dict[str, Any], took_s: float) -> None:
        self._logged_at += took_s
        self.scores[step] = {"step": step, **scores}
        if self._writes:
            files.write_json(self._folder.scores, score_record(step, scores))
            self._append(self.scores[step])

    def close(self, step: int) -> None:
        self.flush()
        self._status_writer.submit(self._write_status, step).result()

    def _write_status(self, step: int) -> None:
        self._status_at = time.monotonic()
        if self._writes:
            self.cancelled = self._folder.cancel_request.exists()
            self._folder.update_status(step=step, total_steps=self._total)

    def _log(self, step: int, own_loss: torch.Tensor, lr: float) -> None:
        dist.all_reduce(own_loss)
        loss = own_loss.item()
        if not math.isfinite(loss):
            raise Problem(
                f"the loss is {loss} at step {step}.\n"
                "Lower optim.lr, or use a higher train.precision."
            )
        now, steps = time.monotonic(), step - self._logged_step
        took_s = now - self._logged_at
        line = {
            "step": step,
            "epoch": self._plan.epoch(step - 1) + 1,
            "loss": loss,
            "lr": lr,
            "images_per_s": round(steps * self._plan.batch_size / took_s, 1),
            "step_s": round(took_s / steps, 5),
            "data_wait_fraction": round(min(1.0, self._waited_s / took_s), 4),
            "world_size": self._world.size,
        }
        self._logged_step, self._logged_at, self._waited_s = step, now, 0.0
        if self._writes:
            self._append(line)
        interval_s = max(PRINT_EVERY_S, self._total * line["step_s"] / PRINTS_IN_A_RUN)
        if now - self._printed_at >= interval_s or step in (1, self._total):
            self._printed_at = now
            left = logs.duration((self._total - step) * line["step_s"])
            pace = f", {line['images_per_s']:,.0f} images/s, {left} left" if step > 1 else ""
            log.info(f"step {step}/{self._total} loss {loss:.4f}{pace}")

    def _append(self, line: dict[str, Any]) -> None:
        """On a full disk the lines wait in memory, so that training can go on."""
        self._unwritten += json.dumps(line).encode() + b"\n"
        with contextlib.suppress(OSError):
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            with self._folder.metrics.open("ab", buffering=0) as file:
                while self._unwritten:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]


def score_record(step: int, scores: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "step": step, **scores}


def _rewind(folder: RunFolder, step: int) -> list[dict[str, Any]]:
    """Drop the lines after the checkpoint that the run starts from, so each step is there once."""
    kept = []
    if step and folder.metrics.exists():
        for text in folder.metrics.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # A crash can tear the last line.
                if (line := json.loads(text))["step"] <= step:
                    kept.append(line)
    files.write_text(folder.metrics, "".join(json.dumps(line) + "\n" for line in kept))
    return kept
