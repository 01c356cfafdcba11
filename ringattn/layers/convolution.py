"""The causal convolution, by halo exchange.

A token sees the `reach` tokens before it. Run on a shard as it lies, the convolution is therefore right
except for each fragment's first `reach` tokens. Those are computed again behind their *halo*: the tokens
that really come before them, or zeros at a document's start.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn._torch.compiler import uncompiled
from ringattn.layers.call import LayerCall, around_filler, begin
from ringattn.layers.exchange import across_ranks
from ringattn.layers.fragments import NONE, Fragments, Selection, first_tokens
from ringattn.sharders import Sharder
from ringattn.sharders.describe import integer
from ringattn.tensors import protect_tables


@uncompiled
@around_filler("x")
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    sharder: Sharder,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    conv: Callable[..., Tensor | tuple[Tensor, ...]] | None = None,
) -> tuple[Tensor, None]:
    """A depthwise causal convolution over a whole sequence, from this rank's shard of it.

    Every rank of the sharder's mesh calls it. Each document starts from zeros. A padded token counts as
    zeros, and gives zeros. `weight` and `bias` get this rank's share of their gradients.

    Args:
        x: This rank's shard, `[batch, tokens, channels]`.
        weight: `[channels, width]`. The last column multiplies the token itself.
        sharder: How the tokens are sharded, with their documents and padding.
        bias: `[channels]`.
        activation: "silu", "swish" or None; or whatever else `conv` takes.
        dilation: The distance between the tokens that the columns of `weight` multiply.
        conv: The local convolution, such as flash-linear-attention's `causal_conv1d`. It is called as
            `conv(x, weight=, bias=, activation=)`, with `dilation=` unless that is 1. By default, torch's.

    Returns:
        `(y, None)`, where `y` is like `x`. The None stands for flash-linear-attention's final state.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The shapes do not fit each other or the sharder, or the ranks disagree.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 100, cu_seqlens=[0, 70, 100])
        x, weight = torch.randn(2, 100, 16, device=device), torch.randn(16, 4, device=device)
        y, _ = ringattn.layers.causal_conv1d(sharder.shard(x, dim=1), weight, sharder, activation="silu")
    """

    def check(_: dict[str, int]) -> None:
        if integer(dilation, "dilation") < 1:
            raise ValueError(f"dilation is {dilation}; expected at least 1.")
        if conv is None and activation not in (None, "silu", "swish"):
            raise ValueError(f'activation is {activation!r}; expected "silu", "swish" or None.')

    tensors = {
        "x": (x, "batch tokens channels"),
        "weight": (weight, "channels width"),
        "bias": (bias, "channels?"),
    }
    call = begin("causal_conv1d", sharder, tensors, {"activation": activation, "dilation": dilation}, check)
    options = {} if dilation == 1 else {"dilation": dilation}

    def local(x: Tensor) -> Tensor:
        y = (conv or _plain)(x, weight=weight, bias=bias, activation=activation, **options)
        return y if isinstance(y, Tensor) else y[0]

    x = call.fragments.zero_padding(x)
    y = local(x) if x.shape[1] else x
    # With a width of 1 nothing needs correcting, but an empty shard's weights still need their gradients.
    reach = max((weight.shape[1] - 1) * dilation, 1)
    y = call.fragments.zero_padding(_with_halos(call, x, y, reach, local))
    protect_tables(x.device)
    return y, None


def _with_halos(
    call: LayerCall, x: Tensor, y: Tensor, reach: int, local: Callable[[Tensor], Tensor]
) -> Tensor:
    fragments, tokens = call.fragments, x.flatten(0, 1)
    tables = fragments.halos[reach] = fragments.halos.get(reach) or _Tables(fragments, reach)
    starts, ends = (
        tables.starts_and_ends(tokens).unflatten(0, (-1, reach)).tensor_split([len(fragments.local)])
    )
    halos = ends  # There are none if no fragment is cut.
    if fragments.cut:
        halos = across_ranks(call, ends.mT, partial(_halos, tables)).mT
    halos = F.pad(halos, (0, 0, 0, 0, 0, len(starts) - len(halos)))  # Whole fragments come last.
    # As one sample, since a fused convolution may compile for each batch size. No start sees past its halo.
    windows = local(torch.cat([halos, starts], dim=1).flatten(0, 1)[None]).reshape(len(starts), 2 * reach, -1)
    corrected = tables.corrected(windows[:, reach:].flatten(0, 1))
    return y.flatten(0, 1).to(corrected.dtype).index_copy(0, tables.places.index, corrected).view(y.shape)


def _halos(tables: "_Tables", ends: Tensor) -> Tensor:
    return tables.halos(ends.mT.flatten(0, 1)).unflatten(0, (len(ends), -1)).mT


class _Tables:
    def __init__(self, fragments: Fragments, reach: int) -> None:
        device, steps = fragments.device, np.arange(-reach, 0)
        starts = first_tokens(fragments.local, reach).ravel()
        ends = [
            np.where(f.length + steps >= 0, f.offset + f.length + steps, NONE)
            for f in fragments.local
            if f.is_cut
        ]
        self.starts_and_ends = Selection(np.concatenate([starts, *ends]), device)
        self.corrected = Selection(np.flatnonzero(starts != NONE), device)
        self.places = Selection(starts[starts != NONE], device)

        # Indices into all ranks' ends. Behind a short predecessor, a halo goes on into that one's halo.
        halos = np.full((len(fragments.cut), reach), NONE)
        for i in fragments.in_order():
            if (before := fragments.predecessors[i]) != NONE:
                end = (before + 1) * reach + steps[-min(fragments.cut[before].length, reach) :]
                halos[i] = np.concatenate([halos[before], end])[-reach:]
        self.halos = Selection(halos, device)


def _plain(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int = 1
) -> Tensor:
    padded = F.pad(x.mT.to(weight.dtype), ((weight.shape[1] - 1) * dilation, 0))
    y = F.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=len(weight))
    return (F.silu(y) if activation else y).mT.to(x.dtype)
