"""A call, planned once and reused by every layer, and every batch, that makes an equal one."""

import logging
import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ringattn.api import shapes
from ringattn.api.arguments import Callbacks, Config, Inputs, from_bhsd, to_bhsd
from ringattn.api.callbacks import Replay
from ringattn.api.user_kernels import check_user_kernel
from ringattn.comm import Group
from ringattn.comm.history import signature
from ringattn.kernels import registry
from ringattn.kernels.contract import Kernel
from ringattn.kernels.modifiers import Modifiers
from ringattn.kernels.registry import KernelLike
from ringattn.plan.sequence import Visibility
from ringattn.plan.steps import BlockPlan
from ringattn.runtime.compute import Compute
from ringattn.runtime.executor import Executor, running
from ringattn.runtime.schedule import Attend, Buffer, Operands, Schedule
from ringattn.runtime.state import State
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.strategies import choice
from ringattn.strategies.job import Heads, Job, Links
from ringattn.strategies.passes import schedules
from ringattn.tensors import accum_dtype, are_disjoint, is_aligned, upload, with_zeros
from ringattn.tensors.layout import stand_in

logger = logging.getLogger("ringattn")


class Call:
    """It holds no sharder, process group or kernel of the user's, so that a later batch keeps none alive."""

    def __init__(
        self,
        inputs: Inputs,
        queries: BatchPlan,
        keys: BatchPlan,
        config: Config,
        callbacks: Callbacks,
        saves_received: bool,
    ) -> None:
        # A call can be planned ahead unless it has masks or code of its own, which the next batch would not.
        is_plain = isinstance(callbacks.kernel, str) and inputs.attn_mask is None and not any(callbacks[1:-1])
        self.callbacks = callbacks if is_plain else Callbacks()
        self._kinds = [None if t is None else (t.shape, t.dtype, t.device) for t in inputs if is_plain]
        inputs = inputs.in_bhsd(config.layout)
        shapes.check_shapes(inputs, queries, keys, config)
        self._signature = shapes.signature_of(inputs, queries, keys, config, callbacks)
        if callbacks.pattern:
            shapes.check_pattern(callbacks.pattern, len(inputs.query), queries, keys)
        choice.check_mesh(config.strategy, queries.group)
        q, k, v = inputs.query, inputs.key, inputs.value
        self.config, self.batch, self.dtype, self.device = config, len(q), q.dtype, q.device
        bottom_right = config.align == "bottom_right"
        mask = Visibility(queries.sequence, keys.sequence, config.window, bottom_right, callbacks.pattern)
        counts = len(q) // mask.samples, q.shape[1], k.shape[1]
        heads = Heads(*counts, q.shape[3], v.shape[3], q.dtype, config.eight_bit, q.shape[3] - k.shape[3])
        self._flattens = mask.samples > 1
        bias, learns_mask = inputs.attn_mask, config.needs_gradient("attn_mask")
        # A learned bias that is the same for every key gets its gradient here, from the results.
        is_shift = bias is not None and not callbacks.score_mod and bias.shape[-1:] in ((), (1,))
        self._shifts_rows = learns_mask and is_shift
        one_mask_row = shapes.has_one_row(bias, queries)
        self._mask_rows = 1 if one_mask_row else q.shape[2]
        # Backward then starts from this rank's shards and results, and forward saves nothing else.
        from_shards = not saves_received or callbacks.is_kept or self._shifts_rows
        self.job = Job(
            BlockPlan(mask, queries.placement, keys.placement),
            heads,
            Links(queries.group.shape, tuple(speed * 1e9 for speed in queries.link_speeds)),
            queries.group.rank,
            saves=config.gradients > 0 and not from_shards,
            has_sinks=inputs.sinks is not None,
            returns_lse=config.return_lse or from_shards,
            has_lse_gradient=config.return_lse,
            mask=None if bias is None else _buffer_for(self._mask(bias)),
            one_mask_row=one_mask_row,
            learns_mask=learns_mask and not is_shift,
        )

        self._padded = [_padded(plan, q.device) for plan in (queries, keys)]
        scale = q.shape[3] ** -0.5 if config.scale is None else config.scale
        # Kernels take the largest score before scaling it, so the sign goes into the query.
        self._sign = int(np.sign(scale))
        self._fixed_modifiers = Modifiers(
            abs(scale) or 1.0,
            softcap=config.softcap,
            valid_queries=_holes(queries, q.device),
            valid_keys=_holes(keys, q.device),
            dropout_p=config.dropout_p,
            first_head=config.first_head,
            index_heads=config.index_heads,
            is_latent=config.is_latent,
        )

        # The strategy comes first, since small steps want a kernel that is cheap to call.
        attentions = self._choose_strategy(has_lse=True)
        self.problem = shapes.problem(inputs, queries, keys, config, callbacks, self.job, len(attentions))
        requested = callbacks.kernel or "auto"
        is_users = isinstance(requested, Kernel) and not registry.is_built_in(requested)
        self.partial_kernel: Kernel | None = None
        if callbacks.full_blocks_are_plain and not is_users:
            self._choose_partial_kernel(requested)
        self.kernel = kernel = registry.choose(requested, self.problem)
        self._users_kernel = None
        if is_users and isinstance(requested, Kernel):
            self._users_kernel = weakref.ref(requested)
            if kernel is not requested:  # It lives as long as both this call and the kernel that made it.
                vars(requested).setdefault("_specialized", weakref.WeakKeyDictionary())[self] = kernel
            self.kernel = weakref.proxy(kernel)
        self.dense_kernel: Kernel | None = None
        if requested == "auto" and mask.pattern and any(op.step.dense_blocks for op in attentions):
            fastest = registry.choose("auto", replace(self.problem, ragged=False, tiles=1, layers=1))
            self.dense_kernel = None if fastest is kernel else fastest
        self._compute = Compute(
            self.kernel, q.device, self._fixed_modifiers, self.partial_kernel, self.dense_kernel
        )
        if not kernel.supports.lse:
            attentions = self._choose_strategy(has_lse=False)
        if kernel.supports.masks == "causal" and not registry.is_built_in(kernel):
            check_user_kernel(kernel, self.problem, self.job, self.choice)
        if not kernel.supports.lse:
            self._check_nothing_merges(attentions[0])
        outputs = self.forward_schedule.outputs
        self.saved_names = [name for name in outputs if name not in Operands._fields]
        self._saves_shards = "q" in outputs
        self.sends, self.peers = self.forward_schedule.sends(), self.forward_schedule.peers()
        self.is_barrier = self.forward_schedule.is_barrier()

        logger.info(
            "%d tokens on %d ranks: strategy %s with %s, because %s; kernel %s",
            *(mask.queries.length, queries.group.size, *self.choice, self.kernel.name),
        )

    def stand_ins(self, batch: int | None, queries: int, keys: int) -> Inputs | None:
        """Inputs like this call's, for so many samples and local tokens, if it can be planned ahead."""
        tensors: list[Any] = [kind and stand_in(*kind) for kind in self._kinds]
        for i, (tensor, tokens) in enumerate(zip(tensors, (queries, keys, keys), strict=False)):
            sizes = {"b": batch or self.batch, "s": tokens, "t": tokens}
            shape = [sizes.get(dim, size) for dim, size in zip(self.config.layout, tensor.shape, strict=True)]
            tensors[i] = stand_in(shape, tensor.dtype, tensor.device)
        return Inputs(*tensors) if tensors else None

    def signature(self, callbacks: Callbacks) -> str:
        """What the group's history notes of a call."""
        if callbacks.mask_mod is None and callbacks.score_mod is None:
            return self._signature
        functions = {"mask_mod": callbacks.mask_mod, "score_mod": callbacks.score_mod}
        names = {name: getattr(f, "__qualname__", type(f).__qualname__) for name, f in functions.items() if f}
        return self._signature + signature(names)

    def with_replay(self, callbacks: Callbacks) -> Callbacks:
        """The callbacks of one forward, with what its backward needs to run the user's code again."""
        if not (self.config.gradients and (self._users_kernel or callbacks.mask_mod or callbacks.score_mod)):
            return callbacks
        kernel = self._users_kernel() if self._users_kernel else None
        source = None if kernel is None else registry.source_of(kernel)
        function = source if registry.is_function(source) else None
        replay = Replay((kernel, source), function, callbacks.captures, self.problem)
        return callbacks._replace(replay=replay)

    def forward(
        self, inputs: Inputs, callbacks: Callbacks, group: Group
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The output, the LSE if it is needed, and what forward received that backward needs too."""
        with running(self.forward_schedule, group, self.device) as state:
            state.buffers, state.modifiers = self._buffers(inputs), self._modifiers(inputs, callbacks)
            self._forward.run(state)
        results = state.buffers
        if callbacks.replay:
            callbacks.replay.after_forward()
        out = self._unflatten(results["out"])
        if "lse" in results:
            lse = self._unflatten(results["lse"])
        else:
            lse = out.new_empty(out.shape[:3], dtype=accum_dtype(self.dtype))
        return from_bhsd(out, self.config.layout), lse, [results[name] for name in self.saved_names]

    def to_save(
        self, inputs: Sequence[Any], out: Tensor, lse: Tensor, saved: list[Tensor]
    ) -> tuple[Any, ...]:
        if self._saves_shards:
            return *inputs, out, lse, *saved
        # Ulysses saves its own heads of all tokens, which replace this rank's shards.
        return None, None, None, *inputs[3:], None, None, *saved

    def backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        saved: Sequence[Any],
        callbacks: Callbacks,
        group: Group,
    ) -> list[Tensor | None]:
        """Gradients of query, key, value, attn_mask and sinks, from what `to_save` gave."""
        with running(self.backward_schedule, group, self.device) as state:
            return self._gradients(state, grad_out, grad_lse, saved, callbacks)

    def _gradients(
        self,
        state: State,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        saved: Sequence[Any],
        callbacks: Callbacks,
    ) -> list[Tensor | None]:
        inputs, (out, lse, *received) = Inputs(*saved[:7]), saved[7:]
        layout, modifiers = self.config.layout, self._modifiers(inputs, callbacks)
        if modifiers.sinks is not None and self.config.needs_gradient("sinks"):
            modifiers = modifiers._replace(sinks_grad=torch.zeros_like(modifiers.sinks))
        grad_out = _for_kernels(to_bhsd(grad_out, layout), self._padded[0])
        buffers = dict(zip(self.saved_names, received, strict=True)) | {"dout": self._flatten(grad_out)}
        if self._saves_shards:
            out = to_bhsd(out, layout)
            buffers |= self._buffers(inputs) | {"out": self._flatten(out), "lse": self._flatten(lse)}
        if self.config.return_lse:
            # Always made, because whether a rank has one must not decide what the ranks exchange.
            if grad_lse is None:
                grad_lse = grad_out.new_zeros(grad_out.shape[:3], dtype=accum_dtype(self.dtype))
            elif (padded := self._padded[0]) is not None:
                # Drop only NaN and inf: a padded query's LSE is the sink's logit, which has a gradient.
                grad_lse = grad_lse.masked_fill(padded[..., 0] & ~grad_lse.isfinite(), 0)
            buffers["dlse"] = self._flatten(grad_lse)

        state.buffers, state.modifiers = buffers, modifiers
        if callbacks.replay:
            self._replay_backward(state, callbacks)
        else:
            self._backward.run(state)
        results = state.buffers

        dq, dk, dv = [from_bhsd(self._unflatten(results[name]), layout) for name in ("dq", "dk", "dv")]
        mask_grad = results.get("dmask")
        if self._shifts_rows:
            mask_grad = _shift_gradient(grad_out, grad_lse, out, lse, modifiers.sinks)
        dq = dq if self._sign == 1 else dq * self._sign
        return [dq, dk, dv, _like(mask_grad, inputs.attn_mask), _like(modifiers.sinks_grad, inputs.sinks)]

    def prepare(self) -> None:
        """Do now what the first forward and backward would."""
        _ = self._forward, self.config.gradients and self._backward

    @cached_property
    def backward_schedule(self) -> Schedule:
        return next(self._schedules)

    @cached_property
    def _forward(self) -> Executor:
        return Executor(self.forward_schedule, self._compute)

    @cached_property
    def _backward(self) -> Executor:
        return Executor(self.backward_schedule, self._compute)

    def _replay_backward(self, state: State, callbacks: Callbacks) -> None:
        assert callbacks.replay is not None
        if not (changed := callbacks.replay.changed()):
            if callbacks.captures and callbacks.captures.tensors:
                state.modifiers = callbacks.captures.for_backward(state.modifiers)
            return self._backward.run(state)
        raise RuntimeError(
            f"{changed} has changed since the forward pass, so backward would compute another function: "
            "a tensor that it reads was overwritten in place, or other state differs. Give each call its "
            "own tensors, for example with .clone(), or change them after backward."
        )

    def _choose_strategy(self, has_lse: bool) -> list[Attend]:
        """Write the forward schedule, and return its attentions."""
        job = self.job
        is_indexed = bool(self.config.index_heads)
        self.choice = choice.choose(self.config.strategy, job.plan, job.heads, job.links, has_lse, is_indexed)
        self._schedules = schedules(self.choice.strategy, job._replace(tuning=self.choice.tuning))
        self.forward_schedule = next(self._schedules)
        return [op for op in self.forward_schedule.operations if isinstance(op, Attend)]

    def _choose_partial_kernel(self, requested: KernelLike) -> None:
        """Only a block mask's partial blocks need its `mask_mod`. The full ones may get a faster kernel."""
        problem = self.problem
        self.problem = replace(problem, options=tuple(name for name in problem.options if name != "mask_mod"))
        if self.job.plan.mask.partial_blocks:
            takes_it = isinstance(requested, Kernel) and "mask_mod" in requested.supports.options
            self.partial_kernel = registry.choose(requested if takes_it else "auto", problem)

    def _buffers(self, inputs: Inputs) -> dict[str, Any]:
        """The inputs as a schedule names them."""
        layout, (padded_queries, padded_keys) = self.config.layout, self._padded
        q = inputs.query if self._sign == 1 else inputs.query * self._sign
        return {
            "q": self._flatten(_for_kernels(to_bhsd(q, layout), padded_queries)),
            "k": self._flatten(_for_kernels(to_bhsd(inputs.key, layout), padded_keys)),
            "v": self._flatten(_for_kernels(to_bhsd(inputs.value, layout), padded_keys)),
            "mask": None if inputs.attn_mask is None else self._mask(inputs.attn_mask),
        }

    def _mask(self, mask: Tensor) -> Tensor:
        return mask.detach()[(None,) * (4 - mask.dim())].expand(-1, -1, self._mask_rows, -1)

    def _modifiers(self, inputs: Inputs, callbacks: Callbacks) -> Modifiers:
        given = {
            name: torch.atleast_2d(tensor.detach()).to(accum_dtype(self.dtype))
            for name, tensor in (("sinks", inputs.sinks), ("alibi", inputs.alibi_slopes))
            if tensor is not None
        }
        if not (given or inputs.seed is not None or callbacks.mask_mod or callbacks.score_mod):
            return self._fixed_modifiers
        return self._fixed_modifiers._replace(
            seed=inputs.seed, mask_mod=callbacks.mask_mod, score_mod=callbacks.score_mod, **given
        )

    def _flatten(self, tensor: Tensor) -> Tensor:
        """Lay the samples end to end, if their masks differ."""
        if not self._flattens:
            return tensor
        return rearrange(tensor, "b h s ... -> 1 (b s) h ...").transpose(1, 2)

    def _unflatten(self, tensor: Tensor) -> Tensor:
        if not self._flattens:
            return tensor
        return tensor[0].unflatten(1, (self.batch, tensor.shape[2] // self.batch)).transpose(0, 1)

    def _check_nothing_merges(self, local: Attend) -> None:
        mask, strategy, shape = self.job.plan.mask, self.choice.strategy, self.job.links.shape
        ring_ranks = math.prod(shape[:-1] if strategy in ("ulysses", "hybrid") else shape)
        keys_stay = mask.keys.all_replicated and not any(mask.queries.replicated)
        if self.config.return_lse or self.job.has_sinks:
            need, hint = "return_lse and sinks need one", "Drop them, or use another kernel."
        elif ring_ranks > 1 and not keys_stay:
            need = f"strategy {strategy!r} merges by one"
            hint = "Use strategy='ulysses' on a 1-D mesh, or another kernel."
        elif not are_disjoint([launch.queries for launch in self._compute.launches(local)]):
            cause = "this block mask" if mask.pattern else "this window or alignment"
            need = f"{cause} takes several calls a query, merged by one"
            hint = "Use another kernel."
        else:
            return
        raise ValueError(
            f"The kernel {self.kernel.name!r} gives no usable log-sum-exp, and {need}: "
            f"{self.kernel.no_lse_reason}. {hint}"
        )


def _buffer_for(mask: Tensor) -> Buffer:
    batch, heads, rows, keys = mask.shape
    return Buffer("mask", batch, (0, heads), (0, heads), rows, keys, mask.dtype)


def _padded(plan: BatchPlan, device: torch.device) -> Tensor | None:
    valid = plan.valid
    return None if valid is None else upload(~valid[:, None, plan.indices, None], device)


def _holes(plan: BatchPlan, device: torch.device) -> Tensor | None:
    """Which tokens are valid, if there is padding inside a document. Blocks leave out any other."""
    return upload(plan.valid, device) if plan.has_holes and plan.valid is not None else None


def _for_kernels(tensor: Tensor, padded: Tensor | None) -> Tensor:
    """With zeros for padding, as kernels multiply hidden values by zero, and with strides they all take."""
    if padded is not None:
        tensor = with_zeros(tensor, padded)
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
