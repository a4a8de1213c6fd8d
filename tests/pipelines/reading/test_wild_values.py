"""Whatever one sample holds, the model gets bounded values, and the other samples are unharmed."""

from pathlib import Path

import numpy as np
import pytest

from hpc.errors import InputError
from hpc.settings import recipe
from pipelines.config import DataConfig, ViewsConfig
from pipelines.decoding import conversion
from pipelines.decoding.images import BadImage
from pipelines.reading import measuring
from pipelines.reading.sources import open_source
from train.data import targets

WILD = [1e20, -9999, 1e10]


def measured(images, views=None, **data):
    np.savez("set.npz", images=images)
    source = open_source(Path("set.npz").absolute(), "train")
    return source, measuring.measure(source, DataConfig(**data), views or ViewsConfig())


def seen(source, pixels, index):
    return conversion.normalized(conversion.scaled(source.read(index, pixels).data, pixels), pixels)


def noise(*shape):
    return np.random.default_rng(0).random((100, *shape), np.float32)


@pytest.mark.parametrize("value", WILD)
@pytest.mark.parametrize("bands", [1, 4])
@pytest.mark.parametrize("rows", [1, 24], ids=["a row of pixels", "the whole image"])
def test_one_wild_image_is_clipped_or_bad_and_does_not_set_the_scale(value, bands, rows):
    images = noise(24, 24, bands)
    expected = seen(*measured(images), 0)
    images[7, :rows] = value
    source, pixels = measured(images)
    np.testing.assert_allclose(seen(source, pixels, 0), expected, atol=0.02)
    if rows == 24:
        with pytest.raises(BadImage, match="far beyond"):
            source.read(7, pixels)
    else:  # Uniform values have a deviation of 0.289, and the limits lie 10.5 from their mean.
        assert np.abs(seen(source, pixels, 7)).max() == pytest.approx(10.5 / 0.289, rel=0.02)


@pytest.mark.parametrize("value", WILD)
def test_an_image_on_its_own_range_is_bounded_too(value):
    images = noise(64, 64, 2)
    images[7, 0, 0] = value
    assert np.abs(seen(*measured(images, range="each"), 7)).max() < 40


def test_a_long_tail_reaches_the_model_as_it_is():
    images = np.random.default_rng(0).lognormal(size=(100, 24, 24, 2)).astype(np.float32)
    source, pixels = measured(images)
    assert images.max() > 2 * pixels.range[0][1]
    assert all((source.read(at, pixels).data == images[at]).all() for at in range(100))


@pytest.mark.parametrize("value", WILD)
def test_a_row_is_passed_on_whole_or_is_bad(value):
    rows = noise(3, 5) * np.float32([[1], [1e5], [0]])
    rows[7, 0, 0], rows[8, 2, 0] = value, 3
    source, pixels = measured(rows, ViewsConfig(kind="none"))
    np.testing.assert_array_equal(seen(source, pixels, 8), rows[8])
    with pytest.raises(BadImage, match="far beyond"):
        source.read(7, pixels)


def test_a_wild_target_is_named():
    labels = 200 * noise()
    labels[7] = -9999
    np.savez("set.npz", images=noise(8, 8), labels=labels)
    settings = recipe.load("simclr.yaml", ["train.objective=supervised"])
    with pytest.raises(InputError, match="/7 has the label -9999"):
        targets.measure(open_source(Path("set.npz").absolute(), "train"), settings)


@pytest.mark.parametrize("scale", [{}, {"range": "each"}], ids=["auto", "each"])
def test_the_few_bright_spots_of_sparse_images_are_not_clipped(scale):
    images = 100 + 6 * noise(80, 80)
    images[:, 5, 5] = np.linspace(1000, 8000, 100)
    source, pixels = measured(images, **scale)
    spots = [seen(source, pixels, at).max() for at in range(100)]
    assert np.corrcoef(spots, images[:, 5, 5])[0, 1] > 0.9999


@pytest.mark.parametrize("value", WILD)
def test_a_fill_value_in_many_images_counts_as_no_data(value):
    images = noise(16, 16, 2)
    expected = seen(*measured(images), 1)
    images[::20, :2] = value
    source, pixels = measured(images)
    np.testing.assert_allclose(seen(source, pixels, 1), expected, atol=0.02)
    np.testing.assert_allclose(seen(source, pixels, 0)[:2], 0, atol=1e-6)
