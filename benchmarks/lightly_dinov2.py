"""A step of DINOv2 from the modules and losses of lightly's documented example.

It has our recipe's model, heads and drop-path. Like the example, it clips no gradients.
"""

import copy
import os
from collections.abc import Callable

import timm
import torch
from torch import Tensor, nn

from train.settings.recipe import TrainingRecipe

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Or it would ask its makers' server.


def trainer(recipe: TrainingRecipe, prototypes: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function that takes a step on large and small views. It is compiled if ours is."""
    from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
    from lightly.models import modules, utils

    model, shape = recipe.model, recipe.model.vit
    vit = timm.models.VisionTransformer(
        recipe.views.size, shape.patch_size, embed_dim=shape.width, depth=shape.depth,
        num_heads=shape.heads, init_values=shape.layer_scale, num_classes=0, dynamic_img_size=True,
    )  # fmt: skip
    encoder = modules.MaskedVisionTransformerTIMM(
        vit=vit, antialias=False, pos_embed_initialization="skip"
    )
    head = modules.DINOv2ProjectionHead
    widths = shape.width, model.head_width, model.head_out, prototypes
    student = nn.ModuleDict({"encoder": encoder, "head": head(*widths)})
    teacher = nn.ModuleDict({"encoder": copy.deepcopy(encoder), "head": head(*widths)})
    teacher.requires_grad_(False).eval()
    utils.update_drop_path_rate(vit, model.drop_path, mode="uniform")
    dino, ibot, koleo = DINOLoss(prototypes), IBOTPatchLoss(prototypes), KoLeoLoss()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4)
    if recipe.train.compile is True:
        for part in (*vit.blocks, *teacher.encoder.vit.blocks, student.head, teacher.head, ibot):
            part.compile()

    def step(large: Tensor, small: Tensor) -> Tensor:
        blocks = utils.random_block_mask(size=(len(large), *vit.patch_embed.grid_size))
        mask = nn.functional.pad(blocks.flatten(1), (1, 0))
        with torch.no_grad():
            tokens = teacher.encoder.encode(large)
            taught, patches_taught = teacher.head(tokens[:, 0]), teacher.head(tokens[mask])
        tokens = encoder.encode(large, mask=mask)
        logits = [student.head(each[:, 0]) for each in (tokens, encoder.encode(small))]
        views = torch.cat(logits).split(len(large) // 2)
        loss = dino(teacher_out=taught.chunk(2), student_out=views, teacher_temp=0.04)
        loss = loss + ibot(patches_taught, student.head(tokens[mask]), blocks, teacher_temp=0.04)
        loss = loss + 0.1 * sum(map(koleo, tokens[:, 0].chunk(2)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        utils.update_momentum(student, teacher, m=0.992)
        return loss.detach()

    return step
