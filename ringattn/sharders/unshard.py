"""The operator that gathers shards into the whole tensor, and its gradient."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn._torch.private import active_transform
from ringattn.comm import Turn
from ringattn.comm.history import UNKNOWN, signature
from ringattn.plan.ranges import length
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.tensors import TokenIndex, protect_tables

_library = torch.library.Library("ringattn", "FRAGMENT")
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(
    "unshard(Tensor shard, Tensor sharder, int dim, SymInt seq_len, bool sum_grad, bool grad) -> Tensor",
    tags=_TAGS,
)
_library.define(
    "unshard_backward(Tensor grad, Tensor sharder, int dim, SymInt local_len, bool sum_grad, int forward)"
    " -> Tensor",
    tags=_TAGS,
)


class _Gather:
    """Moves sharded tokens only: every rank has its own copy of the replicated ones."""

    def __init__(self, plan: BatchPlan) -> None:
        self.group = plan.group
        self.counts = [length(ranges) for ranges in plan.placement]
        self.prefix, self.suffix = plan.sequence.replicated
        self.local = TokenIndex(plan.placement[self.group.rank])
        self.by_rank = TokenIndex(r for ranges in plan.placement for r in ranges)

    @cached_property
    def in_order(self) -> TokenIndex:
        return self.by_rank.inverse()

    def pack(self, shard: Tensor) -> Tensor:
        """As bytes, because back ends refuse some dtypes."""
        local = shard.narrow(0, self.prefix, self.local.count)
        return local.unsqueeze(-1).flatten(1).clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def forward(self, shard: Tensor, data: Tensor) -> Tensor:
        prefix, _, suffix = shard.split([self.prefix, self.local.count, self.suffix])
        data = self.in_order.select(self.group.concatenate(data, self.counts))
        sharded = data.flatten().view(shard.dtype).view(len(data), *shard.shape[1:])
        return torch.cat([prefix, sharded, suffix])

    def backward(self, grad: Tensor, sum_grad: bool) -> Tensor:
        prefix, suffix = grad[: self.prefix], grad[len(grad) - self.suffix :]
        if sum_grad:
            return torch.cat([prefix, self.group.sum_scatter(self.by_rank.select(grad), self.counts), suffix])
        if self.group.rank:  # Replicated tokens count once.
            prefix, suffix = torch.zeros_like(prefix), torch.zeros_like(suffix)
        return torch.cat([prefix, self.local.select(grad), suffix])


def refuse(plan: BatchPlan, error: Exception, tensor: object) -> None:
    """Raise `error` in place of a call, and on every rank if they are comparing it."""
    with plan.agreement("unshard", getattr(tensor, "device", None)):
        raise error


def gather(shard: Tensor, sharder: Tensor, dim: int, seq_len: int, sum_grad: bool, grad: bool) -> Tensor:
    if not torch.compiler.is_compiling() and (transform := active_transform([shard])):
        error = TypeError(f"unshard does not support {transform}. Use ordinary autograd.")
        refuse(handles.held(sharder), error, shard)
    return torch.ops.ringattn.unshard(shard, sharder, dim, seq_len, sum_grad, grad)


def check_tokens(plan: BatchPlan, shard: Tensor, dim: int) -> None:
    if shard.shape[dim] != plan.local_len:
        raise ValueError(
            f"unshard got {shard.shape[dim]} tokens along dim {dim} of shape {list(shard.shape)}; "
            f"expected this rank's {plan.local_len}. Pass a shard, and the dimension of its tokens."
        )


def _fields(tensor: Tensor, dim: int, sum_grad: bool) -> dict[str, str]:
    shape = ["tokens" if d == dim else size for d, size in enumerate(tensor.shape)]
    fields = {"shape": shape, "dtype": tensor.dtype, "device": tensor.device.type, "sum_grad": sum_grad}
    return {name: str(value) for name, value in fields.items()}


def _turn(plan: BatchPlan, tensor: Tensor, dim: int, sum_grad: bool, forward: int | None = None) -> Turn:
    own = signature({"the call": "unshard"} | _fields(tensor, dim, sum_grad)) + plan.signature
    return Turn(plan.group, own, tensor.device, forward, waits=not tensor.is_floating_point())


def _unshard(shard: Tensor, sharder: Tensor, dim: int, seq_len: int, sum_grad: bool, grad: bool) -> Tensor:
    plan: BatchPlan = handles.held(sharder)
    with plan.agreement("unshard", shard.device) as fields:
        check_tokens(plan, shard, dim)
        if reason := plan.group.unreachable_reason("The tensor", shard.device):
            raise ValueError(reason)
        gather, by_token = plan.derive(_Gather), shard.movedim(dim, 0)
        data = gather.pack(by_token)
        fields.update(_fields(shard, dim, sum_grad), requires_grad=str(grad))
    plan.mark_agreed("unshard")
    if grad:
        handles.survive_offloading()
    with _turn(plan, shard, dim, sum_grad) as turn:
        whole = gather.forward(by_token, data).movedim(0, dim).contiguous()
        turn.seal([whole])
    protect_tables(shard.device)
    return whole


def _unshard_backward(
    grad: Tensor, sharder: Tensor, dim: int, local_len: int, sum_grad: bool, forward: int
) -> Tensor:
    plan: BatchPlan = handles.held(sharder)
    gather, by_token = plan.derive(_Gather), grad.movedim(dim, 0)
    if not sum_grad:  # Nothing is sent, and a rank may do as it likes.
        shard = gather.backward(by_token, sum_grad)
    else:
        if plan.check_every_call:
            with plan.agreement("unshard's backward", grad.device, compare=True):
                pass
        with _turn(plan, grad, dim, sum_grad, forward) as turn:
            shard = gather.backward(by_token, sum_grad)
            turn.seal([shard])
    protect_tables(grad.device)
    return shard.movedim(0, dim).contiguous()


def _resized(tensor: Tensor, sharder: Tensor, dim: int, tokens: int, *_: int) -> Tensor:
    return tensor.new_empty([tokens if d == dim else size for d, size in enumerate(tensor.shape)])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    shard, ctx.sharder, ctx.dim, _, ctx.sum_grad, _ = inputs
    ctx.local_len, ctx.number = shard.shape[ctx.dim], UNKNOWN
    if ctx.sum_grad and type(output) is Tensor and not output.is_meta:  # A graph would fix the number.
        group = handles.held(ctx.sharder).group
        ctx.number = group.history.last_forward if group.size > 1 else UNKNOWN


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("unshard has no double backward. Call backward without create_graph=True.")
    if transform := active_transform([grad]):
        raise RuntimeError(f"unshard does not support {transform}. Run one backward for each gradient.")
    arguments = ctx.sharder, ctx.dim, ctx.local_len, ctx.sum_grad, ctx.number
    return torch.ops.ringattn.unshard_backward(grad, *arguments), None, None, None, None, None


for _name, _function in (("unshard", _unshard), ("unshard_backward", _unshard_backward)):
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ringattn::{_name}", _resized, lib=_library)
torch.library.register_autograd("ringattn::unshard", _gradient, setup_context=_remember, lib=_library)
