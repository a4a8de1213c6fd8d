"""DICOM files give the values that their headers declare."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from hpc.errors import InputError, MissingPackage
from pipelines.decoding import scans
from tests.pipelines.stores.scans.writing import (
    assert_images,
    dicom,
    item,
    left_out,
    new,
    noise,
    opened,
    reasons,
)
from tests.pipelines.stores.test_stores import labels_of

FRAMES = noise(3, 8, 10, below=4000)


def scale(slope, intercept):
    own = item(RescaleSlope=slope, RescaleIntercept=intercept)
    return item(PixelValueTransformationSequence=[own])


def test_slopes_tables_and_inversion_are_applied_to_each_frame():
    stored, table = FRAMES.astype(float), noise(256, below=60_000)
    lookup = item(LUTDescriptor=[256, 10, 16])
    lookup.add_new("LUTData", "OW", table.tobytes())
    dicom("set/0.dcm", FRAMES, RescaleSlope=0.5, RescaleIntercept=-1024)
    dicom("set/1.dcm", FRAMES[0], "MONOCHROME1", 12, RescaleSlope=2, RescaleIntercept=1)
    dicom("set/2.dcm", FRAMES[0] % 300, ModalityLUTSequence=[lookup])
    dicom("set/3.dcm", FRAMES, SharedFunctionalGroupsSequence=[scale(3, 4)])
    dicom("set/4.dcm", FRAMES, PerFrameFunctionalGroupsSequence=[scale(n, 0) for n in (1, 2, 3)])
    assert_images(opened("set"), [
        *(stored / 2 - 1024),
        (4095 - stored[0]) * 2 + 1,
        table[np.clip(FRAMES[0].astype(int) % 300 - 10, 0, 255)],
        *(3 * stored + 4),
        *(stored * [[[1]], [[2]], [[3]]]),
    ])  # fmt: skip


def test_palettes_and_luminance_become_rgb():
    places, palette = noise(8, 10, dtype="u1"), noise(256, 3, below=60_000)
    tables = {}
    for colour, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        tables[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tables[f"{colour}PaletteColorLookupTableData"] = table.tobytes()
    assert_images(opened(dicom("a.dcm", places, "PALETTE COLOR", **tables)), [palette[places]])
    orange = np.full((16, 16, 3), (230, 120, 30), "u1")
    Image.fromarray(orange).save("b.jpg", quality=100)
    packed = uid.JPEGBaseline8Bit, [Path("b.jpg").read_bytes()]
    assert_images(opened(dicom("b.dcm", orange, "YBR_FULL", packed=packed)), [orange], atol=2)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEGLosslessSV1,
            lambda x: imagecodecs.jpeg8_encode(x, lossless=True, bitspersample=16),
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda x: imagecodecs.jpeg2k_encode(x, codecformat="j2k")),
        (uid.DeflatedExplicitVRLittleEndian, None),
    ],
)
def test_compressed_frames_keep_their_values_and_their_sign(syntax, encode):
    signed = FRAMES.astype("i2") - 2000
    frames = encode and [encode(each.view("u2")) for each in signed]
    assert_images(opened(dicom("a.dcm", signed, packed=(syntax, frames))), signed)


def test_files_need_no_extension_and_those_with_no_image_are_counted():
    names = ["train/ill/IM01", "train/well/1.2.840.11", "train/well/1.2.840.12", "val/ill/IM01"]
    for name, image in zip(names, [*FRAMES, FRAMES[0]], strict=True):
        dicom(f"set/{name}", image)
    old = pydicom.dcmread("set/train/ill/IM01")
    old.preamble, old.file_meta = None, pydicom.dataset.FileMetaDataset()
    old.save_as("set/train/ill/IM01", implicit_vr=True)
    dicom("set/train/ill/DICOMDIR", SOPClassUID=uid.MediaStorageDirectoryStorage)
    dicom("set/train/reports/1.dcm", SOPClassUID=uid.BasicTextSRStorage)
    dicom("set/train/well/drawn.dcm", FRAMES, SOPClassUID=uid.SegmentationStorage)
    new("set/train/well/VERSION").write_text("some words")
    assert_images(source := opened("set"), FRAMES)
    assert labels_of(source) == ["ill", "well", "well"]
    counts = {reason.split(",")[0]: count for reason, count in left_out(source).items()}
    assert counts["DICOM files that have no pixels"] == 2
    assert (counts["extensionless files"], sum(counts.values())) == (1, 5)
    assert len(opened("set", masks=("none",))) == 6
    assert_images(opened("set/train/well/1.2.840.11"), FRAMES[1:2])
    assert_images(opened("set/*/ill/IM*", split="val"), FRAMES[:1])
    with pytest.raises(InputError, match="1 of the DICOM files that have no pixels"):
        opened("set/train/reports")


def test_scans_beside_as_many_pictures_need_a_key():
    dicom("set/IM1", FRAMES[0])
    dicom("set/IM2", FRAMES[1])
    Image.new("RGB", (8, 8)).save("set/logo.png")
    with pytest.raises(InputError, match=r"Set data\.images to pictures or to dicom"):
        opened("set")
    assert_images(opened("set", images="dicom"), FRAMES[:2])


@pytest.mark.filterwarnings("ignore:End of file")
def test_a_bad_file_or_frame_spoils_only_itself_and_gives_its_cause():
    def cut(file, end):
        file.write_bytes(file.read_bytes()[:end])

    good = [imagecodecs.jpegls_encode(each) for each in FRAMES]
    cut(dicom("set/0.dcm", FRAMES[0]), 400)
    cut(dicom("set/1.dcm", FRAMES), -20)
    cut(dicom("set/2.dcm", FRAMES[0], packed=(uid.JPEGLSLossless, good[:1])), -40)
    dicom("set/3.dcm", FRAMES, packed=(uid.JPEGLSLossless, [good[0], bytes(50), good[2]]))
    dicom("set/4.dcm", FRAMES[0], packed=(uid.MPEG2MPML, [bytes(50)]))
    new("set/5.dcm").write_text("some words")
    dicom("set/6.dcm", FRAMES[0])
    source = opened("set")
    dicom("set/6.dcm", FRAMES)
    causes = ["cut short", None, None, "cut short", "cut short", None, "damaged", None]
    causes += ["MPEG2", "not an image", "it has 3 images, and it was listed with 1"]
    for found, cause in zip(reasons(source), causes, strict=True):
        assert cause in found if cause else found is None, found


def test_headers_are_read_once_for_all_starts_until_a_volume_changes(monkeypatch):
    for number in range(3):
        dicom(f"set/{number}.dcm", FRAMES)
    first = opened("set")
    with monkeypatch.context() as patch:
        patch.setattr(scans, "scan_of", None)
        again = opened("set")
    assert (len(again), again.groups.tolist()) == (9, first.groups.tolist())
    dicom("set/1.dcm", FRAMES[:2])
    assert len(opened("set")) == 8


def test_a_missing_library_is_one_line(monkeypatch):
    dicom("a.dcm", FRAMES)
    monkeypatch.delitem(sys.modules, "pipelines.decoding.scans.dicom", raising=False)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(MissingPackage, match=r"^to read this DICOM, run `pip install pydicom.*$"):
        opened("a.dcm")
