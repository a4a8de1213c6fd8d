from itertools import pairwise

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp, kstest
from torchvision.transforms import RandomResizedCrop

from pipelines.config import ViewsConfig
from pipelines.plan import PLAN_VERSION, Plan, share
from pipelines.rendering import views


@given(
    st.integers(0, 2**63 - 1),
    st.integers(2, 300),
    st.integers(0, 700),
    st.integers(0, 9),
    st.sampled_from([1, 16]),
)
def test_no_image_comes_twice_in_an_epoch(seed, batch_size, more, epoch, block_size):
    plan = Plan(seed=seed, images=batch_size + more, batch_size=batch_size, block_size=block_size)
    first = epoch * plan.steps_per_epoch
    seen = np.concatenate([plan.batch(first + step) for step in range(plan.steps_per_epoch)])
    assert len(set(seen)) == len(seen) > plan.images - batch_size
    assert set(seen) <= set(range(plan.images))


@given(st.integers(0, 500), st.integers(1, 70))
def test_the_shares_are_the_whole_in_order_and_nearly_equal(count, world_size):
    shares = [range(count)[share(count, rank, world_size)] for rank in range(world_size)]
    assert [index for part in shares for index in part] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def splitmix(*keys):
    state, mask = 0, 2**64 - 1
    for key in keys:
        state = ((state ^ key) + 0x9E3779B97F4A7C15) & mask
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & mask
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & mask
        state ^= state >> 31
    return state


def test_plan_version_1_is_this_formula():
    """Checkpoints depend on it. A change needs a new version, with the old one kept."""
    plan = Plan(seed=7, images=50, batch_size=20)
    assert PLAN_VERSION == 1
    assert list(plan.batch(3)) == sorted(range(50), key=lambda i: splitmix(7, 0, 1, i))[20:40]
    drawn = plan.uniforms(3, np.array([11]), views=2, draws=5)
    assert drawn[0, 1, 4] == (splitmix(7, 1, 1, 11, 1, 4) >> 11) / 2**53


def test_blocks_are_this_formula_and_give_batches_as_mixed_as_any():
    plan = Plan(seed=7, images=203, batch_size=5, block_size=16)
    runs = sorted(range(13), key=lambda run: splitmix(7, 0, 1, run))
    members = (range(203)[16 * run :][:16] for run in runs)
    order = [i for run in members for i in sorted(run, key=lambda i: splitmix(7, 2, 1, i))]
    assert list(plan.batch(78)) == [
        order[40 * place + (78 + 9 * place % 16) % 40] for place in range(5)
    ]

    large = Plan(seed=0, images=200_000, batch_size=1000, block_size=16)
    assert kstest(large.batch(17) / 200_000, "uniform").pvalue > 0.01
    assert len(set(large.batch(17) // 16)) > 990


def draw(count, height=300, width=500, **config):
    plan = Plan(seed=0, images=count, batch_size=count)
    uniforms = plan.uniforms(0, np.arange(count), views=2, draws=views.DRAWS_PER_VIEW)
    sizes = np.tile([height, width], (count, 1))
    return uniforms, views.random_views(ViewsConfig(**config), sizes, uniforms)


@given(st.integers(32, 80))
def test_a_rank_begins_about_as_many_blocks_at_every_step(steps):
    plan = Plan(seed=0, images=64 * steps, batch_size=64, block_size=16)
    blocks = [set(plan.batch(step)[:32] // 16) for step in range(17)]
    assert {len(now - before) for before, now in pairwise(blocks)} == {2}


def test_the_numbers_are_uniform_and_unrelated():
    uniforms, _ = draw(5000)
    assert kstest(uniforms.ravel(), "uniform").pvalue > 0.01
    correlation = np.corrcoef(uniforms.reshape(5000, -1).T)
    assert np.abs(correlation - np.eye(len(correlation))).max() < 0.07


def test_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    image = torch.empty(3, 300, 500)
    theirs = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    top, left, bottom, right = draw(1500)[1].box.reshape(-1, 4).T
    for ours, other in zip(
        (top, left, bottom - top, right - left), np.transpose(theirs), strict=True
    ):
        assert ks_2samp(ours, other).pvalue > 0.01


@given(st.integers(1, 3000), st.integers(1, 3000))
def test_a_crop_is_inside_an_image_of_any_shape(height, width):
    center = views.center_views(ViewsConfig(), np.array([[height, width]]))
    for boxes in (draw(20, height, width)[1].box, center.box):
        top, left, bottom, right = boxes.reshape(-1, 4).T
        assert ((top >= 0) & (top < bottom) & (bottom <= height)).all()
        assert ((left >= 0) & (left < right) & (right <= width)).all()


def test_each_augmentation_happens_as_often_as_the_recipe_says():
    _, drawn = draw(5000)
    gray = np.isclose(drawn.color[..., 0, :], drawn.color[..., 1, :], atol=1e-7).all(-1)
    plain = (drawn.color == np.eye(3)).all((-1, -2))
    found = [drawn.flip.mean(), (drawn.blur_window > 1).mean(), gray.mean(), plain.mean()]
    np.testing.assert_allclose(found, [0.5, 0.5, 0.2, 0.2 * 0.8], atol=0.015)
