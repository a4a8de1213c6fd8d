"""MLflow, at MLFLOW_TRACKING_URI. It also gets the recipe, the final weights and the figures."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from hpc.settings.schema import flatten
from train.trackers import Line, Run, scalars

ID_TAG = "simclr_hpc_id"


class Tracker:
    def __init__(self, run: Run) -> None:
        client = self._client = MlflowClient()
        experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "simclr-hpc"))
        earlier = client.search_runs([experiment], f"tags.{ID_TAG} = '{run.id}'")
        found = earlier[0] if earlier else client.create_run(
            experiment, tags={ID_TAG: run.id}, run_name=run.folder.path.name
        )  # fmt: skip
        self._id = found.info.run_id
        client.update_run(self._id, status="RUNNING")
        if not found.data.params:  # MLflow lets none change. config.yaml has the newest.
            settings = run.recipe.learning_settings() | flatten(run.recipe.eval, "eval.")
            client.log_batch(self._id, params=[Param(k, str(v)) for k, v in settings.items()])
        client.log_artifact(self._id, str(run.folder.config))
        self._had = {
            key: max(metric.step for metric in client.get_metric_history(self._id, key))
            for key in found.data.metrics
        }

    def send(self, lines: Sequence[Line]) -> None:
        now = int(1000 * time.time())
        metrics = [
            Metric(key, value, now, line["step"])
            for line in lines
            for key, value in scalars(line).items()
            if line["step"] > self._had.get(key, -1)
        ]
        self._client.log_batch(self._id, metrics)

    def close(self, results: Sequence[Path] | None) -> None:
        for file in results or ():
            self._client.log_artifact(self._id, str(file))
        self._client.set_terminated(self._id, "SCHEDULED" if results is None else "FINISHED")

    def _experiment(self, name: str) -> str:
        try:
            return str(self._client.create_experiment(name))
        except MlflowException:
            if (existing := self._client.get_experiment_by_name(name)) is None:
                raise
            return str(existing.experiment_id)
