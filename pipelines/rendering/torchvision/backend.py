"""Rendering views with PIL and torchvision: the reference for DALI, and its stand-in."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torchvision
from PIL import Image
from torch.nn.functional import grid_sample
from torchvision.transforms.v2 import functional as F

from pipelines.decoding import conversion, images
from pipelines.decoding.images import BadImage, Sample
from pipelines.rendering import foveation
from pipelines.rendering.interface import Matrices, Order, OrderShape, Warp
from pipelines.rendering.views import Views

MOST_GPU_SHRINKING = 150
"""The two axes' factors, added. Near 186, CUDA's antialiasing runs out of shared memory."""


def render(orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[torch.Tensor]:
    if shape.levels:
        return foveation.in_two_stages(pyramids, orders, shape)
    if shape.pixels.are_photos:
        return _of_photos(orders, shape)
    return (_of_any_bands(order, shape).to(shape.device) for order in orders)


def pyramids(orders: Iterator[Order[Any]], shape: OrderShape) -> Iterator[Warp]:
    with ThreadPoolExecutor(shape.threads) as pool:
        for order in orders:
            decoded = pixels_of(order.samples, shape.device, pool)
            levels = [torch.stack([_resized(image, n) for image in decoded]) for n in shape.levels]
            yield partial(_warp, levels, shape.size)


def decodes(sample: Sample, device: torch.device) -> bool:
    try:
        with ThreadPoolExecutor(1) as pool:
            pixels_of([sample], device, pool)
    except (BadImage, RuntimeError):
        return False
    return True


def pixels_of(
    samples: Sequence[Sample], device: torch.device, pool: Executor
) -> list[torch.Tensor]:
    """Return each image on the device, as (3, height, width)."""
    # nvJPEG does not turn an image upright.
    on_gpu = [device.type == "cuda" and images.is_plain_jpeg(sample) for sample in samples]
    others = pool.map(
        images.picture, (s for s, gpu in zip(samples, on_gpu, strict=True) if not gpu)
    )
    files = [torch.tensor(s.data) for s, gpu in zip(samples, on_gpu, strict=True) if gpu]
    if files:
        # The decoder writes on a stream of its own, into memory that the last step may still use.
        torch.cuda.current_stream(device).synchronize()
    jpegs = iter(torchvision.io.decode_jpeg(files, "RGB", device) if files else ())
    return [next(jpegs) if gpu else F.pil_to_tensor(next(others)).to(device) for gpu in on_gpu]


def _of_photos(orders: Iterator[Order[Views]], shape: OrderShape) -> Iterator[torch.Tensor]:
    device = shape.device
    with ThreadPoolExecutor(shape.threads) as pool:
        for order in orders:
            on_gpu = pixels_of(order.samples, device, pool) if device.type == "cuda" else None
            pictures = [] if on_gpu else list(pool.map(images.picture, order.samples))
            groups, end = [], 0
            for count, size in shape.groups:
                views = order.views.part(slice(end, end := end + count))
                if on_gpu:
                    crops = crops_by_torch(on_gpu, views, size)
                else:
                    crop = partial(_crops_by_pil, size=size)
                    crops = torch.stack(list(pool.map(crop, pictures, views.box.tolist())))
                groups.append(_finish(crops, views, shape).permute(0, 1, 3, 4, 2).flatten(1))
            yield torch.cat(groups, 1).view(-1, *shape.row)


def _of_any_bands(order: Order[Views], shape: OrderShape) -> torch.Tensor:
    """Render images that are no 8-bit photos, one view at a time."""
    rows, views, pixels = [], order.views, shape.pixels
    for number, sample in enumerate(order.samples):
        image = torch.from_numpy(conversion.scaled(sample.data, pixels)).permute(2, 0, 1)
        for at in ((number, view) for view in range(len(shape.sizes))):
            box, size = torch.tensor(views.box[at])[:, None], shape.sizes[at[1]]
            down = _bicubic_weights(box[0], box[2], size, image.shape[1])
            view = down @ image @ _bicubic_weights(box[1], box[3], size, image.shape[2]).mT
            color, lift = torch.tensor(views.color[at]), torch.tensor(views.lift[at])
            means = view.mean((1, 2), keepdim=True)
            if len(view) == 3:
                view = torch.einsum("ij,jyx->iyx", color, view) + lift @ means.flatten()
            else:
                view = color[0, 0] * view + lift.sum() * means
            if views.blur_window[at] > 1:
                view = F.gaussian_blur(
                    view, int(views.blur_window[at]), float(views.blur_sigma[at])
                )
            view = torch.where(view > 0.5, 1 - view, view) if views.solarize[at] else view
            view = F.normalize(view.flip(-1) if views.flip[at] else view, pixels.mean, pixels.std)
            rows.append(view.permute(1, 2, 0).flatten())
    return torch.cat(rows).view(-1, *shape.row)


def _crops_by_pil(image: Image.Image, boxes: list[list[float]], size: int) -> torch.Tensor:
    crops = [
        image.resize((size, size), Image.Resampling.BICUBIC, box=(left, top, right, bottom))
        for top, left, bottom, right in boxes
    ]
    return torch.stack([F.pil_to_tensor(crop) for crop in crops]).float()


def crops_by_torch(pixels: Sequence[torch.Tensor], views: Views, size: int) -> torch.Tensor:
    """Do what PIL does, on any device. torchvision's resize would not see past a crop's edge."""
    crops = []
    for image, box in zip(pixels, torch.tensor(views.box).to(pixels[0].device), strict=True):
        down = _bicubic_weights(box[:, 0], box[:, 2], size, image.shape[1])
        across = _bicubic_weights(box[:, 1], box[:, 3], size, image.shape[2])
        narrowed = (image.float() @ across.mT[:, None]).clamp(0, 255)
        crops.append(down[:, None] @ narrowed)
    return torch.stack(crops).round().clamp(0, 255)


def _bicubic_weights(
    start: torch.Tensor, end: torch.Tensor, size: int, length: int
) -> torch.Tensor:
    """Return (views, size, length): how much each pixel of a crop takes from each of the image."""
    scale = ((end - start) / size)[:, None, None]
    centers = torch.arange(max(size, length), device=start.device) + 0.5
    wanted = start[:, None, None] + scale * centers[:size, None]
    x = ((centers[:length] - wanted) / scale.clamp(min=1)).abs().clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(-1, keepdim=True)


def _finish(crops: torch.Tensor, views: Views, shape: OrderShape) -> torch.Tensor:
    """Do all that follows the resize, to crops shaped (images, views, 3, size, size)."""
    color, lift = (torch.tensor(part).to(crops.device) for part in (views.color, views.lift))
    # Sums of whole numbers in fp64 are exact, in whatever order the batch's size has them made.
    mean = (crops.sum((-1, -2), dtype=torch.float64) / crops.shape[-1] ** 2).float()
    colored = (mean * lift).sum(-1)[..., None, None, None]
    for channel in range(3):
        colored = colored + color[..., channel, None, None] * crops[:, :, channel, None]
    colored.clamp_(0, 255)
    for at in zip(*(views.blur_window > 1).nonzero(), strict=True):
        window, sigma = int(views.blur_window[at]), float(views.blur_sigma[at])
        colored[at] = F.gaussian_blur(colored[at], window, sigma)
    for at in zip(*views.solarize.nonzero(), strict=True):
        colored[at] = 255 * F.solarize(colored[at] / 255, 0.5)
    flip = torch.tensor(views.flip > 0).to(crops.device)[..., None, None, None]
    flipped = torch.where(flip, colored.flip(-1), colored)
    normalized: torch.Tensor = F.normalize(flipped, shape.mean, shape.std)
    return normalized


def _resized(image: torch.Tensor, side: int) -> torch.Tensor:
    shrunk: torch.Tensor = F.resize(
        image.cpu() if sum(image.shape[1:]) > MOST_GPU_SHRINKING * side else image, [side, side]
    )
    return shrunk.to(image.device)


def _warp(levels: Sequence[torch.Tensor], size: int, matrices: Matrices) -> torch.Tensor:
    device = levels[0].device
    y, x = torch.meshgrid([torch.arange(size, device=device) + 0.5] * 2, indexing="ij")
    centers = torch.stack([x, y, torch.ones_like(x)], -1)[:, :, None]
    windows = []
    for level, matrix in zip(levels, torch.from_numpy(matrices).to(device), strict=True):
        # Not a matrix product: TF32 would put a point off by a third of a pixel.
        grid = (matrix[:, None, None] * centers).sum(-1) * 2 / level.shape[-1] - 1
        windows.append(grid_sample(level.float(), grid, align_corners=False))
    return torch.cat(windows, 1).permute(0, 2, 3, 1)
