"""The public `attention`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from ringattn._torch import handles
from ringattn._torch.private import active_transform, is_fake, may_transform
from ringattn.api import arguments as check
from ringattn.api.arguments import DIFFERENTIABLE, Callbacks, Config, Inputs
from ringattn.api.autograd import CompiledAttention, EagerAttention, without_data
from ringattn.api.callbacks import Captures
from ringattn.api.dtensor import Distributed
from ringattn.api.indices import as_rows, into_mask, split_latent
from ringattn.api.lockstep import References, refuse
from ringattn.kernels.registry import KernelLike, check_kernel_argument, check_trainable
from ringattn.masks import Mask
from ringattn.masks.reading import handle_of, mask_mod_of, pattern_of
from ringattn.sharders import Sharder, handles_of, plan_of
from ringattn.sharders.describe import flag
from ringattn.sharders.dtensor import is_dtensor
from ringattn.sharders.sharder import with_filler, without_filler


class AttentionOptions(TypedDict, total=False):
    is_causal: bool
    scale: float | None
    dropout_p: float
    attn_mask: Tensor | None
    block_mask: Any
    indices: Tensor | None
    window_size: tuple[int, int] | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    mask_mod: Callable[..., Tensor] | None
    score_mod: Callable[..., Tensor] | None
    kv_sharder: Sharder | None
    align: str
    strategy: str
    kernel: KernelLike
    layout: str
    transport_dtype: torch.dtype | None
    layer_idx: int | None


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | int,
    sharder: Sharder | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | int,
    sharder: Sharder | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]: ...


def attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor | int,
    sharder: Sharder | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    attn_mask: Tensor | None = None,
    block_mask: Any = None,
    indices: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    kv_sharder: Sharder | None = None,
    align: str = "top_left",
    strategy: str = "auto",
    kernel: KernelLike = "auto",
    layout: str = "bhsd",
    return_lse: bool = False,
    transport_dtype: torch.dtype | None = None,
    layer_idx: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a whole sequence, from this rank's shards of query, key and value.

    Every rank of the sharder's mesh calls it, with the same options. With i and j the query's and
    key's position in their document:

        score = scale * q_i . k_j
        score = softcap * tanh(score / softcap)
        score = score - alibi_slope * |i - j| + additive attn_mask
        out_i = softmax over the visible j (and the head's sink) times v_j

    A query that sees no key gives zeros and zero gradients. An entry of `attn_mask` or a result of
    `score_mod` hides its pair if it is -2**18 or lower, and so does -65504 in a float16 mask.

    `mask_mod` and `score_mod` are traced once, so backward computes what forward did. It raises if a
    tensor that they read was changed in place, or if a function given as `kernel` has changed.

    Args:
        query, key, value: This rank's shards, by default `[batch, heads, tokens, head size]`. For GQA,
            the number of key and value heads divides the number of query heads. An integer `value` says
            that the values are the first so many numbers of each key, as in MLA's latent. With `indices`
            they then travel, and are read, once.
        sharder: How the queries are sharded, with their documents and padding. None is one device.
        is_causal: Only j <= i is visible.
        scale: By default `head_size ** -0.5`.
        dropout_p: Applied after the softmax, and rescaled.
        attn_mask: Boolean (true is visible) or additive, broadcastable to
            `[batch, heads, local queries, all keys in original order]`. It may require grad.
        block_mask: FlexAttention's `BlockMask` or one from `ringattn.masks`, for the whole sequence in
            original order. It narrows every other option. What it hides is neither computed nor sent.
        indices: `[batch, local queries, n]` or `[batch, key heads, local queries, n]`: the only keys that
            each query sees, counted in the whole sequence. They narrow every other option. An entry that
            is negative or past the end is none, and a query's other entries must be distinct.
        window_size: `(left, right)`: only i - left <= j <= i + right is visible; -1 is unbounded.
        softcap: A cap on the scores, above 0.
        alibi_slopes: `[heads]` or `[batch, heads]`.
        sinks: `[heads]` logits that take a share of the softmax and have no value. They may require grad.
        mask_mod, score_mod: FlexAttention's callbacks, given indices in the whole sequence. A tensor
            that `score_mod` captures gets this rank's share of its gradient.
        kv_sharder: For cross-attention, how keys and values are sharded.
        align: With unequal lengths, "bottom_right" adds key length minus query length to i.
        strategy: "ring" (Ring Attention), "allgather", "ulysses", "hybrid" (on a 2-D mesh) or "auto".
        kernel: The local attention: a name, a `Kernel`, or a function `f(q, k, v, *, is_causal, scale)`.
        layout: "bhsd", "bshd", "sbhd" or "thd". The output has the same.
        return_lse: Also return the log-sum-exp (LSE) of each query's scores.
        transport_dtype: `torch.float8_e4m3fn` sends query, key, value and output in eight bits, with
            scales. The result is then approximate. Gradients travel as they are.
        layer_idx: The calling layer's number. Ranks that skip different layers, as under LayerDrop, then
            raise even if those layers' calls are alike.

    Returns:
        This rank's shard of the output. With `return_lse`, `(out, lse)`, where `lse` is a natural
        logarithm of shape `[batch, heads, local queries]`, in float32 or wider.

    Raises:
        TypeError: An argument has the wrong type, or is under `torch.func` or forward-mode autograd.
        ValueError: The shapes do not fit the sharder, the kernel cannot take the call, or the ranks
            disagree. On a sharder's first call, every rank raises if one does. Ranks that differ in a
            later call get NaN or an error, and raise before the optimizer's next step.

    Example:
        q, k, v = (torch.randn(1, heads, 100, 32, device=device) for heads in (8, 2, 2))
        sharder = ringattn.ZigzagSharder(mesh, 100)
        shards = [sharder.shard(tensor, dim=2) for tensor in (q, k, v)]
        out = ringattn.attention(*shards, sharder, is_causal=True)
        assert out.shape == (1, 8, sharder.local_len, 32)
    """
    try:
        prepared = prepare(
            query,
            key,
            value,
            sharder,
            is_causal=is_causal,
            scale=scale,
            dropout_p=dropout_p,
            attn_mask=attn_mask,
            block_mask=block_mask,
            indices=indices,
            window_size=window_size,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            mask_mod=mask_mod,
            score_mod=score_mod,
            kv_sharder=kv_sharder,
            align=align,
            strategy=strategy,
            kernel=kernel,
            layout=layout,
            return_lse=return_lse,
            transport_dtype=transport_dtype,
            layer_idx=layer_idx,
        )
    except Exception as error:  # Of any kind: the other ranks may be waiting to hear.
        sharders = _handles(sharder, kv_sharder)
        if not (torch.compiler.is_compiling() and isinstance(query, Tensor) and not is_dtensor(query)):
            refuse(query, *sharders, error)
        # Raised when the graph runs: raised now, it would leave this rank alone uncompiled.
        out = torch.ops.ringattn.refuse(
            query.detach(), *sharders, isinstance(error, TypeError), error.args[0]
        )
        return (out, out[..., 0]) if return_lse else out
    if prepared.config.compiled and _breaks_graph(prepared, sharder, kv_sharder):
        out, lse = torch.compiler.disable(_run_eagerly)(prepared, sharder, kv_sharder)
    else:
        out, lse = _run(prepared, sharder, kv_sharder)
    out = with_filler(sharder, out, check.token_dim(layout))
    lse = with_filler(sharder, lse, 2, -torch.inf) if return_lse else lse
    if prepared.distributed is not None:
        out, lse = prepared.distributed.wrap(out), prepared.distributed.wrap_lse(lse) if return_lse else lse
    return (out, lse) if return_lse else out


