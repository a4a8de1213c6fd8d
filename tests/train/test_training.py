"""Real training, in real processes."""

import json
import math
import shutil
import socket
import sys
from pathlib import Path

import pexpect
import pytest
import torch

from hpc import recipe
from tests.driver import (
    EXACT,
    Brake,
    assert_same_losses,
    command,
    hpc,
    losses,
    metrics,
    photo_folder,
    run,
    status,
)
from train.models import Model

pytestmark = pytest.mark.slow
LOCAL = ["cluster.launcher=local", "train.device=cpu", "run.dir=run"]


def test_the_main_job_learns():
    Path("train.py").write_text("raise SystemExit('the wrong one')")
    output = run([sys.executable, "-m", "hpc.submit", "simclr.yaml", *LOCAL])
    before, after = (line for line in metrics("run") if "linear_top1" in line)
    assert (before["step"], after["step"]) == (0, len(losses("run")))
    assert after["linear_top1"] >= before["linear_top1"] + 0.06
    assert after["knn_top1"] >= before["knn_top1"] + 0.06
    for scores in (before, after):
        assert f"linear {scores['linear_top1']:.1%}" in output
    assert json.loads(Path("run/eval.json").read_text()) == {"format_version": 1, **after}

    found = status("run")
    assert (found["state"], found["step"], after["images"]) == ("completed", after["step"], 1000)
    assert [(rank["rank"], rank["device"]) for rank in found["ranks"]] == [(0, "cpu"), (1, "cpu")]
    assert "complete already" in hpc("submit", "run")


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_number_of_ranks_logs_the_same_losses(exact_run, ranks):
    hpc("submit", *EXACT, *LOCAL, f"cluster.tasks_per_node={ranks}")
    assert_same_losses("run", exact_run)
    assert {line["world_size"] for line in metrics("run")} == {ranks}


def nt_xent_written_out(z, temperature):
    def term(i, j):
        return torch.exp(z[i] @ z[j] / (z[i].norm() * z[j].norm()) / temperature)

    def anchor(i, positive):
        return -torch.log(term(i, positive) / sum(term(i, k) for k in range(len(z)) if k != i))

    return sum(anchor(i, i + 1) + anchor(i + 1, i) for i in range(0, len(z), 2)) / len(z)


def test_four_ranks_give_the_loss_and_gradients_of_one_process_on_the_whole_batch():
    overrides = ["train.batch_size=7", "train.precision=fp64", "train.device=cpu"]
    images = torch.randn(7, 2, 3, 28, 28, generator=torch.Generator().manual_seed(1)).double()
    torch.save(images, "images.pt")
    script = Path(__file__).with_name("gradients.py")
    run(["torchrun", "--standalone", "--nproc-per-node=4", script, *overrides])

    torch.manual_seed(0)
    model = Model(recipe.load("simclr.yaml").model).double()
    loss = nt_xent_written_out(model(images.flatten(0, 1)), temperature=0.2)
    loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    results = [torch.load(f"rank-{rank}.pt") for rank in range(4)]
    torch.testing.assert_close(sum(part for part, _, _ in results), loss, rtol=0, atol=1e-12)
    for _, gradients, state in results:
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-11)
        torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_any_launcher_that_sets_the_standard_variables_works(start, exact_run, scheme):
    with socket.create_server(("127.0.0.1", 0)) as free:
        urls = {
            "tcp": f"tcp://127.0.0.1:{free.getsockname()[1]}",
            "file": Path.cwd().as_uri() + "/meet",
        }
    words = command("train", *EXACT, "train.device=cpu", "--rendezvous", urls[scheme])
    ranks = [start(words, {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]
    for rank in ranks:
        assert rank.wait(120) == 0, rank.stdout.read()
    (folder,) = Path("runs").iterdir()
    assert_same_losses(folder, exact_run)
    assert status(folder)["state"] == "completed"
    assert not Path("meet").exists()


def test_a_resnet_trains_on_a_folder_of_photos_and_is_scored_alike_on_any_ranks():
    photo_folder("my photos", 23, ["ant", "bee"])
    photo_folder("val", 2, ["ant", "bee"])
    settings = ["data.path=my photos", "model.backbone=resnet18", "optim.name=lars"]
    settings += ["train.batch_size=7", "train.steps=2", "train.precision=bf16", "views.size=16"]
    output = hpc("submit", "simclr.yaml", *LOCAL, *settings, "views.blur_probability=0.5")
    assert "Skipping evaluation" in output
    assert all(map(math.isfinite, losses("run")))

    scoring = ["evaluate", "run", "data.val_path=val", "train.precision=fp64", "--out"]
    hpc(*scoring, "one.json")
    run(["torchrun", "--standalone", "--nproc-per-node=3", "-m", "hpc", *scoring, "three.json"])
    one, three = (json.loads(Path(name).read_text()) for name in ("one.json", "three.json"))
    assert one == three
    assert one["images"] == 2
    assert not Path("run/eval.json").exists()


def test_fp16_scales_its_loss_and_keeps_the_scale(exact_run):
    hpc(
        "train", *EXACT, *LOCAL, "train.precision=fp16", "train.steps=1", "data.backend=torchvision"
    )
    assert losses("run") == pytest.approx(losses(exact_run)[:1], abs=0.02)
    assert torch.load("run/checkpoints/step-00000001.pt", weights_only=True)["scaler"]["scale"] > 1


def test_a_terminal_gets_a_progress_bar_and_a_debugger():
    brake = Brake("Learner.update = lambda s, lr: (_update(s, lr), s.step == 8 and breakpoint())")
    words = command("submit", *EXACT, *LOCAL, "cluster.tasks_per_node=1")
    terminal = pexpect.spawn(
        "env",
        [f"PYTHONPATH={brake.env['PYTHONPATH']}", "TERM=xterm", *words],
        timeout=120,
        encoding="utf-8",
    )
    terminal.expect(r"running .*\u2501.* [67]/10.* loss \d")
    terminal.expect_exact("(Pdb)")
    brake.release()
    terminal.sendline("p s.step * 1111")
    terminal.expect_exact("8888")
    terminal.sendline("continue")
    terminal.expect_exact("Completed")


def test_a_loss_that_is_not_finite_fails_at_once_and_is_not_saved():
    words = [*EXACT, *LOCAL, "optim.lr=1e300", "checkpoint.every_steps=1", "checkpoint.keep=9"]
    output = hpc("submit", *words, "cluster.tasks_per_node=1", expect=1)
    assert "Lower optim.lr" in output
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


def test_changed_images_are_refused():
    photo_folder("photos", 8)
    words = ["train", *EXACT, *LOCAL, "data.path=photos", "train.batch_size=4"]
    hpc(*words)
    photo_folder("photos", 9)
    assert "data.path's list of images was 8 files" in hpc(*words, expect=2)


@pytest.mark.gpu
def test_gpus_log_the_losses_of_the_cpu():
    words = [*EXACT, "cluster.launcher=local", "data.backend=torchvision"]
    hpc("submit", *words, "train.device=cpu", "run.dir=cpu")
    hpc("submit", *words, "train.device=cuda", "run.dir=gpu")
    assert_same_losses("gpu", "cpu")
    assert status("gpu")["ranks"][0]["device"] == "cuda:0"


@pytest.mark.gpu
def test_a_gpu_learns_in_mixed_precision():
    hpc(
        "submit", "simclr.yaml", "cluster.launcher=local", "data.backend=torchvision", "run.dir=run"
    )
    before, after = (line["linear_top1"] for line in metrics("run") if "linear_top1" in line)
    assert after >= before + 0.06
