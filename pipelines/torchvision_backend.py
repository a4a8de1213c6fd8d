"""Rendering views with PIL and torchvision: the reference for DALI, and its stand-in."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from PIL import Image
from torchvision.transforms.v2 import functional as F

from pipelines.sources import decode
from pipelines.views import MEAN, STD, Order, OrderShape, Views


def render(
    orders: Iterator[Order], shape: OrderShape, device: torch.device, threads: int
) -> Iterator[torch.Tensor]:
    """Yield each order as (images, views, height, width, 3)."""
    with ThreadPoolExecutor(threads) as pool:
        for order in orders:
            images = pool.map(partial(_image, order, shape), range(len(order.samples)))
            yield torch.stack(list(images))


def _image(order: Order, shape: OrderShape, index: int) -> torch.Tensor:
    data = order.samples[index].data
    image = decode(data.tobytes()) if shape.encoded else Image.fromarray(data)
    views = [_view(image, shape.size, order.views, (index, view)) for view in range(shape.views)]
    return torch.stack(views)


def _view(image: Image.Image, size: int, views: Views, at: tuple[int, int]) -> torch.Tensor:
    top, left, bottom, right = views.box[at].tolist()
    crop = image.resize((size, size), Image.Resampling.BICUBIC, box=(left, top, right, bottom))
    view: torch.Tensor = F.pil_to_tensor(crop).float()

    offset = view.mean((1, 2)) @ torch.tensor(views.lift[at])
    view = (torch.tensordot(torch.tensor(views.color[at]), view, dims=1) + offset).clamp(0, 255)
    if views.blur_window[at] > 1:
        view = F.gaussian_blur(view, int(views.blur_window[at]), float(views.blur_sigma[at]))
    if views.flip[at]:
        view = F.horizontal_flip(view)
    view = F.normalize(view, MEAN, STD)
    return view.permute(1, 2, 0)
