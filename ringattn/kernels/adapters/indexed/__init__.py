"""A Triton kernel for `indices`: each query reads only its own keys, and its heads share them.

Every pass starts by turning the indices into rows of this step's keys. Backward first finds each pair's
probability and score gradient. From those it sums dq, and adds the keys' gradients, a few columns at a time.

The adds are atomic. Inverting the indices, so that each key sums its own gradient, instead reads all of a
query's heads for each pair. That pays only for few heads, and keys that are chosen in groups:
see `inversion.py`.
"""

from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.adapters.indexed.inversion import Runs
from ringattn.kernels.adapters.indexed.tables import lookup_tables, strided
from ringattn.kernels.adapters.indexed.tilings import ROW_TILE, SMALL, Tiling, Tilings, tilings_for
from ringattn.kernels.adapters.triton.tilings import width
from ringattn.kernels.contract import HALF, Problem, Support
from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import Modifiers
from ringattn.tensors import empty_output, triton_support

SCRATCH_BYTES = 1 << 30  # The most that backward's temporaries for one chunk of queries may take.
_CACHED_BYTES = 32 << 20  # How much of the L2 cache a program's working set can count on.
_Chosen = tuple[Tensor, Tensor]  # The rows of k that each query has chosen and sees, and how many those are.


class _Queries(NamedTuple):
    """Backward's tensors, for as many queries as it takes at a time."""

    q: Any
    grad_out: Any
    out: Any
    lse: Any
    lse_grad: Any
    dq: Any


