"""Keeping patients out of what leaves the cluster: reports, trackers and exports.

The names of medical files and of their folders are often a patient's name or number, and they
become the names of classes and examples. The run folder keeps them all, and nothing else gets any.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc.state import scores
from hpc.storage.runfolder import RunFolder
from pipelines.stores.index import Index

HIDDEN = "(hidden)"
_KEYS = re.compile(r"data\.(path|val_path|root|images|masks|train_split|val_split)|eval\.sets[^=]*")
_IN_A_NAME = re.compile(rf"({_KEYS.pattern}=).*")
"""A sweep names each run by its settings."""


@dataclass(frozen=True)
class Privacy:
    is_needed: bool

    @classmethod
    def of(cls, run: Path | None) -> "Privacy":
        """It is needed if the run has been trained or scored on medical files."""
        if not run:
            return cls(False)
        is_earlier = run.parent == RunFolder(run.parent.parent).earlier
        folder = RunFolder(run.parent.parent if is_earlier else run)
        owners = [folder, *map(folder.before_force, folder.forced_steps())]
        lists = (own.index(split) for own in owners for split in ("train", "val"))
        has_trained = any(Index.read(file).is_medical for file in lists if file.exists())
        return cls(
            has_trained
            or folder.medical.exists()
            or any(map(is_of_patients, scores.of_run(folder)))
        )

    def hides(self, key: str) -> bool:
        return self.is_needed and bool(_KEYS.fullmatch(key))

    def name(self, name: str) -> str:
        return _IN_A_NAME.sub(rf"\1{HIDDEN}", name) if self.is_needed else name

    def settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        def shown(key: str, value: Any) -> Any:
            if self.hides(key) and value:
                return HIDDEN
            if isinstance(value, dict):
                return self.settings(value)
            return self.name(value) if isinstance(value, str) else value

        return {key: shown(key, value) for key, value in settings.items()}

    def classes(self, names: Sequence[str]) -> Sequence[str]:
        return [f"class {number}" for number in range(len(names))] if self.is_needed else names

    def score(self, score: scores.Score) -> scores.Score:
        """It takes one set's scores, or a whole record."""
        if not (self.is_needed and score):
            return score
        shown = dict(score)
        for name, own in scores.by_set(score).items():
            section = f"eval.sets.{own['set']}" if own["set"] else "data"
            paths = {"train": f"{section}.path", "val": f"{section}.val_path"}
            hidden = {"measured_on": own.get("measured_on", {}) | paths}
            if details := own.get("details"):
                hidden["details"] = {
                    key: each | {"examples": []}
                    if key != "classes" and "examples" in each
                    else each
                    for key, each in details.items()
                } | {"classes": self.classes(details["classes"])}
            shown |= scores.in_set(name, hidden)
        return shown


def is_of_patients(score: scores.Score) -> bool:
    return bool(score.get("measured_on", {}).get("kind") == "medical")
