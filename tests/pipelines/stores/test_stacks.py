"""Files that hold several images give each of them once, with the pixels that were written."""

import itertools
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from hpc.errors import InputError
from pipelines.decoding import decoders
from pipelines.decoding.images import BadImage
from pipelines.formats import Layout
from pipelines.formats.listing import Remarks
from pipelines.stores.stacks import StackFile, holds_stacks, open_stacks

GREY = {"photometric": "minisblack"}


def values(*shape, dtype="u2"):
    return np.random.default_rng(shape).integers(1, 250, shape).astype(dtype)


def listed(*names):
    return [StackFile(str(name), str(Path(name).absolute()), label=str(name)) for name in names]


def opened(files, axes=None):
    return open_stacks(files, Layout(format="folder", axes=axes), Remarks())


def assert_images(source, expected):
    found = [decoders.decode(each).values for each in source.fetch(range(len(source)))]
    assert len(found) == len(expected)
    for own, image in zip(found, expected, strict=True):
        assert_array_equal(own, np.atleast_3d(image))


def cut(array, axes):
    """Take the images out by plain indexing, one value at a time."""

    def places(letters):
        own = [at for at, letter in enumerate(axes) if letter in letters]
        ranges = (range(array.shape[at]) for at in own)
        return [dict(zip(own, each, strict=True)) for each in itertools.product(*ranges)]

    def value(place):
        return array[tuple(place[at] for at in range(array.ndim))]

    return [
        [[[value(n | y | x | c) for c in places("cs")] for x in places("x")] for y in places("y")]
        for n in places("ntz")
    ]


def write_pages(name, *pages, **options):
    with tifffile.TiffWriter(name) as file:
        for page in pages:
            file.write(page, **options)


def in_a_tar(path):
    with tarfile.open(shard := path.with_suffix(".tar"), "w") as tar:
        tar.add(path, path.name)
    with tarfile.open(shard) as tar:
        (member,) = tar
    return [StackFile(member.name, str(shard), member.offset_data, member.size)]


@given(
    kind=st.sampled_from(["ome", "imagej", "shaped"]),
    order=st.permutations("TZC"),
    lengths=st.tuples(*[st.integers(1, 3)] * 3),
    options=st.sampled_from([{}, {"compression": "zlib"}, {"byteorder": ">"}]),
    is_member=st.booleans(),
)
def test_declared_axes_need_no_key(kind, order, lengths, options, is_member):
    axes = "TZCYX" if kind == "imagej" else "".join(order) + "YX"
    array = values(*lengths, 5, 6)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.tif")
        tifffile.imwrite(path, array, metadata={"axes": axes}, **{kind: True}, **options, **GREY)
        files = in_a_tar(path) if is_member else listed(path)
        expected = cut(array, axes.lower())
        assert holds_stacks(files, None, "auto") == (len(expected) > 1)
        assert_images(opened(files), expected)


@given(
    axes=st.sampled_from(["nyx", "ncyx", "tzyx", "ccyx", "tzcyx"]).flatmap(st.permutations),
    kind=st.sampled_from(["C", "F", "tif"]),
    is_member=st.booleans(),
)
def test_the_key_gives_the_axes_in_any_order(axes, kind, is_member):
    axes = "".join(axes)
    array = values(*({"y": 5, "x": 6, "z": 3}.get(letter, 2) for letter in axes))
    with tempfile.TemporaryDirectory() as folder:
        if kind == "tif":
            tifffile.imwrite(path := Path(folder, "a.tif"), array, **GREY)
        else:
            np.save(path := Path(folder, "a.npy"), np.asarray(array, ">u2", order=kind))
        files = in_a_tar(path) if is_member else listed(path)
        assert holds_stacks(files, axes, "auto")
        assert_images(opened(files, axes), cut(array, axes))


