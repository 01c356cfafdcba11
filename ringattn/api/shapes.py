"""Check a call's tensors against each other and their sharders, and describe the call to others."""

from typing import Any

import torch
from torch import Tensor

from ringattn.api.arguments import DIFFERENTIABLE, Callbacks, Config, Inputs
from ringattn.comm.history import signature
from ringattn.kernels.contract import FLOATS, Problem
from ringattn.plan.pattern import Pattern
from ringattn.sharders.batch_plan import BatchPlan, digest
from ringattn.strategies.job import Job


def check_shapes(inputs: Inputs, queries: BatchPlan, keys: BatchPlan, config: Config) -> None:
    q, k, v = inputs[:3]
    given = f"read as layout={config.layout!r}"
    for name, tensor in inputs._asdict().items():
        if tensor is not None and tensor.device != q.device:
            raise ValueError(
                f"{name} is on {tensor.device} but query is on {q.device}. Move them to one device."
            )
    if reason := queries.group.unreachable_reason("query", q.device):
        raise ValueError(reason)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"query, key and value are {q.dtype}, {k.dtype} and {v.dtype}; cast them to one dtype."
        )
    _check_pair(queries, keys)
    _check_tokens("query", q, queries, given, cross=False)
    _check_tokens("key", k, keys, given, cross=keys is queries)
    if v.shape[2] != k.shape[2]:
        raise ValueError(
            f"value has {v.shape[2]} tokens ({given}) but key has {k.shape[2]}. Shard them alike."
        )
    if not len(q) == len(k) == len(v):
        raise ValueError(
            f"query, key and value have batch sizes {len(q)}, {len(k)} and {len(v)} ({given}); expected one."
        )
    if 0 in (len(q), q.shape[1], k.shape[1], q.shape[3], v.shape[3]):
        raise ValueError(
            f"The batch, the heads and the head sizes must not be empty; "
            f"got {[list(t.shape) for t in (q, k, v)]}."
        )
    if k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(
            f"query, key and value have {q.shape[1]}, {k.shape[1]} and {v.shape[1]} heads ({given}); "
            "expected key and value to have one count, which divides the query's."
        )
    if q.shape[3] != k.shape[3] and not config.is_latent:
        raise ValueError(f"query has head size {q.shape[3]} and key {k.shape[3]}; expected the same.")
    _check_options(inputs, keys.sequence.length, config)


def _check_tokens(name: str, tensor: Tensor, plan: BatchPlan, given: str, cross: bool) -> None:
    tokens = tensor.shape[2]
    if tokens != plan.local_len:
        if tokens == plan.sequence.length:
            hint = f"That is the whole sequence: pass sharder.shard({name}, dim)."
        else:
            hint = "Check the layout and seq_len" + (
                "; for cross-attention, pass kv_sharder." if cross else "."
            )
        raise ValueError(
            f"{name} has {tokens} tokens ({given}); expected this rank's {plan.local_len}. {hint}"
        )
    if plan.batch not in (None, len(tensor)):
        raise ValueError(
            f"{name} has batch size {len(tensor)} ({given}), but its sharder's cu_seqlens or padding_mask "
            f"has {plan.batch} rows. Give one for each sample."
        )


def _check_pair(queries: BatchPlan, keys: BatchPlan) -> None:
    if not queries.group.same_ranks(keys.group):
        raise ValueError("sharder and kv_sharder are on different meshes; build both on one.")
    for row in range(max(len(queries.boundaries), len(keys.boundaries))):
        counts = [len(s.boundaries[row % len(s.boundaries)]) - 1 for s in (queries, keys)]
        if counts[0] != counts[1]:
            raise ValueError(
                f"sharder has {counts[0]} documents and kv_sharder has {counts[1]}; expected as many, since "
                "query document n sees key document n. Give both a cu_seqlens; documents may be empty."
            )


def _check_options(inputs: Inputs, keys: int, config: Config) -> None:
    batch, heads, queries, _ = inputs.query.shape
    mask, sinks, alibi = inputs[3:6]
    if mask is not None and not config.index_heads:
        check_mask(mask, [batch, heads, queries, keys])
    for name, tensor, shapes in (
        ("sinks", sinks, [[heads]]),
        ("alibi_slopes", alibi, [[heads], [1, heads], [batch, heads]]),
    ):
        if tensor is not None and tensor.dtype not in FLOATS:
            raise TypeError(f"{name} is {tensor.dtype}; expected a float dtype.")
        if tensor is not None and list(tensor.shape) not in shapes:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected one entry a query head: {shapes[-1]}."
            )
    if config.needs_gradient("alibi_slopes"):
        raise ValueError(
            "alibi_slopes requires grad, but gets none. Detach it, or pass a learned bias as attn_mask."
        )