class Indexed(Adapter):
    """`tilings` overrides the tile sizes."""

    name = "indexed"
    releases: ClassVar[tuple[str, ...]] = ("triton",)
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
        tflops=190,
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
        size, value_size, m = q.shape[3], v.shape[3], modifiers
        first = value_size if m.is_latent else min(size, max(1 << size.bit_length() - 1, 16))
        sizes = size, value_size, first, width(first), width(size - first), width(value_size)
        numbers = m.scale, m.softcap or 0.0, *sizes, m.is_latent, bool(m.softcap)
        self._launch(
            "forward", self._tilings_for(q, v, m).forward, q, k, [q, k, v, *chosen, out, lse], numbers
        )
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
        dq = empty_output(q, q.shape)
        # With a spare row, for the entries that are none.
        dk, dv = (x.new_zeros(*x.shape[:2], x.shape[2] + 1, x.shape[3], dtype=torch.float32) for x in (k, v))
        queries, step, lse_grad = q.shape[2], self._queries_at_a_time(q, v, modifiers), modifiers.lse_grad
        for start in range(0, queries, step):
            span = slice(start, min(start + step, queries))
            own = _Queries(
                *(None if x is None else x[:, :, span] for x in (q, grad_out, out, lse, lse_grad, dq))
            )
            self._differentiate(own, k, v, dk, dv, self._select(k, blocks, modifiers, span), modifiers)
        return dq, dk[:, :, :-1], dv[:, :, :-1]

    def _queries_at_a_time(self, q: Tensor, v: Tensor, m: Modifiers) -> int:
        assert m.indices is not None
        (batch, heads, _, size), key_heads = q.shape, v.shape[1]
        pair_bytes = 2 * heads * q.element_size()
        if not _may_add_atomically():
            pair_bytes += 4 * key_heads * size
        most = SCRATCH_BYTES // (batch * _padded(m.indices.shape[3]) * pair_bytes)
        if self._tilings_for(q, v, m).add_runs:  # `add_runs` rereads q and grad_out, so keep them in L2.
            most = min(most, _CACHED_BYTES // (heads // key_heads * size * q.element_size()))
        return max(most, 1)

    def _select(self, k: Tensor, blocks: Blocks, m: Modifiers, span: slice) -> _Chosen:
        assert m.indices is not None
        queries, bounds, row_of = lookup_tables(blocks, k.device)
        shape = len(k), m.indices.shape[1], span.stop - span.start
        rows = k.new_empty(*shape, _padded(m.indices.shape[3]), dtype=torch.int32)
        counts = k.new_empty(shape, dtype=torch.int32)
        tables = queries[span], bounds[span], row_of, m.valid_queries, m.valid_keys
        self._programs.select[(counts.numel(),)](
            *map(strided, (m.indices, rows, counts, *tables)),
            *(*shape[1:], m.indices.shape[3], row_of.shape[1], bounds.shape[1]),
            BLOCK=min(width(m.indices.shape[3]), 1024),
        )
        return rows.expand(-1, k.shape[1], -1, -1), counts.expand(-1, k.shape[1], -1)

    def _differentiate(
        self, own: _Queries, k: Tensor, v: Tensor, dk: Tensor, dv: Tensor, chosen: _Chosen, m: Modifiers
    ) -> None:
        """Fill these queries' dq, and add to dk and dv."""
        q, grad_out, out, lse, lse_grad, dq = own
        tilings, size, value_size = self._tilings_for(q, v, m), q.shape[3], v.shape[3]
        p, ds = (q.new_empty(*q.shape[:3], chosen[0].shape[3]) for _ in range(2))
        numbers = m.scale, m.softcap or 0.0, size, value_size, m.is_latent, bool(m.softcap)
        self._launch(
            "pairs", tilings.pairs, q, k, [q, k, v, *chosen, grad_out, out, lse, lse_grad, p, ds], numbers
        )

        shared = value_size * m.is_latent  # How many of a query's columns meet the values.
        for keys, grad in ((v, dq[..., :shared]), (k, dq[..., shared:])):
            self._launch("dq", tilings.dq, q, k, [grad, *chosen, ds, keys], grad.shape[3:], grad.shape[3])
        runs = Runs(self._programs, tilings.add_runs, *chosen, k.shape[2]) if tilings.add_runs else None
        self._add(dv, chosen, runs, tilings.add, p, grad_out, *((ds, q[..., :shared]) if shared else ()))
        if size > shared:
            self._add(dk, chosen, runs, tilings.add, ds, q[..., shared:])

    def _add(
        self, total: Tensor, chosen: _Chosen, runs: Runs | None, tiling: Tiling, *factors: Tensor
    ) -> None:
        """For each pair of `factors`, add its weights times its queries' vectors to the chosen rows."""
        (rows, counts), (keys, size) = chosen, total.shape[2:]
        batch, key_heads, queries, n = rows.shape
        target, parts = total, 1
        if runs:
            for weights, vectors in zip(factors[::2], factors[1::2], strict=True):
                runs.add(total, weights, vectors)
        elif _may_add_atomically():
            # An indexer lists its keys roughly in order, so a part of every list meets a part of the keys.
            parts = min(max(4 * keys * min(size, tiling.columns) // _CACHED_BYTES, 1), n // ROW_TILE)
        else:
            target = total.new_empty(batch, key_heads, queries * n, size)
            tiling = SMALL.add._replace(heads=width(factors[0].shape[1]))  # One program writes each row.
        tensors = [target, rows, counts, runs and runs.lengths, *(*factors, None, None)[:4]]
        self._launch(
            "add", tiling, factors[0], total, tensors, (n, parts, size, target is total), size, parts
        )
        if target is not total:  # torch sorts the pairs by key, and then sums each key's in order.
            rows = rows.where(torch.arange(n, device=rows.device) < counts[..., None], keys - 1)
            firsts = torch.arange(batch * key_heads, device=rows.device).view(batch, -1, 1, 1) * keys
            total.view(-1, size).index_add_(0, (firsts + rows).flatten(), target.view(-1, size))

    def _launch(
        self,
        name: str,
        tiling: Tiling,
        q: Tensor,
        k: Tensor,
        tensors: list[Any],
        numbers: Any,
        sliced: int | None = None,
        parts: int = 1,
    ) -> None:
        """A program for each query and tile of its heads, each slice of `sliced` columns and each part."""
        (batch, heads, queries, _), key_heads = q.shape, k.shape[1]
        group = heads // key_heads
        block_h, block_d = min(width(group), tiling.heads), min(width(sliced or q.shape[3]), tiling.columns)
        slices = 1 if sliced is None else -(-sliced // block_d) * parts
        if programs := batch * key_heads * slices * queries * -(-group // block_h):
            getattr(self._programs, name)[(programs,)](
                *map(strided, tensors),
                *numbers,
                *(key_heads, queries, group, block_h, tiling.keys, block_d),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )

    def _tilings_for(self, q: Tensor, v: Tensor, m: Modifiers) -> Tilings:
        """The tile sizes. `add_runs` is None for a large GQA group, and in deterministic mode."""
        tilings = self._tilings or tilings_for(q, v, m.is_latent)
        if tilings.add_runs and q.shape[1] // v.shape[1] <= tilings.add_runs.heads and _may_add_atomically():
            return tilings
        return tilings._replace(add_runs=None)


def _may_add_atomically() -> bool:
    return not torch.are_deterministic_algorithms_enabled()


def _padded(n: int) -> int:
    """So that every row is aligned, and a tile of keys never straddles two."""
    return n + -n % ROW_TILE
