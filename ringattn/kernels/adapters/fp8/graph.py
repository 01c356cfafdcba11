"""cuDNN's float8 attention, which only its own front end reaches."""

from functools import lru_cache
from typing import Any

import cudnn
import torch
from torch import Tensor

from ringattn.kernels.adapters.fp8 import Rounded
from ringattn.tensors.eight_bit import FLOAT8

_LARGEST = torch.finfo(FLOAT8).max  # A probability of 1 becomes this, so that small ones underflow last.
_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def attend(q: Rounded, k: Rounded, v: Rounded, is_causal: bool, scale: float) -> tuple[Rounded, Tensor]:
    """The output and the LSE, padded as the queries are. A mean of values needs no scale of its own."""
    device, (batch, heads, rows, _) = q.codes.device, q.codes.shape
    scales = q.scale, k.scale, v.scale, *(q.scale.new_full((), s) for s in (1 / _LARGEST, _LARGEST))
    inputs = [q.codes, k.codes, v.codes, *(s.view(1, 1, 1, 1) for s in (*scales, v.scale.reciprocal()))]
    if (q.tokens, k.tokens) != (rows, k.codes.shape[2]):
        inputs += [torch.full((batch, 1, 1, 1), x.tokens, dtype=torch.int32, device=device) for x in (q, k)]
    out, lse = torch.empty_like(q.codes), q.scale.new_empty(batch, heads, rows, 1)
    tensors = [*inputs, out, lse, q.scale.new_empty(1, 1, 1, 1)]
    with torch.cuda.device(device):
        layouts = tuple((tuple(x.shape), x.stride(), x.dtype) for x in tensors)
        graph, operands, workspace = _plan(device, layouts, is_causal, scale)
        graph.execute(dict(zip(operands, tensors, strict=True)), out.new_empty(workspace, dtype=torch.uint8))
    return Rounded(out, q.tokens, v.scale), lse[..., 0]


@lru_cache(maxsize=1024)
def _plan(
    device: torch.device, layouts: tuple[_Layout, ...], is_causal: bool, scale: float
) -> tuple[Any, list[Any], int]:
    """The last three layouts are of the output, the LSE, and the output's largest entry, which is not read."""
    wide = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide)
    inputs = [graph.tensor(list(shape), list(strides), dtype) for shape, strides, dtype in layouts[:-3]]
    lengths = dict(zip(("seq_len_q", "seq_len_kv"), inputs[9:], strict=False))
    out, lse, _, largest = graph.sdpa_fp8(
        *inputs[:9],
        generate_stats=True,
        attn_scale=scale,
        use_causal_mask=is_causal,
        use_padding_mask=bool(lengths),
        **lengths,
    )
    for output, (shape, strides, dtype) in zip((out, lse, largest), layouts[-3:], strict=True):
        output.set_output(True).set_dim(list(shape)).set_stride(list(strides)).set_data_type(dtype)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph, [*inputs, out, lse, largest], max(graph.get_workspace_size(), 1)
