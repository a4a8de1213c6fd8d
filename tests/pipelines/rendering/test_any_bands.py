"""Views of images that are no 8-bit photos, and the changes that follow every backend."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from hpc.errors import InputError
from pipelines.config import DataConfig, ViewGroup, ViewsConfig
from pipelines.loader import Loader
from pipelines.plan import Plan
from pipelines.reading import measuring
from pipelines.reading.sources import open_source
from pipelines.rendering.backends import choose_backend
from tests.driver import photo
from tests.pipelines.test_loader import BACKENDS, DEVICES, batches, loader

PLAN = Plan(seed=3, images=12, batch_size=12)


def deep_loader(images, data=None, **settings):
    np.save("set.npy", images)
    source = open_source(Path("set.npy").absolute(), "train", (data or DataConfig()).choices)
    config = ViewsConfig(**settings)
    config = replace(config, pixels=measuring.measure(source, data or DataConfig(), config))
    cpu = torch.device("cpu")
    return Loader(source=source, config=config, backend="opencv", device=cpu, threads=2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bands", [1, 3, 130])
def test_opencv_renders_any_bands_as_torch_does(bands, device):
    images = np.random.default_rng(0).integers(-900, 4000, (12, 50, 40, bands), np.int16)
    groups = {"small": ViewGroup(count=1, size=10, solarize_probability=1.0)}
    ours = deep_loader(images, DataConfig(channel_axis="last"), size=44, groups=groups)
    ours = replace(ours, destination=torch.device(device))
    (found,), (expected,) = (
        each.training(PLAN, [0], 0, 1) for each in (ours, replace(ours, backend="torchvision"))
    )
    assert found.views.shape == (24, bands, 44, 44)
    torch.testing.assert_close(found.views, expected.views, rtol=0, atol=2e-4)
    torch.testing.assert_close(found.groups, expected.groups, rtol=0, atol=2e-4)
    assert choose_backend("auto", torch.device("cuda"), ours.config.pixels) == "opencv"
    with pytest.raises(InputError, match="only 8-bit photos"):
        choose_backend("dali", None, ours.config.pixels)


def test_photos_in_16_bits_get_the_views_of_photos():
    images = np.stack([np.asarray(photo(seed, 40, 50)) // 3 + 60 for seed in range(12)])
    settings = {"size": 24, "color_strength": 0.3, "mean": (0.5,), "std": (1 / 255,)}
    (eight,) = deep_loader(images, **settings).training(PLAN, [0], 0, 1)
    deep = deep_loader(images.astype("u2") * 257, DataConfig(range=(0, 65535)), **settings)
    (sixteen,) = deep.training(PLAN, [0], 0, 1)
    assert (eight.views - sixteen.views).abs().mean() < 0.5


def test_bands_are_picked_and_each_has_its_own_range():
    images = np.broadcast_to(np.array([10, 20, 30, 40], "f4")[:, None, None], (12, 4, 8, 8))
    data = DataConfig(channels=(3, 0, 1), range=((0, 80), (0, 40), (0, 10)))
    (batch,) = deep_loader(images, data, size=8, mean=(0,), std=(1,)).centered(np.arange(12), 12)
    np.testing.assert_allclose(batch.views.mean((0, 2, 3)), [0.5, 0.25, 1])
    with pytest.raises(InputError, match=r"data\.channels has 4, but the images have 4 bands"):
        deep_loader(images, DataConfig(channels=(4,)))
    with pytest.raises(InputError, match=r"views\.mean has 3 values"):
        deep_loader(images, mean=(0, 0, 0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_flips_turns_and_a_users_transform_follow_every_backend(backend, device):
    (plain,) = batches(loader("demo", backend, device, size=12), [0], batch_size=64)
    changes = {"size": 12, "vertical_flip_probability": 0.5, "quarter_turns": True}
    changed = loader("demo", backend, device, transform="mine:shift", **changes)
    changed = replace(changed, transform=lambda views, u: views + u[:, 0, None, None, None])
    (whole,) = batches(changed, [0], batch_size=64)
    assert torch.equal(batches(changed, [0], 1, 2, batch_size=64)[0], whole[64:])

    plan = Plan(seed=3, images=5000, batch_size=64)
    drawn = plan.last_uniforms(0, plan.batch(0), 2, 3).reshape(-1, 3)
    for before, after, (flip, turn, shift) in zip(plain, whole, drawn, strict=True):
        expected = (before.flip(1) if flip < 0.5 else before).rot90(int(4 * turn), (1, 2))
        torch.testing.assert_close(after, expected + shift)
    with pytest.raises(InputError, match="must return a tensor of the shape"):
        batches(replace(changed, transform=lambda views, _: views[:, :1]), [0])