def test_the_key_overrules_declared_axes_but_leaves_a_colour_picture_whole():
    tifffile.imwrite("a.tif", times := values(3, 5, 6), ome=True, metadata={"axes": "TYX"}, **GREY)
    tifffile.imwrite("b.tif", colour := values(5, 6, 3), photometric="rgb")
    files = listed("a.tif", "b.tif")
    assert holds_stacks(files, "cyx", "first")
    assert_images(opened(files, "cyx"), [np.moveaxis(times, 0, -1), colour])


def test_every_series_is_used_and_previews_are_counted():
    wells = [values(2, 16, 20), values(2, 16, 20) + 1, values(2, 9, 9)]
    with tifffile.TiffWriter("a.tif", ome=True) as file:
        for well in wells:
            file.write(well, metadata={"axes": "CYX"}, subifds=1, **GREY)
            file.write(well[:, ::2, ::2], subfiletype=1, **GREY)
        file.write(values(4, 4, 3, dtype="u1"), metadata={"Name": "thumbnail"})
    source = opened(listed("a.tif"))
    assert_images(source, [np.moveaxis(well, 0, -1) for well in wells])
    assert source.name(2) == "a.tif/2/0"
    assert [each["count"] for each in source.remarks.left_out.values()] == [4]


@pytest.mark.parametrize("metadata", [None, {}])
def test_plain_pages_are_images_if_they_have_colour_or_differ_in_size(metadata):
    for pages in (
        list(values(3, 5, 6, 3, dtype="u1")),
        [values(16, 16), values(16, 16) + 1, values(8, 8)],
        [values(16, 16), values(8, 8)],
    ):
        write_pages("a.tif", *pages, metadata=metadata)
        assert holds_stacks(listed("a.tif"), None, "auto")
        assert_images(opened(listed("a.tif")), pages)
        Path("a.tif").unlink()


def test_pages_with_a_palette_come_in_their_colours():
    pages = [Image.fromarray(each).quantize(9) for each in values(3, 5, 6, 3, dtype="u1")]
    pages[0].save("a.tif", save_all=True, append_images=pages[1:], compression="tiff_lzw")
    for files in (listed("a.tif"), in_a_tar(Path("a.tif").absolute())):
        assert_images(opened(files), [np.asarray(page.convert("RGB")) for page in pages])


def test_what_could_be_bands_or_slices_needs_the_key():
    write_pages("few.tif", *values(2, 8, 8), metadata=None)
    write_pages("many.tif", *values(9, 8, 8), metadata=None)
    tifffile.imwrite("shaped.tif", values(9, 8, 8))
    np.save("cube.npy", values(7, 9, 60))
    for depth in (10, 12):
        np.save(f"{depth}.npy", values(depth, 8, 8))
    for names in (["few.tif"], ["10.npy"]):
        assert not holds_stacks(listed(*names), None, "auto")
    for names in (["many.tif"], ["shaped.tif"], ["cube.npy"], ["10.npy", "12.npy"]):
        with pytest.raises(InputError, match=r"Set data\.axes"):
            holds_stacks(listed(*names), None, "auto")
        assert not holds_stacks(listed(*names), "cyx", "first")
    assert len(opened(listed("many.tif", "shaped.tif", "10.npy", "12.npy"), "zyx")) == 40


def write_spread(array, metadata_in):
    """Write a file for each time and channel, as a microscope does."""
    names = {(t, c): f"t{t}c{c}.ome.tif" for t in range(2) for c in range(2)}
    planes = "".join(
        f'<TiffData FirstT="{t}" FirstC="{c}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        for (t, c), name in names.items()
    )
    image = (
        '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="6" SizeY="5" '
        f'SizeC="2" SizeZ="1" SizeT="2">{planes}</Pixels></Image>'
    )

    def xml(name):
        pointer = f'<BinaryOnly MetadataFile="{metadata_in}" UUID="urn:uuid:{metadata_in}"/>'
        start = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
        )
        body = image if metadata_in in (None, name) else pointer
        return f'{start} UUID="urn:uuid:{name}">{body}</OME>'

    Path("a.companion.ome").write_text(xml("a.companion.ome"))
    for place, name in names.items():
        tifffile.imwrite(name, array[place], description=xml(name), metadata=None)
    return list(names.values())


