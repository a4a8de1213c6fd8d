"""Comparing and cleaning folders of runs, which are made up here so that it is quick."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

from hpc import cli
from hpc.commands import submit
from hpc.scheduler import slurm
from hpc.settings import recipe
from hpc.state import attempts, lifecycle, ownership, scores
from hpc.state.snapshot import take as take_snapshot
from hpc.storage.runfolder import RunFolder, Status
from tests.driver import ROOT

WHOLE = ROOT / "tests/kept/version-1/run/checkpoints/step-00000004.pt"


@pytest.fixture(autouse=True)
def _no_copies_of_the_code(monkeypatch):
    monkeypatch.setattr(lifecycle.snapshot, "take", lambda *_: None)


def made_up(name, *overrides, linear=None, bank=500, **status):
    (folder := RunFolder(Path("sweep", name).absolute())).logs.mkdir(parents=True)
    settings = recipe.load("simclr.yaml", [*overrides, f"run.dir={folder.path}"])
    lifecycle.prepare_folder(settings, folder, force=False)
    done = {"state": "completed", "step": 9, "attempt": 1, "started_at": time.time(), "gpu_s": 5400}
    folder.write_status(Status(**done | status))
    folder.metrics.write_text('{"step": 1, "loss": 3}\n{"step": 9, "loss": 1.25}\n')
    if linear:
        scores.keep(folder, score(linear, bank), as_newest=True)
    return folder


def score(linear, bank=500, step=9):
    where = {"train": "t", "val": "v", "fingerprint": "f", "view": "9 px"}
    return {
        "step": step,
        "linear_top1": linear,
        "images": 80,
        "bank_images": bank,
        "measured_on": where,
    }


def said(capsys, *words):
    assert cli.main([*words]) == 0
    return capsys.readouterr().out


def test_status_shows_what_differs_and_never_mixes_scores_in_silence(capsys, monkeypatch):
    made_up("slow", "optim.lr=0.001", linear=0.352)
    fast = made_up("fast", "optim.lr=0.01", linear=0.36)
    scores.keep(fast, score(0.399, bank=9000), as_newest=True)
    lines = said(capsys, "status", "sweep", "--sort=score").splitlines()
    assert re.match(r"fast optim.lr=0.01 +completed +9 +1.25 +36.0% .* 1.50 ", lines[1])
    assert lines[3].startswith("2 runs (2 completed): 3.00 GPU hours")
    assert lines[4] == "The scores are on 80 images of v, with a bank of 500 of t, seen as 9 px."
    assert re.findall(r"3\d\.\d%", said(capsys, "status", "sweep/fast")) == ["36.0%", "39.9%"]

    made_up("odd" * 20, "optim.lr=0.1", linear=0.9, bank=7, state="failed", started_at=1e9)
    monkeypatch.setenv("COLUMNS", "80")
    text = said(capsys, "status", "sweep", "--sort=score")
    assert re.findall(r"([\d.]+)% +\((.)\)", text) == [("36.0", "a"), ("35.2", "a"), ("90.0", "b")]
    assert max(map(len, text.splitlines())) <= 80
    for words, rates in (
        (["--sort=optim.lr"], [0.001, 0.01, 0.1]),
        (["--state=failed"], [0.1]),
        (["--since=1d"], [0.001, 0.01]),
        (["--until=2002-01-01"], [0.1]),
    ):
        found = json.loads(said(capsys, "status", "sweep", "--json", *words))
        assert [each["settings"]["optim.lr"] for each in found] == rates


def test_runs_of_other_recipes_are_told_apart_by_their_main_settings(capsys):
    views = "views={size: 9, flip_probability: 0, gray_probability: 0, blur_probability: 1}"
    made_up("one")
    made_up("two", views, "optim={lr: 1, weight_decay: 1}", "train={epochs: 1, batch_size: 2}")
    assert "views.size=9" in said(capsys, "status", "sweep")
    made_up("three", "model.backbone=resnet18")
    assert "three model.backbone=resnet18 and 8 more" in said(capsys, "status", "sweep")


@pytest.mark.parametrize("length", [5000, 100_000])
def test_the_last_loss_is_found_before_a_long_line_of_scores(length, capsys):
    with made_up("run").metrics.open("a") as lines:
        print(json.dumps({"step": 9, "many sets": "x" * length}), file=lines)
    assert json.loads(said(capsys, "status", "sweep", "--json"))[0]["loss"] == 1.25


def test_slurm_is_asked_once_about_all_the_runs_that_are_going(capsys, monkeypatch):
    for number in range(5):
        ownership.hand_over(made_up(str(number), state="pending"), f"7_{number}")
    asked, answer = [], "".join(f"7_{number}|PENDING|Priority|(null)\n" for number in range(5))
    monkeypatch.setattr(slurm, "call", lambda *words: asked.append(words) or answer)
    assert said(capsys, "status", "sweep").count("waiting in the queue (Priority)") == 5
    assert len(asked) == 1


def test_gpu_time_adds_up_over_attempts_without_the_time_in_the_queue(monkeypatch):
    folder = made_up("run", state="pending", gpu_s=0)
    for began, gpus in ((1000, 8), (50_000, 2)):
        monkeypatch.setattr(time, "time", lambda: began)  # noqa: B023
        attempts.begin_attempt(folder, launch="a", master=None, job_id=None, gpus=gpus)
        monkeypatch.setattr(time, "time", lambda: began + 100)  # noqa: B023
        folder.update_status(step=5)  # The node then dies, and records nothing more.
    assert folder.status().gpu_s == 1000


def test_the_report_gives_the_mean_and_spread_over_seeds_and_loads_nothing():
    for rate, values in (("0.1", (0.5, 0.6)), ("0.01", (0.7, 0.74))):
        for seed, linear in enumerate(values):
            made_up(f"<b>{rate}-{seed}", f"optim.lr={rate}", f"run.seed={seed}", linear=linear)
    Path("sweep/released.json").write_text(json.dumps(score(0.65, step=0)))
    cli.main(["report", "sweep"])
    page = Path("sweep/report.html").read_text()
    assert re.findall(r"[\d.]+ ± [\d.]+", page) == ["72.0 ± 2.8", "55.0 ± 7.1"]
    assert re.findall(r"<td>([\d.]+)%", page) == ["74.0", "70.0", "65.0", "60.0", "50.0"]
    assert re.findall(r'(?:src|href)="(?!data:)|<b>0\.', page) == []


def test_clean_frees_only_what_is_ours_and_not_needed(capsys):
    stage = Path(f"simclr-hpc-{'a' * 24}-{'b' * 8}").absolute()
    stage.write_bytes(b"copy")
    every = ["checkpoint.keep_every_epochs=2", "train.batch_size=10"]
    done, live = made_up("done", *every), made_up("live", state="running")
    lifecycle.record_learning(done, {"data.path's list of images": "25 files (abc)"})
    ownership.claim(live, ownership.Owner.this_process())
    spare = ["step-00000002.pt", "step-00000005.pt", ".step-00000008.pt.0123abcd.partial"]
    kept = ["step-00000004.pt", "step-00000006.pt", "best.pt", ".mine.partial", "step-00000007.pt"]
    for folder in (done, live):
        folder.checkpoints.mkdir()
        for name in spare + kept:
            shutil.copy(WHOLE, folder.checkpoints / name)
        folder.checkpoint(7).write_bytes(b"damaged")
        folder.attempt(1).path.mkdir()
        (folder.attempt(1).path / "staged.json").write_text(json.dumps([str(stage)]))

    def left(folder):
        return sorted(path.name for path in folder.checkpoints.iterdir())

    assert "Pass --yes" in said(capsys, "clean", "sweep")
    assert left(done) == sorted(spare + kept)
    assert "live is still going" in said(capsys, "clean", "sweep", "--yes")
    assert (left(done), left(live), stage.exists()) == (sorted(kept), sorted(spare + kept), True)
    ownership.release(live)
    said(capsys, "clean", "sweep/done", "--yes")
    assert not stage.exists()


def test_scores_at_other_view_sizes_are_not_ranked_together(capsys):
    older = score(0.3) | {"measured_on": {"train": "t", "val": "v", "fingerprint": "f"}}
    for size in (16, 64):
        scores.keep(made_up(f"at-{100 - size}", f"views.size={size}"), older, as_newest=True)
    text = " ".join(said(capsys, "status", "sweep").split())
    assert sorted(re.findall(r"30.0% \((.)\)", text)) == ["a", "b"]
    assert re.findall(r"seen as (\d+) px", text) == ["64", "16"]


@pytest.mark.parametrize("difference", ["code", "step", "images"])
def test_runs_are_pooled_only_if_nothing_but_their_seed_differs(difference):
    for seed, linear in enumerate((0.5, 0.6, 0.9)):
        other = difference if seed == 2 else None
        Path("mine.py").write_text(f"LOSS = {1 + (other == 'code')}")
        folder = made_up(str(seed), f"run.seed={seed}", "run.code=mine.py")
        take_snapshot(recipe.load(str(folder.path)), folder)
        lifecycle.record_learning(folder, {"data.path's list of images": str(other == "images")})
        scores.keep(folder, score(linear, step=9 * (other != "step")), as_newest=True)
    cli.main(["report", "sweep"])
    assert re.findall(r"[\d.]+ ± [\d.]+", Path("sweep/report.html").read_text()) == ["55.0 ± 7.1"]


@pytest.mark.parametrize(
    ("file", "words", "refused"),
    [
        ("", "train.steps=5", None),
        ("train: {epochs: 3}", "train.steps=5", None),
        ("", "train.epochs=3 train.steps=5", None),
        ("train: {temperature: 0.3}", "train.objective=byol", None),
        ("", "train.temperature=0.3 --sweep=train.objective=byol,simclr", None),
        ("train: {steps: 5}", "train.epochs=3", "train.epochs has no effect, because train.steps"),
        ("views: {max_angle: 90}", "", "views.max_angle has no effect, because views.kind is"),
        ("", "train.objective=byol --sweep=train.temperature=0.1,0.3", "train.temperature has"),
    ],
)
def test_a_key_that_was_set_in_vain_is_refused_unless_the_user_overruled_it(
    file, words, refused, capsys, monkeypatch
):
    monkeypatch.setattr(submit, "_dry_run", lambda *_, **__: 0)
    Path("mine.yaml").write_text(f"extends: simclr.yaml\n{file}")
    assert cli.main(["submit", "mine.yaml", *words.split(), "--dry-run"]) == 2 * bool(refused)
    assert (refused or "") in capsys.readouterr().err
