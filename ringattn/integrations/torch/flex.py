"""`ringattn.attention` behind the signatures of torch's `flex_attention` and `varlen_attn`."""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ringattn._torch.private import version
from ringattn.api.arguments import window
from ringattn.api.attention import attention
from ringattn.api.lockstep import refuse
from ringattn.integrations.torch.ambiguity import Guard
from ringattn.masks import Mask
from ringattn.masks.reading import pattern_of
from ringattn.plan.blocks import UNBOUNDED, Block, tight
from ringattn.plan.pattern import Pattern
from ringattn.sharders import Sharder, handles_of

_boundaries = WeakIdKeyDictionary()  # Reading them waits for the GPU, and all layers pass one tensor.


def sharded_flex_attention(
    sharder: Sharder,
    options: dict[str, Any],
    guard: Guard | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`kernel_options` only tune FlexAttention's own kernel, and change no result."""
    from torch.nn.attention.flex_attention import AuxOutput

    if return_aux is not None and (return_aux.max_scores or return_lse):
        error = ValueError("Under context_parallel, return_aux can ask only for lse, and without return_lse.")
        refuse(query, handles_of(sharder).handle, None, error)
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    options = options | {"score_mod": score_mod, "block_mask": block_mask, "return_lse": with_lse}
    result = attention(query, key, value, sharder, scale=scale, **options)
    if guard:
        guard.note_attention(query, key, value, with_lse or score_mod is not None or block_mask is not None)
    if return_aux is None:
        return result
    return (result[0], AuxOutput(lse=result[1])) if with_lse else (result, AuxOutput())


def sharded_varlen_attn(
    sharder: Sharder,
    options: dict[str, Any],
    guard: Guard | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    num_splits: int | None = None,
    **for_a_cache: Any,
) -> Any:
    """The tensors are the samples' shards end to end, and the boundaries are of the whole samples."""
    try:
        if asked := [name for name, given in for_a_cache.items() if given is not None]:
            raise ValueError(f"Under context_parallel, varlen_attn takes no {' or '.join(asked)}.")
        sides = sharder, options["kv_sharder"] or sharder
        mask = _documents(_read(cu_seq_q), _read(cu_seq_k), *(s.seq_len for s in sides), window(window_size))
        batch = pattern_of(mask).batch or 1
        if [len(query), len(key)] != [batch * side.local_len for side in sides]:
            raise ValueError(
                f"varlen_attn got {len(query)} queries and {len(key)} keys; expected this rank's "
                f"{sides[0].local_len} and {sides[1].local_len} for each of {batch} sample(s)."
            )
    except Exception as error:  # Of any kind: the other ranks may be waiting to hear.
        refuse(query, handles_of(sharder).handle, None, error)
    q, k, v = (tensor.unflatten(0, (batch, len(tensor) // batch)) for tensor in (query, key, value))
    with_lse = return_aux is not None and return_aux.lse
    options = options | {"block_mask": mask, "return_lse": with_lse}
    result = attention(q, k, v, sharder, scale=scale, layout="bshd", **options)
    if guard:
        guard.note_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), depends_on_order=True)
    if with_lse:
        return result[0].flatten(0, 1), result[1].transpose(0, 1).flatten(1)
    return result.flatten(0, 1)


def _read(boundaries: Tensor) -> tuple[int, ...]:
    if boundaries not in _boundaries or _boundaries[boundaries][0] != version(boundaries):
        _boundaries[boundaries] = version(boundaries), tuple(boundaries.tolist())
    return _boundaries[boundaries][1]


@lru_cache(maxsize=8)
def _documents(
    q_edges: tuple[int, ...], k_edges: tuple[int, ...], queries: int, keys: int, window_size: tuple[int, int]
) -> Mask:
    """A block for each document, with its window about the bottom-right diagonal, as in FlashAttention."""
    batch, edges = q_edges[-1] // queries, list(zip(q_edges, k_edges, strict=False))
    samples = [(sample * queries, sample * keys) for sample in range(batch + 1)]
    rises = all(a <= b for own in (q_edges, k_edges) for a, b in pairwise(own))
    fits = edges[:: len(edges) - 1 or 1] == samples[:: batch or 1] and set(samples) <= set(edges)
    if not (batch and rises and fits and len(q_edges) == len(k_edges)):
        raise ValueError(
            f"varlen_attn's boundaries end at {q_edges[-1]} and {k_edges[-1]}; expected them to rise from 0 "
            f"over whole samples of {queries} queries and {keys} keys, with a boundary between any two "
            "samples. They are not sharded."
        )
    left, right = (UNBOUNDED if side < 0 else side for side in window_size)
    blocks: list[list[Block]] = [[] for _ in range(batch)]
    for (q_start, k_start), (q_stop, k_stop) in pairwise(edges):
        diagonal, sample = k_stop - q_stop, q_start // queries
        if block := tight(q_start, q_stop, k_start, k_stop, diagonal - left, diagonal + right):
            blocks[sample].append(block.shift(-sample * queries, -sample * keys))
    return Mask(Pattern.of(queries, keys, blocks), _documents, q_edges, k_edges, queries, keys, window_size)
