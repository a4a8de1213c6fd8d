"""Real training, in real processes."""

import json
import shutil
import socket
import sys
from pathlib import Path

import pexpect
import pytest
import torch

from tests import forked
from tests.driver import (
    EXACT,
    STOP_AT_FOUR,
    Brake,
    assert_same_losses,
    command,
    hpc,
    losses,
    metrics,
    run,
    status,
)

pytestmark = pytest.mark.slow
LOCAL = ["cluster.launcher=local", "train.device=cpu", "run.dir=run"]


@pytest.mark.long
def test_the_main_job_learns():
    Path("train.py").write_text("raise SystemExit('the wrong one')")
    output = run([sys.executable, "-m", "hpc.submit", "simclr.yaml", *LOCAL])
    before, after = (line for line in metrics("run") if "linear_top1" in line)
    assert (before["step"], after["step"]) == (0, len(losses("run")))
    assert after["linear_top1"] >= before["linear_top1"] + 0.06
    assert after["knn_top1"] >= before["knn_top1"] + 0.06
    for scores in (before, after):
        assert f"linear {scores['linear_top1']:.1%}" in output
    kept = json.loads(Path("run/eval.json").read_text())
    assert [key for key in after if after[key] != kept.get(key)] == ["eval_s"]
    assert f"{after['linear_top1']:.1%}" in Path("run/report.html").read_text()
    last = metrics("run")[-2]
    assert (last["online_top1"] > 0.6, last["contrastive_top1"] > 0.3) == (True, True)
    assert "collapsed" not in output

    found = status("run")
    assert (found["state"], found["step"], after["images"]) == ("completed", after["step"], 1000)
    assert [(rank["rank"], rank["device"]) for rank in found["ranks"]] == [(0, "cpu"), (1, "cpu")]
    assert "complete already" in hpc("submit", "run")


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_number_of_ranks_logs_the_same_losses(exact_run, ranks):
    forked.hpc("train", *EXACT, *LOCAL, ranks=ranks)
    assert_same_losses("run", exact_run)
    assert {line["world_size"] for line in metrics("run")} == {ranks}


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_any_launcher_that_sets_the_standard_variables_works(exact_run, scheme):
    with socket.create_server(("127.0.0.1", 0)) as free:
        urls = {
            "tcp": f"tcp://127.0.0.1:{free.getsockname()[1]}",
            "file": Path.cwd().as_uri() + "/meet",
        }
    words = ["train", *EXACT, "train.device=cpu", "--rendezvous", urls[scheme]]
    forked.hpc(*words, ranks=2, env={"MASTER_ADDR": "", "MASTER_PORT": ""})
    (folder,) = Path("runs").iterdir()
    assert_same_losses(folder, exact_run)
    assert status(folder)["state"] == "completed"
    assert not Path("meet").exists()


def test_fp16_gives_the_loss_of_fp64_but_for_rounding(exact_run):
    forked.hpc("train", *EXACT, *LOCAL, "train.precision=fp16", "train.steps=1")
    assert losses("run") == pytest.approx(losses(exact_run)[:1], abs=0.02)


@pytest.mark.parametrize("optimiser", ["lars", "adamw"])
def test_a_resume_restores_the_loss_scale_the_optimiser_and_the_online_probe(optimiser):
    Path("mine.py").write_text(
        "from torch.nn import *\ndef net(): return Sequential(Flatten(), Linear(192, 9))"
    )
    words = ["train", *EXACT, *LOCAL, "model.backbone=mine:net", "views.size=8"]
    words += ["train.precision=fp16", "train.temperature=0.1", f"optim.name={optimiser}"]
    words += ["eval.enabled=true", "eval.bank_size=20"]
    forked.hpc(*words, "run.dir=unbroken")
    forked.hpc(*words, prelude=STOP_AT_FOUR, expect=75)
    stopped = torch.load("run/checkpoints/step-00000004.pt")
    # The first steps overflowed, so a run that forgot its scale would skip steps again.
    assert stopped["scaler"]["scale"] < torch.amp.GradScaler("cpu").get_scale()
    assert stopped["optimizer"]

    forked.hpc(*words)
    ours, theirs = (
        torch.load(f"{run}/checkpoints/step-00000010.pt") for run in ("run", "unbroken")
    )
    for part in ("model", "optimizer", "scaler", "probe"):
        torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)


def test_a_terminal_gets_a_progress_bar_and_a_debugger():
    brake = Brake("""
def update(s, lr):
    while s.step == 7 and os.path.exists(BRAKE):
        time.sleep(0.1)
    _update(s, lr), s.step == 8 and breakpoint()
Learner.update = update""")
    words = command("submit", *EXACT, *LOCAL, "cluster.tasks_per_node=1")
    terminal = pexpect.spawn(
        "env",
        [f"PYTHONPATH={brake.env['PYTHONPATH']}", "TERM=xterm", *words],
        timeout=120,
        encoding="utf-8",
    )
    terminal.expect(r"running .*\u2501.* [1-7]/10.* loss \d")
    brake.release()
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p s.step * 1111")
    terminal.expect_exact("8888")
    terminal.sendline("continue")
    terminal.expect_exact("Completed")


def test_a_loss_that_is_not_finite_fails_at_once_and_is_not_saved():
    words = [*EXACT, *LOCAL, "optim.lr=1e300", "checkpoint.every_steps=1", "checkpoint.keep=9"]
    output = hpc("submit", *words, "cluster.tasks_per_node=1", expect=1)
    assert "lower optim.lr" in output
    assert status("run")["restarts"] == 0
    saved = list(Path("run/checkpoints").iterdir())
    assert saved
    for file in saved:
        assert all(tensor.isfinite().all() for tensor in torch.load(file)["model"].values())


def test_changed_settings_are_refused_unless_forced(exact_run):
    shutil.copytree(exact_run, "run")
    output = hpc("submit", "run", "train.steps=12", "log.every_steps=2", expect=2)
    assert "train.steps was 10 and is now 12" in output
    assert "every_steps" not in output
    hpc("submit", "run", "train.steps=12", "--force")
    assert losses("run")[:10] == losses(exact_run)
    assert [line["step"] for line in metrics("run")] == list(range(1, 13))


def test_the_torchvision_backend_trains_with_no_other_compiled_package(exact_run):
    absent = ["nvidia.dali", "safetensors", "tensorboard", "matplotlib.figure"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    bare = ["data.backend=torchvision", "log.trackers=[]", "train.steps=1"]
    forked.hpc("train", *EXACT, *LOCAL, *bare, prelude=hide)
    assert losses("run") == pytest.approx(losses(exact_run)[:1], abs=0.02)
