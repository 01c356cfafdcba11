"""A call, resolved once and reused by every layer that makes the same one."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn.api import shapes
from ringattn.api.arguments import Objects, Settings, Tensors, from_bhsd, to_bhsd, token_dim
from ringattn.comm import Group
from ringattn.kernels import registry
from ringattn.kernels.contract import Problem
from ringattn.kernels.modifiers import Modifiers
from ringattn.merge import wide
from ringattn.plan import cost
from ringattn.plan.sequence import Mask
from ringattn.replay import Replayed
from ringattn.rows import Rows, is_aligned, upload
from ringattn.sharders.describe import describe
from ringattn.sharders.sharding import Sharding
from ringattn.strategies import build
from ringattn.strategies.ring import Ring

_CALLS_KEPT = 64


class Call:
    def __init__(
        self,
        tensors: Tensors,
        queries: Sharding,
        keys: Sharding,
        settings: Settings,
        objects: Objects,
        compiled: bool,
    ) -> None:
        """`compiled` is what the ranks agreed on, and `settings.compiled` what this one does."""
        tensors = tensors.in_bhsd(settings.layout)
        shapes.check_shapes(tensors, queries, keys, settings)
        q, k, v, mask = tensors[:4]
        self.settings, self.group, self.key_shape, self.dtype = settings, queries.group, k.shape, q.dtype
        self.requested = objects.kernel  # Held, because the cache knows it by its id.
        plan = build.plan_of(queries, keys, settings.window, settings.align == "bottom_right")
        heads = cost.Heads(
            len(q) // plan.mask.rows, q.shape[1], k.shape[1], q.shape[3], v.shape[3], q.element_size()
        )
        # The strategy comes first, since small stages want a kernel that is cheap to call.
        self.choice = build.choose(settings.strategy, queries, plan, heads, True)
        self.problem = _problem(
            tensors, queries, keys, settings, objects, plan.mask, heads, self.choice.stages
        )
        self.kernel = registry.choose(objects.kernel or "auto", self.problem)
        if not self.kernel.supports.lse:
            self.choice = build.choose(settings.strategy, queries, plan, heads, False)
        self.one_mask_row = shapes.has_one_row(mask, queries)
        self.mask_rows = 1 if self.one_mask_row else q.shape[2]
        # A bias that is the same for every key. Its gradient is worked out here, from the results.
        learned = mask if settings.needs_gradient("attn_mask") and objects.score_mod is None else None
        self.shifts_rows = learned is not None and learned.shape[-1:] in ((), (1,))
        # Backward then starts from this rank's shards and results, and forward keeps nothing else.
        self.from_shards = compiled or self.shifts_rows
        self.strategy = build.build(
            self.choice,
            queries,
            keys,
            plan,
            heads,
            self.kernel,
            with_lse=settings.return_lse or self.from_shards,
            one_mask_row=self.one_mask_row,
            keep=settings.gradients > 0 and not self.from_shards,
        )
        if not self.kernel.supports.lse:
            self._check_nothing_merges(tensors, plan.mask)

        self.padded = [_padded(sharding, q.device) for sharding in (queries, keys)]
        self.replicated = [_replicated(sharding) for sharding in (queries, keys)]
        self.real = [
            upload(s.real, q.device) if s.has_holes and s.real is not None else None for s in (queries, keys)
        ]
        scale = q.shape[3] ** -0.5 if settings.scale is None else settings.scale
        # Kernels take the largest score before scaling it, so the sign goes into the query.
        self.scale, self.sign = abs(scale) or 1.0, int(np.sign(scale))
        # Callbacks may be new objects at each call, and a tape would keep the first.
        repeats = objects.mask_mod is None and objects.score_mod is None
        self._forwards, self._backwards = (Replayed(q.device, repeats) for _ in range(2))

    def forward(self, tensors: Tensors, objects: Objects) -> tuple[Tensor, Tensor, list[Tensor]]:
        layout = self.settings.layout

        def run(*inputs: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
            own = Tensors(*inputs).in_bhsd(layout)
            out, lse, kept = self.strategy.forward(*self._inputs(own), self._modifiers(own, objects))
            return from_bhsd(out, layout), lse, [] if self.from_shards else kept

        return self._forwards(run, *tensors)

    def to_save(
        self, tensors: Sequence[Any], out: Tensor, lse: Tensor, kept: list[Tensor]
    ) -> tuple[Any, ...]:
        if kept and not isinstance(self.strategy, Ring):
            # Ulysses keeps its own heads of all tokens, which replace this rank's shards.
            return None, None, None, *tensors[3:], None, None, *kept
        return *tensors, out, lse, *kept

    def backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        saved: Sequence[Any],
        objects: Objects,
    ) -> list[Tensor | None]:
        """Gradients of query, key, value, attn_mask and sinks, from what `to_save` gave."""
        layout = self.settings.layout

        def run(grad_out: Tensor, grad_lse: Tensor | None, *saved: Any) -> list[Tensor | None]:
            tensors, (out, lse, *kept) = Tensors(*saved[:7]), saved[7:]
            if out is not None:
                tensors, out = tensors.in_bhsd(layout), to_bhsd(out, layout)
            grads = self._backward(to_bhsd(grad_out, layout), grad_lse, tensors, objects, (out, lse), kept)
            return [*(from_bhsd(grad, layout) for grad in grads[:3]), *grads[3:]]

        return self._backwards(run, grad_out, grad_lse, *saved)

    def _backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        tensors: Tensors,
        objects: Objects,
        results: tuple[Tensor, Tensor],
        kept: Sequence[Tensor],
    ) -> list[Any]:
        modifiers = self._with_gradients(self._modifiers(tensors, objects))
        grad_out, mask_grad = _for_kernels(grad_out, self.padded[0]), modifiers.mask_grad
        if self.shifts_rows:
            mask_grad = _shift_gradient(grad_out, grad_lse, *results, modifiers.sinks)
            modifiers = modifiers._replace(mask_grad=None)
        grad_out = self._total(grad_out)
        if self.settings.return_lse:
            # Always made, because whether a rank has one must not decide what the ranks exchange.
            grad_lse = (
                grad_out.new_zeros(grad_out.shape[:3], dtype=wide(self.dtype))
                if grad_lse is None
                else grad_lse
            )
            grad_lse = self._total(grad_lse)
        else:
            grad_lse = None

        if isinstance(self.strategy, Ring):
            dq, dk, dv = self.strategy.backward(
                grad_out, grad_lse, *self._inputs(tensors), *results, modifiers, kept
            )
        else:
            kept = kept or self.strategy.keep_again(*self._inputs(tensors), *results, modifiers)
            dq, dk, dv = self.strategy.backward(grad_out, grad_lse, kept, self.key_shape, modifiers)
            if self.strategy.group.rank:  # Each of them got the replicated tokens' gradients; one keeps them.
                by_row = None if self.one_mask_row else modifiers.mask_grad
                for grad, rows in zip(
                    (dq, by_row, dk, dv), (self.replicated[i] for i in (0, 0, 1, 1)), strict=True
                ):
                    if grad is not None and rows.count:
                        grad.index_fill_(2, rows.on(grad.device), 0)
        if self.sign != 1:
            dq = dq * self.sign
        return [
            dq,
            dk,
            dv,
            _like(mask_grad, tensors.attn_mask),
            _like(modifiers.sinks_grad, tensors.sinks),
        ]

    def _inputs(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = tensors[:3]
        q = q if self.sign == 1 else q * self.sign
        return (
            _for_kernels(q, self.padded[0]),
            _for_kernels(k, self.padded[1]),
            _for_kernels(v, self.padded[1]),
        )

    def _modifiers(self, tensors: Tensors, objects: Objects) -> Modifiers:
        mask, sinks, alibi, seed = tensors[3:]
        if mask is not None:
            mask = mask.detach()[(None,) * (4 - mask.dim())].expand(-1, -1, self.mask_rows, -1)
        sinks, alibi = (
            None if t is None else torch.atleast_2d(t.detach()).to(wide(self.dtype)) for t in (sinks, alibi)
        )
        s = self.settings
        return Modifiers(
            self.scale,
            softcap=s.softcap,
            alibi=alibi,
            mask=mask,
            sinks=sinks,
            real_queries=self.real[0],
            real_keys=self.real[1],
            dropout_p=s.dropout_p,
            seed=seed,
            mask_mod=objects.mask_mod,
            score_mod=objects.score_mod,
            first_head=s.first_head,
        )

    def _with_gradients(self, modifiers: Modifiers) -> Modifiers:
        for name, argument in (("mask", "attn_mask"), ("sinks", "sinks")):
            if self.settings.needs_gradient(argument):
                tensor = getattr(modifiers, name)
                modifiers = modifiers._replace(
                    **{f"{name}_grad": tensor.new_zeros(tensor.shape, dtype=wide(self.dtype))}
                )
        return modifiers

    def _total(self, grad: Tensor) -> Tensor:
        """Each rank has only its share of the gradient of a replicated query's output."""
        if not self.replicated[0].count:
            return grad
        rows = self.replicated[0].on(grad.device)
        return grad.index_copy(2, rows, self.group.all_reduce(grad.index_select(2, rows)))

    def _check_nothing_merges(self, tensors: Tensors, mask: Mask) -> None:
        ring = self.strategy if isinstance(self.strategy, Ring) else self.strategy.ring
        keys_stay = mask.keys.all_replicated and not any(mask.queries.replicated)
        if self.settings.return_lse or tensors.sinks is not None:
            need, mend = "return_lse and sinks need one", "Drop them, or use another kernel."
        elif ring.group.size > 1 and not keys_stay:
            need, mend = (
                f"strategy {self.choice.name!r} merges by one",
                "Use strategy='ulysses' on a 1-D mesh, or another kernel.",
            )
        elif ring.merges:
            need, mend = (
                "this window or alignment takes several calls a query, merged by one",
                "Use another kernel.",
            )
        else:
            return
        raise ValueError(
            f"The kernel {self.kernel.name!r} gives no usable log-sum-exp, and {need}: "
            f"{self.kernel.lse_fault}. {mend}"
        )


