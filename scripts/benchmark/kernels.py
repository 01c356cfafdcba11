"""Single-device kernels, for plain Ulysses and for the ideal time. None goes through ringattn.

Each is prepared once for a cell's mask, and is then a differentiable function of the whole
sequence's query, key and value, `[batch, tokens, heads, head size]`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from scripts.sparse_masks import from_blocks

from .cell import DEVICE, FLEX_BLOCK, ON_GPU, Cell, pairs_by_block, random_tensor

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def cudnn(cell: Cell) -> Attend:
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    return _heads_first(lambda q, k, v: operator(q, k, v, None, True, cell.dropout, cell.causal)[0])


def efficient(cell: Cell) -> Attend:
    operator = torch.ops.aten._scaled_dot_product_efficient_attention.default
    return _repeating_kv(
        _heads_first(lambda q, k, v: operator(q, k, v, None, True, cell.dropout, cell.causal)[0])
    )


def torch_flash(cell: Cell) -> Attend:
    operator = torch.ops.aten._flash_attention_forward.default
    window = {} if cell.window is None else {"window_size_left": cell.window - 1, "window_size_right": 0}
    bounds, longest = _documents(cell)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        lengths = bounds, bounds, longest, longest
        return operator(q, k, v, *lengths, cell.dropout, cell.causal, False, **window)[0]

    return attend if bounds is None else on_valid_tokens(attend, cell)


def flash_attn_4(cell: Cell) -> Attend:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    mask: dict[str, Any] = {
        "causal": cell.causal,
        "window_size": (cell.window - 1, 0) if cell.window else (None, None),
        "softcap": cell.softcap or 0.0,
    }
    bounds, longest = _documents(cell)
    function = flash_attn_func
    if bounds is not None:
        function = flash_attn_varlen_func
        mask |= {
            "cu_seqlens_q": bounds,
            "cu_seqlens_k": bounds,
            "max_seqlen_q": longest,
            "max_seqlen_k": longest,
        }

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return function(q, k, v, **mask)[0]

    # Its backward takes GQA only if keys and values have the same head size.
    attend = kernel if cell.value_size == cell.head_dim else _repeating_kv(kernel)
    return attend if bounds is None else on_valid_tokens(attend, cell)


def flex(cell: Cell) -> Attend:
    compiled, mask = _compiled_flex(), block_mask(cell) if cell.causal or cell.sparse else None
    score_mod = _capped(cell.softcap) if cell.softcap else None
    if cell.modifier:
        tensor = modifier(cell)
        score_mod = {
            "bias": lambda score, b, h, i, j: score + tensor[i, j],
            "alibi": lambda score, b, h, i, j: score - tensor[h] * (i - j).abs(),
            "holes": lambda score, b, h, i, j: torch.where(tensor[b, j], score, -torch.inf),
        }[cell.modifier]
    return _heads_first(lambda q, k, v: compiled(q, k, v, score_mod, mask, enable_gqa=True))


def modifier(cell: Cell) -> Tensor:
    """A bias that all heads share, ALiBi's slopes, or a padding mask in which every tenth token is a hole."""
    if cell.modifier == "bias":
        return random_tensor("bias", cell.seq_len, cell.seq_len)
    if cell.modifier == "alibi":
        return torch.logspace(-8 / cell.heads, -8, cell.heads, base=2, device=DEVICE)
    return (torch.arange(cell.seq_len, device=DEVICE) % 10 != 5).expand(cell.batch, -1)


def sdpa(cell: Cell) -> Attend:
    """With a dense mask and no softcap, for trying the benchmark on the CPU."""
    index = torch.arange(cell.seq_len, device=DEVICE)
    mask = (index >= _first_keys(cell)[:, None]) & (index <= index[:, None]) if cell.causal else None
    if cell.sparse:
        mask = cell.sparse.mask_mod(0, 0, index[:, None], index)
    return _heads_first(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask, cell.dropout, enable_gqa=True)
    )


KERNELS = {kernel.__name__: kernel for kernel in (cudnn, efficient, torch_flash, flash_attn_4, flex, sdpa)}


@cache
def has_flash_attn_4() -> bool:
    return ON_GPU and find_spec("flash_attn") is not None and find_spec("flash_attn.cute") is not None