def check_mask(mask: Tensor, full: list[int]) -> None:
    if mask.dtype not in (torch.bool, *FLOATS):
        raise TypeError(
            f"attn_mask is {mask.dtype}; expected bool (true is visible) or a float to add. Try .bool()."
        )
    if mask.dim() > 4 or any(
        size not in (1, n) for size, n in zip(mask.shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(
            f"attn_mask has shape {list(mask.shape)}; expected one that broadcasts to [batch, heads, "
            f"local queries, all keys] = {full}. Shard it along the queries only."
        )


def check_pattern(pattern: Pattern, batch: int, queries: BatchPlan, keys: BatchPlan) -> None:
    lengths = queries.sequence.length, keys.sequence.length
    if (pattern.queries, pattern.keys) != lengths:
        raise ValueError(
            f"block_mask has {pattern.queries} queries and {pattern.keys} keys; expected the whole "
            f"sequence's {lengths[0]} and {lengths[1]}. It is not sharded."
        )
    if pattern.batch not in (None, batch):
        raise ValueError(f"block_mask was made for a batch of {pattern.batch}; expected 1 or {batch}.")


def problem(
    inputs: Inputs,
    queries: BatchPlan,
    keys: BatchPlan,
    config: Config,
    callbacks: Callbacks,
    job: Job,
    steps: int,
) -> Problem:
    """What the call asks of a kernel, if a rank's work is cut into so many steps."""
    mask, heads = job.plan.mask, job.heads
    asked = {
        "softcap": config.softcap,
        "alibi_slopes": inputs.alibi_slopes is not None,
        "attn_mask": inputs.attn_mask is not None and not config.index_heads,
        "indices": config.index_heads,
        "latent": config.is_latent,
        "attn_mask gradient": config.needs_gradient("attn_mask"),
        "holes": queries.has_holes or keys.has_holes,
        "dropout": config.dropout_p,
        "mask_mod": callbacks.mask_mod,
        "score_mod": callbacks.score_mod,
        "score_mod gradient": config.needs_gradient("score_mod"),
    }
    tiles = sum(3 * -(-b.queries // (b.high - b.low + 1)) if b.cut_left else 1 for b in mask.blocks)
    keywords = {
        "is_causal": any(b.cut_left or b.cut_right for b in mask.blocks),
        "scale": config.scale is not None and abs(config.scale**2 * heads.head_size - 1) > 1e-6,
    }
    ranks = queries.group.size
    return Problem(
        device=inputs.query.device,
        dtype=inputs.query.dtype,
        head_size=heads.head_size,
        value_size=heads.value_size,
        options=tuple(name for name, given in asked.items() if given),
        keywords=tuple(name for name, needed in keywords.items() if needed),
        backward=config.gradients > 0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        flops=sum(block.pairs for block in mask.blocks) * heads.flops_per_pair / ranks / steps,
        tiles=max(1, tiles // ranks),
        layers=mask.layers,
        ragged=tiles > 1 or queries.valid is not None or keys.valid is not None,
    )


def fields(
    inputs: Inputs, queries: BatchPlan, keys: BatchPlan, config: Config, callbacks: Callbacks
) -> dict[str, str]:
    """What every rank must agree on."""
    q, k, v, mask = inputs[:4]
    described: dict[str, Any] = {
        "the batch size": len(q),
        "the number of query heads": q.shape[1],
        "the number of key heads": k.shape[1],
        "the head size": q.shape[3],
        "the value's head size": v.shape[3],
        "the dtype": q.dtype,
        "the device": q.device.type,
        "window_size": (config.left, config.right),
        "what requires grad (or grad mode)": [name for name in DIFFERENTIABLE if config.needs_gradient(name)],
        "torch.compile": config.compiled,
        "keep_attention": callbacks.is_kept,
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "attn_mask": None if mask is None or config.index_heads else _mask_shape(mask, queries),
        "indices": None
        if mask is None or not config.index_heads
        else f"{config.index_heads} x {mask.shape[3] // config.index_heads} for each query",
        "whether value is a size": config.is_latent,
        "block_mask": callbacks.pattern,
        "transport_dtype": "float8" if config.eight_bit else None,
        "kv_sharder": "none" if keys is queries else "given",
    }
    for name in ("is_causal", "scale", "dropout_p", "softcap", "align", "strategy", "layout", "return_lse"):
        described[name] = getattr(config, name)
    for name, tensor in (("sinks", inputs.sinks), ("alibi_slopes", inputs.alibi_slopes)):
        described[name] = (
            None if tensor is None else f"{list(tensor.shape)} #{digest(repr(tensor.tolist()).encode())}"
        )
    for name in ("kernel", "mask_mod", "score_mod"):
        described[name] = _name(getattr(callbacks, name))
    if keys is not queries:
        described |= {f"kv_sharder's {name}": value for name, value in keys.fields.items()}
    return {name: str(value) for name, value in described.items()}


def signature_of(
    inputs: Inputs, queries: BatchPlan, keys: BatchPlan, config: Config, callbacks: Callbacks
) -> str:
    """For stamps. It reads no tensor, and nothing that an equal call of another batch might lack."""
    if queries.group.size == 1:
        return ""
    bare = inputs._replace(sinks=None, alibi_slopes=None)
    own = fields(bare, queries, queries, config, callbacks._replace(mask_mod=None, score_mod=None))
    del own["torch.compile"]  # A rank may fall back to eager mode.
    for name, tensor in (("sinks", inputs.sinks), ("alibi_slopes", inputs.alibi_slopes)):
        own[name] = str(None if tensor is None else list(tensor.shape))
    if keys is not queries:
        own["kv_sharder"] = f"#{digest(keys.signature.encode())}"
    return signature({"the call": "attention"} | own) + queries.signature


def _mask_shape(mask: Tensor, queries: BatchPlan) -> str:
    shape: list[Any] = [1] * (4 - mask.dim()) + list(mask.shape)
    if not has_one_row(mask, queries):
        shape[2] = "queries"
    return f"{mask.dtype} {shape}"


def has_one_row(mask: Tensor | None, queries: BatchPlan) -> bool:
    """Whether the mask is broadcast over queries. With a rank of one token, the others could not tell."""
    return mask is not None and (mask.dim() < 2 or mask.shape[-2] == 1) and min(queries.counts) > 1


def _name(value: Any) -> str:
    if value is None or isinstance(value, str):
        return repr(value)
    return getattr(value, "name", None) or getattr(value, "__qualname__", type(value).__qualname__)
