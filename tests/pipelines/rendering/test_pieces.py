from pathlib import Path

import numpy as np
import pytest
import torch

from pipelines.pixels import PHOTOS
from pipelines.plan import Plan
from pipelines.reading.sources import open_source
from pipelines.rendering import pieces
from pipelines.stores.files import FileSource
from tests.driver import photo, photo_folder
from tests.pipelines.test_loader import BACKENDS, loader, spoil


def test_only_large_images_go_through_in_pieces():
    Path("large").mkdir()
    photo(0, 40, 60).resize((6000, 4000)).save("large/0.jpg")
    photo(0, 375, 500).save(photo_folder("usual", 9) / "more.jpg")
    sources = [open_source(Path(name).absolute(), "train") for name in ("large", "usual")]
    # Seven images of 72 MB fit in 512 MiB.
    assert [pieces.images_in_a_piece(source, PHOTOS) for source in sources] == [7, None]


@pytest.mark.parametrize("kind", ["crops", "foveated"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_pieces_give_the_views_and_stand_ins_of_whole_batches(backend, kind, monkeypatch):
    folder = photo_folder("photos", 24).absolute()
    spoil(folder)
    config = {"kind": kind, "fixations": 2, "size": 8} if kind == "foveated" else {"size": 8}
    plan = Plan(seed=0, images=24, batch_size=22)

    def rendered():
        one = loader(folder, backend, **config)
        return [*one.training(plan, range(3), 1, 2), *one.centered(np.arange(24), 11)]

    whole = rendered()
    monkeypatch.setattr(pieces, "images_in_a_piece", lambda *_: 3)
    for ours, theirs in zip(rendered(), whole, strict=True):
        assert torch.equal(ours.views, theirs.views)
        assert (list(ours.indices), ours.bad) == (list(theirs.indices), theirs.bad)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_files_read_ahead_do_not_grow_with_the_batch(backend, monkeypatch):
    folder, read = photo_folder("photos", 100).absolute(), []

    def fetch(self, indices, fetch=FileSource.fetch):
        read.extend(indices)
        return fetch(self, indices)

    monkeypatch.setattr(pieces, "images_in_a_piece", lambda *_: 2)
    monkeypatch.setattr(FileSource, "fetch", fetch)
    plan = Plan(seed=0, images=100, batch_size=100)
    next(loader(folder, backend, size=8).training(plan, range(99), 0, 1))
    assert 100 <= len(read) <= 100 + 2 * 12
