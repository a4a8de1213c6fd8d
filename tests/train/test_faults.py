"""Storage that fails, data that changes and weights that explode, under a real trainer."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hpc.errors import Problem
from hpc.storage.runfolder import RunFolder
from pipelines.plan import Plan
from pipelines.reading import packing, staging
from pipelines.reading.sources import open_source
from pipelines.stores import changes
from tests import forked
from tests.driver import EXACT, STOP_AT_FOUR, altered_code, hpc, losses, photo, photo_folder
from train.evaluation import probes

WORDS = [*EXACT, "train.device=cpu", "train.batch_size=8", "data.path=img", "log.trackers=[]"]
WORDS += ["train.steps=24"]


@pytest.fixture(autouse=True)
def _images():
    photo_folder("img", 48, ["ant", "bee"])


def at_step(step, code):
    """Return a prelude that runs a line on rank 0, once that step is done."""
    return f"""
import glob, threading
from train.learning.learner import Learner
def update(self, lr, update=Learner.update):
    update(self, lr)
    if self.step == {step} and os.environ.get("RANK", "0") == "0":
        {code}
Learner.update = update
"""


def test_a_folder_that_is_away_is_waited_for_and_the_work_so_far_is_saved_if_it_stays_away():
    forked.hpc("train", *WORDS, "run.dir=whole", ranks=2)
    leave = "os.rename('img/bee', 'x')"
    blink = f"{leave}; threading.Timer(2, os.rename, ['x', 'img/bee']).start()"
    assert "is bad" not in forked.hpc(
        "train", *WORDS, "run.dir=a", ranks=2, prelude=at_step(2, blink)
    )

    impatient = "\nfrom pipelines.stores import storage; storage.RETRY_AFTER_S = ()"
    words = ["train", *WORDS, "run.dir=b", "watchdog.storage_s=1"]
    output = forked.hpc(*words, ranks=2, prelude=at_step(2, leave) + impatient, expect=1)
    assert ("the storage failed" in output, "Traceback" in output) == (True, False)
    assert RunFolder(Path("b")).saved_steps() == [len(losses("b"))]
    Path("x").rename("img/bee")
    forked.hpc(*words, ranks=2)
    assert losses("a") == losses("b") == losses("whole")


def test_a_file_that_was_replaced_and_comes_back_keeps_those_steps_from_being_saved():
    forked.hpc("train", *WORDS, "run.dir=whole")
    forked.hpc("train", *WORDS, "run.dir=run", prelude=STOP_AT_FOUR, expect=75)
    Path("img/ant/000.jpg").rename("x")
    settled = "\nfrom pipelines.stores import outages; outages.SETTLING_S = 0"
    back = at_step(23, "os.rename('x', 'img/ant/000.jpg')")
    assert "was away for a while" in forked.hpc("train", "run", prelude=back + settled, expect=1)
    assert "Going on from step 4" in forked.hpc("train", "run")
    assert (losses("run"), Path("run/bad-files.jsonl").read_text()) == (losses("whole"), "")


@pytest.mark.slow
def test_data_that_goes_before_the_first_checkpoint_gets_all_its_restarts():
    impatient = "\npatience.FIRST_PAUSES_S = ()\nfrom pipelines.stores import storage"
    code = at_step(1, "os.rename('img', 'x'); os.kill(os.getpid(), 9)") + impatient
    words = [*WORDS, "cluster={launcher: local, tasks_per_node: 1, max_restarts: 2}", "run.dir=run"]
    output = hpc("submit", *words, "watchdog.storage_s=1", env=altered_code("code", code), expect=1)
    assert "the storage failed" in output
    assert "Gave up after 2 restarts" in output


def test_the_last_save_waits_for_a_full_disk():
    full = """
import errno, time
from train.checkpoints import stored
tries = []
def write(*arguments, write=stored.write, **options):
    tries.append(1)
    if len(tries) < 5:
        raise OSError(errno.ENOSPC, "No space left on device")
    write(*arguments, **options)