def resolve(
    tensors: Tensors,
    queries: Sharding | None,
    keys: Sharding | None,
    settings: Settings,
    objects: Objects,
    compare: bool = True,
) -> Call:
    """The call, checked. On a sharder's first call, every rank raises if any would."""
    if queries is None:
        queries, keys = (
            _alone("query", tensors.query, settings.layout),
            _alone("key", tensors.key, settings.layout),
        )
    keys = keys or queries
    objects = objects._replace(kernel=registry.requested(objects.kernel or settings.kernel))
    if not (compare and must_compare(queries, keys)):
        return _cached(tensors, queries, keys, settings, objects, bool(queries.compiled))
    error, compiled = None, settings.compiled if queries.compiled is None else queries.compiled
    fields = shapes.fields(tensors.in_bhsd(settings.layout), queries, keys, settings, objects)
    try:
        call = _cached(tensors, queries, keys, settings, objects, compiled)
    except Exception as caught:  # Of any kind: the other ranks are waiting to hear.
        error = caught
    queries.compare("attention", fields, error)
    keys.mark_agreed("attention")
    for sharding in (queries, keys):
        if sharding.compiled is None:
            sharding.compiled = settings.compiled
    return call


def must_compare(queries: Sharding, keys: Sharding) -> bool:
    return queries.group.size > 1 and (queries.must_compare("attention") or keys.must_compare("attention"))


