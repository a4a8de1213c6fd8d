from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from pipelines.plan import Plan
from pipelines.rendering import views
from tests.driver import photo
from tests.pipelines.test_loader import (
    BACKENDS,
    DEVICES,
    GPU_HINTS,
    GRAPH_SHAPE,
    error,
    loader,
    placed_operators,
)

WINDOWS = (640, 400, 240, 100, 30)
PLAN = Plan(seed=1, images=6, batch_size=6)


@pytest.fixture
def photos():
    Path("photos").mkdir()
    for number in range(6):
        photo(number, 427 - 20 * number, 640 - 30 * number).save(
            f"photos/{number}.png", compress_level=0
        )
    return Path("photos").absolute()


def by_pil(file, mirrored, x, y, angle):
    """As the method is described: stretch, turn the whole image, cut each window, and shrink it."""
    image = Image.open(file)
    image = (ImageOps.mirror(image) if mirrored else image).resize((640, 640))
    centered = (640 - 640 * x, 640 - 640 * y)
    turned = image.crop((0, 0, 1280, 1280)).rotate(
        angle, Image.Resampling.BICUBIC, center=(640 * x, 640 * y), translate=centered
    )
    boxes = [[640 + sign * side / 2 for sign in (-1, -1, 1, 1)] for side in WINDOWS]
    windows = np.array([turned.resize((30, 30), Image.Resampling.BILINEAR, box) for box in boxes])
    return torch.tensor((windows - views.MEAN) / views.STD).permute(0, 3, 1, 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_windows_match_an_independent_rendering(photos, backend, device):
    foveated = loader(photos, backend, device, kind="foveated", size=30, fixations=2)
    (scene,) = foveated.scenes(PLAN, [0], 0, 1)
    assert 0 < scene.mirrored.sum() < 6
    points, angles = scene.planned
    ours = scene.look(points, angles)
    assert ours.shape == (12, 15, 30, 30)
    assert ours.is_contiguous(memory_format=torch.channels_last)

    def errors(turn=0):
        theirs = [
            by_pil(photos / f"{index}.png", mirrored, *point, angle + turn)
            for index, mirrored, *own in zip(
                scene.indices, scene.mirrored, points, angles, strict=True
            )
            for point, angle in zip(*own, strict=True)
        ]
        return error(ours.unflatten(1, (5, 3)).flatten(0, 1), torch.cat(theirs))

    found = errors()
    assert (found.mean() < 2, found.max() < 6) == (True, True)
    assert errors(turn=5).mean() > 2 * found.mean()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_can_choose_where_to_look_next_and_ranks_share_the_planned_fixations(
    photos, backend
):
    foveated = loader(photos, backend, kind="foveated", size=30, fixations=3)
    whole = [batch.views for batch in foveated.training(PLAN, range(4), 0, 1)]
    parts = [next(foveated.training(PLAN, [3], rank, 4)).views for rank in range(4)]
    assert torch.equal(torch.cat(parts), whole[3])

    scenes = list(foveated.scenes(PLAN, range(4), 0, 1))  # An old one must stay good.
    for fixation in (2, 0):
        points, angles = (torch.tensor(each[:, fixation]) for each in scenes[0].planned)
        assert torch.equal(scenes[0].look(points.requires_grad_(), angles), whole[0][fixation::3])
    with pytest.raises(ValueError, match=r"not \(6, 2\)"):
        scenes[0].look([0.5, 0.5])


def test_both_stages_are_on_the_gpu():
    pytest.importorskip("nvidia.dali")
    from pipelines.rendering.dali import graphs

    shape = GRAPH_SHAPE
    options = {"batch_size": 4, "num_threads": 1, "device_id": None}
    placed = placed_operators(graphs.stage_one(iter([]), shape, [30, 640], GPU_HINTS, **options))
    placed |= placed_operators(graphs.stage_two(2, 30, True, **options))
    assert {name for name, device in placed if device == "cpu"} <= {
        "ExternalSource",
        "_ExternalSource",
    }
    assert {("decoders__Image", "mixed"), ("Resize", "gpu"), ("WarpAffine", "gpu")} <= placed