def candidates(cell: Cell) -> list[str]:
    """The kernels that could be the fastest on a cell, the likeliest first."""
    if not ON_GPU:
        return ["sdpa"]
    if cell.sparse:
        return ["flex"]
    if cell.kernel == "cudnn" and cell.dense:
        return ["cudnn"]
    if cell.head_dim > 256:
        return ["efficient"]  # FlexAttention's tiles do not fit the shared memory.
    if cell.softcap:
        in_torch = ["flex"]
    elif cell.dense:  # cuDNN computes the padding too, which follows every key that a valid query sees.
        in_torch = ["cudnn"] + ["torch_flash"] * (bool(cell.valid or cell.dropout) and not cell.value_dim)
    else:
        in_torch = ["torch_flash", "flex"]
    return ["flash_attn_4"] * (has_flash_attn_4() and not cell.dropout) + in_torch


def block_mask(cell: Cell) -> BlockMask:
    """A causal cell's mask is built from its blocks' corners, so that a new pack costs little."""
    if cell.seq_len % FLEX_BLOCK:
        raise ValueError(f"the sequence must be a multiple of {FLEX_BLOCK} tokens")
    if cell.sparse:
        pairs = pairs_by_block(cell.sparse, cell.seq_len)
        full = pairs == FLEX_BLOCK**2
        return from_blocks((pairs > 0) & ~full, full, FLEX_BLOCK, cell.sparse.mask_mod)
    first = _first_keys(cell)
    starts = torch.arange(0, cell.seq_len, FLEX_BLOCK, device=DEVICE)
    touched = (starts + FLEX_BLOCK > first[::FLEX_BLOCK, None]) & (starts <= starts[:, None])
    full = (starts >= first[FLEX_BLOCK - 1 :: FLEX_BLOCK, None]) & (starts < starts[:, None])

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key <= query)

    return from_blocks(touched & ~full, full, FLEX_BLOCK, visible)


def without_batch(attend: Attend) -> Attend:
    return lambda q, k, v: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0)


def on_valid_tokens(attend: Attend, cell: Cell) -> Attend:
    """For a kernel that takes the documents end to end, `[tokens, heads, head size]`."""
    if not cell.valid:
        return without_batch(attend)
    valid = padding_mask(cell).to(DEVICE).nonzero(as_tuple=True)

    def unpadded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return q.new_zeros(*q.shape[:3], v.size(3)).index_put_(valid, attend(q[valid], k[valid], v[valid]))

    return unpadded


def padding_mask(cell: Cell) -> Tensor:
    return torch.arange(cell.seq_len) < torch.tensor(cell.valid)[:, None]


@cache  # A new function would compile anew.
def _capped(cap: float) -> Callable[..., Tensor]:
    return lambda score, *indices: cap * (score / cap).tanh()


def _repeating_kv(kernel: Attend) -> Attend:
    """For a kernel that does not take GQA."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if (repeats := q.size(-2) // k.size(-2)) > 1:
            k, v = (t.repeat_interleave(repeats, dim=-2) for t in (k, v))
        return kernel(q, k, v)

    return attend


def _heads_first(attend: Attend) -> Attend:
    return lambda q, k, v: attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    # With fullgraph, too many shapes raise, where they would silently run the slow eager version.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)  # type: ignore[return-value]


def _documents(cell: Cell) -> tuple[Tensor | None, int]:
    """The boundaries of a pack or of unpadded samples, on the device, and the longest one's length."""
    bounds = (0, *accumulate(cell.valid)) if cell.valid else cell.cu_seqlens
    if bounds is None:
        return None, cell.seq_len
    longest = max(stop - start for start, stop in pairwise(bounds))
    return torch.tensor(bounds, dtype=torch.int32, device=DEVICE), longest


def _first_keys(cell: Cell) -> Tensor:
    """Each query's first visible key. Documents and windows differ only in this."""
    bounds = torch.tensor(cell.boundaries, device=DEVICE)
    index = torch.arange(cell.seq_len, device=DEVICE)
    first = bounds[torch.bucketize(index, bounds, right=True) - 1]
    return first.maximum(index - (cell.window or cell.seq_len) + 1).int()
