"""Losses and gradients on several ranks, against one process and against other libraries."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hpc.settings import recipe
from tests import forked
from tests.train.learning import gradients
from train.distributed import batchnorm
from train.distributed.parallel import Replicated
from train.learning import optim
from train.methods import build, simclr
from train.settings.config import OptimConfig, TrainConfig


def nt_xent_written_out(z, temperature=0.2):
    def term(i, j):
        return torch.exp(z[i] @ z[j] / (z[i].norm() * z[j].norm()) / temperature)

    def anchor(i, positive):
        return -torch.log(term(i, positive) / sum(term(i, k) for k in range(len(z)) if k != i))

    return sum(anchor(i, i + 1) + anchor(i + 1, i) for i in range(0, len(z), 2)) / (len(z) // 2)


def compare(count, ranks, overrides, groups, *, whole=(), hosts=None, same_buffers=True):
    """One plain process sends each of `groups` through the model alone, and takes one loss."""
    common = [f"train.batch_size={count}", "train.precision=fp64", "train.device=cpu"]
    images = torch.randn(count, 2, 3, 28, 28, generator=torch.Generator().manual_seed(1)).double()
    torch.save(images, "images.pt")
    forked.call(gradients.save, common + overrides, hosts, ranks=ranks)

    torch.manual_seed(0)
    model = build(recipe.load("simclr.yaml", [*common, *whole])).double()
    outputs = [None] * count
    for group in groups:
        projections = model.head(model.encoder(images[group].flatten(0, 1)))
        for index, pair in zip(group, projections.split(2), strict=True):
            outputs[index] = pair
    loss = nt_xent_written_out(torch.cat(outputs))
    loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    results = [torch.load(f"rank-{rank}.pt") for rank in range(ranks)]
    torch.testing.assert_close(sum(part for part, _, _ in results), loss, rtol=0, atol=1e-12)
    for _, found, state in results:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)
        if same_buffers:
            torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_four_ranks_give_the_loss_and_gradients_of_one_process_on_the_whole_batch():
    compare(7, 4, [], [list(range(7))])


@pytest.mark.parametrize("ranks", [1, 3])
def test_with_batch_norm_frozen_chunks_give_the_gradients_of_the_whole_batch(ranks):
    frozen = ["train.batch_norm=frozen"]
    compare(11, ranks, [*frozen, "train.chunk_size=4"], [list(range(11))], whole=frozen)


@pytest.mark.parametrize("ranks", [1, 3])
def test_batch_norm_sees_each_chunk_once_and_a_chunk_is_the_same_on_any_ranks(ranks):
    compare(11, ranks, ["train.chunk_size=4"], [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8]])


def test_recomputed_blocks_share_batch_norm_and_move_its_statistics_once(monkeypatch):
    Path("mine.py").write_text(
        "from torch.nn import *\n"
        "def block(): return Sequential(Conv2d(3, 3, 3, 3), BatchNorm2d(3), ReLU())\n"
        "def net(): return Sequential(block(), block(), Flatten())"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    own = ["model.backbone=mine:net"]
    words = [*own, "train.recompute=true", "train.chunk_size=4"]
    compare(7, 2, words, [[0, 2, 4, 6], [1, 3, 5]], whole=own)


def test_with_dropout_the_gradient_of_chunks_is_the_slope_of_the_loss(monkeypatch):
    """It would not be if a chunk's second pass dropped other units than its first."""
    Path("mine.py").write_text(
        "from torch.nn import *\ndef net(): return Sequential(Flatten(), Dropout(), Linear(192, 9))"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    words = ["model.backbone=mine:net", "views.size=8", "train.batch_size=9", "train.chunk_size=3"]
    forked.call(gradients.check_slope, [*words, "train.precision=fp64", "train.device=cpu"])


@pytest.mark.parametrize(
    ("scope", "groups"), [("node", [[0, 1, 2, 3], [4, 5]]), ("gpu", [[0, 1], [2, 3], [4, 5]])]
)
def test_batch_norm_can_keep_to_a_node_or_a_rank(scope, groups):
    compare(6, 3, [f"train.batch_norm={scope}"], groups, hosts="aab", same_buffers=False)


@pytest.mark.slow
def test_a_backbone_of_the_users_own_with_timms_batch_norm_is_shared_too(monkeypatch):
    pytest.importorskip("timm")
    Path("mine.py").write_text(
        "from timm.layers import BatchNormAct2d\nfrom torch.nn import *\n"
        "def net(): return Sequential(Conv2d(3, 4, 7, 7), BatchNormAct2d(4), Flatten(),"
        " BatchNorm1d(64, affine=False), Linear(64, 8))"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    compare(5, 2, ["model.backbone=mine:net"], [list(range(5))], whole=["model.backbone=mine:net"])


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("as_compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(9, 3), (5, 3, 4, 4)], ids=str)
def test_both_spellings_of_shared_batch_norm_are_torchs_own(shape, dtype, as_compiled, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: as_compiled)
    results = []
    for wrap in (lambda layer: layer, lambda layer: batchnorm.SharedBatchNorm(layer, None)):
        torch.manual_seed(0)
        layer = (torch.nn.BatchNorm1d if len(shape) == 2 else torch.nn.BatchNorm2d)(3)
        layer.to(torch.promote_types(dtype, torch.float32))
        torch.nn.init.normal_(layer.weight)
        x = (torch.randn(shape) * 3 + 1).to(dtype).requires_grad_()
        y = wrap(layer)(x)
        y.backward(torch.randn_like(y))
        results.append((y, x.grad, layer.weight.grad, layer.bias.grad, layer.state_dict()))
    tolerance = max(1e-12, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.usefixtures("alone")
def test_batch_norm_counts_past_the_largest_int32(monkeypatch):
    """A rank with 2**32 values is stood in for by a tensor that takes no memory."""
    own = torch.tensor([5.0]), torch.tensor([2.0])
    monkeypatch.setattr(batchnorm, "_own_statistics", lambda _: own)
    x = torch.zeros(1).expand(2**16, 1, 2**8, 2**8)
    found = batchnorm._statistics(x, dist.group.WORLD.group_name, 1)
    assert [each.item() for each in found] == [5, 2, 2**32]


@pytest.mark.usefixtures("alone", "lightly")
@pytest.mark.parametrize("views", [2, 4])
def test_nt_xent_is_twice_lightlys(views):
    from lightly.loss import NTXentLoss

    z = torch.randn(9, views, 16, dtype=torch.float64, requires_grad=True)
    ours = simclr.nt_xent(z, TrainConfig(batch_size=9, temperature=0.3))["loss"]
    pairs = [NTXentLoss(0.3)(z[:, view], z[:, view + 1]) for view in range(views - 1)]
    theirs = 2 * torch.stack(pairs).mean()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)
    torch.testing.assert_close(*(torch.autograd.grad(each, z) for each in (ours, theirs)))


@pytest.mark.usefixtures("alone")
def test_contrastive_accuracy_counts_the_partners_found_and_no_ties():
    z = torch.eye(8)[:, None].repeat(1, 2, 1)
    z[0, 1] = z[1, 0]  # Image 0 loses its partner, and image 1 gets a tie.
    config = TrainConfig(batch_size=8)
    assert simclr.nt_xent(z, config)["contrastive_top1"] == 12 / 16
    assert simclr.nt_xent(torch.ones(8, 2, 4), config)["contrastive_top5"] == 0


@pytest.mark.usefixtures("lightly")
def test_lars_is_lightlys_at_a_constant_rate():
    """The definitions agree at a constant rate and a decay near 0, which lightly needs to adapt.

    It keeps the rate outside the momentum, and adds the decay's norm to the gradient's.
    """
    from lightly.utils.lars import LARS

    def trained(make):
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 4).double()
        optimizer = make(model)
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(3, 6).double()).square().sum().backward()
            optimizer.step()
        return model.state_dict()

    def theirs(model):
        groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
        return LARS(groups, lr=0.05, momentum=0.9, weight_decay=1e-20, eps=0)

    config = OptimConfig(name="lars", lr=0.05, weight_decay=1e-20)
    ours = trained(lambda model: optim.make_optimizer(config, model, Replicated()))
    torch.testing.assert_close(ours, trained(theirs), rtol=0, atol=1e-12)