stored.write = write
"""
    forked.hpc("train", *WORDS, "run.dir=run", ranks=2, prelude=full)
    assert os.listdir("run/checkpoints") == ["step-00000024.pt"]  # noqa: PTH208


def test_images_that_change_end_a_run_and_keep_it_from_going_on_unless_only_touched():
    forked.hpc("train", *WORDS, "run.dir=run", prelude=STOP_AT_FOUR, expect=75)
    source, stage = open_source(Path("img").absolute(), "train"), Path("stage").absolute()
    staging.staged(source, stage)
    files = sorted(Path("img").glob("*/*"))
    for file in files:
        file.touch()
    forked.hpc("train", "run", prelude=STOP_AT_FOUR.replace("== 4", "== 6"), expect=75)
    for file in files[:5]:
        photo(99, 30, 30).save(file)
    assert "5 sampled images have changed" in hpc("submit", "run", expect=2)
    assert staging.staged(source, stage).fetch([0]) == [files[0].read_bytes()]

    rewrite = at_step(7, f"[shutil.copy('{files[0]}', x) for x in glob.glob('img/bee/*')]")
    rewrite += "import shutil, train.loop; train.loop.COMPARE_IMAGES_EVERY_S = 0"
    said = forked.hpc("train", "run", "--force", prelude=rewrite, expect=1)
    assert "24 sampled images have changed" in said
    assert RunFolder(Path("run")).saved_steps()[-1] == len(losses("run")) < 24


def test_a_loss_that_is_not_finite_leaves_a_checkpoint_and_names_the_image():
    Image.new("RGB", (9, 9), "black").save("img/bee/black.png")
    Path("mine.py").write_text("def blank(x, _): return x / (x.std((2, 3), keepdim=True) > 1e-5)")
    words = ["views.transform=mine:blank", "run.code=mine.py", "views.color_probability=0"]
    words += ["views.crop_area=[1, 1]", "train.batch_size=7", "log.every_steps=10", "run.dir=run"]
    said = forked.hpc("train", *WORDS, *words, ranks=2, expect=1)
    plan = Plan(seed=0, images=49, batch_size=7)
    step = next(step + 1 for step in range(7) if 48 in plan.batch(step))
    assert re.search(rf"Step {step} had these images, .* first: \S+/black.png,", said)
    assert len(Path("run/logs/attempt-001/not-finite.txt").read_text().splitlines()) == 7
    assert RunFolder(Path("run")).saved_steps() == [1]


def test_a_shard_that_is_repacked_to_the_same_size_is_named_and_a_fresh_copy_is_fine(monkeypatch):
    monkeypatch.setattr(changes, "SHARD_CHECK_S", 0)
    for seed in (0, 1):
        loose = open_source(Path("img").absolute(), "train")
        packing.pack(loose, Path(f"shards{seed}"), packing.Options(99, None, seed))
    shard, source = "shards0/shard-000000.tar", open_source(Path("shards0").absolute(), "train")
    before = source.fetch([7])
    Path(shard).write_bytes(Path(shard).read_bytes())
    assert source.fetch([7]) == before
    shutil.copy("shards1/shard-000000.tar", shard)
    with pytest.raises(Problem, match=r"shard-000000\.tar has changed since it was indexed"):
        source.fetch([7])


def test_a_run_that_explodes_keeps_its_last_healthy_checkpoint_and_goes_on_from_there():
    grow = at_step("self.step > 6 and self.step", "self._method.encoder[0].weight.data *= 1e50")
    words = ["train", *WORDS, "checkpoint.every_steps=1", "run.dir=run"]
    assert "the run goes on from step 6" in forked.hpc(*words, prelude=grow, expect=1)
    assert RunFolder(Path("run")).saved_steps() == [6]
    assert "Going on from step 6" in forked.hpc(*words, "optim.lr=0.001", "--force")


def test_a_damaged_step_is_named_and_no_message_advises_deleting_a_checkpoint():
    forked.hpc("train", *WORDS, "train.steps=4", "checkpoint.every_steps=2", "run.dir=run")
    os.truncate("run/checkpoints/step-00000002.pt", 999)
    said = forked.hpc("export", "run", "--step=2", "--out=a.pt", expect=1)
    assert "step-00000002.pt is damaged. The run also has steps [4]" in said
    os.truncate("run/checkpoints/step-00000004.pt", 999)
    assert "Restore one from a backup" in forked.hpc("export", "run", "--out=a.pt", expect=1)


def test_with_many_classes_no_piece_of_a_probe_is_large_and_the_answers_are_the_same(monkeypatch):
    rows = torch.tensor(np.random.default_rng(0).normal(size=(300, 5)))
    bank = probes.Bank(rows, 9000 * (rows[:, :3].argmax(1) + 1), 30_000, torch.device("cpu"))

    def answers():
        return list(probes.knn(bank, rows[:9])), list(probes.linear(bank, rows[:9])[0])

    whole = [torch.cat(pieces) for pieces in answers()]
    monkeypatch.setattr(probes, "MOST_VALUES", 2400)
    for expected, pieces in zip(whole, answers(), strict=True):
        assert [len(piece) for piece in pieces] == [1] * 9
        torch.testing.assert_close(torch.cat(pieces), expected)
    assert torch.equal(whole[1].argmax(1), bank.labels[:9])
