import gzip
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from hpc.errors import InputError
from pipelines.formats import published
from pipelines.reading.sources import open_source
from tests.pipelines.formats.test_formats import listed


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("protocol", [2, 4])
def test_cifars_pickles_are_read_without_being_loaded(protocol):
    random = np.random.default_rng(0)
    planes, labels = random.integers(0, 256, (2000, 3072), np.uint8), random.integers(0, 3, 2000)
    batch = {b"fine_labels": labels.tolist(), b"coarse_labels": [0] * 2000, b"data": planes}
    Path("root/cifar-100-python").mkdir(parents=True)
    meta = {b"fine_label_names": [b"a", b"b", b"c"], b"coarse_label_names": [b"z"], b"x": Trap()}
    for name, content in {"train": batch, "test": batch, "meta": meta}.items():
        Path("root/cifar-100-python", name).write_bytes(pickle.dumps(content, protocol))
    with tarfile.open("cifar-100-python.tar.gz", "w:gz", compresslevel=0) as tar:
        tar.add("root/cifar-100-python", "cifar-100-python")
    for path in ("root", "root/cifar-100-python", "cifar-100-python.tar.gz"):
        source = open_source(Path(path), "train")
        assert (source.classes, source.labels.tolist()) == (["a", "b", "c"], labels.tolist())
        assert source.read(1999).data[5, 7, 2] == planes[1999, 2 * 1024 + 5 * 32 + 7]
    assert not Path("sprung").exists()


def test_cifars_binary_files_are_read_in_order():
    folder = Path("cifar-10-batches-bin")
    folder.mkdir()
    (folder / "batches.meta.txt").write_text("a\nb\nc\n\n")
    for name, label in {"data_batch_2": 1, "data_batch_1": 0, "test_batch": 2}.items():
        (folder / f"{name}.bin").write_bytes(bytes([label] + [10] * 1024 + [20] * 2048))
    assert [list(listed(folder, split).values()) for split in ("train", "val")] == [
        ["a", "b"],
        ["c"],
    ]
    assert open_source(folder, "val").read(0).data[0, 0].tolist() == [10, 20, 20]


def test_mnist_is_read_as_torchvision_reads_it():
    import torchvision

    raw = Path("data/FashionMNIST/raw")
    raw.mkdir(parents=True)
    for file in published.DEMO_FOLDER.glob("*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    theirs, ours = (
        torchvision.datasets.FashionMNIST("data", train=False),
        open_source(Path("data"), "val"),
    )
    assert ours.labels.tolist() == theirs.targets.tolist()
    assert np.array_equal(ours.read(999).data[..., 1], theirs.data[999])
    shutil.copytree(raw, "data/MNIST/raw")
    with pytest.raises(InputError, match="holds several data sets"):
        open_source(Path("data"), "val")


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_demo_set_has_ten_classes_of_about_equal_size(split):
    source = open_source("demo", split)
    assert len(source) == len(source.labels) == published.DEMO_COUNTS[split]
    np.testing.assert_allclose(np.bincount(source.labels) / len(source), [0.1] * 10, atol=0.02)
