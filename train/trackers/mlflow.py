"""MLflow, at MLFLOW_TRACKING_URI. It also gets the recipe, the final weights and the figures."""

import math
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from hpc.settings import recipe
from hpc.settings.schema import flatten
from train.trackers import Line, Run, scalars

ID_TAG = "simclr_hpc_id"
LONGEST_NAME, LONGEST_VALUE = 240, 6000
"""MLflow takes names of 250 characters, and a changed setting's name gets a prefix."""


class Tracker:
    def __init__(self, run: Run) -> None:
        client = self._client = MlflowClient()
        self._recipe, self._shown = run.recipe, run.privacy.settings
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment()
        earlier = client.search_runs([experiment], f"tags.{ID_TAG} = '{run.id}'")
        found = earlier[0] if earlier else client.create_run(
            experiment, tags={ID_TAG: run.id}, run_name=run.name
        )  # fmt: skip
        self._id = found.info.run_id
        client.update_run(self._id, status="RUNNING")
        self._send_settings(found.data.params, found.data.tags)
        self._had = {key: self._newest_values(key) for key in found.data.metrics}

    def send(self, lines: Sequence[Line]) -> None:
        """A step that was done again with another result gets a second value, which is newer."""
        now = int(1000 * time.time())
        metrics = [
            Metric(_name(key), value, now, line["step"])
            for line in lines
            for key, value in scalars(line).items()
            if not self._has(_name(key), line["step"], value)
        ]
        # A variable can make the client send in the background, where it drops what fails.
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, results: Sequence[Path] | None) -> None:
        """Files come last, because they often go to another store, which a node may not reach."""
        self._client.set_terminated(self._id, "SCHEDULED" if results is None else "FINISHED")
        self._client.log_text(
            self._id, recipe.dump_to_share(self._recipe, self._shown), "config.yaml"
        )
        for file in results or ():
            self._client.log_artifact(self._id, str(file))

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "simclr-hpc")
        if (existing := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:  # Another run of a sweep may have just made it.
                if (existing := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(existing.experiment_id)

    def _send_settings(self, had: dict[str, str], tags: dict[str, str]) -> None:
        """MLflow lets no parameter change, so a new value goes into the tag `now.KEY`."""
        settings = self._shown(
            self._recipe.learning_settings() | flatten(self._recipe.eval, "eval.")
        )
        texts = {_name(key): str(value)[:LONGEST_VALUE] for key, value in settings.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in had]
        changed = [
            RunTag(f"now.{key}", text)
            for key, text in texts.items()
            if tags.get(f"now.{key}", had.get(key, text)) != text
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def _has(self, key: str, step: int, value: float) -> bool:
        """Another number of ranks gives the same result but for rounding."""
        if (had := self._had.get(key, {}).pop(step, None)) is None:
            return False
        return math.isclose(had, value, rel_tol=1e-6) or not math.isfinite(value)

    def _newest_values(self, key: str) -> dict[int, float]:
        history = self._client.get_metric_history(self._id, key)
        return {each.step: each.value for each in sorted(history, key=lambda x: x.timestamp)}


def _name(key: str) -> str:
    """MLflow refuses a whole batch for one name with another character, or like a relative path."""
    return re.sub(r"[^\w.:/ -]|(?<=/)[./]|/$", "_", key[:LONGEST_NAME])
