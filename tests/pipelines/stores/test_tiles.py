"""Tiles of slides, scenes and large arrays, against the arrays that the files were made from."""

import json
import os
import shutil
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import openslide
import psutil
import pytest
import tifffile
import torch
from PIL import Image

from hpc.errors import InputError
from hpc.settings import recipe
from hpc.storage.patience import StorageFailed
from pipelines.config import ViewsConfig
from pipelines.decoding.images import BadImage, first_rows_of
from pipelines.plan import Plan
from pipelines.reading.holding_out import divide, refuse_shared_patients
from pipelines.reading.sources import open_source
from pipelines.rendering import finishing, views
from pipelines.stores import storage
from pipelines.stores.tiles import files, raster, survey
from pipelines.stores.tiles.files import slides
from pipelines.stores.tiles.source import Tiles
from tests.pipelines.stores import large_images as made
from tests.pipelines.stores.large_images import GLASS, halved, on_glass, tissue
from train.data.sets import Data

SIDE = 32
ALL = "tile_min_content=0"


def settings(path, *keys):
    words = [f"data.{key}" for key in (f"path={path}", f"tile_size={SIDE}", *keys)]
    return recipe.load("simclr.yaml", [*words, "train.batch_size=4"])


def tiles(path, *keys):
    return open_source(Path(path).absolute(), "train", settings(path, *keys).data.choices)


def corners(source):
    return [x.grid.corner(x.row, x.column) for x in map(source.cell, range(len(source)))]


def read(source):
    return np.stack(source.fetch(range(len(source))))


def cut(values, places, side=SIDE):
    return np.stack([values[y : y + side, x : x + side] for x, y in places])


def grid(height, width, side=SIDE):
    return [
        (x, y) for y in range(0, height - side + 1, side) for x in range(0, width - side + 1, side)
    ]


@pytest.mark.parametrize("name", made.PYRAMIDS | made.FLAT)
def test_the_grid_has_the_files_own_pixels_however_the_path_is_given(name):
    Path("set").mkdir()
    (made.PYRAMIDS | made.FLAT)[name](f"set/{name}", values := tissue(0, 100, 140))
    Path("list.txt").write_text(f"set/{name}\n")
    for path in ("set", f"set/{name}", "list.txt"):
        source = tiles(path)
        assert corners(source) == grid(100, 140)
        np.testing.assert_array_equal(read(source), cut(values, grid(100, 140)))


@pytest.mark.parametrize("name", made.PYRAMIDS)
def test_a_resolution_takes_its_level_and_resamples_between_levels(name):
    made.PYRAMIDS[name](name, values := tissue(0, 192, 288))
    source = tiles(name, "tile_resolution=1")
    assert corners(source) == grid(192, 288, 64)
    np.testing.assert_allclose(read(source), cut(halved(values), grid(96, 144)), atol=1)
    thirds = Image.fromarray(values).resize((96, 64), Image.Resampling.BOX)
    gaps = read(tiles(name, "tile_resolution=1.5")) - cut(np.asarray(thirds, float), grid(64, 96))
    assert np.abs(gaps).mean() < 1.5


def test_only_the_region_and_the_level_that_are_needed_are_read(monkeypatch):
    made.slide("a.svs", tissue(0, 384, 384), compression=None)
    source, sizes, read_part = tiles("a.svs", "tile_resolution=2"), [], storage.read_part
    monkeypatch.setattr(storage, "read_part", lambda *x: sizes.append(x[3]) or read_part(*x))
    files.forget()
    source.fetch([0])
    assert sizes == [48 * 48 * 3]


def test_a_region_too_large_to_read_at_once_is_shrunk_in_parts(monkeypatch):
    made.tagged_tiff("a.tif", tissue(0, 256, 256))
    whole = read(tiles("a.tif", "tile_resolution=4"))
    monkeypatch.setattr(raster, "MOST_PIXELS", 100)
    np.testing.assert_array_equal(read(tiles("a.tif", "tile_resolution=4")), whole)


@pytest.mark.parametrize("microns", [0.5, 1])
def test_a_jpeg_slide_has_the_pixels_of_openslide_by_either_reader(microns, monkeypatch):
    made.slide("a.svs", tissue(0, 192, 256), compression="jpeg")
    theirs, level = openslide.OpenSlide("a.svs"), int(microns)
    source = tiles("a.svs", f"tile_resolution={microns}")
    expected = [
        theirs.read_region(at, level, (SIDE, SIDE)).convert("RGB") for at in corners(source)
    ]
    np.testing.assert_array_equal(read(source), expected)
    monkeypatch.setattr(files.tiff, "rasters", lambda path, _: slides.rasters(path))
    files.forget()
    np.testing.assert_array_equal(read(source), expected)


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_rows": 1}], ids=str
)
def test_a_jpeg_decoded_only_as_far_as_some_rows_has_the_same_pixels_there(options):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 40, 3), np.uint8))
    picture.save("a.jpg", **options)
    content, whole = Path("a.jpg").read_bytes(), np.asarray(Image.open("a.jpg"))
    for rows in range(1, 49):
        top = imagecodecs.jpeg8_decode(first_rows_of(content, rows))
        assert len(top) == min(48, rows + 2)
        np.testing.assert_array_equal(top[:rows], whole[:rows])
    picture.save("a.jpg", progressive=True)
    assert first_rows_of(Path("a.jpg").read_bytes(), 8) is None


