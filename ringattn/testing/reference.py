"""The definition of attention: dense, in float64, and sharing no logic with the rest of ringattn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    indices: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    align: str = "top_left",
    cu_seqlens: Any = None,
    padding_mask: Tensor | None = None,
    kv_cu_seqlens: Any = None,
    kv_padding_mask: Tensor | None = None,
    cross: bool = False,
    dropout_factor: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """The definition of `attention`: dense, differentiable, in float64 and on one device.

    Args:
        query, key, value: Whole tensors, `[batch, heads, tokens, head size]`.
        is_causal, scale, window_size, softcap, alibi_slopes, sinks, align: As for `attention`.
        attn_mask, indices: As for `attention`, with a row for every query.
        mask_mod, score_mod: As for `attention`, but given index tensors that broadcast against each other.
        cu_seqlens, padding_mask: The queries' documents and padding, as for `Sharder`. They are the keys'
            too, unless the lengths differ, a `kv_` argument is given or `cross` is true.
        kv_cu_seqlens, kv_padding_mask: The keys' documents and padding.
        cross: Treat the keys as another sequence, even if it has the queries' length.
        dropout_factor: A tensor that multiplies the probabilities.
        return_lse: Also return the LSE.

    Returns:
        The output in float64, or `(out, lse)`.

    Example:
        from ringattn.testing import reference

        q, k, v = torch.randn(3, 1, 4, 100, 32, device=device)
        out = ringattn.attention(q, k, v, window_size=(7, 0), kernel="math")
        torch.testing.assert_close(out, reference(q, k, v, window_size=(7, 0)).float())
    """
    if not (
        cross or query.shape[2] != key.shape[2] or kv_cu_seqlens is not None or kv_padding_mask is not None
    ):
        kv_cu_seqlens, kv_padding_mask = cu_seqlens, padding_mask
    q, q_valid, q_document, i, q_length = _tokens(query, cu_seqlens, padding_mask)
    k, k_valid, k_document, j, k_length = _tokens(key, kv_cu_seqlens, kv_padding_mask)
    v = _tokens(value, kv_cu_seqlens, kv_padding_mask)[0]
    batch, heads, queries, size = q.shape
    k, v = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (k, v))
    k_valid, k_document, j, k_length = (tensor.mT for tensor in (k_valid, k_document, j, k_length))
    if align == "bottom_right":
        i = i + k_length - q_length

    visible = q_valid & k_valid & (q_document == k_document)
    left, right = window_size or (-1, -1)
    if is_causal:
        visible = visible & (j <= i)
    if left >= 0:
        visible = visible & (j >= i - left)
    if right >= 0:
        visible = visible & (j <= i + right)

    score = q @ k.mT * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        score = softcap * torch.tanh(score / softcap)
    if alibi_slopes is not None:
        score = score - alibi_slopes.double()[..., None, None] * (i - j).abs()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        hidden = (attn_mask.double() <= -(2**18)) | (attn_mask == torch.finfo(attn_mask.dtype).min)
        visible = visible & ~hidden
        score = score + attn_mask.double().masked_fill(hidden, 0)
    if indices is not None:
        chosen = (indices.unsqueeze(-1) == torch.arange(k.shape[2], device=q.device)).any(-2)
        chosen = chosen.unsqueeze(1) if indices.dim() == 3 else chosen
        visible = visible & chosen.repeat_interleave(heads // chosen.shape[1], dim=1)
    places = [torch.arange(n, device=q.device).view(-1, *[1] * (3 - d)) for d, n in enumerate(score.shape)]
    if mask_mod is not None:
        visible = visible & mask_mod(*places)
    if score_mod is not None:
        score = score_mod(score, *places)
        visible = visible & ~(score <= -(2**18))

    sink = score.new_full((heads,), -torch.inf) if sinks is None else sinks.double()
    logits = torch.cat(
        [score.masked_fill(~visible, -torch.inf), sink.view(-1, 1, 1).expand(batch, heads, queries, 1)], 3
    )
    empty = (logits == -torch.inf).all(3, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    weights = logits.softmax(3).masked_fill(empty, 0)[..., :-1]
    out = (weights if dropout_factor is None else weights * dropout_factor) @ v
    return (out, logits.logsumexp(3).masked_fill(empty[..., 0], -torch.inf)) if return_lse else out


def _tokens(tensor: Tensor, cu_seqlens: Any, padding_mask: Tensor | None) -> tuple[Tensor, ...]:
    """The tensor with padding zeroed, and each token's validity, document, position and document length."""
    batch, _, tokens, _ = tensor.shape
    boundaries: Any = [0, tokens] if cu_seqlens is None else cu_seqlens
    if torch.as_tensor(boundaries[0]).dim() == 0:
        boundaries = [boundaries] * batch
    facts = torch.zeros(3, batch, 1, tokens, 1, dtype=torch.int64)
    for b, edges in enumerate(boundaries):
        for n in range(len(edges) - 1):
            start, stop = int(edges[n]), int(edges[n + 1])
            facts[0, b, 0, start:stop, 0] = n
            facts[1, b, 0, start:stop, 0] = torch.arange(stop - start)
            facts[2, b, 0, start:stop, 0] = stop - start
    valid = torch.ones(batch, tokens) if padding_mask is None else torch.as_tensor(padding_mask)
    valid = valid.to(tensor.device).bool()[:, None, :, None]
    return tensor.double().masked_fill(~valid, 0), valid, *facts.to(tensor.device)
