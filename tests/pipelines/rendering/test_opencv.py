"""What is particular to the opencv backend. test_loader.py compares all backends."""

import io
import platform
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from hpc.errors import Problem
from hpc.state import diagnosis
from pipelines.decoding import images
from pipelines.rendering.opencv import per_image, resampling
from pipelines.rendering.opencv.workers import _pool
from tests.driver import ROOT, is_alive, photo, wait_until
from tests.pipelines.test_loader import (
    MEAN_TOLERANCE,
    VIEW_TOLERANCE,
    batches,
    error,
    loader,
    turned,
)


@pytest.mark.parametrize("kernel", ["BICUBIC", "BILINEAR"])
@pytest.mark.parametrize("resize", [resampling.by_cykooz, resampling.by_products])
def test_resizing_is_pils_for_any_box(resize, kernel):
    random, differences = np.random.default_rng(0), []
    for _ in range(30):
        height, width, size = random.integers(1, [300, 1500, 100]).tolist()
        pixels = random.integers(0, 256, (height, width, 3), np.uint8)
        top, left = random.uniform(0, [height - 1, width - 1]).astype(np.float32).tolist()
        ends = random.uniform([top + 1, left + 1], [height, width]).astype(np.float32).tolist()
        boxes = [(top, left, *ends), (0, 0, height, width)]
        views = resize(pixels, [(box, size) for box in boxes], getattr(resampling, kernel))
        for ours, (top, left, bottom, right) in zip(views, boxes, strict=True):
            # In one call, PIL would take the height first for some shapes, and so round otherwise.
            image, resample = Image.fromarray(pixels), Image.Resampling[kernel]
            theirs = image.resize((size, height), resample, (left, 0, right, height))
            theirs = theirs.resize((size, size), resample, (0, top, size, bottom))
            differences.append(np.abs(ours - np.asarray(theirs, int)).ravel())
    differences = np.concatenate(differences)
    assert differences.max() <= 2
    assert (differences > 0).mean() < 0.01


@pytest.mark.parametrize(
    ("machine", "first_edition", "expected"),
    [
        ("x86_64", False, "by_cykooz"),
        ("x86_64", True, "by_products"),
        ("aarch64", False, "by_products"),
    ],
)
def test_a_new_run_gets_the_faster_resize_where_it_has_a_wheel(
    machine, first_edition, expected, monkeypatch
):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert resampling.choose(first_edition).__name__ == expected


@pytest.mark.parametrize(("shrinking", "reduction"), [(7.9, 1), (8, 2), (16, 4), (99, 8)])
def test_a_jpeg_is_decoded_as_small_as_the_views_allow(shrinking, reduction):
    photo(0, 160, 243).save(file := io.BytesIO(), "JPEG")
    pixels, found = per_image.decode(images.inspect(file.getvalue()), shrinking)
    assert (found, pixels.shape) == (reduction, (160 // reduction, -(-243 // reduction), 3))


def test_views_of_large_jpegs_match_torchvisions_even_if_they_are_turned():
    Path("large").mkdir()
    for number, size in enumerate([(1200, 1600), (1201, 1603), (403, 602)]):
        photo(number, *size).save(f"large/{number}.jpg", quality=90)
        turned(photo(number, *size), f"large/{number}-turned.jpg", quality=90)
    ours, theirs = (
        torch.cat(batches(loader(Path("large").absolute(), name, size=16), range(3), batch_size=6))
        for name in ("opencv", "torchvision")
    )
    assert error(ours, theirs).mean() < MEAN_TOLERANCE
    assert error(ours, theirs).max() < VIEW_TOLERANCE


def workers_of(parent):
    children = psutil.Process(parent).children()
    return [
        n
        for n in children
        if is_alive(n.pid) and "pipelines.rendering.opencv.workers" in n.cmdline()
    ]


def test_workers_outlive_a_request_to_stop_and_a_killed_one_restarts_the_run():
    demo = loader("demo", "opencv")
    expected = batches(demo, range(3))
    workers = workers_of(None)
    assert len(workers) >= 2
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
        worker.send_signal(signal.SIGINT)
    torch.testing.assert_close(batches(demo, range(3)), expected, rtol=0, atol=0)

    for worker in workers:
        worker.kill()
    with pytest.raises(Problem, match="ended with SIGKILL") as raised:
        batches(demo, range(3))
    assert diagnosis.diagnose(f"error: {raised.value}", 1).kind == "machine"
    _pool.cache_clear()  # Later tests must not find a dead worker.


@pytest.mark.slow
def test_workers_end_with_a_trainer_that_is_killed(start):
    code = (
        "import sys; sys.path.insert(0, sys.argv[1])\n"
        "from tests.pipelines.test_loader import batches, loader\n"
        "batches(loader('demo', 'opencv'), range(4)); print(flush=True)\n"
        "import time; time.sleep(100)"
    )
    trainer = start([sys.executable, "-c", code, ROOT])
    trainer.stdout.readline()
    workers = workers_of(trainer.pid)
    assert len(workers) == 2
    trainer.kill()
    wait_until(lambda: not any(is_alive(worker.pid) for worker in workers), timeout=20)
