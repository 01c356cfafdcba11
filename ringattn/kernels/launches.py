"""Cut a step's blocks into the calls that a kernel can express, and make those calls."""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from einops import reduce
from torch import Tensor

from ringattn.kernels.contract import Kernel
from ringattn.kernels.modifiers import Modifiers
from ringattn.plan.blocks import Block, rectangles_and_triangles, strips
from ringattn.plan.ranges import Range, intersect
from ringattn.tensors import TokenIndex, accum_dtype, upload, upload_soon

TokenTables = Callable[
    [], tuple[np.ndarray, np.ndarray]
]  # For q and for k; made only if an option needs them.


@dataclass
class Blocks:
    """What a "blocks" kernel is given. It keeps what kernels derive from it, for as long as the plan."""

    blocks: list[Block]
    token_tables: TokenTables
    derived: dict[Any, Any] = field(default_factory=dict)

    def derive(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    def tokens(self, device: torch.device) -> list[Tensor]:
        return self.derive(
            ("tokens", device), lambda: [upload(table, device) for table in self.token_tables()]
        )


@dataclass
class Sequences:
    """What a "varlen" kernel is given when there are several: their lengths, end to end in each sample."""

    queries: list[int]
    keys: list[int]
    _boundaries: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def boundaries(self, batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
        if (batch, device) not in self._boundaries:
            q, k = (np.array([0, *accumulate(n * batch)], dtype=np.int32) for n in (self.queries, self.keys))
            self._boundaries[batch, device] = upload_soon(q, device), upload_soon(k, device)
        return self._boundaries[batch, device]


@dataclass
class Launch:
    """One kernel call, on some rows of q and of k. No row of q comes twice."""

    kernel: Kernel
    queries: TokenIndex
    keys: TokenIndex
    mask: dict[str, Any]

    @property
    def any_stream(self) -> bool:
        """Whether it may run beside other calls, on the stream that is current."""
        return self.kernel._any_stream

    def prepare(self, q: Tensor, v: Tensor, modifiers: Modifiers, backward: bool) -> None:
        """Make the tables that the first run would. `q` and `v` only show the batch, sizes and device."""
        for tokens in (self.queries, self.keys):
            tokens.prepare(q.device)
        if sequences := self.mask.get("sequences"):
            sequences.boundaries(len(q), q.device)
        if blocks := self.mask.get("blocks"):
            self.kernel._prepare(q, v, blocks, (self.queries.count, self.keys.count), modifiers, backward)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, modifiers: Modifiers) -> tuple[Tensor, Tensor | None]:
        out, lse = self.kernel.forward(
            self.queries.take(q), *self._keys(q, k, v), **self._keywords(modifiers)
        )
        return _vectors_contiguous(out), lse

    def backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        modifiers: Modifiers,
    ) -> tuple[Tensor, Tensor, Tensor]:
        key_heads, keywords = k.shape[1], self._keywords(modifiers)
        k, v = self._keys(q, k, v)
        grad_out, q, out, lse = map(self.queries.take, (grad_out, q, out, lse))
        if grad_lse is not None and modifiers.indices is not None:
            lse_grad = self.queries.take(grad_lse).masked_fill(lse == -torch.inf, 0)
            keywords["modifiers"], grad_lse = modifiers._replace(lse_grad=lse_grad), None
        dq, dk, dv = self.kernel.backward(grad_out, q, k, v, out, lse, **keywords)
        if grad_lse is not None:
            # A kernel gives each score the gradient p * (grad_out . v - grad_out . out). With no
            # values and a made-up output that is p * grad_lse, which most kernels cannot be told.
            unit, made_up = torch.zeros_like(grad_out), torch.zeros_like(out)
            # A fully masked row's LSE is -inf, so a loss that leaves it out may still give it NaN.
            unit[..., 0], made_up[..., 0] = 1, -self.queries.take(grad_lse).masked_fill(lse == -torch.inf, 0)
            more = self.kernel.backward(unit, q, k, torch.zeros_like(v), made_up, lse, **keywords)
            dq, dk = dq + more[0], dk + more[1]
        if k.shape[1] != key_heads:
            dk, dv = (
                reduce(g.to(accum_dtype(g.dtype)), "b (h r) s d -> b h s d", "sum", h=key_heads)
                for g in (dk, dv)
            )
        return _vectors_contiguous(dq), _vectors_contiguous(dk), _vectors_contiguous(dv)

    def _keys(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self.keys.take(k), self.keys.take(v)
        if self.kernel.supports.grouped_heads or (repeats := q.shape[1] // k.shape[1]) == 1:
            return k, v
        return k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)

    def _keywords(self, modifiers: Modifiers) -> dict[str, Any]:
        if "blocks" in self.mask:
            return {**self.mask, "modifiers": modifiers}
        if modifiers.softcap:
            return {**self.mask, "scale": modifiers.scale, "softcap": modifiers.softcap}
        return {**self.mask, "scale": modifiers.scale}


def _vectors_contiguous(result: Tensor) -> Tensor:
    """As merging and packing need. What is no tensor is left for `check_kernel` to report."""
    return result.contiguous() if isinstance(result, Tensor) and result.stride(-1) != 1 else result


def launches(kernel: Kernel, blocks: list[Block], token_tables: TokenTables) -> list[Launch]:
    if not blocks:
        return []
    if kernel.supports.masks == "blocks":
        return _block_launches(kernel, blocks, token_tables)
    if kernel.supports.masks == "varlen":
        return [group.launch(kernel) for group in _by_window(blocks)]
    # An upper triangle is a causal one, read backwards.
    return [
        Launch(
            kernel,
            TokenIndex([(q_start, q_stop)], reverse=shape == "upper"),
            TokenIndex([(k_start, k_stop)], reverse=shape == "upper"),
            {"is_causal": shape != "full"},
        )
        for block in blocks
        for shape, q_start, q_stop, k_start, k_stop in rectangles_and_triangles(block)
    ]


def _block_launches(kernel: Kernel, blocks: list[Block], token_tables: TokenTables) -> list[Launch]:
    """One call, or several if the kernel limits a query's blocks. They share one shape, to compile less."""
    queries = TokenIndex([(min(b.q_start for b in blocks), max(b.q_stop for b in blocks))])
    keys = TokenIndex([(min(b.k_start for b in blocks), max(b.k_stop for b in blocks))])

    def tables() -> tuple[np.ndarray, np.ndarray]:
        q, k = token_tables()
        return q[:, queries.start : queries.stop], k[:, keys.start : keys.stop]

    shifted = [block.shift(-queries.start, -keys.start) for block in blocks]
    most = kernel._most_blocks_a_query
    groups = _by_layers(shifted, most) if most else [shifted]
    return [Launch(kernel, queries, keys, {"blocks": Blocks(group, tables)}) for group in groups]


def _by_layers(blocks: list[Block], most: int) -> list[list[Block]]:
    """As few groups as there can be, in each of which a query lies in at most so many blocks.

    A layer is a set of blocks that share no query, and a group is `most` layers.
    """
    groups: defaultdict[int, list[Block]] = defaultdict(list)
    layers: list[tuple[int, int]] = []  # A heap of each layer's first free row, with its number.
    for block in sorted(blocks):
        layer = heappop(layers)[1] if layers and layers[0][0] <= block.q_start else len(layers)
        heappush(layers, (block.q_stop, layer))
        groups[layer // most].append(block)
    return list(groups.values())


def _window(block: Block) -> tuple[int, int]:
    """The band as flash attention wants it: about the bottom-right diagonal, with -1 for no bound."""
    diagonal = block.k_stop - block.q_stop
    return diagonal - block.low if block.cut_left else -1, block.high - diagonal if block.cut_right else -1


class _WindowGroup:
    """Blocks that one window describes, and that share no query."""

    def __init__(self, window: tuple[int, int]) -> None:
        self.window = window
        self.blocks: list[Block] = []
        self._rows: list[Range] = []

    def accepts(self, block: Block) -> bool:
        if block.queries > block.keys and self.window != (-1, -1):
            return False
        reaches = block.keys - 1, block.queries - 1
        return all(
            own == side or (own == -1 and side >= reach)
            for own, side, reach in zip(_window(block), self.window, reaches, strict=True)
        ) and not intersect(block.q_start, block.q_stop, self._rows)

    def add(self, block: Block) -> None:
        insort(self.blocks, block)
        insort(self._rows, (block.q_start, block.q_stop))

    def launch(self, kernel: Kernel) -> Launch:
        sequences = Sequences([b.queries for b in self.blocks], [b.keys for b in self.blocks])
        mask = {"window": self.window, "sequences": sequences if len(self.blocks) > 1 else None}
        return Launch(
            kernel, TokenIndex(self._rows), TokenIndex((b.k_start, b.k_stop) for b in self.blocks), mask
        )


def _by_window(blocks: list[Block]) -> list[_WindowGroup]:
    # FlashAttention-2 clamps a window to the number of keys, which is wrong with more queries than keys.
    wide_blocks = [part for b in blocks for part in (strips(b) if b.queries > b.keys else [b])]
    groups: list[_WindowGroup] = []
    for block in sorted(wide_blocks, key=lambda b: -b.cut_left - b.cut_right):
        group = next((group for group in groups if group.accepts(block)), None)
        if group is None:
            groups.append(group := _WindowGroup(_window(block)))
        group.add(block)
    return groups