class Prepared(NamedTuple):
    inputs: Inputs
    config: Config
    callbacks: Callbacks | None
    block_mask: Any
    distributed: Distributed | None
    layer: int


def prepare(query: Tensor, key: Tensor, value: Any, sharder: Sharder | None, **given: Any) -> Prepared:
    """Check what needs no look inside a sharder, and put the arguments in the operator's form."""
    layout, kernel, kv_sharder = given["layout"], given["kernel"], given["kv_sharder"]
    mask, sinks, alibi = given["attn_mask"], given["sinks"], given["alibi_slopes"]
    check.check_sharders(sharder, kv_sharder)
    indices, latent_size = given["indices"], value if type(value) is int else None
    check.check_inputs(query, key, value := value if latent_size is None else key, layout)
    check.check_optional(Tensor, "a tensor", attn_mask=mask, indices=indices, sinks=sinks, alibi_slopes=alibi)
    callbacks = None
    if not isinstance(kernel, str) or given["mask_mod"] is not None or given["score_mod"] is not None:
        check.check_optional(Callable, "a function", mask_mod=given["mask_mod"], score_mod=given["score_mod"])
        check_kernel_argument(kernel)
        check_trainable(kernel)
        callbacks = Callbacks(kernel, given["mask_mod"], given["score_mod"])

    distributed = None
    if is_dtensor(query):
        distributed = Distributed(query, layout)
        query = distributed.local("query", query, sharder)
        key = distributed.local("key", key, kv_sharder or sharder)
        value = distributed.local("value", value, kv_sharder or sharder)
        sinks, alibi = distributed.per_head(sinks, -1), distributed.per_head(alibi, -1)
        mask = mask if is_dtensor(mask) else distributed.per_head(mask, -3)
        if indices is not None and indices.dim() == 4 and indices.shape[1] > 1:
            raise ValueError("With DTensors, all heads share their indices. Otherwise pass .to_local().")
    check.check_local(
        query=query, key=key, value=value, attn_mask=mask, indices=indices, sinks=sinks, alibi_slopes=alibi
    )
    tokens = check.token_dim(layout)
    query = without_filler(sharder, query, tokens)
    key, value = (without_filler(kv_sharder or sharder, tensor, tokens) for tensor in (key, value))
    mask, indices = (without_filler(sharder, rows, -2) for rows in (mask, indices))
    index_heads = 0
    if indices is not None:
        rows, index_heads = as_rows(indices, check.to_bhsd(query, layout), check.to_bhsd(key, layout))
        if mask is None:
            mask = rows
        else:  # It is dense anyway.
            keys = kv_sharder or sharder
            length = key.shape[tokens] if keys is None else keys.seq_len
            mask = into_mask(mask, rows, index_heads, query.shape[layout.index("h")], length)
            index_heads = 0
    if latent_size is not None:
        key, value = split_latent(query, key, latent_size, keeps_keys_whole=not index_heads)

    inputs = [autocast(tensor) for tensor in (query, key, value)]
    gradients = 0
    if torch.is_grad_enabled():
        for i, tensor in enumerate((*inputs, mask, sinks, alibi)):
            gradients += 1 << i if tensor is not None and tensor.requires_grad else 0
    left, right = check.window(given["window_size"])
    config = Config(
        flag(given["is_causal"], "is_causal"),
        None if given["scale"] is None else check.number(given["scale"], "scale"),
        check.number(given["dropout_p"], "dropout_p", 0, 1),
        left,
        right,
        check.softcap(given["softcap"]),
        check.one_of(given["align"], ("top_left", "bottom_right"), "align"),
        check.strategy(given["strategy"]),
        kernel if isinstance(kernel, str) else "auto",
        layout,
        flag(given["return_lse"], "return_lse"),
        0 if distributed is None else distributed.heads[0],
        gradients,
        torch.compiler.is_compiling(),
        check.eight_bit(given["transport_dtype"]),
        index_heads,
        bool(index_heads) and latent_size is not None,
    )
    tensors = Inputs(inputs[0], inputs[1], inputs[2], mask, sinks, alibi, None)
    return Prepared(
        tensors, config, callbacks, given["block_mask"], distributed, check.layer(given["layer_idx"])
    )


