import re
from pathlib import Path

from tests import forked
from tests.driver import EXACT, losses

SMALL_GPU = """
import torch
class net(torch.nn.Linear):
    def __init__(self):
        super().__init__(192, 9)
    def forward(self, views):
        if len(views) > {}:
            raise torch.OutOfMemoryError
        return super().forward(views.flatten(1))
"""
"""A backbone that stands in for a GPU with room for so many views."""

WORDS = ["train", *EXACT, "train.device=cpu", "model.backbone=mine:net", "views.size=8"]
WORDS += ["train.batch_size=40", "run.dir=run"]


def advised(*words):
    output = forked.hpc(*WORDS, *words, expect=1)
    assert "Traceback" not in output
    assert "First try train.recompute=true," in output  # One rank has nothing to shard over.
    return re.search(r"does not fit.*\n.*?(train.chunk_size=\d+|smaller model)", output)[1]


def test_a_batch_that_does_not_fit_trains_once_the_advice_is_followed():
    Path("mine.py").write_text(SMALL_GPU.format(25))
    forked.hpc(*WORDS, advised(advised()))
    assert len(losses("run")) == 10


def test_if_no_chunk_fits_the_advice_is_a_smaller_model():
    Path("mine.py").write_text(SMALL_GPU.format(3))
    assert advised("train.chunk_size=2") == "smaller model"