def _cached(
    tensors: Tensors, queries: Sharding, keys: Sharding, settings: Settings, objects: Objects, compiled: bool
) -> Call:
    kernel, mask_mod, score_mod, _ = objects
    if mask_mod or score_mod:
        shapes.check_callbacks(objects, tensors.query.device)
    signature = (
        *(None if t is None else (t.shape, t.dtype, t.device) for t in tensors),
        None if keys is queries else keys,
        settings,
        compiled,
        kernel if isinstance(kernel, str) else (id(kernel), getattr(kernel, "training", None)),
        mask_mod is None,
        score_mod is None,
        torch.are_deterministic_algorithms_enabled(),
    )
    if (call := queries.cache.get(signature)) is None:
        if len(queries.cache) > _CALLS_KEPT:
            queries.cache.clear()
        call = queries.cache[signature] = Call(tensors, queries, keys, settings, objects, compiled)
    return call


def _alone(name: str, tensor: Tensor, layout: str) -> Sharding:
    if not (tokens := tensor.shape[token_dim(layout)]):
        raise ValueError(f"{name} has no tokens; expected at least one, since there is no sharder.")
    return _whole(tokens)


@lru_cache(maxsize=64)
def _whole(tokens: int) -> Sharding:
    return Sharding(Group(), describe(tokens, None, None, (0, 0)), [[(0, tokens)]])