@pytest.mark.parametrize("metadata_in", [None, "t1c0.ome.tif", "a.companion.ome"])
def test_an_image_in_several_files_is_read_once_and_only_if_one_of_them_is_listed(metadata_in):
    names = write_spread(array := values(2, 2, 5, 6), metadata_in)
    expected = cut(array, "tcyx")
    assert holds_stacks(listed(names[1]), None, "auto")
    assert_images(source := opened(listed(*names)), expected)
    assert [source.classes[label] for label in source.labels] == names[::2]
    assert_images(source := opened(listed(*names[2:])), expected[1:])
    assert [each["count"] for each in source.remarks.left_out.values()] == [1]
    with pytest.raises(BadImage, match=r"data\.axes"):
        decoders.decode(Path(names[0]).read_bytes())

    Path(names[1]).unlink()
    for name in (names[0], *names[2:]):
        Path(name).touch()
    bad, good = opened(listed(names[0], *names[2:])).fetch([0, 1])
    assert "missing" in str(bad)
    assert_array_equal(good, expected[1])


def test_each_page_has_its_own_scale_gaps_and_orientation():
    stored = values(2, 5, 6, dtype="i2")
    scale = '<GDALMetadata><Item name="SCALE" sample="0" role="scale">0.5</Item></GDALMetadata>'
    tags = [[(274, "H", 1, 6)], [(42112, "s", 0, scale)]]
    with tifffile.TiffWriter("a.tif") as file:
        for page, own in zip(stored, tags, strict=True):
            file.write(page, metadata=None, extratags=[*own, (42113, "s", 0, str(page[0, 0]))])
    first, second = np.where(stored == stored[:, :1, :1], np.nan, stored)
    assert_images(opened(listed("a.tif"), "nyx"), [np.rot90(first, -1), second / 2])


def test_pictures_may_be_mixed_in_and_damage_spoils_only_its_own_images():
    Image.fromarray(picture := values(5, 6, dtype="u1")).save("a.png")
    tifffile.imwrite("b.tif", stack := values(3, 5, 6), compression="zlib", **GREY)
    with tifffile.TiffFile("b.tif") as file, Path("b.tif").open("r+b") as damaged:
        damaged.seek(file.pages[1].dataoffsets[0])
        damaged.write(b"damage")
    for name in ("c.tif", "d.npy"):
        Path(name).write_bytes(b"damage")
    assert not holds_stacks(listed("a.png", "c.tif", "d.npy", "gone.tif"), None, "auto")
    source = opened(listed("a.png", "b.tif", "c.tif", "d.npy", "gone.png"), "nyx")
    found = source.fetch(range(len(source)))
    assert [at for at, each in enumerate(found) if isinstance(each, BadImage)] == [2, 4, 5, 6]
    assert_array_equal(decoders.decode(found[0]).values[..., 0], picture)
    assert_array_equal(found[3][..., 0], stack[2])
    assert [source.classes[label] for label in source.labels[:4]] == ["a.png", *["b.tif"] * 3]


@pytest.mark.parametrize("options", [{"compression": "zlib"}, {"truncate": True}])
def test_many_threads_read_the_same_pixels_and_leave_no_file_open(options):
    stack = values(50, 32, 32)
    tifffile.imwrite("a.tif", stack, imagej=True, metadata={"axes": "ZYX"}, **options)
    source, order = opened(listed("a.tif")), np.random.default_rng(0).integers(0, 50, 400)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda at: source.fetch([at])[0][..., 0], order.tolist()))
    assert_array_equal(found, stack[order])
    assert str(Path("a.tif").resolve()) not in [file.path for file in psutil.Process().open_files()]
