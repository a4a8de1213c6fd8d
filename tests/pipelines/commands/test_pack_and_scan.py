import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hpc.errors import InputError
from pipelines.pixels import PHOTOS
from pipelines.reading import packing
from pipelines.reading.sources import open_source
from tests.driver import hpc, photo_folder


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
    monkeypatch.setattr(packing, "_kind_of", lambda *_: PHOTOS)  # It would read a sample.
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
