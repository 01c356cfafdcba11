"""A Triton kernel for `indices`: each query reads only its own keys, and its heads share them.

Every pass starts by turning the indices into rows of this step's keys. Backward is then two kinds of launch.
The first finds dq, and each pair's probability and score gradient. The second adds the keys' gradients
from those, a few columns at a time, so that the totals being added to stay in the L2 cache.
"""

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.adapters.indexed.tables import lookup_tables
from ringattn.kernels.adapters.triton.tilings import is_tuned, width
from ringattn.kernels.contract import HALF, Problem, Support
from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import Modifiers
from ringattn.tensors import empty_output, triton_support

SCRATCH_BYTES = 1 << 30  # Backward takes as many queries at a time as fit in it.


class Tiling(NamedTuple):
    heads: int  # The most in a program.
    keys: int
    warps: int
    stages: int


class Tilings(NamedTuple):
    forward: Tiling
    dq: Tiling
    columns: int = 64  # Of the keys' gradients, in a program.


_LATENT = Tilings(Tiling(64, 64, 8, 2), Tiling(64, 32, 8, 2))
_NARROW = Tilings(Tiling(16, 64, 4, 2), Tiling(16, 64, 4, 2))
_SMALL = Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))


class Indexed(Adapter):
    """`tilings` overrides the tile sizes."""

    name = "indexed"
    releases = ("triton",)
    needs: tuple[str, ...] = ("indices",)  # The options that it cannot do without.
    _any_stream = True
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 99),
        dtypes=(*HALF, torch.float32),
        head_sizes=range(1, 513),
        grouped_heads=True,
        masks="blocks",
        options=("softcap", "holes", "indices", "latent"),
        deterministic=True,
        tflops=100,
        call_seconds=5e-4,
    )
    _large_heads = ((576, 512),)

    def __init__(self, tilings: Tilings | None = None) -> None:
        self._tilings = tilings

    def load(self) -> None:
        self._programs = import_module(f"{__name__}.programs")

    def known_fault(self, problem: Problem) -> str | None:
        return triton_support.unavailable_reason(problem.device) if problem.device.type == "cuda" else None

    def unsupported_reason(self, problem: Problem) -> str | None:
        missing = [option for option in self.needs if option not in problem.options]
        return f"it needs {' and '.join(missing)}" if missing else super().unsupported_reason(problem)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, blocks: Blocks, modifiers: Modifiers
    ) -> tuple[Tensor, Tensor]:
        out = empty_output(q, (*q.shape[:3], v.shape[3]))
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        chosen = self._select(k, blocks, modifiers, slice(0, q.shape[2]))
        self._attend("forward", [q, k, v, *chosen, out, lse], modifiers)
        return out, lse

    def backward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *,
        blocks: Blocks,
        modifiers: Modifiers,
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert modifiers.indices is not None
        (batch, heads, queries, size), n = q.shape, modifiers.indices.shape[3]
        dq, value_size = empty_output(q, q.shape), v.shape[3]
        # With a spare row, for the entries that are none.
        dk, dv = (x.new_zeros(*x.shape[:2], x.shape[2] + 1, x.shape[3], dtype=torch.float32) for x in (k, v))
        pair_bytes = 2 * heads * q.element_size()
        if torch.are_deterministic_algorithms_enabled():
            pair_bytes += 4 * k.shape[1] * size
        step = max(SCRATCH_BYTES // (batch * n * pair_bytes), 1)
        for start in range(0, queries, step):
            span = slice(start, min(start + step, queries))
            own_q, own_grad, *rest = (x[:, :, span] for x in (q, grad_out, out, dq, lse))
            lse_grad = None if modifiers.lse_grad is None else modifiers.lse_grad[:, :, span]
            chosen = self._select(k, blocks, modifiers, span)
            p, ds = (q.new_empty(*own_q.shape[:3], _padded(n)) for _ in range(2))
            self._attend("dq", [own_q, k, v, *chosen, own_grad, *rest, lse_grad, p, ds], modifiers)
            columns = self._chosen_tilings(q, v, modifiers).columns
            if not modifiers.is_latent:
                self._add(dk, chosen, columns, ds, own_q)
                self._add(dv, chosen, columns, p, own_grad)
                continue
            self._add(dv, chosen, columns, p, own_grad, ds, own_q[..., :value_size])
            if size > value_size:
                self._add(dk, chosen, columns, ds, own_q[..., value_size:])
        return dq, dk[:, :, :-1], dv[:, :, :-1]

    def _select(self, k: Tensor, blocks: Blocks, m: Modifiers, span: slice) -> tuple[Tensor, Tensor]:
        """The rows of k that each query has chosen and sees, and how many those are."""
        assert m.indices is not None
        queries, bounds, row_of = lookup_tables(blocks, k.device)
        shape = len(k), m.indices.shape[1], span.stop - span.start
        rows = k.new_empty(*shape, _padded(m.indices.shape[3]), dtype=torch.int32)
        counts = k.new_empty(shape, dtype=torch.int32)
        tables = queries[span], bounds[span], row_of, m.valid_queries, m.valid_keys
        self._programs.select[(counts.numel(),)](
            *map(_strided, (m.indices, rows, counts, *tables)),
            *(*shape[1:], m.indices.shape[3], row_of.shape[1], bounds.shape[1]),
            BLOCK=min(width(m.indices.shape[3]), 1024),
        )
        return rows.expand(-1, k.shape[1], -1, -1), counts.expand(-1, k.shape[1], -1)

    def _attend(self, name: str, tensors: list[Any], m: Modifiers) -> None:
        q, k, v = tensors[:3]
        (batch, heads, queries, size), key_heads, value_size = q.shape, k.shape[1], v.shape[3]
        tiling: Tiling = getattr(self._chosen_tilings(q, v, m), name)
        group = heads // key_heads
        block_h = min(width(group), tiling.heads)
        # A key is read in two parts, so that 576 or 192 numbers need no tile of 1,024 or 256.
        first = value_size if m.is_latent else min(size, max(1 << size.bit_length() - 1, 16))
        getattr(self._programs, name)[(batch * key_heads * queries * -(-group // block_h),)](
            *map(_strided, tensors),
            *(key_heads, queries, m.scale, m.softcap or 0.0),
            *(group, first, size - first, value_size, width(first), width(size - first), width(value_size)),
            *(m.is_latent, bool(m.softcap), block_h, tiling.keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def _add(self, total: Tensor, chosen: tuple[Tensor, Tensor], columns: int, *factors: Tensor) -> None:
        """For each pair of `factors`, add its weights times its queries' vectors to the chosen rows."""
        (rows, counts), size = chosen, total.shape[3]
        (batch, key_heads, queries, n), columns = rows.shape, min(columns, width(size))
        is_atomic, group = not torch.are_deterministic_algorithms_enabled(), factors[0].shape[1] // key_heads
        target = total if is_atomic else total.new_empty(batch, key_heads, queries * n, size)
        self._programs.add[(batch * key_heads * -(-size // columns) * queries,)](
            *map(_strided, (target, rows, counts, *(*factors, None, None)[:4])),
            *(key_heads, queries, n, group, size, width(group), columns, 64, is_atomic),
        )
        if not is_atomic:  # torch sorts the pairs by key, and then sums each key's in order.
            rows = rows.where(torch.arange(n, device=rows.device) < counts[..., None], total.shape[2] - 1)
            firsts = (
                torch.arange(batch * key_heads, device=rows.device).view(batch, -1, 1, 1) * total.shape[2]
            )
            total.view(-1, size).index_add_(0, (firsts + rows).flatten(), target.view(-1, size))

    def _chosen_tilings(self, q: Tensor, v: Tensor, m: Modifiers) -> Tilings:
        if self._tilings:
            return self._tilings
        if is_tuned(q.device, q.dtype) and (m.is_latent or max(q.shape[3], v.shape[3]) <= 256):
            return _LATENT if m.is_latent else _NARROW
        return _SMALL


def _padded(n: int) -> int:
    """So that every row is aligned, and a tile of keys never straddles two."""
    return n + -n % 128


def _strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (tensor, *tensor.stride())
