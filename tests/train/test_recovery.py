"""Stops, crashes and hangs of a run on one machine."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests import forked
from tests.driver import (
    EXACT,
    TINY,
    TINY_STEPS,
    Brake,
    altered_code,
    assert_same_losses,
    assert_same_run,
    command,
    hpc,
    is_alive,
    losses,
    metrics,
    status,
    wait_for_step,
    wait_until,
)

pytestmark = pytest.mark.slow
LOCAL = ["cluster.launcher=local", "train.device=cpu", "run.dir=run"]


def signal_at(step, rank, name):
    """Code that makes one rank send itself a signal, in the first attempt to reach a step."""
    return f"""
import signal
from train.learning.learner import Learner
def _signalling(self, lr, update=Learner.update):
    update(self, lr)
    if self.step == {step} and os.environ["RANK"] == "{rank}" and not os.path.exists("sent{step}"):
        Path("sent{step}").touch()
        os.kill(os.getpid(), signal.{name})
Learner.update = _signalling
"""


def test_a_run_stopped_on_four_ranks_goes_on_with_two_and_then_one(exact_run):
    env = altered_code("code", signal_at(3, 2, "SIGUSR2") + signal_at(7, 1, "SIGTERM"))
    output = hpc("submit", *EXACT, *LOCAL, "cluster.tasks_per_node=4", env=env, expect=75)
    assert "Stopped at step 3" in output
    hpc("submit", "run", "cluster.tasks_per_node=2", env=env, expect=75)
    hpc("submit", "run", "cluster.tasks_per_node=1")
    assert_same_losses("run", exact_run)
    assert [line["world_size"] for line in metrics("run")] == [4] * 3 + [2] * 4 + [1] * 3


@pytest.mark.long
def test_a_killed_rank_restarts_and_three_ranks_still_end_bit_identical():
    three = [*TINY, *LOCAL, "cluster.tasks_per_node=3"]
    forked.hpc("train", *three, "run.dir=unbroken", ranks=3)
    output = hpc("submit", *three, env=altered_code("code", signal_at(27, 1, "SIGKILL")))
    assert "Starting again after: rank 1" in output
    assert "killed by SIGKILL" in output
    assert_same_run("run", "unbroken")
    assert status("run")["restarts"] == 1


def test_ctrl_c_at_start_up_and_in_evaluation_loses_nothing(start, unbroken_run):
    launcher = start(command("submit", *TINY, *LOCAL))
    wait_until(Path("run/logs/attempt-001").exists)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(120) == 75

    interrupt = """
import signal
from train.evaluation import scoring
def _score(network, *arguments, score=scoring.score):
    if network.model.encoder[1].num_batches_tracked == 20 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGINT)
    return score(network, *arguments)
scoring.score = _score
"""
    scored = ["eval.enabled=true", "eval.every_epochs=1", "eval.bank_size=200"]
    hpc("submit", "run", *scored, env=altered_code("code", interrupt), expect=75)
    assert status("run")["step"] == 20
    forked.hpc("train", "run", ranks=2)
    assert losses("run") == losses(unbroken_run)
    assert [line["step"] for line in metrics("run") if "images" in line] == [0, 20, 40, 60]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(unbroken_run):
    shutil.copytree(unbroken_run, "run")
    Path("run/status.json").unlink()
    newest = Path(f"run/checkpoints/step-{TINY_STEPS:08d}.pt")
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 61, "lo')
    output = forked.hpc("train", "run", ranks=2)
    assert f"{newest.name} is damaged" in output
    assert "Going on from step 56" in output
    assert_same_run("run", unbroken_run)


def test_a_full_disk_costs_no_good_checkpoint():
    full = """
import resource, signal
from train.checkpoints.saving import Saver
def _write(self, *arguments, write=Saver._write):
    write(self, *arguments)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
Saver._write = _write
"""
    words = [*EXACT, *LOCAL, "cluster.tasks_per_node=1", "checkpoint.keep=1"]
    output = hpc(
        "submit", *words, "checkpoint.every_minutes=1e-9", env=altered_code("code", full), expect=1
    )
    assert "Training goes on" in output
    assert "step 10 could not be saved" in output
    assert [file.name for file in Path("run/checkpoints").iterdir()] == ["step-00000001.pt"]


WATCHED = [*TINY, *LOCAL, "watchdog.stall_s=5"]


def test_a_frozen_rank_is_named_and_the_run_goes_on(start, unbroken_run):
    brake = Brake()
    launcher = start(command("submit", *WATCHED), brake.env)
    wait_for_step("run", 6)
    assert hpc("status", "run", "--stacks").count(" in _train\n") == 2
    pids = [rank["pid"] for rank in status("run")["ranks"]]
    os.kill(pids[0], signal.SIGSTOP)
    brake.release()
    output = launcher.communicate(timeout=120)[0]
    assert f"rank 0 on {os.uname().nodename}: no progress for 5 s: it froze" in output
    assert not any(map(is_alive, pids))
    assert_same_run("run", unbroken_run)
    assert list(Path("run/logs/attempt-001/stacks/stall").glob("flight-recorder-1.json"))


SKIPS = """
from train.loop import Training
def _stop_if_asked(self, ask=Training._stop_if_asked):
    if (self.world.rank, self.learner.step) != (1, self.plan.steps_per_epoch):
        ask(self)
Training._stop_if_asked = _stop_if_asked
"""

STUCK_IN_C = """
import ctypes
from train.learning.learner import Learner
def _update(self, lr, update=Learner.update):
    update(self, lr)
    while self.step == 3 and os.environ["RANK"] == "1":
        ctypes.PyDLL(None).sleep(999)  # keeps the GIL
Learner.update = _update
"""


@pytest.mark.parametrize(
    ("fault", "finding"),
    [(SKIPS, "skipped a collective"), (STUCK_IN_C, "got stuck outside")],
    ids=["skips", "stuck"],
)
def test_the_rank_behind_a_hang_is_named(fault, finding):
    hpc("submit", *WATCHED, "cluster.max_restarts=0", env=altered_code("code", fault), expect=1)
    reason = status("run")["reason"]
    assert reason.startswith("rank 1 on")
    assert finding in reason
    assert hpc("status", "run", "--stacks").count(" in _train\n") == 2


SLOW_DEVICE = """
from train.monitoring import stragglers
from train.network import Network
stragglers.EVERY_STEPS = 3
def _run(self, *arguments, run=Network.run):
    time.sleep(0.2 * (os.environ["RANK"] == "1"))
    return run(self, *arguments)
Network.run = _run
"""


def test_under_torchrun_a_slow_rank_is_named_and_cancel_saves(start, unbroken_run):
    torchrun = ["torchrun", "--standalone", "--nproc-per-node=2", "-m", "hpc", "train"]
    launcher = start([*torchrun, *TINY, *LOCAL], altered_code("code", SLOW_DEVICE))
    wait_for_step("run", 7)
    output = hpc("cancel", "run")
    done = len(losses("run"))
    assert f"Cancelled, saved at step {done}." in output
    assert losses("run") == losses(unbroken_run)[:done]
    assert f"rank 1 on {os.uname().nodename} is slow" in launcher.communicate(timeout=60)[0]
