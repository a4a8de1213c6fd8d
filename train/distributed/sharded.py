"""Sharding with FSDP2: each rank holds some rows of each weight, gradient and optimiser state.

A block is gathered only while it runs. All that lies outside the blocks, such as embeddings and
heads, stays gathered between updates. So a method's own code finds plain tensors there.
"""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from hpc.errors import InputError
from train.distributed.collectives import sum_over_ranks
from train.distributed.parallel import Parallel, Piece, WithGradients
from train.distributed.stowing import Stowing
from train.distributed.world import World

_T = TypeVar("_T")

# A loss that changes an output in place can't hide the backward pass from FSDP2: see `_Root`.
warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP_Root\) returned a view")


class Sharded(Parallel):
    def __init__(
        self, world: World, scope: str, blocks_in: Callable[[Any], list[nn.Module]], *,
        compress_gradients: bool = False,
    ) -> None:  # fmt: skip
        """With the scope `node`, each node holds a replica of the model."""
        self._blocks_in, self._ranks = blocks_in, world.size
        self._policy = MixedPrecisionPolicy(None, torch.bfloat16 if compress_gradients else None)
        replicas = _replicas(world, scope)
        self._mesh, self._group = _mesh(replicas, world)
        self._replicas, self._shards = len(replicas), len(replicas[0])
        self._replica = next(at for at, ranks in enumerate(replicas) if world.rank in ranks)
        self._shard = replicas[self._replica].index(world.rank)
        self.part = self._shard * self._replicas + self._replica

    def placed(
        self, build: Callable[[], nn.Module], start: Callable[[Any], None], device: torch.device,
        layout: torch.memory_format,
    ) -> Any:  # fmt: skip
        """FSDP2 takes only contiguous weights, so `layout` is left to the activations."""
        stowing = Stowing(device)
        with stowing.of_new_parameters():
            model = build()
        with stowing:
            start(model)
        self._root = _Root(model, device)
        # FSDP2 refuses scalars. Each rank holds them, and `collect_gradients` takes their mean.
        scalars = {each for each in model.parameters() if not each.ndim}
        for unit in (*_with_their_own_weights(self._blocks_in(model), model), self._root):
            whole = [each for each in unit.parameters() if not isinstance(each, DTensor)]
            stowing.bring_back(whole)
            for each in (*whole, *unit.buffers()):
                each.data = each.data.to(device).contiguous()
            fully_shard(unit, mesh=self._mesh, mp_policy=self._policy, ignored_params=scalars)
        stowing.end()
        self._sharded = dict(model.named_parameters())
        self._held = {name: nn.Parameter(_local(each)) for name, each in self._sharded.items()}
        self._gather_the_root()
        return model

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        result: _T
        result, self._anchor = self._root(partial(function, *arguments))
        return result

    def wrap(self, model: nn.Module) -> Callable[..., Any]:
        """Each chunk's gradients are summed at once, since no rank has room for whole ones."""
        return partial(self.call, model)

    def backward(self, outputs: WithGradients) -> None:
        super().backward([*outputs, (self._anchor, None)])

    @torch.no_grad()
    def collect_gradients(self) -> None:
        for name, each in self._sharded.items():
            if each.requires_grad:
                held = self._held[name]
                held.data = _local(each)  # Loading weights may have moved them.
                # DDP too gives an unused parameter zeros, so that it decays.
                held.grad = torch.zeros_like(held) if each.grad is None else _local(each.grad)
                each.grad = None
                if not each.ndim:
                    sum_over_ranks(held.grad).div_(self._ranks)

    def held(self, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return self._held[name]

    def norms(self, held: Sequence[Tensor]) -> Tensor:
        squares = super().norms(held).square()
        if self._shard:  # A scalar counts once.
            for at in (at for at, each in enumerate(held) if not each.ndim):
                squares[at].zero_()
        dist.all_reduce(squares, group=self._group)
        return squares.sqrt()

    def scaler(self, device: torch.device, *, enabled: bool) -> torch.amp.GradScaler:
        """An overflow in any rank's rows makes all ranks skip the step."""
        return ShardedGradScaler(device.type, enabled=enabled)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        self._gather_the_root()
        with self.loading():
            yield
        for name, each in self._root.model.named_parameters():
            if each is not (sharded := self._sharded[name]):
                _local(sharded).copy_(self.rows_of(each.detach()))

    def loading(self) -> TorchFunctionMode:
        return _Assigning(self.rows_of)

    def rows_of(self, whole: Tensor) -> Tensor:
        if not whole.ndim:
            return whole
        length = math.ceil(len(whole) / self._shards)
        return whole[self._shard * length : (self._shard + 1) * length]

    def to_save(self, held: Tensor) -> Tensor | Piece:
        """The replicas share the writing too."""
        if not held.ndim:
            return held
        return Piece(_local(held).tensor_split(self._replicas)[self._replica])

    @torch.no_grad()
    def _gather_the_root(self) -> None:
        """FSDP2 leaves its root gathered after a forward pass, so the next step gathers no more."""
        self.call(lambda: None)


class _Root(nn.Module):
    """FSDP2 must see a call of its root around any use of the model."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self._zero = torch.zeros((), device=device, requires_grad=True)

    def forward(self, function: Callable[[], Any]) -> tuple[Any, Tensor]:
        """The second result tells FSDP2 of a backward pass, even if only the loss has weights."""
        return function(), self._zero.clone()


class _Assigning(TorchFunctionMode):
    """Within this, a sharded tensor takes a whole one's values, and `weight.data = values` copies
    them in place. Otherwise that would cut the weight off from FSDP2, without a word."""

    def __init__(self, rows_of: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._rows_of = rows_of

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        sets_data = function == Tensor.data.__set__ and isinstance(args[0], nn.Parameter)  # type: ignore[attr-defined]
        if function is Tensor.copy_ or sets_data:
            target, values = args[:2]
            if isinstance(target, DTensor) and not isinstance(values, DTensor):
                _local(target).copy_(self._rows_of(values))
            else:
                target.detach().copy_(values)
            return target
        return function(*args, **kwargs or {})


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _with_their_own_weights(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """A block that shares a weight with another part stays in the root."""
    uses = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    return [block for block in blocks if all(uses[each] == 1 for each in block.parameters())]


def _replicas(world: World, scope: str) -> list[list[int]]:
    """Return the ranks of each replica of the model."""
    teams: dict[str, list[int]] = {}
    for card in world.cards:
        teams.setdefault(card.host if scope == "node" else "all", []).append(card.rank)
    if len({len(ranks) for ranks in teams.values()}) > 1:
        counts = ", ".join(f"{host} has {len(ranks)}" for host, ranks in teams.items())
        raise InputError(
            f"train.shard=node needs as many ranks on each node, but {counts}.\n"
            "Use train.shard=all."
        )
    return list(teams.values())


def _mesh(replicas: list[list[int]], world: World) -> tuple[DeviceMesh, dist.ProcessGroup]:
    """Return FSDP2's mesh, and the group of this rank's replica."""

    def own_group(teams: list[list[int]], name: str) -> Any:
        return dist.new_subgroups_by_enumeration(teams, world.timeout, group_desc=name)[0]

    shards, kind = own_group(replicas, "shards"), world.device.type
    if len(replicas) == 1:
        return DeviceMesh.from_group(shards, kind), shards
    across = own_group([list(ranks) for ranks in zip(*replicas, strict=True)], "replicas")
    names = ("replica", "shard")
    return DeviceMesh.from_group([across, shards], kind, replicas, mesh_dim_names=names), shards