def test_a_file_with_no_resolution_or_a_printers_is_named_before_the_queue():
    made.slide("set/good.svs", tissue(0, 64, 64))
    tifffile.imwrite("set/print.tif", tissue(1, 64, 64), resolution=(72, 72), resolutionunit="INCH")
    with pytest.raises(InputError, match=r"print\.tif declares no resolution"):
        settings("set", "tile_resolution=0.5").check_inputs(1)
    with pytest.raises(InputError, match=r"good\.svs is a slide.*\nSet data.tile_size"):
        open_source(Path("set").absolute(), "train")
    made.scene("scene.tif", tissue(0, 64, 64), metres=10)
    with pytest.raises(InputError, match=r"a pixel of \S+ is 10\."):
        tiles("scene.tif", "tile_resolution=0.0001")


def bright_field(values, is_content):
    return made.slide("a.svs", np.where(is_content[..., None], values, np.uint8(GLASS)))


def fluorescence(values, is_content):
    """Small nuclei lie well apart, on a dark and noisy ground."""
    y, x = np.indices(is_content.shape)
    nuclei = is_content & (y % 8 < 3) & (x % 8 < 3)
    noise = np.random.default_rng(0).normal(100, 8, (*nuclei.shape, 2))
    return made.ome_tiff("a.ome.tif", (noise + 2000 * nuclei[..., None]).astype(np.uint16))


def with_no_data(values, is_content):
    """It has open water, which is dark and even, but is content."""
    bands = np.where(np.indices(is_content.shape)[0, ..., None] < 128, 10, 9 * values.astype("i2"))
    return made.scene(
        "a.tif", np.where(is_content[..., None], bands, -9999).astype("i2"), nodata=-9999
    )


@pytest.mark.parametrize("write", [bright_field, fluorescence, with_no_data])
def test_the_default_leaves_out_the_background_and_no_more(write):
    is_content = np.zeros((256, 320), bool)
    is_content[64:192, 96:288] = True
    source = tiles(write(tissue(0, 256, 320), is_content))
    assert corners(source) == [(x, y) for x, y in grid(256, 320) if is_content[y, x]]


def test_a_scene_has_its_scale_its_gaps_and_a_fourth_band_that_is_no_alpha():
    values = 100 + tissue(0, 32, 64).astype(np.uint16)
    values[:8] = 0
    found = read(tiles(made.scene("a.tif", values, nodata=0, scales=[0.5] * 3)))
    np.testing.assert_array_equal(found, cut(np.where(values, values / 2, np.nan), grid(32, 64)))
    four = np.dstack([tissue(1, 32, 64), tissue(2, 32, 64)[..., 0]])
    np.testing.assert_array_equal(read(tiles(made.scene("b.tif", four))), cut(four, grid(32, 64)))