def _problem(
    tensors: Tensors,
    queries: Sharding,
    keys: Sharding,
    settings: Settings,
    objects: Objects,
    mask: Mask,
    heads: cost.Heads,
    stages: int,
) -> Problem:
    asked = {
        "softcap": settings.softcap,
        "alibi_slopes": tensors.alibi_slopes is not None,
        "attn_mask": tensors.attn_mask is not None,
        "attn_mask gradient": settings.needs_gradient("attn_mask"),
        "holes": queries.has_holes or keys.has_holes,
        "dropout": settings.dropout_p,
        "mask_mod": objects.mask_mod,
        "score_mod": objects.score_mod,
    }
    tiles = sum(3 * -(-b.queries // (b.high - b.low + 1)) if b.cut_left else 1 for b in mask.blocks)
    keywords = {
        "is_causal": any(b.cut_left or b.cut_right for b in mask.blocks),
        "scale": settings.scale is not None and abs(settings.scale**2 * heads.head_size - 1) > 1e-6,
    }
    ranks = queries.group.size
    return Problem(
        device=tensors.query.device,
        dtype=tensors.query.dtype,
        head_size=heads.head_size,
        value_size=heads.value_size,
        options=tuple(name for name, given in asked.items() if given),
        keywords=tuple(name for name, needed in keywords.items() if needed),
        backward=settings.gradients > 0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        flops=sum(block.pairs for block in mask.blocks) * heads.flops_per_pair / ranks / stages,
        tiles=max(1, tiles // ranks),
        ragged=tiles > 1 or queries.real is not None or keys.real is not None,
    )


def _padded(sharding: Sharding, device: torch.device) -> Tensor | None:
    return None if sharding.real is None else upload(~sharding.real[:, None, sharding.indices, None], device)


def _replicated(sharding: Sharding) -> Rows:
    (prefix, suffix), tokens = sharding.sequence.replicated, sharding.local_len
    return Rows([(0, prefix), (tokens - suffix, tokens)] if sharding.group.size > 1 else [])


def _for_kernels(tensor: Tensor, padded: Tensor | None) -> Tensor:
    """With zeros for padding, as kernels multiply hidden values by zero, and with strides they all take."""
    if padded is not None:
        tensor = tensor.masked_fill(padded, 0)
    aligned = is_aligned(tensor) if tensor.shape[3] % 8 == 0 else tensor.stride(3) == 1
    if aligned and 0 not in tensor.stride():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _shift_gradient(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, sinks: Tensor | None
) -> Tensor:
    """Of a number added to all of a row's scores, which only the sink and the log-sum-exp can feel.

    Summed from each score's gradient, it would cancel to little but the kernel's rounding.
    """
    sunk = torch.zeros_like(lse) if sinks is None else (sinks.unsqueeze(2) - lse).exp()
    grad = sunk * (grad_out.to(lse.dtype) * out).sum(3)
    if grad_lse is not None:
        grad += (1 - sunk) * grad_lse
    return grad.masked_fill((lse == -torch.inf) | (sunk == 1), 0).unsqueeze(3)


def _like(grad: Tensor | None, tensor: Tensor | None) -> Tensor | None:
    return None if grad is None or tensor is None else grad.sum_to_size(tensor.shape).to(tensor.dtype)
