"""A token reaches the job, and nobody else."""

import os
import stat
from pathlib import Path

import pytest

from hpc import cli
from hpc.settings import recipe
from hpc.state import lifecycle
from hpc.storage.runfolder import RunFolder
from pipelines.reading import staging
from pipelines.reading.sources import open_source
from tests.driver import photo_folder
from train import trackers

SECRETS = [
    "cluster.setup=[module load cuda, export KEY=hunter2]",
    "cluster.sbatch.export=ALL,KEY=hunter2",
    "cluster.srun.export=ALL,KEY=hunter2",
    "container.env.ANY=hunter2",
    "container.image=docker://me:hunter2@registry/image",
    "nccl.env.AWS_KEY=hunter2",
]


@pytest.fixture(autouse=True)
def _usual_umask(monkeypatch):
    monkeypatch.setattr(lifecycle.snapshot, "take", lambda *_: None)
    before = os.umask(0o022)
    yield
    os.umask(before)


def stored(name, *overrides):
    (folder := RunFolder(Path("sweep", name).absolute())).logs.mkdir(parents=True)
    settings = recipe.load("simclr.yaml", overrides).in_folder(folder.path)
    lifecycle.prepare_folder(settings, folder, force=False)
    return settings


def modes_of_files_with(word):
    found = (file for file in Path().rglob("*") if file.is_file() and word in file.read_bytes())
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in found}


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_only_in_a_file_that_its_owner_alone_can_read(secret):
    settings = stored("run", secret)
    assert modes_of_files_with(b"hunter2") == {"private.yaml": 0o600}
    assert recipe.load("sweep/run") == settings
    assert "hunter2" not in str(recipe.resolved_overrides(settings, [secret]))


def test_a_run_with_only_modules_to_load_can_be_copied_by_a_colleague():
    stored("run", "cluster.setup=module load apptainer/1.4", "nccl.env.NCCL_IB_TC=106")
    assert {stat.S_IMODE(file.stat().st_mode) for file in Path().rglob("*.*")} == {0o644}


def test_no_report_has_a_secret_even_of_a_run_that_stored_it_openly():
    for name in ("a", "b"):
        settings = stored(name, *SECRETS, f"run.command=[program, --token=hunter2-{name}]")
        folder = RunFolder(settings.run.dir)
        folder.private.unlink()
        folder.config.write_text(recipe.dump(settings))
        folder.update_status(state="failed", reason="failed at: export KEY=hunter2")
    for path in ("sweep", "sweep/a"):
        assert cli.main(["report", path, "data.path=gone"]) == 0
        assert "hunter2" not in Path(path, "report.html").read_text()
    assert "<td>#2</td>" in Path("sweep/report.html").read_text()


def test_a_staged_copy_is_closed_to_the_nodes_other_users():
    source = open_source(photo_folder("photos", 2).absolute(), "train")
    copy = Path(staging.staged(source, Path("stage").absolute()).path)
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600


def test_no_tracker_gets_a_report_of_an_earlier_release():
    folder = RunFolder(stored("run").run.dir)
    folder.report.write_text("<!doctype html><pre>setup: [export KEY=hunter2]</pre>")
    (scratch := Path("scratch")).mkdir()
    assert trackers.results_of(folder, scratch) == []
    folder.report.unlink()
    cli.main(["report", "sweep/run", "data.path=gone"])
    assert trackers.results_of(folder, scratch) == [folder.report]
