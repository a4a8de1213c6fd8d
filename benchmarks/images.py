"""The benchmarks' images. Made-up ones cost about as much to read and decode as real ones."""

from pathlib import Path

import numpy as np
from PIL import Image


def picture(seed: int, width: int, height: int) -> Image.Image:
    """Noise at every scale, as in a photograph. At 500x375 its JPEG has ImageNet's 110 kB."""
    random, pixels = np.random.default_rng(seed), np.zeros((height, width, 3))
    for cell in (64, 16, 4, 1):
        noise = random.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        pixels += np.asarray(Image.fromarray(noise).resize((width, height))) / 4
    return Image.fromarray(pixels.astype(np.uint8))


def jpegs(
    folder: Path, count: int, width: int = 500, height: int = 375, classes: int = 1,
    different: int = 100,
) -> Path:  # fmt: skip
    """Only the first files are different. The others are hard links to those."""
    files = [folder / f"{number % classes:04d}/{number:07d}.jpg" for number in range(count)]
    for number, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        if number < different:
            picture(number, width, height).save(file, quality=92)
        else:
            file.hardlink_to(files[number % different])
    return folder


def cifar(folder: Path, count: int) -> Path:
    """32 pixels a side, in CIFAR-10's binary layout, which every loader keeps in memory."""
    folder.mkdir()
    planes = [np.asarray(picture(seed, 32, 32)).transpose(2, 0, 1) for seed in range(100)]
    rows = b"".join(b"\0" + planes[number % 100].tobytes() for number in range(count))
    for name in ("data_batch_1.bin", "test_batch.bin"):
        (folder / name).write_bytes(rows)
    (folder / "batches.meta.txt").write_text("all")
    return folder


def cifar_in_memory(top: Path, folder: Path) -> Path:
    """Write the class folders in top/train and top/test in CIFAR-10's binary layout."""
    folder.mkdir(exist_ok=True)
    classes = sorted(each.name for each in (top / "train").iterdir() if each.is_dir())
    for split, name in (("train", "data_batch_1.bin"), ("test", "test_batch.bin")):
        with (folder / name).open("wb") as rows:
            for label, title in enumerate(classes):
                for file in sorted((top / split / title).glob("[!.]*")):
                    with Image.open(file) as image:
                        if image.size != (32, 32):
                            raise ValueError(f"{file} is {image.size}, and not 32 by 32 pixels")
                        planes = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
                    rows.write(bytes([label]) + planes.tobytes())
    (folder / "batches.meta.txt").write_text("\n".join(classes))
    return folder
