"""TensorBoard: one file of events in RUN/tensorboard, written anew at each start."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from train.trackers import Line, Run, scalars


class Tracker:
    STARTS_OVER = True

    def __init__(self, run: Run) -> None:
        folder = run.folder.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        # Ours may hold steps that a crash undid. Other writers add their host to the name.
        for earlier in folder.iterdir():
            if re.fullmatch(r"events\.out\.tfevents\.\d+", earlier.name):
                earlier.unlink()
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._write(file_version="brain.Event:2")

    def send(self, lines: Sequence[Line]) -> None:
        for line in lines:
            values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars(line).items()]
            self._write(step=line["step"], summary=Summary(value=values))
        self._writer.flush()

    def close(self, results: Sequence[Path] | None) -> None:
        self._writer.close()

    def _write(self, **fields: object) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
