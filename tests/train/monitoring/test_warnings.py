import re

import pytest
import torch

from tests import forked
from train.evaluation import health
from train.monitoring import stragglers


def test_collapse_is_told_by_rank_or_by_chance_but_not_at_the_start():
    well = {"step": 500, "contrastive_top1": 0.3, "contrastive_top5": 0.6, "effective_rank": 20}
    assert health.collapse(well, 128, 1000) is None
    assert "rank is 1.1" in health.collapse(well | {"effective_rank": 1.1}, 128, 1000)
    assert "chance" in health.collapse(well | {"contrastive_top5": 0.015}, 128, 1000)
    assert health.collapse(well | {"contrastive_top5": 0.015}, 128, 100_000) is None


def test_only_a_rank_that_stands_out_is_slow():
    assert stragglers.slow_ranks([0.4, 0.45, 0.9, 0.4], step_s=1) == {2}
    assert stragglers.slow_ranks([0.8, 0.9, 0.8, 0.85], step_s=1) == set()


@pytest.mark.usefixtures("alone")
def test_rank_and_spread_are_what_they_are_said_to_be():
    six_directions = 3 * torch.cat([torch.eye(6), -torch.eye(6)])[:, None]
    found = health.signs(six_directions, 0.01 * six_directions, 12)
    assert list(found.values()) == [6, 1, 6, 0.03]
    assert list(health.signs(torch.ones(12, 1, 6), None, 12).values()) == [1, 0]


@pytest.mark.parametrize(
    ("words", "sign", "setting"),
    [
        ("simsiam model.head_norm=false optim.lr=0.02", "projection rank", "model.head_norm"),
        ("lejepa method.sigreg_weight=0", "projection spread", "method.sigreg_weight"),
        (
            "dino method.teacher_temperature=0.5 method.temperature_epochs=0.1",
            "no prototype",
            "method.teacher_temperature",
        ),
    ],
    ids=lambda words: words.split()[0],
)
def test_a_run_that_is_made_to_collapse_warns_once_and_a_healthy_one_never(words, sign, setting):
    name, *harm = words.split()
    short = ["train", name, "train.steps=200", "train.batch_size=32", "train.device=cpu"]
    short += ["views.size=16", "eval.enabled=false", "log={report: false, trackers: []}"]
    output = forked.hpc(*short, *harm)
    assert output.count("may have collapsed") == 1
    assert re.search(f"collapsed: .*{sign}.*\n.*{setting}", output)
    assert "collapsed" not in forked.hpc(*short)
