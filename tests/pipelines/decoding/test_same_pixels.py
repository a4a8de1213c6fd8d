"""Every way from a file to pixels gives the array that was written, in each layout of a format."""

import io
import itertools
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image, ImageOps, PngImagePlugin

from hpc.errors import InputError
from pipelines import pictures
from pipelines.commands.scan import scan
from pipelines.config import DataConfig, ViewsConfig
from pipelines.decoding import decoders
from pipelines.loader import Loader
from pipelines.reading import measuring, packing
from pipelines.reading.sources import open_source
from pipelines.rendering import views
from tests.driver import photo
from train.checkpoints.trained import Preprocess

SIDE = 32


def values(dtype, bands, seed=0, shape=(SIDE, SIDE)):
    random = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return random.normal(-20, 9, (*shape, bands)).astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(limits.min, limits.max, (*shape, bands), dtype, endpoint=True)


def by_every_way(folder, data, tolerance):
    """Return what the model gets for each file, on a scale of 1, after all ways have agreed."""
    source = open_source(Path(folder).absolute(), "train", data.choices)
    config = ViewsConfig(size=SIDE, eval_crop=1, mean=(0,), std=(1,))
    config = replace(config, pixels=measuring.measure(source, data, config))
    assert views.statistics(config)[1][0] == 255

    def rendered(source, backend):
        cpu = torch.device("cpu")
        loader = Loader(source=source, config=config, backend=backend, device=cpu, threads=2)
        (batch,) = loader.centered(np.arange(len(source)), len(source))
        assert batch.bad == {}
        return batch.views

    packing.pack(source, Path("shards"), packing.Options(100, None, None))
    names = [source.name(number) for number in range(len(source))]
    ways = [
        rendered(source, name) for name in ["torchvision", *["dali"] * config.pixels.are_photos]
    ]
    ways.append(rendered(open_source(Path("shards").absolute(), "train"), "opencv"))
    ways.append(torch.stack([Preprocess(config)(name) for name in names]))
    first = rendered(source, "opencv")
    for way in ways:
        torch.testing.assert_close(way, first, rtol=0, atol=tolerance)
    found = first.permute(0, 2, 3, 1).numpy()

    for number, own in enumerate(found):
        shown = np.asarray(pictures.thumbnail(source, number, SIDE, config.pixels)) / 255
        np.testing.assert_allclose(shown[..., 0], own[..., 0], atol=tolerance + 0.51 / 255)
    scanned = scan(source, data, config)["channels"]
    for channel, own in zip(scanned, np.moveaxis(found, -1, 0), strict=True):
        black, white = channel["range"]
        highest = (channel["highest"] - black) / (white - black)
        assert highest == pytest.approx(own.max(), abs=tolerance)
    return dict(zip((Path(name).name for name in names), found, strict=True))


TIFF_LAYOUTS = [
    {"byteorder": order, "compression": compression, "tile": tile, "predictor": predictor}
    for order, tile in itertools.product("<>", (None, (16, 16)))
    for compression, predictor in ((None, None), ("lzw", None), ("zlib", True), ("zstd", None))
]


