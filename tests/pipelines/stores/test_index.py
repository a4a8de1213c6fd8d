from pathlib import Path

import pytest

from hpc.errors import InputError
from pipelines import formats
from pipelines.reading.sources import open_source
from pipelines.stores import index
from tests.pipelines.formats.test_formats import listed, touch


def test_the_index_is_made_once_and_again_only_when_a_folder_changes(monkeypatch):
    listings, entries = [], formats.entries
    monkeypatch.setattr(formats, "entries", lambda *given: listings.append(1) or entries(*given))
    touch("data/a/deep/1.jpg")
    before = sorted(Path("data").rglob("*"))
    assert (len(listed("data")), len(listed("data")), len(listings)) == (1, 1, 1)
    assert sorted(Path("data").rglob("*")) == before  # It may be read-only.
    touch("data/a/deep/2.jpg")
    assert (len(listed("data")), len(listed("data")), len(listings)) == (2, 2, 2)


def test_a_cache_that_cannot_be_written_is_said_and_done_without(monkeypatch, warnings_logged):
    touch("data/1.jpg", "not-a-folder")
    monkeypatch.setenv("SIMCLR_HPC_CACHE", "not-a-folder/cache")
    assert len(listed("data")) == 1
    assert "can't be cached" in warnings_logged[0]


def test_a_damaged_index_is_named():
    touch("data/1.jpg")
    open_source(Path("data").absolute(), "train").index.copy_to(Path("kept"))
    assert index.Index.read(Path("kept")).name(0) == "1.jpg"
    Path("kept").write_bytes(Path("kept").read_bytes()[:-20])
    with pytest.raises(InputError, match="kept is damaged"):
        index.Index.read(Path("kept"))
