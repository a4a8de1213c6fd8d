"""NIfTI and FITS files give their slices, wherever they lie."""

import errno
import itertools
import os
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pytest
from astropy.io import fits

from hpc.errors import InputError
from pipelines.decoding import decoders
from pipelines.stores import storage
from pipelines.stores.scans import opening
from tests.pipelines.stores.scans.writing import (
    assert_images,
    dicom,
    left_out,
    nifti,
    noise,
    opened,
    reasons,
    sky,
)

VOLUME = noise(6, 7, 3, dtype="i2")


def slices(volume):
    return [volume[:, :, z].T for z in range(volume.shape[2])]


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_each_slice_at_each_time_is_scaled(kind):
    series = noise(6, 7, 3, 2, dtype="i2")
    file, true = nifti("a.nii.gz", series, scale=(0.5, 10), kind=kind), series / 2 + 10
    assert_images(opened(file), slices(true[..., 0]) + slices(true[..., 1]))
    assert_images(opened(file, axes="xyzc"), true.transpose(2, 1, 0, 3))


def test_a_slice_looks_the_same_however_its_axes_are_stored():
    # In DICOM's order, x runs to the patient's left and y to the back.
    image = nibabel.Nifti1Image(VOLUME, np.diag([-1, -1, 1, 1]))
    for n, (x, y, a, b) in enumerate(itertools.product([0, 1], [0, 1], [1, -1], [1, -1])):
        if x != y:
            turned = image.as_reoriented(np.array([[x, a], [y, b], [2, 1]]))
            file = nifti(f"{n}.nii", np.asarray(turned.dataobj), turned.affine)
            assert_images(opened(file), slices(VOLUME))


def test_volumes_are_joined_as_bands_and_masks_are_asked_about():
    for case, ending in itertools.product("ab", ("t1", "t2", "seg")):
        nifti(f"set/{case}_{ending}.nii.gz", VOLUME[..., : 2 + (case == "a")] + len(case + ending))
    nifti("set/b_t2.nii.gz", VOLUME)
    with pytest.raises(InputError, match=r"data\.masks=_seg"):
        opened("set")
    assert len(opened("set", masks=("_seg",), images=".nii.gz")) == 11
    source = opened("set", bands=("t1.nii.gz", "t2.nii.gz"))
    assert (source.fetch([1])[0] == VOLUME[:, :, 1].T[..., None] + [3, 3]).all()
    assert "it has 2 images, and another band has 3" in str(source.fetch([3])[0])


@pytest.mark.parametrize("name", ["a.nii.gz", "a.zip"])
def test_a_compressed_volume_is_inflated_once_for_all_ranks(name, monkeypatch):
    volume = noise(128, 128, 200, dtype="i2")
    if name == "a.zip":
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(nifti("a.nii", volume))
    else:
        nifti(name, volume)
    source, sizes, pread = opened(name), [], os.pread
    source.fetch([0])
    opening._kept.cache_clear()
    monkeypatch.setattr(os, "pread", lambda *own: sizes.append(own[1]) or pread(*own))
    for z in (199, 150):
        assert (source.fetch([z])[0][..., 0] == volume[:, :, z].T).all()
    assert sum(sizes) < Path(name).stat().st_size / 2


def test_a_failing_disk_is_waited_for_and_is_no_bad_file(monkeypatch):
    source, pread = opened(nifti("a.nii.gz", noise(64, 64, 9))), os.pread
    calls = itertools.count()

    def failing(*own):
        if next(calls) == 2:
            raise OSError(errno.EIO, "Input/output error")
        return pread(*own)

    monkeypatch.setattr(storage, "RETRY_AFTER_S", [0])
    monkeypatch.setattr(os, "pread", failing)
    assert reasons(source) == [None] * 9


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.fits", "a.fits.gz"])
def test_a_volume_that_is_cut_short_says_so(name):
    cube = noise(64, 64, 64)
    file = nifti(name, cube) if "nii" in name else sky(name, fits.PrimaryHDU(cube))
    file.write_bytes(file.read_bytes()[:-20_000])
    assert "cut short" in reasons(opened(file, axes="zyx" if "fits" in name else None))[-1]