@pytest.mark.parametrize(
    ("dtype", "bands"),
    [("u1", 4), ("i1", 1), ("u2", 1), ("u2", 3), ("i2", 13), ("u4", 2), ("f2", 1), ("f4", 3),
     ("f8", 5), ("i2", 224)],
)  # fmt: skip
def test_deep_images_keep_every_band_and_bit(dtype, bands):
    Path("set").mkdir()
    written = {}

    def new(name):
        written[name] = values(dtype, bands, len(written))
        return Path("set", name), written[name]

    layouts = TIFF_LAYOUTS[:: 1 if bands < 100 else 5]
    for number, (layout, planar) in enumerate(itertools.product(layouts, (False, True))):
        file, array = new(f"{number}.tif")
        stored = np.squeeze(np.moveaxis(array, -1, 0) if planar else array)
        planes = ("separate" if planar else "contig") if bands > 1 else None
        options = {"photometric": "minisblack", "planarconfig": planes, "bigtiff": number % 3 == 0}
        tifffile.imwrite(file, stored, **options, **layout)
        np.testing.assert_array_equal(imagecodecs.tiff_decode(file.read_bytes()), stored)  # libtiff
    file, array = new("pages.tif")
    tifffile.imwrite(
        file, np.moveaxis(array, -1, 0), photometric="minisblack", metadata={"axes": "CYX"}
    )
    np.save(*new("last.npy"))
    file, array = new("first.npy")
    np.save(file, np.asfortranarray(np.moveaxis(array, -1, 0)).astype(f">{dtype}"))
    if dtype == "u2":
        file, array = new("a.png")
        file.write_bytes(imagecodecs.png_encode(np.squeeze(array)))
        file, array = new("bands.jp2")  # GDAL marks its bands as grey.
        file.write_bytes(imagecodecs.jpeg2k_encode(np.squeeze(array), colorspace=2, mct=False))
        file, array = new("a.pnm")
        start = f"P{5 + bands // 3}\n# made by hand\n{SIDE} {SIDE}\n65535\n"
        file.write_bytes(start.encode() + array.astype(">u2").tobytes())
    Path("list.txt").write_text("".join(f"set/{name}\n" for name in written))

    axis = "last" if bands > 100 else "auto"  # So many planes might be a stack of grey images.
    black, white = (float(each(list(written.values()))) for each in (np.min, np.max))
    found = by_every_way("list.txt", DataConfig(range=(black, white), channel_axis=axis), 3e-7)
    assert found.keys() == written.keys()
    for name, array in written.items():
        expected = (array.astype(float) - black) / (white - black)
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=3e-7, err_msg=name)


def test_photos_are_upright_opaque_and_alike_in_every_backend():
    Path("set").mkdir()
    rgb, expected = np.asarray(photo(0, SIDE, SIDE)), {}

    def save(name, image, right, **options):
        image.save(Path("set", name), **options)
        expected[name] = np.broadcast_to(np.atleast_3d(right), rgb.shape)

    image = Image.fromarray(rgb)
    for ending in ("png", "bmp", "tif", "ppm", "tga", "jp2"):
        save(f"plain.{ending}", image, rgb)
    save("plain.webp", image, rgb, lossless=True)
    for ending in ("png", "gif", "tif"):
        palette = image.quantize(50)
        colors = np.reshape(palette.getpalette(), (-1, 3))
        save(f"palette.{ending}", palette, colors[np.asarray(palette)])
        save(f"bits.{ending}", Image.fromarray(rgb[..., 0] > 99), 255 * (rgb[..., 0] > 99))
    for turn in range(2, 9):
        (exif := Image.Exif())[274] = turn
        for ending in ("png", "tif"):
            save(name := f"turn-{turn}.{ending}", image, rgb, exif=exif)
            expected[name] = cv2.imread(f"set/turn-{turn}.png", cv2.IMREAD_COLOR_RGB)
            assert not np.array_equal(expected[name], rgb)
    (note := PngImagePlugin.PngInfo()).add_itxt(
        "XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>"
    )
    save("xmp.png", image, np.rot90(rgb, -1), pnginfo=note)
    (note := PngImagePlugin.PngInfo()).add_text("comment", "words " * 500_000, zip=True)
    save("text.png", image, rgb, pnginfo=note)
    frames = [ImageOps.invert(image), ImageOps.flip(image)]
    save("still.png", image, rgb, save_all=True, append_images=frames, default_image=True)

    alpha = np.zeros((SIDE, SIDE, 1), np.uint8)
    alpha[8:24], alpha[8] = 255, 102
    on_white = (rgb * (alpha / 255) + 255 - alpha).round()
    for ending in ("png", "tif"):
        save(f"alpha.{ending}", Image.fromarray(np.dstack([rgb, alpha])), on_white)
    save("ink.png", Image.fromarray(np.dstack([0 * alpha, alpha])), 255 - alpha)
    save("chalk.png", Image.fromarray(np.dstack([0 * rgb + 255, alpha])), alpha)
    save("key.png", Image.fromarray(alpha[..., 0]), np.where(alpha, alpha, 255), transparency=0)
    tifffile.imwrite("set/ink.tif", 255 - rgb[..., 0], photometric="miniswhite")
    Path("set/deep.png").write_bytes(imagecodecs.png_encode(rgb.astype("u2") * 257))
    expected |= {"ink.tif": rgb[..., :1].repeat(3, 2), "deep.png": rgb}

    found = by_every_way("set", DataConfig(path=Path("set"), images="pictures"), 0.6 / 255)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(255 * found[name], array, atol=0.01, err_msg=name)