def with_callbacks(prepared: Prepared) -> Prepared:
    """Apart from `prepare`, as `torch.compile` must not trace it: it reads tables and runs the callbacks."""
    if prepared.block_mask is not None:
        prepared = prepared._replace(callbacks=_with_block_mask(prepared))
    inputs, config, callbacks = prepared[:3]
    if callbacks is None or (callbacks.mask_mod is None and callbacks.score_mod is None):
        return prepared
    captures = Captures(callbacks.mask_mod, callbacks.score_mod, inputs.query)
    callbacks = callbacks._replace(mask_mod=captures.mask_mod, score_mod=captures.score_mod)
    if captures.tensors:
        inputs = inputs._replace(query=captures.attached(inputs.query))
        config = config._replace(gradients=config.gradients | 1 << DIFFERENTIABLE.index("score_mod"))
    return prepared._replace(inputs=inputs, config=config, callbacks=callbacks._replace(captures=captures))


def _with_block_mask(prepared: Prepared) -> Callbacks:
    inputs, config, callbacks, block_mask, distributed, _ = prepared
    callbacks = (callbacks or Callbacks())._replace(pattern=pattern_of(block_mask))
    heads = (distributed or inputs.query).shape[config.layout.index("h")]
    own, given = mask_mod_of(block_mask, heads, inputs.query.device), callbacks.mask_mod
    if own is None:
        return callbacks
    if given is None:
        return callbacks._replace(mask_mod=own, full_blocks_are_plain=True)
    return callbacks._replace(mask_mod=lambda b, h, i, j: own(b, h, i, j) & given(b, h, i, j))


