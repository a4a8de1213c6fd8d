"""A file's stored numbers mean what the file declares, except in a run that began without that."""

import io
import sys

import h5py
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from pipelines.decoding import conversion, decoders
from pipelines.decoding.images import BadImage
from pipelines.pixels import Pixels
from pipelines.stores.arrays.packed import unpacked

DEEP = Pixels(kind="values", dtype="uint16")
EARLIER = Pixels(kind="values", dtype="uint16", as_stored=True)


def tiff_of(*arrays, **options):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for array in arrays:
            writer.write(array, **options)
    return file.getvalue()


def gdal_tags(scales, offsets, nodata):
    items = [
        f'<Item name="{role.upper()}" sample="{band}" role="{role}">{value}</Item>'
        for role, values in (("scale", scales), ("offset", offsets))
        for band, value in enumerate(values)
    ]
    metadata = f"<GDALMetadata>{''.join(items)}</GDALMetadata>"
    return [(42112, "s", 0, metadata), (42113, "s", 0, str(nodata))]


def true_values(content, bands):
    pixels = Pixels(kind="values", dtype="float32", bands=bands, channels=tuple(range(bands)))
    return conversion.converted(decoders.decode(content, pixels), pixels)[0]


@given(
    pairs=st.lists(
        st.tuples(st.sampled_from([1, 0.5, -2, 1e-4]), st.integers(-9, 9)), min_size=1, max_size=5
    ),
    dtype=st.sampled_from(["u1", "i2", ">u2", "f4"]),
    is_planar=st.booleans(),
)
def test_each_band_of_a_geotiff_has_its_scale_and_no_data_is_a_stored_value(
    pairs, dtype, is_planar
):
    scales, offsets = np.transpose(pairs)
    stored = np.random.default_rng(0).integers(0, 12, (6, 7, len(pairs))).astype(dtype)
    planes = None if len(pairs) == 1 else "separate" if is_planar else "contig"
    content = tiff_of(
        np.squeeze(np.moveaxis(stored, -1, 0) if is_planar else stored),
        photometric="minisblack",
        planarconfig=planes,
        extratags=gdal_tags(scales, offsets, 5),
    )
    expected = np.where(stored == 5, np.nan, stored * scales + offsets)
    assert_allclose(true_values(content, len(pairs)), expected, rtol=1e-6)
    assert_array_equal(decoders.decode(content, EARLIER).values, stored)


@pytest.mark.parametrize(
    ("dtype", "bits", "black"),
    [("u2", 12, 4095), ("u2", 16, 65535), ("u4", 32, 2**32 - 1), ("i2", 16, -1), ("f4", 32, 1)],
)
def test_white_is_zero_at_any_depth(dtype, bits, black):
    stored = np.array([[0, 1, 7, 900]], dtype)
    tags = [(42113, "s", 0, "7")]
    content = tiff_of(stored, photometric="miniswhite", bitspersample=bits, extratags=tags)
    assert_array_equal(true_values(content, 1).ravel(), [black, black - 1, np.nan, black - 900])
    assert_array_equal(decoders.decode(content, EARLIER).values[..., 0], stored)


def test_without_tifffile_a_tiff_that_declares_its_values_is_refused(monkeypatch):
    stored = np.ones((4, 5), "u2")
    files = [tiff_of(stored, photometric="miniswhite")]
    files.append(tiff_of(stored, extratags=gdal_tags([2], [0], 0)[:1]))
    monkeypatch.setitem(sys.modules, "tifffile", None)
    for content in files:
        with pytest.raises(BadImage, match="pip install tifffile"):
            decoders.decode(content)


@pytest.mark.parametrize(("kind", "bits"), [("avif", 10), ("avif", 12), ("heic", 10)])
def test_a_deep_photo_has_8_bits_until_its_values_are_asked_for(kind, bits):
    stored = np.linspace(100, 900, 32 * 48).reshape(32, 48, 1).repeat(3, 2).astype("u2")
    if kind == "avif":
        content = imagecodecs.avif_encode(stored, level=100, bitspersample=bits, numthreads=1)
    else:
        image = pillow_heif.from_bytes("RGB;16", (48, 32), (stored << 6).tobytes())
        image.save(file := io.BytesIO(), quality=-1, chroma=444)
        content = file.getvalue()
    assert_allclose(decoders.decode(content, DEEP).values, stored, atol=1)
    for pixels in (Pixels(), EARLIER):
        photo = decoders.decode(content, pixels).values
        assert photo.dtype == np.uint8
        assert_allclose(photo, stored / (2**bits - 1) * 255, atol=1.1)


