"""The peers, as their users would write them: albumentations, lightly, and plain torchvision.

All get our recipe's images, views, model, precision, optimiser and cores.
"""

import os
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms as T

from pipelines.config import ViewsConfig
from pipelines.rendering.views import BLUR_SIGMA
from pipelines.stores.interface import Source
from train.data.sets import Data
from train.distributed.parallel import Replicated
from train.distributed.world import World
from train.learning import optim
from train.network import Network

# Without these, each would ask a server for its newest version.
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

View = Callable[[Any], torch.Tensor]
"""A function that makes one random view of an image."""


def _albumentations_view(config: ViewsConfig) -> View:
    """It keeps its default resize, which is bilinear with no antialiasing, and its fastest."""
    import albumentations as A

    cv2.setNumThreads(0)  # Its guide asks for this beside a DataLoader's workers.
    steps = [
        A.RandomResizedCrop((config.size, config.size), config.crop_area),
        A.HorizontalFlip(p=config.flip_probability),
        A.ColorJitter(*_jitter(config), p=config.color_probability),
        A.ToGray(p=config.gray_probability),
        A.GaussianBlur(sigma_limit=BLUR_SIGMA, p=config.blur_probability),
        A.Solarize(p=config.solarize_probability),
        A.Normalize(),
        A.ToTensorV2(),
    ]
    view = A.Compose([step for step in steps if step.p])
    return lambda image: view(image=image)["image"]


def _lightly_view(config: ViewsConfig) -> View:
    """DINO's view can solarise. SimCLR's can't, but its bilinear resize is faster."""
    from lightly.transforms.dino_transform import DINOViewTransform
    from lightly.transforms.simclr_transform import SimCLRViewTransform

    same = dict(zip(("cj_bright", "cj_contrast", "cj_sat", "cj_hue"), _jitter(config), strict=True))
    same |= {"cj_strength": 1, "cj_prob": config.color_probability}
    same |= {"hf_prob": config.flip_probability, "random_gray_scale": config.gray_probability}
    same |= {"gaussian_blur": config.blur_probability}
    if config.crop_area[1] == 1 and not config.solarize_probability:
        return SimCLRViewTransform(config.size, min_scale=config.crop_area[0], **same)
    return DINOViewTransform(
        config.size, config.crop_area, solarization_prob=config.solarize_probability, **same
    )


def _plain_view(config: ViewsConfig) -> View:
    def blur(image: Image.Image) -> Image.Image:  # Several times faster than torchvision's own.
        return image.filter(ImageFilter.GaussianBlur(random.uniform(*BLUR_SIGMA)))

    return T.Compose([
        T.RandomResizedCrop(config.size, config.crop_area, interpolation=Image.Resampling.BICUBIC),
        T.RandomHorizontalFlip(config.flip_probability),
        T.RandomApply([T.ColorJitter(*_jitter(config))], config.color_probability),
        T.RandomGrayscale(config.gray_probability),
        T.RandomApply([blur], config.blur_probability),
        *[T.RandomSolarize(128, config.solarize_probability)] * bool(config.solarize_probability),
        T.ToTensor(),
        T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ])  # fmt: skip


def _jitter(config: ViewsConfig) -> list[float]:
    return [config.color_strength * amount for amount in config.color_jitter]


def _by_opencv(source: Source, index: int) -> NDArray[np.uint8]:
    if source.encoded:
        return cv2.imread(source.name(index), cv2.IMREAD_COLOR_RGB)
    return np.ascontiguousarray(source.fetch([index])[0])


def _by_pil(source: Source, index: int) -> Image.Image:
    if source.encoded:
        return Image.open(source.name(index)).convert("RGB")
    return Image.fromarray(source.fetch([index])[0])


RIVALS = {
    "albumentations": (_by_opencv, _albumentations_view),
    "lightly": (_by_pil, _lightly_view),
    "plain": (_by_pil, _plain_view),
}
"""How each reads an image, and how it makes a view."""


class Views(Dataset):
    def __init__(self, rival: str, source: Source, config: ViewsConfig) -> None:
        self._source, (self._read, view) = source, RIVALS[rival]
        self._views = [view(own) for own in _each_view(config)]

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        image = self._read(self._source, index)
        return [view(image) for view in self._views]


def _each_view(config: ViewsConfig) -> Iterator[ViewsConfig]:
    """Yield the settings of each of an image's views, with one number for each probability."""
    for group in config.by_group().values():
        chances = group.blur_probability, group.solarize_probability
        for blur, solarize, _ in np.broadcast(*chances, range(group.per_image)):
            yield replace(group, blur_probability=float(blur), solarize_probability=float(solarize))


def loaded(rival: str, data: Data, world: World, workers: int) -> Iterator[list[torch.Tensor]]:
    """Yield this rank's share of each batch, as a tensor for each view."""
    views = Views(rival, data.train, data.recipe.views)
    loader = DataLoader(
        views,
        data.recipe.train.batch_size // world.size,
        sampler=RandomSampler(views, num_samples=10**9),  # No epoch ends, so no worker restarts.
        num_workers=workers,
        pin_memory=world.device.type == "cuda",
        multiprocessing_context="fork" if workers else None,
    )
    for batch in loader:
        yield [each.to(world.device, non_blocking=True) for each in batch]


def batches(rival: str, data: Data, world: World) -> Iterator[torch.Tensor]:
    """Yield this rank's first views, followed by their partners."""
    yield from map(torch.cat, loaded(rival, data, world, world.threads))


def _plain_loss(first: torch.Tensor, second: torch.Tensor, temperature: float) -> torch.Tensor:
    own = F.normalize(torch.cat([first, second]))
    everyone = torch.cat(differentiable.all_gather(own)) if dist.get_world_size() > 1 else own
    itself = torch.arange(len(own), device=own.device) + dist.get_rank() * len(own)
    logits = (own @ everyone.T / temperature).scatter(1, itself[:, None], -torch.inf)
    return F.cross_entropy(logits, itself.roll(len(first)))


def trainer(rival: str, data: Data, world: World) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that takes a SimCLR step on a batch, and returns the loss. It is compiled
    whenever ours would be."""
    recipe, on_gpu = data.recipe, world.device.type == "cuda"
    network = Network(recipe, world.bound)
    model = torch.nn.Sequential(network.model.encoder, network.model.head)
    if on_gpu and world.size > 1:  # On CPUs it is not to be had, which spares them its cost.
        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    module = torch.compile(ddp) if recipe.train.compiles_on(world.device.type) else ddp
    optimizer = optim.make_optimizer(recipe.optim, model, Replicated())
    scaler = torch.amp.GradScaler(world.device.type, enabled=network.precision == torch.float16)

    def loss(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return _plain_loss(first, second, recipe.train.temperature)

    if rival == "lightly":
        from lightly.loss import NTXentLoss

        loss = NTXentLoss(recipe.train.temperature, gather_distributed=world.size > 1)

    def step(views: torch.Tensor) -> torch.Tensor:
        outputs = network.run(module, views.contiguous(memory_format=torch.channels_last))
        value = loss(*outputs.float().chunk(2))
        optimizer.zero_grad()
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        return value.detach()

    return step


def steps(rival: str, data: Data, world: World) -> Iterator[torch.Tensor]:
    yield from map(trainer(rival, data, world), batches(rival, data, world))