def _run(prepared: Prepared, sharder: Sharder | None, kv_sharder: Sharder | None) -> tuple[Tensor, Tensor]:
    if prepared.config.compiled:
        held = None if prepared.block_mask is None else handle_of(prepared.block_mask)
    else:
        try:
            if transform := active_transform(prepared.inputs):
                raise TypeError(f"ringattn.attention does not support {transform}. Use ordinary autograd.")
            prepared = with_callbacks(prepared)
        except Exception as error:  # Of any kind: the other ranks may be waiting to hear.
            refuse(prepared.inputs.query, *_handles(sharder, kv_sharder), error)
        held = None if prepared.callbacks is None else handles.hold(prepared.callbacks)
    (q, k, v, mask, sinks, alibi, _), config = prepared.inputs, prepared.config
    seed = torch.randint(1 << 32, (2,), device=q.device) if config.dropout_p else None
    kv_sharder = None if kv_sharder is sharder else kv_sharder
    queries, keys = handles_of(sharder), handles_of(kv_sharder)
    references = References(queries.number, keys.number, queries.keeper, keys.keeper, held, prepared.layer)
    if not config.compiled and (q.is_meta or is_fake(q)):
        return without_data(references, config, q, k, v, mask, sinks, alibi, seed)
    if not config.compiled:
        return EagerAttention.apply(references, config, q, k, v, mask, sinks, alibi, seed)
    capturable = all(_is_capturable(s, q.device) for s in (sharder, kv_sharder) if s is not None)
    capturable = capturable and held is None  # A CUDA graph would replay one block mask for all.
    k, v = k.view_as(k), v.view_as(v)  # Dynamo refuses one tensor passed twice.
    return CompiledAttention.apply(capturable, references, config, q, k, v, mask, sinks, alibi, seed)


def _handles(sharder: object, kv_sharder: object) -> tuple[Tensor | None, Tensor | None]:
    return handles_of(sharder).handle, handles_of(kv_sharder).handle


def _is_capturable(sharder: Sharder, device: torch.device) -> bool:
    """A replay cannot compare the ranks, nor save what an eager first call made the ranks agree to save."""
    plan = plan_of(sharder)
    return not (plan.check_every_call or plan.saves_received) and handles_of(sharder).keeper.device == device


def _run_eagerly(prepared: Prepared, *sharders: Sharder | None) -> tuple[Tensor, Tensor]:
    return _run(prepared._replace(config=prepared.config._replace(compiled=False)), *sharders)


def _breaks_graph(prepared: Prepared, *sharders: Sharder | None) -> bool:
    if may_transform():  # Traced, it would give wrong derivatives rather than be refused.
        return True
    if prepared.callbacks is not None or not (
        prepared.block_mask is None or isinstance(prepared.block_mask, Mask)
    ):
        return True
    return any(handles_of(sharder).breaks_graph for sharder in sharders)


def autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if not tensor.is_meta and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
