"""What every sharder is: a batch's plan, with the methods that shard and unshard tensors."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NoReturn, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn._torch.private import is_fake, is_faking, may_transform
from ringattn.comm import Group, Mesh
from ringattn.plan.limits import check_ranks, integer
from ringattn.plan.ranges import Range
from ringattn.plan.sequence import Sequence
from ringattn.plan.steps import Placement
from ringattn.sharders import dtensor, placements, unshard
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.sharders.describe import checked_ranges, describe, flag, replicated_counts
from ringattn.tensors import protect_tables, upload


class SharderOptions(TypedDict, total=False):
    """The keywords of every sharder; `Sharder` says what they mean."""

    cu_seqlens: Any
    padding_mask: Any
    replicated: tuple[int, int]
    link_speed: float | tuple[float, ...] | None
    check_every_call: bool
    multiple_of: int


class Handles:
    """How an operator reaches a sharder's plan, and all that a compiled graph may know of it."""

    def __init__(self, plan: BatchPlan | None = None) -> None:
        self.handle: Any = None
        self.number: Any = None
        self.keeper: Any = None
        if plan is not None:
            self.handle = handles.hold(plan)
            self.number = handles.number(self.handle)
            # It keeps the plan alive on the device, where a compiled graph can save it for backward.
            self.keeper = handles.anchor(self.handle, torch.device(plan.group.device_type))
        # A compiled graph may drop a call on no tokens, which other ranks would wait for.
        self.breaks_graph = plan is not None and 0 in plan.counts