def test_a_deep_grey_heic_is_a_photo_too_but_keeps_its_16_bits_in_an_earlier_run():
    stored = np.linspace(100, 900, 32 * 48).reshape(32, 48, 1).astype("u2")
    image = pillow_heif.from_bytes("L;16", (48, 32), (stored << 6).tobytes())
    image.save(file := io.BytesIO(), quality=-1)
    for pixels, expected in ((Pixels(), stored >> 2), (DEEP, stored), (EARLIER, stored << 6)):
        assert_array_equal(decoders.decode(file.getvalue(), pixels).values, expected)


def test_an_avif_is_upright_when_its_values_are_asked_for():
    grey = np.linspace(0, 255, 16 * 24).reshape(16, 24).astype("u1")
    (exif := Image.Exif())[274] = 6
    Image.fromarray(grey).save(file := io.BytesIO(), "AVIF", quality=100, exif=exif)
    assert_allclose(
        decoders.decode(file.getvalue(), DEEP).values[..., 0], np.rot90(grey, -1), atol=2
    )


def test_several_images_in_a_file_are_refused_but_an_earlier_run_reads_them_as_it_did():
    grey = np.arange(6 * 5 * 7, dtype="u2").reshape(6, 5, 7)
    colour = np.arange(2 * 5 * 7 * 3, dtype="u1").reshape(2, 5, 7, 3)
    for content, earlier in (
        (tiff_of(*grey), np.moveaxis(grey, 0, -1)),
        (tiff_of(grey, metadata={"axes": "TYX"}), np.moveaxis(grey, 0, -1)),
        (tiff_of(*colour), colour[0]),
        (tiff_of(grey[0, :4], grey[1]), grey[1, ..., None]),
    ):
        with pytest.raises(BadImage, match=r"data\.axes"):
            decoders.decode(content)
        assert_array_equal(decoders.decode(content, EARLIER).values, earlier)
    as_bands = decoders.decode(tiff_of(*grey), Pixels(channel_axis="first"))
    assert_array_equal(as_bands.values, np.moveaxis(grey, 0, -1))


@given(
    bits=st.sampled_from([8, 16]),
    is_unsigned=st.booleans(),
    scale=st.sampled_from([None, 0.25]),
    keys=st.sampled_from([(), ("valid_range",), ("valid_min",), ("valid_min", "valid_max")]),
    has_fill=st.booleans(),
)
def test_netcdf_values_follow_their_attributes(bits, is_unsigned, scale, keys, has_fill):
    top = 2 ** (bits - (not is_unsigned)) - 1
    meant = np.linspace(0, top, 60).astype(int).reshape(3, 4, 5)
    least, most, fill = meant.flat[[7, 50, 40]]

    def written(numbers):
        return np.asarray(numbers).astype(f"i{bits // 8}")

    limits = {"valid_range": [least, most], "valid_min": least, "valid_max": most}
    about = {key: written(limits[key]) for key in keys}
    about |= {"_Unsigned": np.bytes_("true")} if is_unsigned else {}
    about |= {"_FillValue": written(fill)} if has_fill else {}
    about |= {"scale_factor": scale, "add_offset": 3.0} if scale else {}
    gaps = (meant == fill) & has_fill | (meant < least) & bool(keys)
    gaps |= (meant > most) & (keys not in ((), ("valid_min",)))
    with h5py.File(io.BytesIO(), "w") as file:
        array = file.create_dataset("values", data=written(meant))
        array.attrs.update(about)
        expected = np.where(gaps, np.nan, meant * scale + 3 if scale else meant)
        assert_array_equal(unpacked(array)[:], expected)
        assert_array_equal(unpacked(array)[1:, :, 2:4], expected[1:, :, 2:4])
        earlier = written(meant) * scale + 3 if scale else written(meant)
        earlier = np.where((meant == fill) & has_fill, np.nan, earlier)
        assert_array_equal(unpacked(array, as_stored=True)[:], earlier)


def test_limits_of_the_unpacked_type_are_true_values():
    about = {"scale_factor": 0.5, "valid_range": [1.0, 2.0]}
    array = zarr.create_array({}, data=np.arange(6, dtype="i2"))
    array.attrs.update(about)
    assert_array_equal(unpacked(array)[:], [np.nan, np.nan, 1, 1.5, 2, np.nan])
    array.attrs["valid_range"] = "1 to 2"
    assert_array_equal(unpacked(array)[:], np.arange(6) / 2)


def test_bytes_stay_photos_unless_an_attribute_marks_some_as_missing():
    array = zarr.create_array({}, data=np.array([0, 9, 255], "u1"), zarr_format=2, fill_value=0)
    array.attrs.update({"_ARRAY_DIMENSIONS": ["x"], "valid_range": [0, 255]})
    assert unpacked(array) is array
    array.attrs["_FillValue"] = 255
    assert_array_equal(unpacked(array)[:], [0, 9, np.nan])
    assert unpacked(array, as_stored=True) is array
