"""Finding or downloading the files of CIFAR and MNIST. This can run on a login node."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hpc.errors import InputError
from hpc.storage import cache, download
from pipelines.config import Location
from pipelines.formats.names import Split

DEMO_FOLDER = Path(__file__).parent.parent / "demo"
DEMO_COUNTS = {"train": 5000, "val": 1000}

FASHION_CLASSES = (
    "t-shirt", "trouser", "pullover", "dress", "coat",
    "sandal", "shirt", "sneaker", "bag", "ankle boot",
)  # fmt: skip


@dataclass(frozen=True)
class Published:
    url: str
    md5s: dict[str, str]
    """Each file's MD5. Where there is a second, it is that of Debian's copy, which is compressed
    differently."""

    training_images: int


SETS = {
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
        50_000,
    ),
    "cifar100": Published(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
        50_000,
    ),
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        60_000,
    ),
    "fashion-mnist": Published(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d "
            "cf8536b0aa1a6ac5fa3f23001093305c",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe "
            "10bea18fdb374794d4bb42e356e600c9",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79 "
            "f78720b4224f21cce2f2ccf2d7a94c9a",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310 "
            "0d30e22e447f3c33dab9ed536400ac01",
        },
        60_000,
    ),
}

_CIFAR = [
    *(f"cifar-{n}-{kind}" for n in (10, 100) for kind in ("python", "binary")),
    *("cifar-10-batches-py", "cifar-10-batches-bin"),
]
_CIFAR_MARKS = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
_IDX_FOLDERS = ("", "raw", "MNIST/raw", "FashionMNIST/raw")


@dataclass(frozen=True)
class Files:
    kind: Literal["idx", "cifar"]
    paths: tuple[Path, ...]
    """For IDX, the images and the labels. For CIFAR, an archive or a folder."""

    split: Split
    classes: tuple[str, ...] = ()


def fetch(name: str) -> Path:
    """Return the folder that has a named set's files, after downloading any that it lacks."""
    if name == "demo":
        return DEMO_FOLDER
    folder = cache.folder() / "datasets" / name
    for file, md5s in SETS[name].md5s.items():
        download.fetch(f"{SETS[name].url}/{file}", folder / file, md5s.split())
    return folder


def find(location: Location, split: Split) -> Files | None:
    """Return the files of a split, or None if the location is not one of these sets."""
    path = location if isinstance(location, Path) else fetch(location)
    one_file = re.search(r"images.idx3.ubyte", path.name) and path.is_file()
    if one_file:
        return _idx(path, split)
    stem = {"train": "train", "val": "t10k"}[split]
    names = [f"{stem}-images{mark}idx3-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    found = [
        next((_idx(file, split) for name in names if (file := path / sub / name).is_file()), None)
        for sub in _IDX_FOLDERS
    ]
    if path.name.removesuffix(".tar.gz") in _CIFAR and path.is_file():
        found.append(Files("cifar", (path,), split))
    for name in ["", *_CIFAR]:
        if any((path / name / mark).is_file() for mark in _CIFAR_MARKS) and _has_batch(path / name):
            found.append(Files("cifar", (path / name,), split))
        elif name and (archive := path / f"{name}.tar.gz").is_file() and not _unpacked(archive):
            found.append(Files("cifar", (archive,), split))
    sets = [files for files in found if files]
    if len(sets) > 1:
        choices = " and ".join(str(files.paths[0]) for files in sets[:2])
        raise InputError(f"{path} holds several data sets: {choices}. Name the one that you mean.")
    return sets[0] if sets else None


def _idx(images: Path, split: Split) -> Files:
    labels = images.with_name(re.sub(r"images(.)idx3", r"labels\1idx1", images.name))
    place = "/".join(images.parts[-3:]).lower()
    is_fashion = "fashion" in place or images.parent == DEMO_FOLDER
    return Files("idx", (images, labels), split, FASHION_CLASSES if is_fashion else ())


def _has_batch(folder: Path) -> bool:
    return any((folder / n).is_file() for n in ("test", "test.bin", "test_batch", "test_batch.bin"))


def _unpacked(archive: Path) -> bool:
    name = archive.name.removesuffix(".tar.gz")
    renamed = {"cifar-10-python": "cifar-10-batches-py", "cifar-10-binary": "cifar-10-batches-bin"}
    return _has_batch(archive.with_name(renamed.get(name, name)))
