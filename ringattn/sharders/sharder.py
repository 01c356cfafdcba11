"""The public sharders."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypedDict, Unpack

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn.comm import Group, Mesh
from ringattn.plan.ranges import Range
from ringattn.plan.sequence import Sequence
from ringattn.plan.steps import Placement
from ringattn.sharders import dtensor, placements, unshard
from ringattn.sharders.balanced import balanced
from ringattn.sharders.describe import checked_ranges, describe, flag, integer, replicated_counts
from ringattn.sharders.sharding import Sharding
from ringattn.tensors import protect_tables, upload


class Options(TypedDict, total=False):
    """The keywords of every sharder; `Sharder` says what they mean."""

    cu_seqlens: Any
    padding_mask: Any
    replicated: tuple[int, int]
    link_speed: float | tuple[float, ...] | None
    check_every_call: bool


class Sharder:
    """An immutable description of one batch's sequence, and of which rank holds which token.

    Building one is cheap and does not communicate. Use a subclass, or `Sharder.from_ranges`.

    Args:
        mesh: A 1-D `DeviceMesh`, a `ProcessGroup`, a 2-D `DeviceMesh` of shape (ring, Ulysses),
            or None for one device.
        seq_len: The whole sequence's length.
        cu_seqlens: Boundaries of packed documents, `[0, ..., seq_len]`, or one such list a batch row.
        padding_mask: `[batch, seq_len]`, true for real tokens.
        replicated: How many tokens at the start and at the end every rank holds.
        link_speed: GB/s between ranks in each direction, for `strategy="auto"`; on a 2-D mesh, one
            figure or one a dimension. By default 300 within a machine and 40 between machines.
        check_every_call: Compare the ranks' arguments on every call, not only on the first.
    """

    seq_len: int
    local_len: int
    indices: Tensor
    """`[local_len]`: each local token's index in the whole sequence."""
    position_ids: Tensor
    """`[1 or batch, local_len]`: as `indices`, but restarting at each document."""

    _sharding: Sharding
    _handle: Tensor
    _number: int
    _anchor: Tensor
    _index: Tensor
    _host_index: Tensor
    _group_names: tuple[str, ...]
    _members: tuple[int, ...]
    _is_even: bool
    _breaks_graph: bool  # A compiled graph may drop a call on no tokens, which other ranks would wait for.

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Use EquipartitionSharder, ZigzagSharder, BalancedSharder or Sharder.from_ranges.")

    @staticmethod
    def from_ranges(mesh: Mesh, ranges: Iterable[Iterable[Range]], **options: Unpack[Options]) -> "Sharder":
        """Any placement: each rank's (start, stop) token ranges, in the order it holds them.

        The ranges leave out replicated tokens. On a 2-D mesh, list the ranks row by row.
        """
        group = Group.of(mesh)
        prefix, suffix = replicated_counts(options.get("replicated", (0, 0)))
        placement, end = checked_ranges(ranges, group.size, prefix)
        sharder = object.__new__(Sharder)
        sharder._build(group, end + suffix, lambda _: placement, **options)
        return sharder

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's tokens of a whole tensor. Differentiable; no communication."""
        dim = _checked_dim(tensor, dim)
        if tensor.shape[dim] != self.seq_len:
            raise ValueError(
                f"shard got {tensor.shape[dim]} tokens along dim {dim} of shape {list(tensor.shape)}; "
                f"expected seq_len={self.seq_len}. Pass the whole tensor, and the dimension of its tokens."
            )
        if dtensor.is_dtensor(tensor):
            return dtensor.shard(self, tensor, dim)
        index = self._index if tensor.device == self._index.device else self._host_index.to(tensor.device)
        if not torch.compiler.is_compiling():
            protect_tables(index.device)
        if tensor.dtype in _SIGNED:  # torch cannot index these.
            return tensor.view(_SIGNED[tensor.dtype]).index_select(dim, index).view(tensor.dtype)
        return tensor.index_select(dim, index)

    def unshard(self, tensor: Tensor, dim: int, *, sum_grad: bool = False) -> Tensor:
        """The whole tensor in original order, on every rank.

        Every rank then computes the same loss. Backward takes this rank's slice, so parameter
        gradients must be summed over ranks; with `sum_grad=True` they must be averaged, as DDP
        and FSDP2 do.
        """
        dims = None
        try:
            dim, sum_grad = _checked_dim(tensor, dim), flag(sum_grad, "sum_grad")
            if dtensor.is_dtensor(tensor):
                dims = dtensor.sharded_dims(self, tensor, dim)
            elif tensor.is_meta:  # It would never reach the operator's own check.
                raise ValueError("The tensor is on meta, which holds no data. Move it to the mesh's device.")
        except (TypeError, ValueError) as error:
            unshard.refuse(self._sharding, error, tensor)
        if dims is not None:
            return dtensor.unshard(self, tensor, dim, sum_grad, dims)
        grad = tensor.requires_grad and torch.is_grad_enabled()
        gather = unshard.gather
        if self._breaks_graph and torch.compiler.is_compiling():
            gather = torch.compiler.disable(gather)
        return gather(tensor, self._handle, dim, self.seq_len, sum_grad, grad)

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"A sharder is immutable; build a new one instead of changing {name}.")

    def __deepcopy__(self, memo: object = None) -> "Sharder":
        return self

    __delattr__, __copy__ = __setattr__, __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A sharder belongs to one process and cannot be pickled. Send its arguments instead, "
            "or BalancedSharder.ranges for Sharder.from_ranges."
        )

    def __repr__(self) -> str:
        group = self._sharding.group
        return f"{type(self).__name__}(seq_len={self.seq_len}, rank {group.rank} of {group.size})"

    def _build_by_rule(
        self, mesh: Mesh, seq_len: int, rule: Callable[[Sequence, int], Placement], options: Options
    ) -> None:
        group = Group.of(mesh)
        ulysses = group.shape[1] if len(group.shape) == 2 else 1
        self._build(
            group,
            seq_len,
            lambda sequence: placements.split_ring_shards(rule(sequence, group.size // ulysses), ulysses),
            **options,
        )

    def _build(
        self,
        group: Group,
        seq_len: int,
        place: Callable[[Sequence], Placement],
        *,
        cu_seqlens: Any = None,
        padding_mask: Any = None,
        replicated: tuple[int, int] = (0, 0),
        link_speed: float | tuple[float, ...] | None = None,
        check_every_call: bool = False,
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(
                f"{type(self).__name__} has no option {min(unknown)!r}; "
                f"expected some of {', '.join(Options.__annotations__)}."
            )
        description = describe(seq_len, cu_seqlens, padding_mask, replicated)
        placement = place(description.sequence)
        speeds = _link_speeds(link_speed, len(group.shape))
        sharding = Sharding(
            group,
            description,
            placement,
            type(self).__name__,
            speeds,
            flag(check_every_call, "check_every_call"),
        )
        # Tensors are made now: made on first use, they would upset selective checkpointing's replay.
        with torch.inference_mode(False):
            handle = handles.hold(sharding)
            vars(self).update(
                seq_len=sharding.sequence.length,
                local_len=sharding.local_len,
                indices=upload(sharding.indices.copy(), group.device_type),
                position_ids=upload(sharding.positions, group.device_type),
                _sharding=sharding,
                _handle=handle,
                _number=handles.number(handle),
                _anchor=handles.anchor(handle, torch.device(group.device_type)),
                _breaks_graph=0 in sharding.counts,
                _index=upload(sharding.indices, group.device_type),
                _host_index=upload(sharding.indices, "cpu"),
                _group_names=tuple(axis.group.group_name for axis in group.axes),
                _members=tuple(rank for axis in group.axes for rank in axis.members),
                _is_even=all(count * group.size == seq_len for count in sharding.counts),
            )


class EquipartitionSharder(Sharder):
    """Rank r holds chunk r of W. The least traffic for sliding windows."""

    def __init__(self, mesh: Mesh, seq_len: int, **options: Unpack[Options]) -> None:
        self._build_by_rule(mesh, seq_len, placements.equipartition, options)


class ZigzagSharder(Sharder):
    """Rank r holds chunks r and 2W-1-r of 2W, of the sequence or of each document. Balances causal work."""

    def __init__(
        self, mesh: Mesh, seq_len: int, *, per_document: bool = False, **options: Unpack[Options]
    ) -> None:
        rule = placements.zigzag_per_document if flag(per_document, "per_document") else placements.zigzag
        self._build_by_rule(mesh, seq_len, rule, options)


class BalancedSharder(Sharder):
    """Keeps short documents whole and splits long ones: equal tokens, nearly equal work, little traffic."""

    def __init__(self, mesh: Mesh, seq_len: int, **options: Unpack[Options]) -> None:
        self._build_by_rule(mesh, seq_len, balanced, options)

    @staticmethod
    def ranges(
        ranks: int,
        seq_len: int,
        *,
        cu_seqlens: Any = None,
        padding_mask: Any = None,
        replicated: tuple[int, int] = (0, 0),
    ) -> list[list[Range]]:
        """Every rank's ranges, for `Sharder.from_ranges`. Needs no mesh, so a data loader can call it."""
        if integer(ranks, "ranks") < 1:
            raise ValueError(f"ranks is {ranks}; expected at least 1.")
        return balanced(describe(seq_len, cu_seqlens, padding_mask, replicated).sequence, ranks)


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _checked_dim(tensor: Tensor, dim: int) -> int:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Expected a tensor; got {type(tensor).__name__}.")
    if not -tensor.dim() <= integer(dim, "dim") < tensor.dim():
        raise ValueError(f"dim is {dim}, but the tensor has {tensor.dim()} dimensions.")
    return dim % tensor.dim()


def _link_speeds(given: Any, dims: int) -> tuple[float, ...] | None:
    if given is None:
        return None
    speeds = tuple(given) if isinstance(given, tuple | list) else (given,) * max(dims, 1)
    if len(speeds) != max(dims, 1) or not all(
        isinstance(s, int | float) and 0 < s < math.inf for s in speeds
    ):
        raise ValueError(
            f"link_speed is {given!r}; expected GB/s above 0: one figure, or one a mesh dimension."
        )
    return tuple(map(float, speeds))