def test_bands_in_files_of_other_resolutions_are_one_scene():
    fine, coarse = (
        tissue(0, 64, 128)[..., :1],
        np.arange(8, dtype="u1").repeat(256).reshape(2, 4, 16, 16),
    )
    made.scene("set/a_B02.tif", fine, 10)
    made.scene("set/a_B05.tif", 1 + np.hstack(np.hstack(coarse))[..., None], 20)
    found = read(tiles("set", "images=[B05.tif, B02.tif]"))
    np.testing.assert_array_equal(found[..., 1:], cut(fine, grid(64, 128)))
    assert found[:, 16, 16, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_each_depth_of_a_stack_has_its_own_tiles():
    stack = np.stack([tissue(seed, 32, 64)[..., 0] for seed in range(5)])
    tifffile.imwrite("a.ome.tif", stack, metadata={"axes": "ZYX"})
    source = tiles("a.ome.tif", ALL)
    np.testing.assert_array_equal(
        read(source)[..., 0], np.vstack([cut(x, grid(32, 64)) for x in stack])
    )
    assert source.name(9).endswith("a.ome.tif/plane4_x32_y0")


def test_a_training_tile_moves_with_seed_and_epoch_and_always_has_its_content():
    pixels = on_glass(0)
    is_tissue = pixels[..., 0] != GLASS
    pixels[..., 0][is_tissue], pixels[..., 1][is_tissue] = (
        x[is_tissue] % 200 for x in np.indices(is_tissue.shape)
    )
    source = tiles(made.slide("a.svs", pixels), "tile_min_content=0.7")

    def drawn(seed, step):
        plan = Plan(seed=seed, images=len(source), batch_size=len(source))
        return read(source.in_training(plan, step))

    epochs = np.stack([drawn(0, step) for step in range(30)])
    np.testing.assert_array_equal(drawn(0, 7), epochs[7])
    assert (drawn(1, 7) != epochs[7]).any()
    shares = (epochs[..., 2] != GLASS).mean((2, 3))
    assert 0.7 - 2 / SIDE < shares.min() < 0.8  # A place is rounded to a whole pixel.
    inner = corners(source).index((128, 128))
    places = epochs[:, inner, 0, 0, :2].astype(int) - 128
    assert (np.abs(places).max() <= 16, len({*map(tuple, places)}) > 25) == (True, True)


def test_past_the_most_samples_each_stands_for_several_tiles():
    for number, name in enumerate(("a", "b")):
        made.slide(f"set/{name}/1.svs", tissue(number, 96, 160))
    few = Tiles(tiles("set", ALL).files, most=8)
    assert (len(few), few.tiles, few.labels.tolist()) == (8, 30, [0] * 4 + [1] * 4)
    cells = {few.cell(at, among)[:5] for at in range(8) for among in np.arange(0, 1, 0.1)}
    assert len(cells) == 30


@pytest.mark.parametrize("kind", ["folder", "ending", "column", "inside"])
def test_a_tile_takes_its_label_from_a_mask(kind):
    mask = np.zeros((64, 128), np.uint8)
    mask[:, 40:], mask[40:, 70:] = 3, 7
    for top in ("set/masks", "set/images"):
        Path(top).mkdir(parents=True)
    if kind == "inside":
        made.ome_zarr("set/images/a.zarr", tissue(0, 64, 128), mask=mask)
    else:
        made.slide("set/images/a.svs", tissue(0, 64, 128))
        name = "set/images/a_L.png" if kind == "ending" else "set/masks/a.png"
        Image.fromarray(mask[::2, ::2]).save(name)
    Path("set/list.csv").write_text("slide,truth\nimages/a.svs,masks/a.png\n")
    key = {"folder": "masks", "ending": "_L.png", "column": "truth", "inside": "labels/cells"}[kind]
    source = tiles("set/list.csv" if kind == "column" else "set", f"masks={key}")
    assert "".join(source.classes[label] for label in source.labels) == "03330377"


def test_a_mask_is_not_given_to_another_folders_slide_of_the_same_name():
    for name in ("a", "b"):
        made.slide(f"set/images/{name}/1.svs", tissue(0, 32, 32))
    Path("set/masks/b").mkdir(parents=True)
    Image.new("L", (32, 32), 5).save("set/masks/b/1.png")
    assert tiles("set", "masks=masks").labels.tolist() == [-1, 0]
    Image.new("L", (32, 64), 5).save("set/masks/b/1.png")
    with pytest.raises(InputError, match="does not cover"):
        tiles("set", "masks=masks")


@pytest.mark.parametrize("group_by", ["null", "patient"])
def test_no_slide_or_patient_is_on_both_sides(group_by):
    rows = [(made.slide(f"{n}.svs", tissue(n, 64, 64)), n % 2, f"p{n % 8}") for n in range(16)]
    Path("list.csv").write_text(
        "file,label,patient\n" + "".join("{},{},{}\n".format(*x) for x in rows)
    )
    data = Data.open(
        settings("list.csv", "val_fraction=0.25", f"group_by={group_by}"), scoring=True
    )
    train, val = (
        {int(Path(x.place(at)[0]).stem) for at in range(len(x))} for x in (data.train, data.val)
    )
    assert (len(data.train), len(data.val), train & val) == (48, 16, set())
    assert group_by == "null" or not {n % 8 for n in train} & {n % 8 for n in val}
    assert sorted(data.val.labels.tolist()) == [0] * 8 + [1] * 8


def test_a_dicom_slide_counts_once_and_keeps_its_patient_on_one_side():
    for number in range(8):
        made.dicom_slide(f"set/x/{number}", tissue(number, 64, 64), patient=f"p{number // 2}")
    source = tiles("set/x/0", ALL, "tile_resolution=0.5")
    np.testing.assert_array_equal(read(source), cut(tissue(0, 64, 64), grid(64, 64)))
    assert source.is_medical
    whole = tiles("set", ALL)
    parts, _ = divide(
        whole, (keys := settings("set", "val_fraction=0.25").data), keys.choices, None
    )
    held = sorted({int(Path(parts["val"].place(at)[0]).parent.name) for at in range(8)})
    assert (len(parts["val"]), held[0] % 2, held[1] - held[0]) == (8, 0, 1)
    with pytest.raises(InputError, match="share 1 of their patients"):
        refuse_shared_patients(source, tiles("set/x/1", ALL))
    with pytest.raises(InputError, match="is a slide, which is read in tiles"):
        open_source(Path("set").absolute(), "train")


def test_a_damaged_region_is_one_bad_sample_and_a_file_that_is_away_is_not(monkeypatch):
    made.slide("a.svs", values := tissue(0, 96, 96))
    with tifffile.TiffFile("a.svs") as file:
        offset = file.pages[0].dataoffsets[0]
    with Path("a.svs").open("r+b") as file:
        os.pwrite(file.fileno(), bytes(99), offset)
    source = tiles("a.svs")
    found = source.fetch(range(9))
    assert [at for at, x in enumerate(found) if isinstance(x, BadImage)] == [0, 1, 3, 4]
    np.testing.assert_array_equal(found[8], values[64:, 64:])
    monkeypatch.setattr(storage, "RETRY_AFTER_S", ())
    Path("a.svs").rename("away")
    files.forget()
    with pytest.raises(StorageFailed):
        source.fetch([8])


def test_files_that_cannot_be_opened_are_counted_and_too_many_are_refused():
    made.slide("set/a.svs", tissue(0, 64, 64))
    made.slide("set/blank.svs", np.full((64, 64, 3), GLASS, np.uint8))
    made.slide("set/small.svs", tissue(0, 16, 64), levels=1)
    Path("set/cut.svs").write_bytes(Path("set/a.svs").read_bytes()[:100])
    with pytest.raises(InputError, match=r"25% of the files .* such as \S+cut\.svs"):
        Data.open(settings("set"), scoring=False)
    data = Data.open(settings("set", "max_bad_fraction=0.3"), scoring=False)
    said = json.dumps(data.train.remarks.left_out)
    assert (len(data.train), "blank.svs" in said, "small.svs" in said) == (4, True, True)


def test_each_file_is_surveyed_once_until_it_changes(monkeypatch):
    surveyed, make = [], survey._made
    monkeypatch.setattr(
        survey, "_made", lambda x: surveyed.append(Path(x.paths[0]).stem) or make(x)
    )
    made.slide("set/a.svs", on_glass(0))
    before = len(tiles("set"))
    made.slide("set/b.svs", on_glass(1))
    assert (len(tiles("set")), surveyed) == (2 * before, ["a", "b"])
    made.slide("set/a.svs", tissue(0, 32, 32), levels=1)
    assert (len(tiles("set")), surveyed) == (before + 1, ["a", "b", "a"])


def test_the_index_hardly_grows_with_the_tiles_and_open_files_are_bounded():
    sizes = []
    for side in (128, 640):
        pixels = np.full((side, side, 3), 99, np.uint8)
        tiles(made.slide(f"{side}.svs", pixels), "tile_size=8").files.index.copy_to(Path("index"))
        sizes.append(Path("index").stat().st_size)
    assert sizes[1] - sizes[0] < 300  # There are 6,000 tiles more.
    Path("set").mkdir()
    made.hdf5("one.h5", np.full((48, 48, 3), 99, np.uint8))
    for number in range(files.KEPT_OPEN + 20):
        shutil.copy("one.h5", f"set/{number}.h5")
    before = psutil.Process().num_fds()
    assert len(read(tiles("set", ALL))) == files.KEPT_OPEN + 20
    assert psutil.Process().num_fds() - before <= files.KEPT_OPEN


def test_a_key_chooses_among_a_files_arrays():
    made.hdf5("a.h5", tissue(0, 48, 48))
    with h5py.File("a.h5", "a") as file:
        file["other"] = other = tissue(1, 32, 32)
    for path in (".", "a.h5"):
        with pytest.raises(InputError, match="several that may be the images: other, picture"):
            tiles(path)
        np.testing.assert_array_equal(read(tiles(path, "images=other")), [other])


def test_stain_jitter_scales_and_moves_each_stain_alone():
    """Each pixel has known amounts of the three stains, and absorbs by Beer and Lambert's law."""
    config, random = ViewsConfig(stain_jitter=0.2), np.random.default_rng(0)
    amounts, uniforms = (
        random.uniform(0.1, 0.8, (2, 8, 8, 3)),
        random.random((2, finishing.DRAWS_PER_VIEW)),
    )

    def seen(amounts):
        colours = 255 * np.exp(
            -amounts @ [[0.65, 0.7, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]
        )
        return torch.tensor((colours - views.MEAN) / views.STD).float().permute(0, 3, 1, 2)

    gains, offsets = np.split(0.2 * (2 * uniforms[:, None, None, -6:] - 1), 2, axis=3)
    found = finishing.finished(seen(amounts), config, uniforms, None)
    torch.testing.assert_close(found, seen(amounts * (1 + gains) + offsets / 5), atol=1e-4, rtol=0)
