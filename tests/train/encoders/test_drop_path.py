"""Drop-path that leaves rows out, against each library's own block with those rows masked."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from train.encoders import drop_path, dropout, vit

RATE = 0.3


def timms(module, name, **options):
    return getattr(pytest.importorskip(f"timm.models.{module}"), name)(
        8, 2, drop_path=RATE, **options
    )


def of_transformers(name):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(**shape, drop_path_rate=RATE)
    model = getattr(transformers, f"{name}Model")(config)
    return next(each for each in model.modules() if type(each).__name__ == f"{name}Layer")


BLOCKS = {
    "ours": lambda: vit.Block(8, 2, RATE, 0.5),
    "timm": lambda: timms("vision_transformer", "Block"),
    "eva": lambda: timms("eva", "EvaBlock"),
    "dinov2": lambda: of_transformers("Dinov2"),
    "registers": lambda: of_transformers("Dinov2WithRegisters"),
    "dinov3": lambda: of_transformers("DINOv3ViT"),
}


def skipping(block, places):
    (dice := dropout.Dice()).start(torch.tensor(places), places)
    drop_path.skip_dropped_rows(nn.Sequential(block), dice)
    return block


class Masks(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.masks = iter(masks)

    def forward(self, x):
        return x * next(self.masks)[:, None, None]


def draws(places, views):
    """Yield, for step after step, what the two branches are multiplied by, as (2, rows)."""
    block, dice = vit.Block(2, 1, RATE).double().requires_grad_(False), dropout.Dice()
    for layer, bias in zip((block.attn.proj, block.mlp.fc2), torch.eye(2), strict=True):
        layer.weight.zero_()
        layer.bias.copy_(bias)  # Each branch adds 1 to a value of its own.
    drop_path.skip_dropped_rows(nn.Sequential(block), dice)
    for step in itertools.count():
        dice.start(torch.tensor(places), places, step << 20)
        yield block(torch.zeros(len(places) * views, 1, 2).double())[:, 0].T


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_gives_what_it_would_with_masks_for_less_arithmetic(name):
    places, original = range(3, 35), BLOCKS[name]().double().train()
    masked, masks = copy.deepcopy(original), Masks(next(draws(places, 2)))
    for part, _ in original.named_children():
        if part.startswith("drop_path"):
            masked.set_submodule(part, masks)
    tokens, results, counts = torch.randn(64, 5, 8).double().requires_grad_(), [], []
    waves = {"position_embeddings": torch.rand(2, 4, 4).double().unbind()} if "3" in name else {}
    for block in (skipping(original, places), masked):
        with FlopCounterMode(display=False) as counter:
            y = block(tokens, **waves)
        gradients = torch.autograd.grad(y.square().sum(), [tokens, *block.parameters()])
        results.append((y, gradients, block.state_dict()))
        counts.append(counter.get_total_flops())
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)
    assert counts[0] / counts[1] == pytest.approx(1 - RATE, abs=0.03)
    assert torch.equal(original.eval()(tokens, **waves), original(tokens, **waves))


@pytest.mark.parametrize("places", [range(5, 6), range(17, 60), range(3, 90, 2), range(1, 90, 5)])
def test_an_image_keeps_the_same_branches_on_any_rank_and_in_any_chunk(places):
    for whole, part, _ in zip(draws(range(90), 2), draws(places, 2), range(20), strict=False):
        assert torch.equal(part, whole.view(2, 90, 2)[:, places].flatten(1))


def test_each_row_is_kept_by_the_right_chance_and_branches_and_runs_are_unrelated():
    drawn = torch.stack([*itertools.islice(draws(range(64), 2), 400)])
    assert drawn.unique().tolist() == pytest.approx([0, 1 / (1 - RATE)])
    kept = (drawn > 0).numpy()
    assert np.abs(kept.mean((0, 1)) - (1 - RATE)).max() < 0.05
    for other in (kept[:, 1, :64], kept[:, 0, 64:], kept[::-1, 0, :64]):
        assert abs(np.corrcoef(kept[:, 0, :64].ravel(), other.ravel())[0, 1]) < 0.1


def test_rows_with_angles_of_their_own_are_all_computed():
    block, places = vit.Block(8, 2, RATE, rotary=True).double(), range(10)
    masked = copy.deepcopy(block)
    masked.drop_path = Masks(next(draws(places, 1)))
    tokens, angles = torch.randn(10, 5, 8).double(), torch.randn(10, 1, 5, 2).double()
    torch.testing.assert_close(skipping(block, places)(tokens, angles), masked(tokens, angles))


def test_a_block_with_other_dropout_keeps_its_masks():
    block = timms("vision_transformer", "Block", proj_drop=0.1)
    assert type(skipping(block, range(4)).drop_path1).__name__ == "DropPath"
