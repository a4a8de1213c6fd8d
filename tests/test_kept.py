"""What releases have stored must open in every later one. Never remake the files in kept/.

`run` was stopped at step 4 of 12. Only its copy of the code and its list of packages are left out.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipelines.datasets.index import Index
from pipelines.reading import images
from pipelines.reading.sources import open_source
from tests import forked
from tests.driver import ROOT, hpc, losses, photo, status


def for_each_sample_with(part):
    samples = [found.parent for found in sorted(ROOT.glob(f"tests/kept/*/{part}"))]
    return pytest.mark.parametrize("kept", samples, ids=lambda sample: sample.name)


@for_each_sample_with("run")
@pytest.mark.slow
def test_a_stopped_run_goes_on_as_it_would_have(kept):
    shutil.copytree(kept / "run", "run")
    assert (status("run")["state"], status("run")["step"]) == ("stopped", 4)
    forked.hpc("report", "run")
    output = hpc("submit", "run")
    assert "Going on from step 4" in output
    assert re.search(r"views by \w+", (kept / "run/logs/job.log").read_text())[0] in output
    unbroken = map(json.loads, (kept / "unbroken-metrics.jsonl").read_text().splitlines())
    # Another CPU may round a pixel the other way.
    assert losses("run") == pytest.approx([n["loss"] for n in unbroken if "loss" in n], abs=1e-3)


@for_each_sample_with("shards")
def test_shards_and_their_index_open(kept):
    source, index = open_source(kept / "shards", "train"), Index.read(kept / "shards.index")
    assert [source.classes[label] for label in source.labels] == ["ant", "ant", "bee"]
    assert (index.classes, list(index.labels)) == (["ant", "bee"], [0, 0, 1])
    for number, seed in enumerate((0, 2, 1)):
        content = Path(kept, "shards", index.shards[index.shard[number]][0]).read_bytes()
        by_index = images.decode(content[index.offset[number] :][: index.size[number]])
        assert by_index == images.picture(source.read(number))
        np.testing.assert_allclose(by_index, photo(seed, 8, 9 + seed), atol=2)
