"""The operations that compute on one rank, each prepared into an action."""

from collections.abc import Sequence
from functools import cache, partial
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import torch

from ringattn.kernels.contract import Kernel
from ringattn.kernels.launches import Launch, launches
from ringattn.kernels.modifiers import Modifiers
from ringattn.plan.steps import Step
from ringattn.plan.tokens import token_tables
from ringattn.runtime.schedule import Attend, Buffer, Merge, Sinks, Zero
from ringattn.runtime.state import Action, State, allocator, in_turn, reader
from ringattn.tensors import TokenIndex, accum_dtype, is_capturing
from ringattn.tensors.layout import stand_in
from ringattn.tensors.merge import PARTS_PER_PASS, Merger


class _Partial(NamedTuple):
    """A tensor with a result for some tokens. An output's LSE has the same name, and then ".lse"."""

    buffer: Buffer
    tokens: TokenIndex
    writable: bool = False  # Whether a merge may overwrite it.


class Compute:
    """A schedule knows no kernel. Here each attention becomes that kernel's calls, each with a result."""

    def __init__(
        self,
        kernel: Kernel,
        device: torch.device,
        modifiers: Modifiers,
        partial_kernel: Kernel | None = None,
        dense_kernel: Kernel | None = None,
    ) -> None:
        self.kernel, self.device = kernel, device
        self._modifiers = modifiers  # Those that every run has.
        self.partial_kernel = partial_kernel  # For a block mask's partial blocks, which need a `mask_mod`.
        self.dense_kernel = dense_kernel  # For its blocks that span a whole sequence.
        self._launches: dict[Step, list[Launch]] = {}
        self._partials: dict[str, list[_Partial]] = {}

    def launches(self, op: Attend) -> list[Launch]:
        """A step's kernel calls, which all head chunks and both passes share."""
        if op.step not in self._launches:
            tables = cache(partial(token_tables, op.step, op.x.mask.rows if op.x.mask else None))
            shares = [(self.kernel, op.step.blocks)]
            if self.partial_kernel:
                shares = [(self.kernel, op.step.full_blocks), (self.partial_kernel, op.step.partial_blocks)]
            if self.dense_kernel and (dense := op.step.dense_blocks):
                shares[:1] = (
                    (self.dense_kernel, dense),
                    (self.kernel, [b for b in shares[0][1] if b not in dense]),
                )
            self._launches[op.step] = [call for share in shares for call in launches(*share, tables)]
        return self._launches[op.step]

    def tensors_of(self, name: str) -> list[str]:
        """The names of all the tensors that a buffer of the schedule may stand for."""
        names = [part.buffer.name for part in self._partials.get(name, ())]
        return [*names, *(f"{own}.lse" for own in names)] if name in self._partials else [name]

    def attend(self, op: Attend) -> Action:
        results = [op.x.out] if op.grad is None else op.grad[:3]
        actions: list[Action] = []
        partials: list[list[_Partial]] = [[] for _ in results]
        for launch in self.launches(op) if op.x.q.head_count else ():
            # A user's kernel may keep its result, or return a view of an input.
            writable = launch.any_stream or launch.kernel.supports.masks != "causal"
            sides = launch.queries, launch.keys, launch.keys
            for result, parts, tokens in zip(results, partials, sides, strict=False):
                assert result is not None
                if len(parts) == PARTS_PER_PASS:  # Totalling many calls' results as they come bounds memory.
                    folded = [part.buffer.name for part in parts[1:]]
                    actions += self._fold(parts, result, op.grad is None), methodcaller("free", folded)
                parts.append(_Partial(result._replace(name=f"{result.name}.{len(parts)}"), tokens, writable))
            actions.append(self._call_kernel(op, launch, [parts[-1].buffer.name for parts in partials]))
        self._partials.update(zip(op.writes, partials, strict=True))
        any_stream = actions and all(launch.any_stream for launch in self.launches(op))
        # Kernels that run side by side would add to the mask's gradient at the same time.
        if op.stream and any_stream and not (op.grad and op.grad.mask):
            names = [name for own in op.writes for name in self.tensors_of(own)]
            return methodcaller("on_side_stream", in_turn(actions), op.stream, op.writes[0], names)
        return in_turn(actions)

    def merge(self, op: Merge) -> Action:
        into, with_lse, actions = op.into, op.lse is not None, []
        parts = [_Partial(buffer, tokens) for buffer, tokens in op.parts if tokens and tokens.count]
        for buffer in (buffer for buffer, tokens in op.parts if tokens is None):
            parts += [p._replace(buffer=p.buffer.narrow(buffer.heads)) for p in self._partials[buffer.name]]
        while len(parts) > PARTS_PER_PASS:
            first = parts[:PARTS_PER_PASS]
            actions.append(self._fold(first, into._replace(name="total", all_heads=into.heads), with_lse))
            parts[:PARTS_PER_PASS] = first
        if op.is_partial:
            self._partials[into.name] = [_Partial(into, TokenIndex.all(into.tokens), writable=True)]
        lse = op.lse and (op.lse if not op.is_partial else _lse_of(into))
        forget = [methodcaller("free", ("total.0", "total.0.lse"))] if actions else []
        return in_turn([*actions, self._merge(parts, into, lse, op.is_partial), *forget])

    def sinks(self, op: Sinks) -> Action:
        x, grad, queries, heads = op.x, op.grad, op.queries, slice(*op.x.out.heads)

        def forward(state: State) -> None:
            assert state.modifiers.sinks is not None
            lse = state.modifiers.sinks[:, heads, None].repeat(x.out.batch, 1, queries.count)
            out = lse.new_zeros((*lse.shape, x.out.shape[3]), dtype=x.out.dtype)
            state.buffers.update({x.out.name: out, f"{x.out.name}.lse": lse})

        def backward(state: State) -> None:
            logits, sinks_grad = state.modifiers.sinks, state.modifiers.sinks_grad
            if grad and logits is not None and sinks_grad is not None:
                out, lse, dout, dlse = (reader(b)(state.buffers) for b in (x.out, x.lse, grad.out, grad.lse))
                share = (logits[:, heads, None] - lse).exp()
                delta = (dout.to(lse.dtype) * out).sum(3)
                by_row = share * (-delta if dlse is None else dlse - delta)
                sinks_grad[:, heads] += queries.take(by_row.masked_fill(lse == -torch.inf, 0)).sum((0, 2))

        if grad is None:
            self._partials[x.out.name] = [_Partial(x.out, queries, writable=True)]
        return backward if grad else forward

    def zero(self, op: Zero) -> Action:
        tensor, tokens = allocator(op.buffer, self.device), op.tokens.on(self.device) if op.tokens else None
        return lambda state: (
            tensor(state).zero_() if tokens is None else tensor(state).index_fill_(2, tokens, 0)
        )

    def _call_kernel(self, op: Attend, launch: Launch, names: list[str]) -> Action:
        x, grad, heads = op.x, op.grad, op.x.q.heads
        by_query = (x.q, x.out, x.lse, grad.out, grad.lse) if grad else (x.q, None, None, None, None)
        q, out, lse, dout, dlse = (reader(buffer, launch.queries) for buffer in by_query)
        k, v, mask, dmask = (
            reader(x.k, launch.keys),
            reader(x.v, launch.keys),
            reader(x.mask),
            reader(grad.mask if grad else None),
        )
        like_q, like_v = (stand_in(buffer.shape, buffer.dtype, self.device) for buffer in (x.q, x.v))
        launch.prepare(like_q, like_v, self._modifiers, backward=grad is not None)
        names = names if grad else [names[0], f"{names[0]}.lse"]

        def action(state: State) -> None:
            buffers, modifiers = state.buffers, state.modifiers.for_heads(heads)
            if modifiers.index_heads:
                modifiers = modifiers.with_indices(mask(buffers), x.k.heads)
            elif x.mask:
                modifiers = modifiers._replace(mask=mask(buffers), mask_grad=dmask(buffers))
            results: Sequence[Any]
            if grad is None:
                results = launch.forward(q(buffers), k(buffers), v(buffers), modifiers)
            else:
                grad_lse = dlse(buffers) if grad.lse and not _is_zero(state, grad.lse.name) else None
                forward = q(buffers), k(buffers), v(buffers), out(buffers), lse(buffers)
                results = launch.backward(dout(buffers), grad_lse, *forward, modifiers)
            buffers.update(zip(names, results, strict=True))

        return action

    def _fold(self, parts: list[_Partial], like: Buffer, with_lse: bool) -> Action:
        """Replace the parts by their total in float32."""
        total = like._replace(name=f"{like.name}.0", dtype=accum_dtype(like.dtype))
        action = self._merge(parts, total, _lse_of(total) if with_lse else None, writable=True)
        parts[:] = [_Partial(total, TokenIndex.all(total.tokens), writable=True)]
        return action

    def _merge(self, parts: list[_Partial], into: Buffer, lse: Buffer | None, writable: bool) -> Action:
        """The total takes the place of a part if it can. Merging a window's halo is then nearly free.

        `writable` says whether a later merge may overwrite this one's total.
        """
        parts = [part for part in parts if part.tokens.count]
        with_lse, dtype = lse is not None and self.kernel.supports.lse, into.dtype
        reusable = [
            part
            for part in parts
            if part.buffer.all_heads == into.all_heads == into.heads and part.tokens.covers(into.tokens)
            if (len(parts) == 1 and not writable) or (part.writable and part.buffer.dtype == dtype)
        ][:1]
        parts.sort(key=lambda part: part not in reusable)
        targets = [into, lse] if lse and with_lse else [into]
        suffixes = ("", ".lse")[: len(targets)]
        spans = [(part.tokens, part.buffer.first_head) for part in parts]
        merger = Merger(into.shape, dtype, self.device, spans, bool(reusable), into.first_head)
        sources = [part.buffer.name + suffix for suffix in suffixes for part in parts]
        reused = [itemgetter(part.buffer.name + suffix) for part in reusable for suffix in suffixes]
        allocate = [allocator(target, self.device, fresh=into.heads == into.all_heads) for target in targets]
        names, has_work = [target.name for target in targets], not reusable or len(parts) > 1
        no_lse = allocator(lse, self.device) if lse and not with_lse else None

        def action(state: State) -> None:
            buffers = state.buffers
            inputs = [buffers[source] for source in sources]
            totals = [get(buffers) for get in reused] or [get(state) for get in allocate]
            if has_work:
                merger(totals, inputs)
            if totals[0].dtype != dtype:  # Some kernels return float32.
                totals[0] = totals[0].to(dtype)
            buffers.update(zip(names, totals, strict=True))
            if no_lse:  # The kernel's backward still expects a tensor.
                no_lse(state).zero_()

        return action


def _lse_of(partial: Buffer) -> Buffer:
    return partial._replace(name=f"{partial.name}.lse", size=None, dtype=accum_dtype(partial.dtype))


def _is_zero(state: State, name: str) -> bool:
    """The LSE's gradient doubles the kernel calls, so it is worth one wait for the GPU to learn this."""
    if name not in state.is_zero:
        state.is_zero[name] = not (is_capturing(state.device) or state.buffers[name].any())
    return state.is_zero[name]
