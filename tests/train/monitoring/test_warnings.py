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
