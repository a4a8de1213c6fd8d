import io
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional as F

from hpc.errors import Problem
from pipelines.config import ViewGroup, ViewsConfig
from pipelines.decoding import images
from pipelines.loader import Loader
from pipelines.plan import Plan
from pipelines.reading.sources import open_source
from pipelines.rendering import views
from pipelines.rendering.interface import OrderShape
from tests.driver import photo, photo_folder, run

MEAN_TOLERANCE, VIEW_TOLERANCE = 0.3, 1.0
"""Mean absolute difference between the backends, of 255: over a batch, and in its worst view."""


BACKENDS = ["dali", "opencv", "torchvision"]
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
GPU_HINTS = {"preallocate_height_hint": 375, "preallocate_width_hint": 500}
GPU_HINTS |= {"device_memory_padding": 2_250_000, "host_memory_padding": 1_125_000}
GRAPH_SHAPE = OrderShape(
    images=4, views=2, size=224, encoded=True, device=torch.device("cuda:0"), threads=1
)


def loader(location, backend="dali", device="cpu", split="train", **config):
    if backend == "dali":
        pytest.importorskip("nvidia.dali")
    return Loader(
        source=open_source(location, split),
        config=ViewsConfig(**{"size": 48} | config),
        backend=backend,
        device=torch.device(device),
        threads=2,
    )


def batches(loader, steps, rank=0, world_size=1, batch_size=22):
    plan = Plan(seed=3, images=len(loader.source), batch_size=batch_size)
    return [batch.views for batch in loader.training(plan, steps, rank, world_size)]


def error(ours, theirs):
    """Return each view's mean absolute difference, of 255."""
    return ((ours.cpu() - theirs).abs() * torch.tensor(views.STD)[:, None, None]).mean((1, 2, 3))


@pytest.fixture(scope="module", params=["demo", "photos"])
def location(request, tmp_path_factory):
    return (
        "demo" if request.param == "demo" else photo_folder(tmp_path_factory.mktemp("photos"), 50)
    )


@pytest.mark.parametrize("backend", BACKENDS)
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
@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("dali", "cpu"),
        ("opencv", "cpu"),
        *(pytest.param(name, "cuda:0", marks=pytest.mark.gpu) for name in BACKENDS),
    ],
)
def test_views_match_torchvisions_on_the_cpu(location, size, backend, device):
    (ours,) = batches(loader(location, backend, device, size=size), [0], batch_size=50)
    (theirs,) = batches(loader(location, "torchvision", size=size), [0], batch_size=50)
    assert ours.shape == (100, 3, size, size)
    assert ours.device == torch.device(device)
    assert ours.is_contiguous(memory_format=torch.channels_last)
    # nvJPEG upsamples colour in its own way.
    slack = 1 if device == "cpu" or backend == "opencv" else 5
    assert error(ours, theirs).mean() < MEAN_TOLERANCE * slack
    assert error(ours, theirs).max() < VIEW_TOLERANCE * slack


def jitter_errors(amounts, orders):
    steps = [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue]
    photographs, errors = pytest.importorskip("sklearn.datasets").load_sample_images().images, []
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


def placed_operators(graph):
    """Return each operator with its device, which must have a version of it."""
    from nvidia.dali import backend

    assert graph.serialize()
    placed = {(operator._op.schema.Name(), operator._op.device) for operator in graph._ops}
    registered = {"gpu": backend.RegisteredGPUOps(), "mixed": backend.RegisteredMixedOps()}
    feeds = {"ExternalSource", "_ExternalSource"}
    assert [(n, d) for n, d in placed if d != "cpu" and n not in {*registered[d], *feeds}] == []
    return placed


@pytest.mark.parametrize("encoded", [True, False])
def test_the_gpu_graph_does_all_pixel_work_with_operators_that_a_gpu_has(encoded):
    pytest.importorskip("nvidia.dali")
    from pipelines.rendering.dali import graphs

    shape = replace(GRAPH_SHAPE, encoded=encoded, recolored=True, blurred=True)
    options = {"batch_size": 4, "num_threads": 1, "device_id": None}
    grouped = replace(shape, further=((3, 96),), solarized=True)
    placed = placed_operators(graphs.graph(iter([]), grouped, GPU_HINTS, **options))
    assert {("Cat", "gpu"), ("Reshape", "gpu")} <= placed
    placed |= placed_operators(graphs.graph(iter([]), shape, GPU_HINTS, **options))
    on_cpu = {name for name, device in placed if device == "cpu"}
    pixel_work = {"Resize", "CoordTransform", "GaussianBlur", "CropMirrorNormalize", "Stack"}
    assert {(name, "gpu") for name in pixel_work} <= placed
    assert not on_cpu & (pixel_work | {"reductions__Mean", "Copy"})
    assert (("decoders__Image", "mixed") in placed) == encoded
    assert not [name for name, _ in placed if "random" in name.lower()]


