"""Following a run: rank 0's messages, with a progress bar on a terminal and plain lines off one."""

import shlex
import sys
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from hpc.errors import DONE, FAILED, STOPPED, error_text
from hpc.process import heartbeat, logs
from hpc.state import lifecycle, live_status
from hpc.storage import files
from hpc.storage.runfolder import RunFolder, Status


def follow(folder: RunFolder, *, relay_all: bool) -> int:
    """Follow a run that something else is running, and return its exit status."""
    try:
        with Display(folder, relay_all=relay_all) as display:
            for status in live_status.watch(folder):
                display.update(status)
    except KeyboardInterrupt:
        print(f"\nThe run goes on. To end it: python -m hpc cancel {shlex.quote(str(folder.path))}")
        raise
    return display.conclude(status)


class Display:
    def __init__(self, folder: RunFolder, *, relay_all: bool) -> None:
        """`relay_all` shows all of rank 0's output, and not only our own messages."""
        self._folder = folder
        self._relay_all = relay_all
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._has_bar = sys.stdout.isatty() and not relay_all
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[pace]}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._has_bar,
        )
        self._task = self._bar.add_task("starting", total=None, pace="")
        status = folder.status()
        self._attempt = status.attempt + (status.launch is None)
        self._offset = 0
        self._debugging = False
        self._said_waiting: str | None = None

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._has_bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def update(self, status: Status) -> None:
        self._relay()
        while self._attempt < status.attempt:
            self._attempt, self._offset = self._attempt + 1, 0
            self._relay()
        if status.state == "pending" and status.reason not in (None, self._said_waiting):
            self._said_waiting = status.reason
            queued = str(status.reason).startswith("waiting")
            self.say(("The job is " if queued else "Starting again after: ") + str(status.reason))
        pace = live_status.pace(self._folder, status) if self._has_bar else None
        self._bar.update(
            self._task,
            description=status.state,
            completed=pace.step if pace else status.step,
            total=status.total_steps,
            pace=describe(pace) if pace and status.state == "running" else "",
        )

    def _relay(self) -> None:
        log = self._folder.attempt(self._attempt).log(0)
        files.refresh(log.parent)
        try:
            with log.open("rb") as file:
                file.seek(self._offset)
                lines = file.readlines()
        except FileNotFoundError:
            return
        for line in lines:
            show_all = self._relay_all or self._debugging
            # An unfinished line waits for its end, unless it may be a debugger's prompt.
            if not (line.endswith(b"\n") or (show_all and line[-1:].isascii())):
                return
            self._offset += len(line)
            if show_all:
                print(line.decode(errors="replace"), end="", flush=True)
            elif ours := logs.TIMED_LINE.match(line.decode(errors="replace").rpartition("\r")[2]):
                if not (self._has_bar and logs.PROGRESS.match(ours[1])):
                    self.say(ours[1])
                if ours[1].endswith(heartbeat.DEBUGGING):
                    self._debugging = True
                    self.__exit__(None, None, None)

    def conclude(self, status: Status) -> int:
        """Say how the run ended, and return the exit status that goes with it."""
        if status.state == "completed":
            self.say(f"Completed: {self._folder.path}")
            return DONE
        if status.state == "stopped":
            self.say(f"Stopped at step {status.step}, because {status.reason}.")
            self.say(lifecycle.how_to_go_on(self._folder))
            return STOPPED
        print(error_text(f"{status.reason}\nThe logs are in {self._folder.logs}"), file=sys.stderr)
        return status.exit_status or FAILED


def describe(pace: live_status.Pace) -> str:
    left = "" if pace.left_s is None else f", {logs.duration(pace.left_s)} left"
    return f"loss {pace.loss:.4f}, {pace.images_per_s:,.0f} images/s{left}"
