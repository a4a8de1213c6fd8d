import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision.transforms.v2 import functional as F

from hpc.errors import InputError, Problem
from pipelines import listing, views
from pipelines.config import ViewsConfig
from pipelines.loader import Loader
from pipelines.plan import Plan
from pipelines.sources import open_source
from tests.driver import photo, photo_folder

MEAN_TOLERANCE, VIEW_TOLERANCE = 0.3, 1.0
"""Mean absolute difference between the backends, of 255: over a batch, and in its worst view."""


def loader(location, backend="dali", device="cpu", **config):
    return Loader(
        source=open_source(location, "train"),
        config=ViewsConfig(**{"size": 48} | config),
        backend=backend,
        device=torch.device(device),
        threads=2,
    )


def batches(loader, steps, rank=0, world_size=1, batch_size=22):
    plan = Plan(seed=3, images=len(loader.source), batch_size=batch_size)
    return list(loader.training(plan, steps, rank, world_size))


def error(ours, theirs):
    """Return each view's mean absolute difference, of 255."""
    return ((ours.cpu() - theirs).abs() * torch.tensor(views.STD)[:, None, None]).mean((1, 2, 3))


@pytest.fixture(scope="module", params=["demo", "photos"])
def location(request, tmp_path_factory):
    return (
        "demo" if request.param == "demo" else photo_folder(tmp_path_factory.mktemp("photos"), 50)
    )


@pytest.mark.parametrize("backend", ["dali", "torchvision"])
def test_global_batches_are_bit_identical_on_any_number_of_ranks(location, backend):
    one = loader(location, backend)
    whole = batches(one, range(4))
    for world_size in (2, 4):
        parts = [batches(one, range(4), rank, world_size) for rank in range(world_size)]
        for step, batch in enumerate(whole):
            assert torch.equal(torch.cat([part[step] for part in parts]), batch)
    assert torch.equal(batches(one, [3])[0], whole[3])
    assert not torch.equal(whole[0][0], whole[0][1])


@pytest.mark.parametrize("size", [28, 224])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_dalis_views_match_torchvisions(location, size, device):
    pytest.importorskip("nvidia.dali")
    (ours,) = batches(loader(location, "dali", device, size=size), [0], batch_size=50)
    (theirs,) = batches(loader(location, "torchvision", size=size), [0], batch_size=50)
    assert ours.shape == (100, 3, size, size)
    assert ours.device == torch.device(device)
    assert ours.is_contiguous(memory_format=torch.channels_last)
    slack = 1 if device == "cpu" else 5  # nvJPEG upsamples colour in its own way.
    assert error(ours, theirs).mean() < MEAN_TOLERANCE * slack
    assert error(ours, theirs).max() < VIEW_TOLERANCE * slack


def jitter_errors(amounts, orders):
    steps = [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue]
    photographs, errors = load_sample_images().images, []
    for seed, (amount, order) in enumerate(zip(amounts, orders, strict=True)):
        patch = photographs[seed % 2][seed % 200 :: 4, seed::4][:56, :56]
        theirs = image = torch.tensor(patch).permute(2, 0, 1).double() / 255
        for step in order:
            theirs = steps[step](theirs, amount[step])
        color, lift = (torch.tensor(part) for part in views.jitter(amount, order))
        ours = (torch.tensordot(color, image, dims=1) + lift @ image.mean((1, 2))).clamp(0, 1)
        errors.append(255 * (ours - theirs).abs().mean())
    return np.array(errors)


def test_the_fused_jitter_is_torchvisions_but_for_clamping_and_hue():
    random = np.random.default_rng(0)
    orders = np.argsort(random.random((300, 4)))
    gentle = random.uniform([0.2, 0.2, 0.2, 0], [1, 1, 1, 0], (300, 4))
    assert jitter_errors(gentle, orders).max() < 0.05
    full = random.uniform([0.2, 0.2, 0.2, -0.2], [1.8, 1.8, 1.8, 0.2], (300, 4))
    assert jitter_errors(full, orders).mean() < 8