def test_fits_values_are_scaled_and_blanks_are_missing():
    stored = noise(8, 10, dtype="i2")
    for name, kind in (("0.fits", fits.PrimaryHDU), ("1.fits.gz", fits.ImageHDU)):
        (hdu := kind(stored)).header.update(BSCALE=0.25, BZERO=5, BLANK=int(stored[0, 0]))
        sky(f"set/{name}", hdu)
    unsigned = noise(8, 10, below=65_000)
    sky("set/2.fit", fits.PrimaryHDU(unsigned[None, None]))
    sky("set/3.fits.fz", fits.CompImageHDU(unsigned))
    sky("set/4.fits.fz", fits.CompImageHDU(noise(8, 10, dtype="f4") / 7))
    sky("set/5.fits", fits.BinTableHDU.from_columns([fits.Column("flux", "E", array=[1])]))
    true = np.where(stored == stored[0, 0], np.nan, stored / 4 + 5)
    source = opened("set")
    assert_images(source, [true, true, unsigned, unsigned, fits.getdata("set/4.fits.fz")])
    assert left_out(source) == {"FITS files that hold no image": 1}
    assert (decoders.decode(Path("set/2.fit").read_bytes()).values[..., 0] == unsigned).all()


def test_extensions_and_cubes_are_chosen_by_convention_or_by_a_key():
    planes = noise(5, 8, 10, dtype="f4")

    def with_names(*names):
        return sky("-".join(names) + ".fits", *map(fits.ImageHDU, planes, [None] * 5, names))

    assert_images(source := opened(with_names("SCI", "ERR", "SCI", "DQ")), planes[[0, 2]])
    assert left_out(source) == {"FITS extensions that data.hdu can choose": 2}
    assert_images(opened(with_names("CCD1", "CCD2", "MASK")), planes[:2])
    with pytest.raises(InputError, match=r"(?s)RAW-MODEL\.fits: .*RAW, MODEL.*Set data\.hdu"):
        opened(file := with_names("RAW", "MODEL"))
    assert_images(opened(file, hdu=("mod*",)), planes[1:2])
    assert_images(opened(file, hdu=("1",)), planes[:1])
    assert_images(opened(sky("few.fits", fits.PrimaryHDU(planes[:3]))), [np.dstack(planes[:3])])
    with pytest.raises(InputError, match=r"Set data\.axes"):
        opened(file := sky("cube.fits", fits.PrimaryHDU(planes[None])))
    assert_images(opened(file, axes="zyx"), planes)
    assert_images(opened(file, axes="cyx"), [np.dstack(planes)])


@pytest.mark.parametrize("way", ["list.txt", "a.tar", "stored.zip", "deflated.zip"])
def test_scans_are_read_in_lists_and_archives_and_none_stays_open(way):
    frames = noise(2, 8, 10)
    files = [dicom("a.dcm", frames), dicom("b.dcm", frames[0]), nifti("c.nii.gz", VOLUME)]
    files.append(sky("d.fits" if "deflated" in way else "d.fits.gz", *map(fits.ImageHDU, frames)))
    expected = [*frames, frames[0], *slices(VOLUME), *frames]
    if way == "list.txt":
        Path(way).write_text("\n".join(map(str, files)))
    elif way == "a.tar":
        with tarfile.open(way, "w") as archive:
            [*map(archive.add, files)]
    else:
        with zipfile.ZipFile(way, "w", zipfile.ZIP_DEFLATED * ("deflated" in way)) as archive:
            [*map(archive.write, files)]
        assert_images(opened(way, images="nifti"), expected[3:6])
        assert_images(opened(way, images="fits"), expected[6:])
        expected = expected[:3]
    source = opened(way, images="dicom" if "zip" in way else None)
    assert_images(source, expected)
    before = psutil.Process().num_fds()
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(assert_images, [source] * 4, [expected] * 4)]
    assert psutil.Process().num_fds() <= before
