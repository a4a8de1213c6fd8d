"""DINOv2 (Oquab et al., 2023): DINO, with iBOT's loss on masked patches, and KoLeo's term, which
spreads the features out.

One of each image's two large views is masked, where the paper masks a random half of all of them.
How much of it is masked depends on the image's position in the global batch, and is evenly spread,
as the authors' shares are. So no tensor's shape depends on chance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, cast

import numpy as np
import torch
import torch.nn.functional as F
from annotated_types import Ge
from torch import Tensor

from hpc.errors import InputError, SettingError
from hpc.settings.values import NonNegative, Positive, Share
from train.encoders.cross_entropy import cross_entropy
from train.encoders.dropout import from_host
from train.encoders.layers import flat
from train.encoders.vit import grid
from train.methods.dino import Dino, Head
from train.methods.method import Batch, Metrics, Outputs, Step, token_parameter
from train.settings.recipe import TrainingRecipe

BLOCKS = 4
EPSILON = 1e-8
GOLDEN = (math.sqrt(5) - 1) / 2
"""The fractions of its multiples are evenly spread, in any run of them."""


class Dinov2(Dino):
    @dataclass(frozen=True, kw_only=True)
    class Config(Dino.Config):
        momentum: Share = 0.992
        train_lengths: bool = True
        teacher_temperature: Positive = 0.07

        mask_ratio: tuple[float, float] = (0.1, 0.5)
        """The least and the most of a masked view's patches that are masked."""

        ibot_weight: NonNegative = 1.0
        """Weighs the loss on masked patches."""

        koleo_weight: NonNegative = 0.1
        """Weighs the term that spreads the features out."""

        koleo_images: Annotated[int, Ge(2)] = 64
        """That term looks for a neighbour among so many images. The authors' GPUs each had 64."""

        def __post_init__(self) -> None:
            if not 0 < self.mask_ratio[0] <= self.mask_ratio[1] <= 1:
                raise SettingError("mask_ratio", "needs 0 < least <= most <= 1.")

    view_counts = range(2, 3)
    starts_as = "dinov2"
    fused = ("all_heads",)
    patch_centre: Tensor

    def __init__(self, recipe: TrainingRecipe, classes: Sequence[str] = ()) -> None:
        super().__init__(recipe, classes)
        if recipe.model.head_norm:
            raise InputError("dinov2's head takes patches too, and needs model.head_norm=false.")
        if self.transformer().mask_token is None:
            self.mask_token = token_parameter(torch.zeros(self.transformer().width), recipe)
        self.register_buffer("patch_centre", torch.zeros(self.config.prototypes))

    def forward(self, batch: Batch) -> Outputs:
        student, teacher = self.transformer(), self.transformer(self.teacher.encoder)
        views, patches = flat(batch.views), student.side(batch.views.shape[-1]) ** 2
        slots, used, computed = self.choose_masks(batch, patches)
        masked = used.new_zeros(len(slots), 2 * patches).scatter(1, slots, used)
        token = self.mask_token if student.mask_token is None else student.mask_token
        embedded = torch.where(masked.view(-1, patches, 1), token, student.patches(views))
        tokens = student.run(student.placed(embedded))
        teachers_tokens = teacher.run(teacher.placed(teacher.patches(views)))

        features = [student.pool(tokens).unflatten(0, (-1, 2))]
        for group in list(batch.groups.values())[1:]:
            features.append(student.features_alone(flat(group)).unflatten(0, group.shape[:2]))
        whole = torch.cat(features, 1), teacher.pool(teachers_tokens).unflatten(0, (-1, 2))

        # These are the masked patches, numbered through the tokens of all views.
        length, slot = tokens.shape[1], slots.flatten().index_select(0, computed)
        view = 2 * (computed // slots.shape[1]) + slot // patches
        chosen = (view + 1) * length - patches + slot % patches
        parts = [each.flatten(0, 1).index_select(0, chosen) for each in (tokens, teachers_tokens)]
        if batch.places.step > 1:  # Chunks differ in this number, and should share compiled code.
            for each in (*parts, computed):
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return {"features": whole[0]} | self.all_heads(whole, parts, used, computed, batch.epoch)

    def all_heads(
        self, whole: Sequence[Tensor], parts: Sequence[Tensor], used: Tensor, computed: Tensor,
        epoch: Tensor,
    ) -> Outputs:  # fmt: skip
        """`whole` has the student's and the teacher's features, and `parts` their patches.

        The patches' logits are large, so only each image's sums leave this function.
        """
        student, teacher, dtype = self.head, cast(Head, self.teacher.head), self.centre.dtype
        vectors, teachers_vectors = student.vectors().T, teacher.vectors().T

        def sum_by_image(rows: Tensor) -> Tensor:
            in_slots: Tensor = rows.new_zeros(used.numel(), rows.shape[1])
            in_slots.index_copy_(0, computed, rows)
            return torch.sum(in_slots.unflatten(0, used.shape) * used[..., None], 1)

        # The temperatures and the centre go into the products, which spares passes over them.
        taught_patches, sharpness = teacher.project(parts[1]), 1 / self.teacher_temperature(epoch)
        centred = torch.addmm(
            -sharpness * self.patch_centre, sharpness * taught_patches, teachers_vectors
        )
        logits = (student.project(parts[0]) / self.recipe.train.temperature) @ vectors
        losses = cross_entropy(logits, centred.softmax(1, dtype=dtype))

        projections = student.project(whole[0])
        taught = teacher.project(whole[1]) @ teachers_vectors
        return {
            "projections": projections,
            "logits": projections @ vectors,
            "targets": self.targets(taught, self.centre, epoch),
            "taught": taught,
            "patch_losses": sum_by_image(losses[:, None])[:, 0] / used.sum(1),
            "patches_taught": sum_by_image(taught_patches.to(dtype)) @ teachers_vectors,
            "patches_masked": used.sum(1).to(dtype),
        }

    def choose_masks(self, batch: Batch, patches: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return for each image some patches, numbered through both views, and which are masked.
        The third result numbers those that the heads must compute, through all images.

        A few rectangles grow from random points until they cover the wanted share of a view.
        """
        side, (least, most) = math.isqrt(patches), self.config.mask_ratio
        device, slots = batch.epoch.device, math.ceil(most * patches)
        rows, columns = grid(side, device)
        row, column, shape = batch.uniforms(3, BLOCKS, 1).unbind(1)
        stretch = 3 ** (shape - 0.5)
        down, across = rows + 0.5 - side * row, columns + 0.5 - side * column
        reach = torch.maximum(down.abs() * stretch, across.abs() / stretch).amin(1)
        view, ratio = batch.uniforms(2, 1).unbind(1)
        nearest = reach.argsort(dim=1, stable=True)[:, :slots] + patches * (view < 0.5)
        if self.recipe.train.edition == 1:
            used = torch.arange(slots, device=device) < patches * (least + (most - least) * ratio)
            return nearest, used, torch.arange(used.numel(), device=device)
        spaced = (np.array(batch.places or range(len(view)))[:, None] * GOLDEN + 0.5) % 1
        wanted = np.arange(slots) < patches * (least + (most - least) * spaced)
        return nearest, from_host(wanted, device), from_host(np.flatnonzero(wanted), device)

    def loss(self, outputs: Outputs, labels: Tensor, step: Step) -> Metrics:
        metrics = super().loss(outputs, labels, step)
        dino = metrics["loss"]
        ibot = step.mean(outputs["patch_losses"]) / 2  # The mean is over unmasked views too.
        among = self.config.koleo_images if self.recipe.train.edition > 1 else step.batch_size
        koleo = step.mean(koleo_terms(outputs["features"][:, :2], step, among).sum(1))
        loss = dino + self.config.ibot_weight * ibot + self.config.koleo_weight * koleo
        return metrics | {"loss": loss, "dino": dino, "ibot": ibot, "koleo": koleo}

    def after_step(self, outputs: Outputs, step: Step) -> None:
        super().after_step(outputs, step)
        mean = step.average(outputs["patches_taught"]) / step.average(outputs["patches_masked"])
        self.patch_centre.lerp_(mean, 1 - self.config.centre_momentum)


def koleo_terms(features: Tensor, step: Step, among: int) -> Tensor:
    """Return minus the logarithm of each view's distance to the same view of its nearest image.

    The batch is divided into equal runs of about `among` images, whatever ranks they are on.
    """
    own = F.normalize(features, dim=-1, eps=EPSILON)
    everyone, count = step.gather(own), step.batch_size
    mine, others = step.places(own.device)[:, None], torch.arange(count, device=own.device)
    runs = max(1, min(round(count / among), count // 2))
    is_near = (mine * runs // count == others * runs // count) & (mine != others)
    cosines = torch.einsum("ivd,kvd->ivk", own.detach(), everyone.detach())
    chosen = cosines.masked_fill(~is_near[:, None], -2).argmax(2, keepdim=True)
    nearest = everyone.take_along_dim(chosen, 0)
    return -(F.pairwise_distance(own, nearest, eps=EPSILON) + EPSILON).log()