@pytest.mark.parametrize("encoded", [True, False])
def test_the_gpu_graph_does_all_pixel_work_with_operators_that_a_gpu_has(encoded):
    from nvidia.dali import backend

    from pipelines import dali_backend

    shape = views.OrderShape(images=4, views=2, size=224, encoded=encoded)
    graph = dali_backend.graph(iter([]), shape, True, batch_size=4, num_threads=1, device_id=None)
    assert graph.serialize()
    placed = {(operator._op.schema.Name(), operator._op.device) for operator in graph._ops}
    registered = {"gpu": backend.RegisteredGPUOps(), "mixed": backend.RegisteredMixedOps()}
    assert [(n, d) for n, d in placed if d != "cpu" and n not in registered[d]] == []

    on_cpu = {name for name, device in placed if device == "cpu"}
    pixel_work = {"Resize", "CoordTransform", "GaussianBlur", "CropMirrorNormalize", "Stack"}
    assert {(name, "gpu") for name in pixel_work} <= placed
    assert not on_cpu & (pixel_work | {"reductions__Mean", "Copy"})
    assert (("decoders__Image", "mixed") in placed) == encoded
    assert not [name for name, _ in placed if "random" in name.lower()]


def turned(image, name, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(name, exif=exif, **options)


@pytest.mark.parametrize("backend", ["dali", "torchvision"])
def test_odd_files_come_out_upright_and_in_rgb(backend):
    image = photo(0, 64, 96).convert("L").convert("RGB")
    Path("odd").mkdir()
    image.save("odd/0.png")
    image.save("odd/png-in-disguise.JPEG", "PNG")
    for extension in ("gif", "bmp", "tiff", "webp"):
        image.save(f"odd/plain.{extension}", lossless=True)
    for mode in ("L", "RGBA", "LA"):
        image.convert(mode).save(f"odd/{mode}.png")
    image.convert("L").convert("P").save("odd/palette.png")
    image.convert("CMYK").save("odd/cmyk.jpg", quality=98)
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save("odd/16.png")
    turned(image, "odd/turned.jpg", quality=98)
    turned(image, "odd/turned.png")
    odd = loader(Path("odd"), backend)
    rendered = torch.cat(list(odd.centered(np.arange(len(odd.source)), batch_size=4)))
    expected = F.resize(F.center_crop(image, 56), [48, 48], F.InterpolationMode.BICUBIC)
    expected = F.normalize(F.pil_to_tensor(expected).float(), views.MEAN, views.STD)
    assert len(rendered) == 14
    assert error(rendered, expected).max() < 1.5


@pytest.mark.parametrize("backend", ["dali", "torchvision"])
@pytest.mark.parametrize("kept", [0, 900])
def test_a_bad_file_is_named(backend, kept):
    bad = photo_folder("photos", 22) / "007.jpg"
    bad.write_bytes(bad.read_bytes()[:kept])
    with pytest.raises(Problem, match=re.escape("007.jpg can't be read")):
        batches(loader(Path("photos"), backend), range(3))


def test_a_folder_is_listed_by_name_without_litter_or_loops():
    for name in ("b/2.JPG", "b/deep/1.png", "\xe4/1.jpg", "b/._2.JPG", "__MACOSX/2.jpg", "b/a.txt"):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()
    Path("data/b/loop").symlink_to("..")
    Path("data/a").symlink_to("\xe4")
    source = open_source(Path("data"), "train")
    assert list(listing.image_names(Path("data"))) == [
        "a/1.jpg",
        "b/2.JPG",
        "b/deep/1.png",
        "\xe4/1.jpg",
    ]
    assert (source.classes, list(source.labels)) == (["a", "b", "\xe4"], [0, 1, 1, 2])

    Path("data/c").symlink_to("/not/mounted")
    with pytest.raises(InputError, match="links to /not/mounted"):
        open_source(Path("data"), "train")


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_demo_set_has_ten_classes_of_about_equal_size(split):
    source = open_source("demo", split)
    assert len(source) == len(source.labels) == listing.DEMO_COUNTS[split]
    np.testing.assert_allclose(np.bincount(source.labels) / len(source), [0.1] * 10, atol=0.02)
