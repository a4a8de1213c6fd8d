"""Shards, staging, and storage that fails."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from hpc.errors import InputError, Problem
from hpc.storage import cache
from pipelines.decoding.images import BadImage
from pipelines.plan import BLOCK_SIZE, Plan
from pipelines.reading import packing, staging
from pipelines.reading.reader import Reader
from pipelines.reading.sources import open_source
from pipelines.stores import storage
from tests.driver import photo_folder
from tests.pipelines.test_loader import loader


def test_a_passing_error_is_retried_and_a_lasting_one_is_the_machines(monkeypatch):
    source, pread = open_source(photo_folder("photos", 2).absolute(), "train"), os.pread
    failures = [OSError(errno.EIO, "Input/output error"), OSError(errno.ESTALE, "Stale")]

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return pread(*arguments)

    monkeypatch.setattr(storage, "RETRY_AFTER_S", (0, 0))
    monkeypatch.setattr(os, "pread", flaky)
    assert source.fetch([0]) == [Path("photos/000.jpg").read_bytes()]
    failures += [OSError(errno.EIO, "Input/output error")] * 3
    with pytest.raises(Problem, match=r"the storage failed: .*000\.jpg"):
        source.fetch([0])


def test_a_mount_that_has_gone_makes_no_file_bad(monkeypatch):
    from hpc import errors
    from hpc.state import diagnosis

    monkeypatch.setattr(storage, "RETRY_AFTER_S", ())
    photo_folder("photos/near", 2)
    Path("photos/far").symlink_to(photo_folder("elsewhere", 2).absolute())
    source = open_source(Path("photos").absolute(), "train")
    Path("photos/near/000.jpg").unlink()
    assert isinstance(source.fetch([2])[0], BadImage)
    shutil.rmtree("elsewhere")
    with pytest.raises(Problem, match="the storage failed"):
        source.fetch([0])
    shutil.rmtree("photos")
    with pytest.raises(Problem) as told:
        source.fetch([3])
    assert diagnosis.diagnose(errors.error_text(told.value), 1).kind == "shared"


def test_one_of_two_mounts_going_makes_no_file_bad(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_AFTER_S", ())
    files = [file for mount in "ab" for file in sorted(photo_folder(f"{mount}/set", 2).iterdir())]
    Path("list.txt").write_text("\n".join(map(str, files)))
    source = open_source(Path("list.txt").absolute(), "train")
    shutil.rmtree("b/set")
    with pytest.raises(Problem, match="the storage failed"):
        source.fetch([3])


def test_an_index_that_is_replaced_keeps_a_name_for_those_who_have_it_mapped():
    def inodes():
        return {file.stat().st_ino for file in (cache.folder() / "indexes").glob("*")}

    before, folder = inodes(), photo_folder("photos", 2).absolute()
    open_source(folder, "train")
    (mapped,) = inodes() - before
    assert len(open_source(photo_folder(folder, 3), "train")) == 3
    assert mapped in inodes()


def test_blocks_read_each_block_of_a_shard_in_one_piece_and_give_the_planned_images(monkeypatch):
    packing.pack(open_source("demo", "val"), Path("shards"), packing.Options(320, None, None))
    shards = loader(Path("shards").absolute(), size=8)
    assert shards.piece_size is None  # Finding this out reads a few images, once.
    reads, read_part = [], storage.read_part
    monkeypatch.setattr(storage, "read_part", lambda *at: reads.append(at) or read_part(*at))
    plan = Plan(seed=0, images=1000, batch_size=10, block_size=BLOCK_SIZE)
    halves = [list(shards.training(plan, range(100), rank, 2)) for rank in (0, 1)]
    assert 1000 / BLOCK_SIZE <= len(reads) <= 1000 / BLOCK_SIZE + 2 * plan.batch_size
    whole = next(loader("demo", size=8, split="val").training(plan, [57], 0, 1))
    assert torch.equal(torch.cat([half[57].views for half in halves]), whole.views)


def test_a_staged_copy_is_made_once_and_serves_without_the_original():
    files = sorted(photo_folder("photos", 40).iterdir())
    origin, contents = (
        open_source(Path("photos").absolute(), "train"),
        [f.read_bytes() for f in files],
    )
    files[3].unlink()
    staging.Staged(origin, Path("local/job"))
    for file in files[4:-1]:
        file.unlink()
    found = staging.Staged(origin, Path("local/job")).fetch(range(40))
    assert str(found.pop(3)) == "it is missing"
    assert found == contents[:3] + contents[4:]


def test_a_file_that_is_mended_after_staging_is_good():
    file = photo_folder("photos", 2).absolute() / "001.jpg"
    whole = file.read_bytes()
    file.write_bytes(whole[:900])
    reader = Reader(staging.Staged(open_source(file.parent, "train"), Path("local")))
    assert isinstance(reader.now([1], 0)[0], BadImage)
    file.write_bytes(whole)
    assert reader.now([1], 0)[0][1:] == Image.open(file).size[::-1]


def test_too_little_room_is_found_before_any_copying(monkeypatch):
    origin = open_source(photo_folder("photos", 4).absolute(), "train")
    monkeypatch.setattr(staging, "SPARE_BYTES", 2 * shutil.disk_usage(".").free)
    monkeypatch.setattr(origin, "fetch", lambda indices: pytest.fail("it began to copy"))
    with pytest.raises(InputError, match="GB free, and the images need"):
        staging.Staged(origin, Path("local"))
    assert list(Path("local").iterdir()) == []
