"""Downloads, shards, staging, and storage that fails."""

import errno
import functools
import http.server
import io
import json
import os
import shutil
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hpc.errors import InputError, Problem
from hpc.storage import cache, single_writer
from pipelines.datasets import published
from pipelines.plan import BLOCK_SIZE, Plan
from pipelines.reading import packing, staging, storage
from pipelines.reading.images import BadImage
from pipelines.reading.reader import Reader
from pipelines.reading.sources import open_source
from tests import forked
from tests.driver import hpc, losses, photo_folder
from tests.pipelines.test_loader import loader

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def mirror(monkeypatch):
    """Serves the folder "served", slowly, and yields the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)
            time.sleep(0.3)

    Path("served").mkdir()
    handler = functools.partial(Handler, directory=Path("served").absolute())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("SIMCLR_HPC_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("SIMCLR_HPC_CACHE", str(Path("cache").absolute()))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        server.shutdown()


def test_four_ranks_that_start_at_once_fetch_a_set_once(mirror):
    if not FASHION.exists() and not os.environ.get("CI"):
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    Path("served/fashion-mnist").symlink_to(FASHION)
    words = ["data.path=fashion-mnist", "train.steps=1", "eval.enabled=false", "log.report=false"]
    output = forked.hpc("train", "simclr.yaml", "train.device=cpu", "run.dir=run", *words, ranks=4)
    assert "60,000 images" in output
    assert sorted(mirror) == sorted(f"/fashion-mnist/{file.name}" for file in FASHION.iterdir())
    assert len(list(Path("cache/datasets/fashion-mnist").iterdir())) == 4
    assert len(losses("run")) == 1


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror):
    shutil.copytree(published.DEMO_FOLDER, "served/mnist")
    with pytest.raises(InputError, match="wrong checksum"):
        published.fetch("mnist")
    assert list(Path("cache/datasets/mnist").iterdir()) == []


def test_without_internet_submit_says_what_to_fetch_and_where_to_put_it(mirror, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("SIMCLR_HPC_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        output = hpc("submit", "simclr-cifar10.yaml", "cluster.launcher=local", expect=2)
    assert "cifar-10-python.tar.gz could not be fetched" in output
    assert f"save it as {Path.cwd()}/cache/datasets/cifar10/cifar-10-python.tar.gz" in output
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "holder", ["another-host 1 0 0", f"{socket.gethostname()} 999999999 0 0", ""]
)
def test_the_work_of_a_dead_maker_is_taken_over(monkeypatch, holder):
    monkeypatch.setattr(single_writer, "ABANDONED_S", 0.3)
    Path(".thing.claim").write_text(holder)
    Path(".thing.ab12.partial").touch()
    assert single_writer.find_or_make(Path("thing"), lambda: None, lambda: "made") == "made"
    assert list(Path().iterdir()) == []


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


def test_packing_again_after_relabelling_is_refused():
    first, second = sorted(photo_folder("photos", 2).iterdir())
    Path("list.csv").write_text(f"{first},ant\n{second},bee\n")
    hpc("pack", "list.csv", "shards")
    Path("list.csv").write_text(f"{first},bee\n{second},ant\n")
    assert "was packed with another source" in hpc("pack", "list.csv", "shards", expect=2)


def test_packed_shards_are_shuffled_and_read_by_the_webdataset_library():
    webdataset = pytest.importorskip("webdataset")
    files = sorted(photo_folder("my photos", 12, ["ant", "bee"]).rglob("*.jpg"))
    files.pop().write_text("not an image")
    output = hpc("pack", "my photos", "shards", "--shard-size=5")
    assert "011.jpg is bad" in output
    assert "11 images in 3 shards" in output
    samples = webdataset.WebDataset("shards/shard-{000000..000002}.tar", shardshuffle=False)
    theirs = [(sample["jpg"], ["ant", "bee"][int(sample["cls"])]) for sample in samples]
    given = [(file.read_bytes(), file.parent.name) for file in files]
    assert theirs != given
    assert sorted(theirs) == sorted(given)

    hpc("pack", "shards", "small", "--max-side=64")
    decoded = webdataset.WebDataset("small/shard-000000.tar", shardshuffle=False)
    assert [max(Image.open(io.BytesIO(sample["jpg"])).size) for sample in decoded] == [64] * 11
    assert "packed with another max_side" in hpc("pack", "shards", "small", expect=2)


def test_an_interrupted_pack_is_not_trained_on_and_goes_on_to_the_same_shards(monkeypatch):
    source, layout = (
        open_source(photo_folder("photos", 12).absolute(), "train"),
        packing.Options(4, None, 0),
    )
    packing.pack(source, Path("whole"), layout)
    fetched, fetch = [], source.fetch

    def interrupted(indices):
        fetched.append(indices)
        if len(fetched) >= 7:
            raise KeyboardInterrupt
        return fetch(indices)

    monkeypatch.setattr(source, "fetch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        packing.pack(source, Path("parts"), layout, workers=1)
    with pytest.raises(InputError, match="only partly packed"):
        open_source(Path("parts").absolute(), "train")
    fetched.clear()
    monkeypatch.setattr(source, "fetch", lambda indices: fetched.append(1) or fetch(indices))
    packing.pack(source, Path("parts"), layout)
    assert len(fetched) == 8
    whole, parts = ({f.name: f.read_bytes() for f in Path(d).iterdir()} for d in ("whole", "parts"))
    assert whole == parts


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
    assert isinstance(reader.now([1])[0], BadImage)
    file.write_bytes(whole)
    assert reader.now([1])[0][1:] == Image.open(file).size[::-1]


def test_too_little_room_is_found_before_any_copying(monkeypatch):
    origin = open_source(photo_folder("photos", 4).absolute(), "train")
    monkeypatch.setattr(staging, "SPARE_BYTES", 2 * shutil.disk_usage(".").free)
    monkeypatch.setattr(origin, "fetch", lambda indices: pytest.fail("it began to copy"))
    with pytest.raises(InputError, match="GB free, and the images need"):
        staging.Staged(origin, Path("local"))
    assert list(Path("local").iterdir()) == []


def test_scan_counts_and_names_every_bad_file():
    files = sorted(photo_folder("photos", 9, ["ant", "bee"]).rglob("*.jpg"))
    files[0].write_bytes(b"")
    files[1].write_bytes(files[1].read_bytes()[:900])
    Image.new("RGB", (5, 3)).save("photos/loose.png")
    found = json.loads(hpc("scan", "photos", "--json"))
    assert (found["images"], found["classes"], found["unlabelled"]) == (10, {"ant": 5, "bee": 4}, 1)
    assert [each["file"] for each in found["bad"]] == [str(file.absolute()) for file in files[:2]]
    areas = [np.prod(Image.open(file).size) for file in files[2:]]
    assert (found["sizes"]["smallest"], np.prod(found["sizes"]["largest"])) == ([5, 3], max(areas))
    assert "000.jpg: it is empty" in hpc("scan", "photos")
