"""Running one rank's program, and watching it until it ends."""

import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import IO

from hpc.errors import DONE, STOPPED, Problem, error_text
from hpc.node import cgroups, children
from hpc.process import heartbeat, logs, stopping
from hpc.process.polling import wait_until
from hpc.settings.config import Recipe
from hpc.state import attempts, diagnosis
from hpc.state.attempts import Ending
from hpc.storage import files
from hpc.storage.patience import StorageFailed, patiently
from hpc.storage.runfolder import Failure, RunFolder, Status
from hpc.tasks import launch, program, stacks, watchdog
from hpc.tasks.launch import Launch

log = logging.getLogger(__name__)

ECHO_DELAY_S = 5
"""A rank that has only lost its connection waits this long, so that the rank that really failed
reports first."""

RECORDING_S = 5
"""Once all ranks have ended, they wait this long for rank 0 to record it."""

TAIL_BYTES = 64_000
"""So much of the output is kept in memory for the diagnosis, since the log may be unwritable."""


class Task:
    def __init__(self, recipe: Recipe, folder: RunFolder, start: Launch, status: Status) -> None:
        assert status.master
        self._recipe = recipe
        self._folder = folder
        self._place = start.place
        self._hosts = start.hosts
        self._host = launch.host_name(os.environ)
        self._master = status.master
        self._attempt = folder.attempt(status.attempt)
        self._log = self._attempt.log(start.place.rank)
        self._poll_s = stacks.poll_interval_s(start.place.world_size)
        self._roll_call_at = time.monotonic() + recipe.watchdog.startup_s
        self._scratch = tempfile.TemporaryDirectory(prefix="simclr-hpc-")
        self._heartbeat = Path(self._scratch.name) / "heartbeat"
        self._stop_file = Path(self._scratch.name) / "stop"
        self._watchdog = watchdog.Watchdog(recipe.watchdog, self._heartbeat, self._attempt)

    def run(self) -> int:
        """Return the exit status for this task."""
        log_file = patiently(self._open_log, self._log, urgent=True)
        if self._place.rank == 0:
            for warning in program.warnings(self._recipe, self._place, os.environ):
                log.warning(warning)
        with self._scratch, log_file:
            try:
                outcome = self._run_program(log_file)
            except Problem as problem:
                cause = diagnosis.Cause(str(problem), exit_status=problem.exit_status)
                outcome = self._failure(cause)
            if not isinstance(outcome, Failure):
                outcome = self._end_together(outcome)
        if not isinstance(outcome, Failure):
            return outcome
        if self._attempt.report(outcome):
            logs.say(error_text(outcome))
        return outcome.exit_status

    def _open_log(self) -> IO[bytes]:
        self._attempt.path.mkdir(exist_ok=True)
        logs.also_to(self._log)
        return self._log.open("ab", buffering=0)

    def _run_program(self, log_file: IO[bytes]) -> int | Failure:
        extra = {launch.ATTEMPT_VARIABLE: str(self._attempt.path)}
        if self._recipe.managed:
            extra[heartbeat.VARIABLE] = str(self._heartbeat)
            extra[stopping.STOP_VARIABLE] = str(self._stop_file)
        ready = program.for_task(
            self._recipe, self._folder, self._place, self._master, extra, self._heartbeat.parent
        )
        oom_kills, tail = cgroups.oom_kills(), bytearray()
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with children.running(ready.command, ready.env, ready.pid_file, **output) as child:
            copier = threading.Thread(
                target=_copy_output, args=(child, log_file, tail), daemon=True
            )
            copier.start()
            failure = self._watch(child)
            self._attempt.witness(self._place.rank)
        copier.join(5)

        if failure:
            return failure
        if child.returncode == DONE or (child.returncode == STOPPED and self._recipe.managed):
            return child.returncode
        if not self._recipe.managed and (reason := self._stop_reason()):
            return Failure(cause=f"the program was ended, because {reason}.")
        out_of_memory = cgroups.oom_kills() > oom_kills
        cause = diagnosis.diagnose(
            tail.decode(errors="replace"), child.returncode, out_of_memory=out_of_memory
        )
        # On some sites Slurm's signal hits the program too, and the process that mounts its image.
        if stopping.received() and cause.kind != "echo":
            cause = replace(cause, kind="shared")
        if cause.kind == "echo":
            wait_until(self._attempt.failure, ECHO_DELAY_S, every_s=0.1)
        return self._failure(cause)

    def _watch(self, child: subprocess.Popen[bytes]) -> Failure | None:
        """Wait for the program to end. If it has to be ended early, return the reason."""
        while True:
            self._pause(child)
            if child.poll() is not None:
                return None
            if not self._stop_file.exists() and self._stop_reason():
                self._stop_file.touch()
                if not self._recipe.managed:
                    self._terminate(child)
                self._attempt.witness(self._place.rank)
            if failure := self._look_for_failure():
                return failure

    def _pause(self, child: subprocess.Popen[bytes]) -> None:
        """Wait until the next look at the run folder, unless the program ends or a signal comes."""
        signals = stopping.received()
        wait_until(lambda: child.poll() is not None or stopping.received() != signals, self._poll_s)

    def _terminate(self, child: subprocess.Popen[bytes]) -> None:
        if self._recipe.container.image:
            child.terminate()  # Its group also holds the process that mounts the image.
        else:
            os.killpg(child.pid, signal.SIGTERM)

    def _look_for_failure(self) -> Failure | None:
        # A full disk, or a hiccup of the file server, is no reason to end the program.
        with contextlib.suppress(OSError):
            if failure := self._look_at_the_others():
                return failure
        if not self._recipe.managed:
            return None
        if stopping.is_overdue():
            return Failure(cause="the ranks did not stop in time to save.", transient=True)
        return self._stall() if self._watchdog.has_stalled() else None

    def _look_at_the_others(self) -> Failure | None:
        names = files.names_in(self._attempt.path)
        if "failure.json" in names and (failure := self._attempt.failure()):
            return failure
        if "stacks" in names:
            self._answer()
        if self._place.rank == 0 and time.monotonic() > self._roll_call_at:
            self._roll_call_at = math.inf
            return self._roll_call()
        return None

    def _stop_reason(self) -> str | None:
        if signals := stopping.received():
            return stopping.REASONS[signals[0]]
        with contextlib.suppress(OSError):
            if self._folder.cancel_request.name in files.names_in(self._folder.path):
                return attempts.CANCELLED
        return None

    def _answer(self) -> None:
        stacks.answer_requests(self._attempt, self._place.rank, self._host, self._heartbeat)

    def _roll_call(self) -> Failure | None:
        ranks = range(self._place.world_size)
        absent = [rank for rank in ranks if not self._attempt.log(rank).exists()]
        if not absent:
            return None
        text = launch.never_arrived(absent, self._hosts, self._recipe.watchdog.startup_s)
        return self._failure(diagnosis.Cause(text, "startup"))

    def _stall(self) -> Failure:
        try:
            reports = stacks.ask(self._attempt, "stall", self._place.world_size, self._answer)
        except OSError as error:
            cause = f"no progress for {self._watchdog.limit_s:g} s, and the storage failed too"
            return Failure(cause=f"{cause}: {self._folder.path}: {error.strerror}.", transient=True)
        failure = watchdog.blame(reports, self._hosts, self._watchdog.limit_s)
        return replace(
            failure,
            cause=f"{failure.cause}\nThe ranks' stacks: hpc status --stacks {self._folder.path}",
            transient=not self._watchdog.starting or self._has_trained(),
        )

    def _failure(self, cause: diagnosis.Cause) -> Failure:
        return cause.failure(self._place.rank, self._host, trained_before=self._has_trained())

    def _has_trained(self) -> bool:
        """Whether the set-up has worked before."""
        with contextlib.suppress(OSError):
            return bool(self._folder.saved_steps()) or self._folder.learning.exists()
        return True

    def _end_together(self, exit_status: int) -> int | Failure:
        """Wait until every rank's program has ended, and rank 0 has recorded that.

        srun kills the other tasks if one exits with status 75, and on some sites soon after one
        exits at all. They might still be saving.
        """
        rank, attempt = self._place.rank, self._attempt
        try:
            patiently(lambda: attempt.note_exit(rank, exit_status), attempt.path, urgent=True)
        except StorageFailed as problem:
            return self._failure(diagnosis.Cause(str(problem), "shared"))
        pause_s, leave_at = self._poll_s / 20, math.inf
        while time.monotonic() < leave_at:
            with contextlib.suppress(OSError):
                if self._folder.status().state != "running":
                    break
                if (agreed := attempt.exit_status(self._place.world_size)) is not None:
                    leave_at = min(leave_at, time.monotonic() + RECORDING_S)
                    if rank == 0:
                        ending = Ending(agreed=agreed, stop_reason=self._stop_reason())
                        attempts.close_attempt(self._folder, ending)
                        return agreed
            if leave_at == math.inf and (failure := self._look_for_failure()):
                return failure
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, 2 * self._poll_s)
        return exit_status


def _copy_output(child: subprocess.Popen[bytes], log_file: IO[bytes], tail: bytearray) -> None:
    """Copy in pieces, not lines: a debugger's prompt ends with no line break."""
    assert child.stdout
    while piece := os.read(child.stdout.fileno(), 65536):
        tail[:] = (tail + piece)[-TAIL_BYTES:]
        # Neither a full disk nor a closed terminal may block the program.
        with contextlib.suppress(OSError):
            log_file.write(piece)
        with contextlib.suppress(OSError):
            os.write(sys.stdout.fileno(), piece)
