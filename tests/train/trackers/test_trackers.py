import socket
from pathlib import Path

import pytest

from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, losses

ON_CPUS = [*EXACT, "train.device=cpu"]


CRASH_AT_SEVEN = """
import time
from train import trackers
from train.learning.learner import Learner
trackers.SEND_EVERY_S = 0.05
def send(self, *arguments, feed=trackers.Followers._feed):
    open(f"connected-{arguments[0].__module__}", "w").close()
    feed(self, *arguments)
trackers.Followers._feed = send
def update(self, lr, update=Learner.update):
    update(self, lr)
    if self.step == 7:
        while sum(name.startswith("connected") for name in os.listdir()) < 2:
            time.sleep(0.1)
        time.sleep(1.5)
        os._exit(9)
Learner.update = update
"""


@pytest.mark.slow
def test_tensorboard_and_mlflow_have_each_step_once_across_a_crash(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/store.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    words = ["log.trackers=[tensorboard, mlflow]", "checkpoint.every_steps=4", "log.report=true"]
    forked.hpc("train", *ON_CPUS, *words, "run.dir=run", prelude=CRASH_AT_SEVEN, expect=9)
    client = MlflowClient()
    experiment = client.get_experiment_by_name("simclr-hpc").experiment_id
    assert client.search_runs([experiment])[0].data.metrics["train/loss"] == losses("run")[5]
    assert "Going on from step 4" in forked.hpc("train", "run", ranks=2)

    expected = list(enumerate(map(pytest.approx, losses("run")), 1))
    events = EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == expected
    (run,) = client.search_runs([experiment])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert sorted((metric.step, metric.value) for metric in history) == expected
    assert (run.info.status, run.data.params["train.steps"]) == ("FINISHED", "10")
    kept = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert {"config.yaml", "encoder.safetensors", "report.html", "loss.svg"} <= kept


@pytest.mark.slow
def test_weights_and_biases_gets_one_run_across_a_stop():
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    patient = "from train import trackers; trackers.PATIENCE_AT_A_STOP_S = 60"
    words = ["train", *ON_CPUS, "log.trackers=wandb", "run.dir=run"]
    output = forked.hpc(*words, env=env, prelude=patient + STOP_AT_FOUR, expect=75)
    assert "warning" not in output + forked.hpc(*words, env=env)
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    assert repr(losses("run")[-1]).encode() in files[-1].read_bytes()


@pytest.mark.slow
def test_a_tracker_that_never_answers_costs_no_training(exact_run):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "127.0.0.1"}
        hasty = "import mlflow; from train import trackers; trackers.PATIENCE_AT_THE_END_S = 1"
        output = forked.hpc(
            "train", *ON_CPUS, "log.trackers=mlflow", "run.dir=run", env=env, prelude=hasty
        )
    assert "mlflow does not answer" in output
    assert losses("run") == losses(exact_run)