def test_lossy_photos_are_alike_in_every_backend_and_near_the_original():
    Path("set").mkdir()
    image = photo(1, SIDE, SIDE)
    image.convert("CMYK").save("set/ink.jpg", quality=100)
    image.save("set/plain.jpg", quality=100, subsampling=0)
    (exif := Image.Exif())[274] = 6
    turned = image.transpose(Image.Transpose.ROTATE_90)
    options = {"exif": exif.tobytes(), "quality": -1, "chroma": 444}
    pillow_heif.encode("RGB", turned.size, turned.tobytes(), "set/IMG_1.HEIC", **options)
    for name, found in by_every_way("set", DataConfig(), 4 / 255).items():
        assert np.abs(255 * found - image).mean() < 1.5, name


def test_where_there_is_no_data_the_model_gets_zero_and_nothing_is_measured():
    Path("set").mkdir()
    whole = values("f4", 2, shape=(5, SIDE, SIDE))
    stored = whole.copy()
    stored[:, :8, :, 1] = np.reshape([np.nan, np.inf, -3.4028235e38, 9.96921e36, -9999], (5, 1, 1))
    for number, array in enumerate(stored):
        declared = [(42113, "s", 0, "-9999")]
        tifffile.imwrite(f"set/{number}.tif", array, planarconfig="contig", extratags=declared)
    source = open_source(Path("set").absolute(), "train")
    pixels = measuring.measure(source, DataConfig(), ViewsConfig())
    known = whole[:, 8:, :, 1]
    assert pixels.range[1] == pytest.approx(np.percentile(known, [0.1, 99.9]), rel=0.02)
    prepare = Preprocess(ViewsConfig(size=SIDE, eval_crop=1, pixels=pixels))
    found = np.stack([prepare(f"set/{number}.tif")[1] for number in range(5)])
    np.testing.assert_allclose(found[:, :8], 0, atol=1e-6)
    np.testing.assert_allclose(found[:, 8:], (known - known.mean()) / known.std(), atol=1e-4)
    assert [each["no_data"] for each in scan(source)["channels"]] == [0, 0.25]

    np.save("undeclared.npy", stored[4:])
    (note,) = scan(open_source(Path("undeclared.npy").absolute(), "train"))["notes"][-1:]
    assert "-9999 lies far from all other values, and counts as no data" in note


def test_only_a_key_gives_each_image_its_own_range():
    ramp = np.linspace(0, 1, SIDE**2).reshape(SIDE, SIDE)
    stack = np.multiply.outer([200] * 4 + [60_000], ramp).astype("u2")
    np.save(file := Path("a.npy").absolute(), stack)
    with pytest.raises(InputError, match=r"Set data\.range to each"):
        measuring.measure(open_source(file, "train"), DataConfig(), ViewsConfig())
    for given in ("each", "auto"):
        data = DataConfig(range=given)
        pixels = measuring.measure(open_source(file, "train"), data, ViewsConfig())
        prepare = Preprocess(ViewsConfig(size=SIDE, eval_crop=1, pixels=pixels))
        first, last = map(prepare, stack[[0, -1]])
        assert bool((first - last).abs().max() < 0.05) == (given == "each")


def test_an_image_of_another_kind_or_cut_short_is_bad_for_its_true_reason(monkeypatch):
    Path("set").mkdir()
    for number in range(4):
        tifffile.imwrite(f"set/{number}.tif", values("u2", 5), planarconfig="contig")
    tifffile.imwrite("set/few.tif", values("u2", 2), planarconfig="contig")
    tifffile.imwrite("set/radar.tif", values("f4", 1)[..., 0] * 1j)
    Path("set/short.tif").write_bytes(Path("set/0.tif").read_bytes()[:-99])
    source = open_source(Path("set").absolute(), "train")
    assert [each["reason"] for each in scan(source)["bad"]] == [
        "it has 2 bands, and the run takes 5 bands of uint16",
        "it holds complex64, and not real numbers",
        "it is cut short",
    ]

    tifffile.imwrite(simple := io.BytesIO(), values("u2", 1)[..., 0])
    monkeypatch.setitem(sys.modules, "tifffile", None)
    assert "pip install tifffile imagecodecs" in scan(source)["bad"][0]["reason"]
    np.testing.assert_array_equal(decoders.decode(simple.getvalue()).values, values("u2", 1))
