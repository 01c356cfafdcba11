"""FlexAttention, which compiles `mask_mod` and `score_mod` into its kernel."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn._torch.private import many_compiles, outside_operator
from ringattn._torch.redirect import original
from ringattn.kernels.adapters.base import Adapter
from ringattn.kernels.contract import DENSE_OPTIONS, HALF, Problem, Support
from ringattn.kernels.function import backward_by_autograd
from ringattn.kernels.launches import Blocks
from ringattn.kernels.modifiers import HIDING_SCORE, Modifiers, hiding_entry
from ringattn.plan.blocks import Block
from ringattn.plan.tokens import INDEX, MASK_ROW, POSITION, SAMPLE
from ringattn.tensors import triton_support, upload

_TILE = 128
# Integers, because the compiler may turn a float that a callback reads into a tensor on the CPU.
_HIDING, _HIDING_FP16 = int(HIDING_SCORE), int(hiding_entry(torch.float16))


class Flex(Adapter):
    """`kernel_options` go to `flex_attention`. Its backward repeats the forward, to use public calls only."""

    name = "flex"
    releases = ("triton",)
    supports = Support(
        devices=("cuda",),
        capabilities=(8, 99),
        dtypes=(*HALF, torch.float32),
        head_sizes=range(16, 257),
        grouped_heads=True,
        masks="blocks",
        options=tuple(option for option in DENSE_OPTIONS if option not in ("dropout", "score_mod gradient")),
        deterministic=True,
        tflops=100,  # Its kernel is faster, but it compiles for seconds: the last of the fused kernels.
        call_seconds=1e-3,
    )
    _most_blocks_a_query = 4  # Its `mask_mod` is unrolled over them, and dozens compile very slowly.

    def __init__(self, kernel_options: dict[str, Any] | None = None) -> None:
        # Its decoding kernel is one more to compile, and has limits of its own.
        self._kernel_options = {"FORCE_USE_FLEX_ATTENTION": True} | (kernel_options or {})

    def load(self) -> None:
        import triton  # noqa: F401

    def known_fault(self, problem: Problem) -> str | None:
        return triton_support.unavailable_reason(problem.device) if problem.device.type == "cuda" else None

    def flops_per_second(self, problem: Problem) -> float:
        return 400e12  # Measured. `tflops` is lower, to rank it last.

    def unsupported_reason(self, problem: Problem) -> str | None:
        if problem.deterministic and "attn_mask gradient" in problem.options:
            return "its gradient of attn_mask is not deterministic"
        return super().unsupported_reason(problem)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, blocks: Blocks, modifiers: Modifiers
    ) -> tuple[Tensor, Tensor]:
        with outside_operator():
            return self._attend(blocks, modifiers, q.detach(), k.detach(), v.detach(), *_bias(modifiers))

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
        attend = partial(self._attend, blocks, modifiers)
        if modifiers.mask_grad is None:
            bias = _bias(modifiers)
            dq, dk, dv = backward_by_autograd(lambda *qkv: attend(*qkv, *bias), [q, k, v], grad_out, out, lse)
        else:
            dq, dk, dv, bias_grad = backward_by_autograd(
                attend, [q, k, v, *_bias(modifiers)], grad_out, out, lse
            )
            modifiers.mask_grad.add_(bias_grad)
        return dq, dk, dv

    def _attend(
        self,
        blocks: Blocks,
        modifiers: Modifiers,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        from torch.nn.attention.flex_attention import AuxRequest, BlockMask

        queries = q.shape[2]
        tables = blocks.derive(("flex", q.device), lambda: _tables(blocks, queries, k.shape[2], q.device))
        mask_mod, score_mod = callbacks(tables, modifiers, bias, q)
        block_mask = BlockMask.from_kv_blocks(
            tables.counts, tables.columns, BLOCK_SIZE=_TILE, mask_mod=mask_mod
        )
        q, k, v = _padded(q), _padded(k), _padded(v)
        with many_compiles():
            out, aux = _compiled()(
                q,
                k,
                v,
                score_mod,
                block_mask,
                scale=modifiers.scale,
                enable_gqa=True,
                kernel_options=self._kernel_options,
                return_aux=AuxRequest(lse=True),
            )
        return out[:, :, :queries], aux.lse[:, :, :queries]


@cache
def _compiled() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    local = original(flex_attention)  # `context_parallel` redirects the function itself.

    def attend(*args: Any, **kwargs: Any) -> Any:  # Its own frame keeps our variants out of the user's count.
        return local(*args, **kwargs)

    return torch.compile(attend, fullgraph=True, dynamic=False)


def _bias(modifiers: Modifiers) -> list[Tensor]:
    mask = modifiers.mask
    if mask is None or mask.dtype == torch.bool:
        return []
    return [mask.detach() if modifiers.mask_grad is None else mask.detach().float()]


def _bucket(tokens: int) -> int:
    """Each shape is compiled apart, so there are few. Padding is skipped, and costs only a copy."""
    return max(_TILE, 1 << (tokens - 1).bit_length())


def _padded(tensor: Tensor) -> Tensor:
    padding = tensor.new_zeros(*tensor.shape[:2], _bucket(tensor.shape[2]) - tensor.shape[2], tensor.shape[3])
    return torch.cat([tensor.contiguous(), padding], dim=2)


class _Tables(NamedTuple):
    queries: list[Tensor]  # The rows of the token tables.
    keys: list[Tensor]
    spans: list[tuple[Tensor, Tensor]]  # Each query sees the keys of its spans.
    counts: Tensor  # The tiles that hold anything, as `BlockMask` wants them.
    columns: Tensor


def _tables(blocks: Blocks, queries: int, keys: int, device: torch.device) -> _Tables:
    queries, keys = _bucket(queries), _bucket(keys)
    spans = _spans(blocks.blocks, queries)
    touched = np.zeros((queries // _TILE, keys // _TILE), dtype=bool)
    for block in blocks.blocks:
        for row in range(block.q_start // _TILE, (block.q_stop - 1) // _TILE + 1):
            strip = block.clip(row * _TILE, (row + 1) * _TILE)
            assert strip is not None
            touched[row, strip.k_start // _TILE : (strip.k_stop - 1) // _TILE + 1] = True
    q_rows, k_rows = (
        [upload(np.pad(row, (0, size - len(row))), device) for row in table]
        for table, size in zip(blocks.token_tables(), (queries, keys), strict=True)
    )
    return _Tables(
        q_rows,
        k_rows,
        [(upload(first, device), upload(last, device)) for first, last in spans],
        upload(touched.sum(1, dtype=np.int32)[None, None], device),
        upload(np.argsort(~touched, axis=1, kind="stable").astype(np.int32)[None, None], device),
    )


def _spans(blocks: list[Block], queries: int) -> np.ndarray:
    """`[layers, 2, queries]`: a block takes the next free layer of each of its rows."""
    depth = np.zeros(queries, dtype=np.int64)
    for block in blocks:
        depth[block.q_start : block.q_stop] += 1
    spans = np.zeros((max(2, 1 << int(depth.max() - 1).bit_length()), 2, queries), dtype=np.int32)
    for block in blocks:
        rows = np.arange(block.q_start, block.q_stop)
        depth[rows] -= 1
        spans[depth[rows], 0, rows] = np.maximum(rows + block.low, block.k_start)
        spans[depth[rows], 1, rows] = np.minimum(rows + block.high + 1, block.k_stop)
    return spans


def _lookup(tensor: Tensor) -> Callable[..., Tensor]:
    """Broadcast dimensions go: Inductor cannot differentiate constant indices beside loaded ones."""
    dims = tuple(dim for dim, size in enumerate(tensor.shape) if size > 1)
    table = tensor.squeeze() if dims else tensor.flatten()
    return lambda *indices: table[tuple(indices[dim] for dim in dims) if dims else indices[0] * 0]


def callbacks(
    tables: _Tables, modifiers: Modifiers, bias: Tensor | None, q: Tensor
) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """All the modifiers as one `mask_mod` and one `score_mod`, of the rows of the padded q and k."""
    queries, keys, spans = tables.queries, tables.keys, tables.spans
    softcap, user_mask, user_score = modifiers.softcap, modifiers.mask_mod, modifiers.score_mod
    valid_queries, valid_keys = modifiers.valid_queries, modifiers.valid_keys
    tensors = modifiers.alibi, bias, modifiers.mask if bias is None else None
    slope_at, bias_at, shown_at = (None if tensor is None else _lookup(tensor) for tensor in tensors)
    first_head = torch.full((), modifiers.first_head, dtype=torch.int32, device=q.device)
    is_fp16 = modifiers.mask is not None and modifiers.mask.dtype == torch.float16

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = (spans[0][0][i] <= j) & (j < spans[0][1][i])
        for first, last in spans[1:]:
            visible = visible | (first[i] <= j) & (j < last[i])
        b = b + queries[SAMPLE][i]
        if valid_queries is not None:
            visible = visible & valid_queries[b, queries[INDEX][i]]
        if valid_keys is not None:
            visible = visible & valid_keys[b, keys[INDEX][j]]
        if shown_at is not None:
            visible = visible & shown_at(b, h, queries[MASK_ROW][i], keys[INDEX][j])
        if user_mask is not None:
            visible = visible & user_mask(b, h + first_head, queries[INDEX][i], keys[INDEX][j])
        return visible

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        b = b + queries[SAMPLE][i]
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        if slope_at is not None:
            score = score - slope_at(b, h) * (queries[POSITION][i] - keys[POSITION][j]).abs()
        if bias_at is not None:
            entry = bias_at(b, h, queries[MASK_ROW][i], keys[INDEX][j])
            hidden = entry <= (_HIDING_FP16 if is_fp16 else _HIDING)
            score = score + torch.where(hidden, 0.0, entry)
        if user_score is not None:
            score = user_score(score, b, h + first_head, queries[INDEX][i], keys[INDEX][j])
            score = torch.where(score.float() <= _HIDING, -torch.inf, score)
        return score if bias_at is None else torch.where(hidden, -torch.inf, score)

    return mask_mod, score_mod
