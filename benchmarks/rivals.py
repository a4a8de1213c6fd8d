"""SimCLR as its users would write it with lightly, and with plain torchvision and DDP.

Both get our recipe's images, model, precision, optimiser and cores.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms as T

from pipelines.config import ViewsConfig
from pipelines.stores.interface import Source
from train.data.sets import Data
from train.distributed.parallel import Replicated
from train.distributed.world import World
from train.learning import optim
from train.network import Network

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Or it would ask its makers' server.


class Pairs(Dataset):
    def __init__(self, source: Source, transform: Callable[[Image.Image], Any]) -> None:
        self._source, self._transform = source, transform

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        if self._source.encoded:
            return self._transform(Image.open(self._source.name(index)).convert("RGB"))
        return self._transform(Image.fromarray(self._source.fetch([index])[0]))


def _lightly_views(config: ViewsConfig) -> Callable[[Image.Image], Any]:
    from lightly.transforms import SimCLRTransform

    return SimCLRTransform(
        input_size=config.size,
        min_scale=config.crop_area[0],
        cj_strength=config.color_strength,
        gaussian_blur=config.blur_probability,
    )


def _plain_views(config: ViewsConfig) -> Callable[[Image.Image], Any]:
    from PIL import ImageFilter

    def blur(image: Image.Image) -> Image.Image:  # Several times faster than torchvision's own.
        return image.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * float(torch.rand(()))))

    amount = config.color_strength
    view = T.Compose([
        T.RandomResizedCrop(config.size, config.crop_area, interpolation=Image.Resampling.BICUBIC),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(*[0.8 * amount] * 3, 0.2 * amount)], config.color_probability),
        T.RandomGrayscale(config.gray_probability),
        T.RandomApply([blur], config.blur_probability),
        T.ToTensor(),
        T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ])  # fmt: skip
    return lambda image: (view(image), view(image))


def batches(rival: str, data: Data, world: World) -> Iterator[torch.Tensor]:
    """Yield this rank's first views, followed by their partners."""
    views = {"lightly": _lightly_views, "plain": _plain_views}[rival](data.recipe.views)
    pairs = Pairs(data.train, views)
    loader = DataLoader(
        pairs,
        data.recipe.train.batch_size // world.size,
        sampler=RandomSampler(pairs, num_samples=10**9),  # No epoch ends, so no worker restarts.
        num_workers=world.threads,
        pin_memory=world.device.type == "cuda",
        multiprocessing_context="fork",
    )
    for pair in loader:
        yield torch.cat([each.to(world.device, non_blocking=True) for each in pair])


def _plain_loss(first: torch.Tensor, second: torch.Tensor, temperature: float) -> torch.Tensor:
    own = F.normalize(torch.cat([first, second]))
    everyone = torch.cat(differentiable.all_gather(own)) if dist.get_world_size() > 1 else own
    itself = torch.arange(len(own), device=own.device) + dist.get_rank() * len(own)
    logits = (own @ everyone.T / temperature).scatter(1, itself[:, None], -torch.inf)
    return F.cross_entropy(logits, itself.roll(len(first)))


def trainer(rival: str, data: Data, world: World) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that takes one step on a batch, and returns the loss. It is compiled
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