def test_the_gpu_interpolates_a_jpegs_colours_as_a_cpu_does():
    pytest.importorskip("nvidia.dali")
    from nvidia.dali import Pipeline, fn

    from pipelines.rendering.dali.decoding import decoded

    with Pipeline(1, num_threads=1, device_id=None):
        decoder = decoded(fn.external_source(), True, GPU_HINTS).source._op
    assert decoder._init_args["jpeg_fancy_upsampling"] is True


def turned(image, name, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(name, exif=exif, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_odd_files_come_out_upright_and_in_rgb(backend, device):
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
    turned(image, "odd/turned.tiff")
    image.save("odd/progressive.jpg", quality=98, progressive=True)
    image.save("odd/broken-exif.jpg", quality=98, exif=b"Exif\0\0MM\0*\xff\xff\xff")
    Path("odd/with-a-tail.jpg").write_bytes(Path("odd/turned.jpg").read_bytes() + b"a video")
    Image.fromarray(np.asarray(image.convert("L"), np.float32) / 255).save("odd/float.tiff")
    odd = loader(Path("odd").absolute(), backend, device)
    rendered = torch.cat([batch.views for batch in odd.centered(np.arange(len(odd.source)), 4)])
    expected = F.resize(F.center_crop(image, 56), [48, 48], F.InterpolationMode.BICUBIC)
    expected = F.normalize(F.pil_to_tensor(expected).float(), views.MEAN, views.STD)
    assert len(rendered) == 19
    assert error(rendered, expected).max() < 1.5


def spoil(folder):
    """Make seven of a folder's images bad, each in its own way. Return the reason for each."""
    files = sorted(folder.rglob("*.jpg"))[1:8]
    whole, png = files[0].read_bytes(), io.BytesIO()
    photo(0, 40, 40).save(png, "PNG")
    huge = bytearray(png.getvalue())
    huge[16:24] = struct.pack(">II", 20_000, 20_000)
    contents = {
        "it is empty": b"",
        "truncated": whole[:900],
        "it is not an image": b"<html>404</html>",
        "pixels": bytes(huge),
        "can't be decoded": png.getvalue()[:60] + bytes(200) + png.getvalue()[260:],
        "be decoded": whole.replace(b"\xff\xda\x00\x0c\x03\x01", b"\xff\xda\x00\x0c\x03\x09"),
    }
    for file, content in zip(files, contents.values(), strict=False):
        file.write_bytes(content)
    files[-1].unlink()
    files[-1].symlink_to("nowhere.jpg")
    return dict(zip(map(str, files), [*contents, "it is missing"], strict=True))


@pytest.mark.parametrize("block_size", [1, 4])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_file_gets_the_same_stand_in_on_any_ranks_and_after_a_resume(
    backend, device, block_size
):
    folder = photo_folder("photos", 48).absolute()
    reasons = spoil(folder)
    spoiled, plan = (
        loader(folder, backend, device, size=8),
        Plan(seed=0, images=48, batch_size=8, block_size=block_size),
    )
    whole = list(spoiled.training(plan, range(7), 0, 1))
    named = {name: reason for batch in whole for name, reason in batch.bad.items()}
    assert named.keys() == reasons.keys()
    assert all(reasons[name] in named[name] for name in named)
    parts = [list(spoiled.training(plan, range(2, 7), rank, 3)) for rank in range(3)]
    for step, batch in enumerate(whole):
        good = ~np.isin(plan.batch(step), range(1, 8))
        assert np.array_equal(batch.indices == plan.batch(step), good)
        assert len(set(batch.indices) - set(range(1, 8))) == 8
        if step >= 2:
            assert torch.equal(torch.cat([part[step - 2].views for part in parts]), batch.views)

    scored = list(spoiled.centered(np.arange(12), 4))
    assert [list(batch.indices) for batch in scored] == [[0], [], [8, 9, 10, 11]]
    assert [len(batch.views) for batch in scored] == [1, 0, 4]


def test_a_file_that_only_pil_decodes_is_trained_on(monkeypatch):
    pytest.importorskip("nvidia.dali")
    folder = photo_folder("photos", 4).absolute()
    (expected,) = loader(folder).centered(np.arange(4), 4)
    # DALI gets nonsense for every file, until PIL has made a bitmap of it.
    monkeypatch.setattr(images, "inspect", lambda _: images.Sample(np.ones(99, np.uint8), 9, 9))
    (found,) = loader(folder).centered(np.arange(4), 4)
    assert not found.bad
    assert error(found.views, expected.views).max() < 0.5


def test_a_set_with_no_good_image_is_an_error():
    for file in photo_folder("photos", 4).iterdir():
        file.write_bytes(b"")
    with pytest.raises(Problem, match="nearly all the images are bad"):
        batches(loader(Path("photos").absolute(), "torchvision"), [0], batch_size=2)


def test_the_resize_that_a_gpu_does_is_pils():
    from pipelines.rendering.torchvision import backend

    source = open_source(photo_folder("photos", 9).absolute(), "train")
    samples = [source.read(index) for index in range(9)]
    uniforms = np.random.default_rng(0).random((9, 2, views.DRAWS_PER_VIEW))
    sizes = np.array([sample[1:] for sample in samples])
    chosen = views.random_views(ViewsConfig(), sizes, uniforms)
    pixels = [F.pil_to_tensor(images.picture(sample)) for sample in samples]
    for size in (16, 150):
        ours = backend.crops_by_torch(pixels, chosen, size)
        for sample, boxes, own in zip(samples, chosen.box.tolist(), ours, strict=True):
            difference = (own - backend._crops_by_pil(images.picture(sample), boxes, size)).abs()
            assert difference.mean() < 0.25
            assert (difference > 1).float().mean() < 0.002  # PIL clamps between its two passes.


def test_the_decoders_memory_follows_the_data_within_bounds():
    pytest.importorskip("nvidia.dali")
    from pipelines.rendering.dali.decoding import memory_hints

    def hints(sizes):
        return memory_hints([images.Sample(None, *size) for size in sizes], torch.device("cuda:0"))

    usual = hints([(375, 500)] * 99 + [(6000, 9000)])
    assert usual == GPU_HINTS
    huge = hints([(6000, 9000)] * 256)
    assert 256 * 3 * huge["preallocate_height_hint"] * huge["preallocate_width_hint"] <= 2**30
    assert huge["device_memory_padding"] == 2**26


def test_a_large_batch_is_read_within_a_small_limit_of_open_files():
    photo_folder("photos", 300)
    code = (
        "from pathlib import Path; from pipelines.reading.sources import open_source\n"
        "from pipelines.reading.reader import *\n"
        "reader = Reader(open_source(Path('photos').absolute(), 'train'))\n"
        "batches = reader.ahead([(Piece(0, 0, True), np.arange(300))] * 9)\n"
        "print(sum(type(each) is Sample for *_, found in batches for each in found))"
    )
    assert run(["sh", "-c", 'ulimit -n 24; exec python -c "$0"', code]) == "2700\n"


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_group_has_its_own_size_and_settings(location, backend):
    small = {"count": 3, "size": 20, "crop_area": (0.05, 0.3), "solarize_probability": 0.5}
    statistics = {"mean": (0.5,), "std": (0.2, 0.25, 0.3)}
    config = {"groups": {"small": ViewGroup(**small)}, **statistics}
    grouped = loader(location, backend, **config)
    plan = Plan(seed=3, images=len(grouped.source), batch_size=22)
    (batch,) = grouped.training(plan, [0], 0, 1)
    assert batch.groups["small"].is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(batch.views, batches(loader(location, backend, **statistics), [0])[0])
    # The group's views are the third to the fifth of a loader that has only such views.
    (alone,) = batches(loader(location, "torchvision", **small | {"count": 5}), [0])
    pixels = alone.unflatten(0, (22, 5))[:, 2:].flatten(0, 1).permute(0, 2, 3, 1).numpy()
    ours = batch.groups["small"].permute(0, 2, 3, 1).numpy() * statistics["std"] + 0.5
    assert np.abs(255 * ours - (pixels * views.STD + views.MEAN)).mean() < 0.4


@pytest.mark.parametrize("backend", BACKENDS)
def test_solarising_is_pils_and_can_differ_between_the_views(location, backend):
    def pixels(**config):
        (batch,) = batches(loader(location, backend, **config), [0])
        return batch.permute(0, 2, 3, 1).numpy() * views.STD + views.MEAN

    plain, second_only = pixels(), pixels(solarize_probability=(0, 1))
    np.testing.assert_allclose(second_only[::2], plain[::2], atol=1e-3)
    by_pil = [ImageOps.solarize(Image.fromarray(x.round().astype(np.uint8))) for x in plain[1::2]]
    np.testing.assert_allclose(second_only[1::2], by_pil, atol=0.51)