class Sharder:
    """An immutable description of one batch's sequence, and of which rank holds which token.

    Building one is cheap and does not communicate. Use a subclass, or `Sharder.from_ranges`: they
    all take these arguments.

    Args:
        mesh: A 1-D `DeviceMesh`, a `ProcessGroup`, a 2-D `DeviceMesh` of shape (ring, Ulysses),
            or None for one device.
        seq_len: The whole sequence's length.
        cu_seqlens: Boundaries of packed documents, `[0, ..., seq_len]`, or one such list for each sample.
        padding_mask: `[batch, seq_len]`, true for valid tokens.
        replicated: How many tokens at the start and at the end every rank holds.
        link_speed: GB/s between ranks in each direction, for `strategy="auto"`; on a 2-D mesh, one
            figure or one a dimension. By default it follows from where the ranks run: 300 over
            NVLink, 25 over PCIe, and 40 between machines.
        check_every_call: Compare the ranks before and after every forward and backward, which waits for
            the GPU. It is for debugging: without it, ranks that part ways on a GPU get NaN, and raise later.
        multiple_of: Make `local_len` a multiple of it on each rank, for sequence parallelism or FP8 layers.
            A shard then ends with filler, which attention and the layers do not see, and `unshard` drops.

    Attributes:
        seq_len, local_len: The number of tokens in the whole sequence, and on this rank.
        indices: `[local_len]`: each local token's index in the whole sequence, or -1 for filler.
        position_ids: `[1 or batch, local_len]`: as `indices`, but restarting at each document; 0 for filler.

    Raises:
        TypeError: `Sharder` itself is called, or an argument is unknown or has the wrong type.
        ValueError: The documents, padding or replicated tokens do not fit `seq_len`; or there are
            more ranks, documents or ranges than the limits in the manual.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 100, cu_seqlens=[0, 70, 100])
        assert sharder.position_ids.shape == (1, sharder.local_len)
    """

    seq_len: int
    local_len: int
    indices: Tensor
    """`[local_len]`: each local token's index in the whole sequence."""
    position_ids: Tensor
    """`[1 or batch, local_len]`: as `indices`, but restarting at each document."""

    _plan: BatchPlan
    _multiple_of: int
    _tokens: int  # On this rank, without the filler.
    _handles: Handles
    _index: Tensor
    _host_index: Tensor
    _group_names: tuple[str, ...]
    _members: tuple[int, ...]

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Use EquipartitionSharder, ZigzagSharder, BalancedSharder or Sharder.from_ranges.")

    @staticmethod
    def from_ranges(
        mesh: Mesh, ranges: Iterable[Iterable[Range]], **options: Unpack[SharderOptions]
    ) -> "Sharder":
        """A sharder with any placement of tokens.

        Args:
            mesh: As for `Sharder`.
            ranges: For each rank, its `(start, stop)` token ranges, in the order that it holds them. They
                leave out replicated tokens. On a 2-D mesh, list the ranks in row-major order.
            options: The keywords of `Sharder`.

        Returns:
            A sharder whose sequence ends after the last range and any replicated tokens.

        Raises:
            ValueError: There is not one entry for each rank, or the ranges overlap or leave a gap.
            TypeError: An argument is unknown or has the wrong type.

        Example:
            uneven = ringattn.Sharder.from_ranges(mesh, [[(0, 70)], [(70, 100)]])
        """
        group = Group.of(mesh)
        prefix, suffix = replicated_counts(options.get("replicated", (0, 0)))
        placement, end = checked_ranges(ranges, group.size, prefix)
        sharder = object.__new__(Sharder)
        sharder._build(group, end + suffix, lambda _: placement, **options)
        return sharder

    def shard(self, tensor: Tensor, dim: int, *, fill: float = 0) -> Tensor:
        """Take this rank's tokens from a whole tensor. It is differentiable and does not communicate.

        Args:
            tensor: A tensor of any dtype, the same on every rank.
            dim: Its sequence dimension.
            fill: The value of the filler that `multiple_of` adds. For labels, pass -100.

        Returns:
            A copy with `local_len` tokens along `dim`, in the order of `indices`.

        Raises:
            ValueError: `dim` is out of range, or does not have `seq_len` tokens.
            TypeError: `tensor` is not a tensor.

        Example:
            tokens = torch.arange(100, device=device)
            assert torch.equal(sharder.shard(tokens, dim=0), sharder.indices)
        """
        dim = _checked_dim(tensor, dim)
        if tensor.shape[dim] != self.seq_len:
            raise ValueError(
                f"shard got {tensor.shape[dim]} tokens along dim {dim} of shape {list(tensor.shape)}; "
                f"expected seq_len={self.seq_len}. Pass the whole tensor, and the dimension of its tokens."
            )
        if dtensor.is_dtensor(tensor):
            return dtensor.shard(self, tensor, dim, fill)
        is_eager = not torch.compiler.is_compiling()
        if is_eager and is_fake(tensor):  # It cannot be mixed with a real index.
            index = _fake_table(self._plan.indices, tensor.device)
        else:
            index = self._index if tensor.device == self._index.device else self._host_index.to(tensor.device)
            if is_eager:
                protect_tables(index.device)
        if tensor.dtype in _SIGNED:  # torch cannot index these.
            shard = tensor.view(_SIGNED[tensor.dtype]).index_select(dim, index).view(tensor.dtype)
        else:
            shard = tensor.index_select(dim, index)
        return with_filler(self, shard, dim, fill)

    def unshard(self, tensor: Tensor, dim: int, *, sum_grad: bool = False) -> Tensor:
        """Gather the ranks' shards. Every rank of the mesh must call it.

        Every rank then computes the same loss. Backward takes this rank's slice, so parameter
        gradients must be summed over ranks.

        Args:
            tensor: This rank's shard.
            dim: Its sequence dimension.
            sum_grad: Sum the ranks' gradients in backward. Parameter gradients must then be averaged
                over ranks, as DDP and FSDP2 do.

        Returns:
            The whole tensor in original order, on every rank.

        Raises:
            ValueError: `dim` does not have `local_len` tokens, or the ranks' arguments disagree.
            TypeError: An argument has the wrong type, or is under `torch.func` or forward-mode autograd.

        Example:
            assert torch.equal(sharder.unshard(sharder.indices, dim=0), torch.arange(100, device=device))
        """
        dims, handle = None, self._handles.handle
        try:
            dim, sum_grad = _checked_dim(tensor, dim), flag(sum_grad, "sum_grad")
            if dtensor.is_dtensor(tensor):
                dims = dtensor.sharded_dims(self, tensor, dim)
            else:
                tensor = without_filler(self, tensor, dim)
            if dims is None and not torch.compiler.is_compiling() and (tensor.is_meta or is_fake(tensor)):
                unshard.check_tokens(self._plan, tensor, dim)  # It never reaches the operator's check.
                handle = handles.fake(handle)
        except Exception as error:  # Of any kind: the other ranks may be waiting to hear.
            unshard.refuse(self._plan, error, tensor)
        if dims is not None:
            return dtensor.unshard(self, tensor, dim, sum_grad, dims)
        grad = tensor.requires_grad and torch.is_grad_enabled()
        gather = unshard.gather
        if torch.compiler.is_compiling() and (self._handles.breaks_graph or may_transform()):
            gather = torch.compiler.disable(gather)
        return gather(tensor, handle, dim, self.seq_len, sum_grad, grad)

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
        group = self._plan.group
        return f"{type(self).__name__}(seq_len={self.seq_len}, rank {group.rank} of {group.size})"

    def _build_by_rule(
        self, mesh: Mesh, seq_len: int, rule: Callable[[Sequence, int], Placement], options: SharderOptions
    ) -> None:
        group = Group.of(mesh)
        ulysses = group.shape[1] if len(group.shape) == 2 else 1
        self._build(
            group,
            seq_len,
            lambda sequence: _placement(rule, sequence, group.size // ulysses, ulysses),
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
        multiple_of: int = 1,
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(
                f"{type(self).__name__} has no option {min(unknown)!r}; "
                f"expected some of {', '.join(SharderOptions.__annotations__)}."
            )
        check_ranks(group.size)
        if (multiple_of := integer(multiple_of, "multiple_of")) < 1:
            raise ValueError(f"multiple_of is {multiple_of}; expected at least 1.")
        description = describe(seq_len, cu_seqlens, padding_mask, replicated)
        placement = place(description.sequence)
        speeds = _link_speeds(link_speed, len(group.shape))
        plan = BatchPlan(
            group,
            description,
            placement,
            type(self).__name__,
            speeds,
            flag(check_every_call, "check_every_call"),
        )
        # Tensors are made now: made on first use, they would upset selective checkpointing's replay.
        with torch.inference_mode(False):
            table = _fake_table if is_faking() else upload
            filler = -plan.local_len % multiple_of
            vars(self).update(
                seq_len=plan.sequence.length,
                local_len=plan.local_len + filler,
                indices=table(np.concatenate([plan.indices, np.full(filler, -1)]), group.device_type),
                position_ids=table(np.pad(plan.positions, ((0, 0), (0, filler))), group.device_type),
                _multiple_of=multiple_of,
                _tokens=plan.local_len,
                _plan=plan,
                _handles=Handles(plan),
                _index=table(plan.indices, group.device_type),
                _host_index=table(plan.indices, "cpu"),
                _group_names=tuple(axis.group.group_name for axis in group.axes),
                _members=tuple(rank for axis in group.axes for rank in axis.members),
            )


def plan_of(sharder: Sharder) -> BatchPlan:
    return sharder._plan


def multiple_in(sharder: Sharder) -> int:
    return sharder._multiple_of


def without_filler(sharder: object, shard: Any, dim: int) -> Any:
    """A plan knows no filler, so it is cut off before a call. Bad arguments are left to its checks."""
    if not (isinstance(sharder, Sharder) and sharder._multiple_of > 1 and isinstance(shard, Tensor)):
        return shard
    has_filler = -shard.dim() <= dim < shard.dim() and shard.shape[dim] == sharder.local_len
    return shard.narrow(dim, 0, sharder._tokens) if has_filler else shard


def with_filler(sharder: Sharder | None, shard: Tensor, dim: int, value: float = 0) -> Tensor:
    if sharder is None or sharder._multiple_of == 1 or shard.shape[dim] == sharder.local_len:
        return shard
    sizes = list(shard.shape)
    sizes[dim] = sharder.local_len - sizes[dim]
    return torch.cat([shard, shard.new_full(sizes, value)], dim)


def handles_of(sharder: object) -> Handles:
    return sharder._handles if isinstance(sharder, Sharder) else _NO_HANDLES


_NO_HANDLES = Handles()
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@lru_cache(maxsize=8)
def _placement(
    rule: Callable[[Sequence, int], Placement], sequence: Sequence, ring: int, ulysses: int
) -> Placement:
    return placements.split_ring_shards(rule(sequence, ring), ulysses)


def _fake_table(array: np.ndarray, device: torch.device | str) -> Tensor:
    return torch.tensor(array, device="cpu").to(device)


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
