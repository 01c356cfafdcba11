"""The operations that compute on one rank, each prepared into an action."""

from functools import partial

import torch
from torch import Tensor

from ringattn import tensors
from ringattn.kernels.contract import Kernel
from ringattn.kernels.launches import Launch
from ringattn.kernels.modifiers import Modifiers
from ringattn.runtime.schedule import Attend, Buffer, Merge, Sinks, Zero
from ringattn.runtime.state import Action, State
from ringattn.tensors import Partial, TokenIndex, accum_dtype, is_capturing
from ringattn.tensors.layout import empty
from ringattn.tensors.merge import PARTS_PER_PASS


def attend(op: Attend, kernel: Kernel, launches: list[Launch]) -> Action:
    x, grad, names = op.x, op.grad, op.writes
    if not (launches and x.q.head_count):
        return lambda state: state.buffers.update((name, []) for name in names)
    has_lse = kernel.supports.lse
    writable = kernel.supports.masks != "causal"  # A user's kernel may keep its result, or return a view.

    def modifiers(state: State) -> Modifiers:
        if x.mask is None:
            return state.modifiers.for_heads(x.q.heads)
        mask_grad = state.read(grad.mask) if grad and grad.mask else None
        return state.modifiers.for_heads(x.q.heads)._replace(mask=state.read(x.mask), mask_grad=mask_grad)

    def forward(state: State) -> None:
        arguments = state.read(x.q), state.read(x.k), state.read(x.v), modifiers(state)
        parts = state.buffers[names[0]] = []
        for launch in launches:
            out, lse = launch.forward(*arguments)
            _append(parts, Partial(launch.queries, out, lse if has_lse else None, writable), x.out)

    def backward(state: State) -> None:
        assert grad is not None and x.lse is not None
        read = state.read
        arguments = read(x.q), read(x.k), read(x.v), read(x.out), read(x.lse), modifiers(state)
        grad_out, grad_lse = read(grad.out), grad.lse and _unless_zero(state, grad.lse)
        dq, dk, dv = parts = [], [], []  # type: ignore[var-annotated]
        state.buffers.update(zip(names, parts, strict=True))
        for launch in launches:
            q_grad, k_grad, v_grad = launch.backward(grad_out, grad_lse, *arguments)
            _append(dq, Partial(launch.queries, q_grad, None, writable), grad.q)
            _append(dk, Partial(launch.keys, k_grad, None, writable), grad.k)
            _append(dv, Partial(launch.keys, v_grad, None, writable), grad.v)

    action = forward if grad is None else backward
    # Kernels that run side by side would add to the mask's gradient at the same time.
    if op.stream and kernel._any_stream and not (grad and grad.mask):
        return partial(State.on_side_stream, action=action, stream=op.stream, name=names[0])
    return action


def sinks(op: Sinks) -> Action:
    x, grad, queries = op.x, op.grad, op.queries
    heads = slice(*x.out.heads)

    def forward(state: State) -> None:
        assert state.modifiers.sinks is not None
        lse = state.modifiers.sinks[:, heads, None].repeat(x.out.batch, 1, queries.count)
        out = lse.new_zeros((*lse.shape, x.out.shape[3]), dtype=x.out.dtype)
        state.buffers[x.out.name] = [Partial(queries, out, lse, writable=True)] if queries.count else []

    def backward(state: State) -> None:
        logits, sinks_grad = state.modifiers.sinks, state.modifiers.sinks_grad
        assert grad is not None and x.lse is not None and logits is not None
        if sinks_grad is not None:
            lse = state.read(x.lse)
            share = (logits[:, heads, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
            delta = (state.read(grad.out).to(lse.dtype) * state.read(x.out)).sum(3)
            by_query = share * (-delta if grad.lse is None else state.read(grad.lse) - delta)
            sinks_grad[:, heads] += queries.take(by_query).sum((0, 2))

    return forward if grad is None else backward


def merge(op: Merge, has_lse: bool) -> Action:
    into, lse = op.into, op.lse
    shape, with_lse = into.shape, has_lse and lse is not None
    sources = [(part.buffer.name, part.buffer.first_head, part.tokens) for part in op.parts]
    all_tokens = TokenIndex.all(into.tokens)

    def action(state: State) -> None:
        buffers = state.buffers
        parts: list[Partial] = []
        for name, first_head, tokens in sources:
            if tokens is None:
                parts += (
                    [p._replace(first_head=first_head) for p in buffers[name]]
                    if first_head
                    else buffers[name]
                )
            elif tokens.count:
                parts.append(Partial(tokens, buffers[name], first_head=first_head))
        if into.heads != into.all_heads:
            whole_lse = state.whole(lse) if lse and with_lse else None
            target = Partial(all_tokens, state.whole(into), whole_lse, first_head=into.first_head)
            tensors.merge(parts, shape, into.dtype, state.device, with_lse=with_lse, into=target)
        else:
            total = tensors.merge(parts, shape, into.dtype, state.device, with_lse=with_lse)
            buffers[into.name] = [total] if op.is_partial else total.value
            if lse and with_lse and not op.is_partial:
                buffers[lse.name] = total.lse
        if lse and not (with_lse or op.is_partial):  # The kernel's backward still expects a tensor.
            state.whole(lse).zero_()

    return action


def zero(op: Zero) -> Action:
    buffer, tokens = op.buffer, op.tokens

    def action(state: State) -> None:
        if tokens is None:
            state.buffers[buffer.name] = empty(buffer.shape, buffer.dtype, state.device).zero_()
        else:
            state.read(buffer).index_fill_(2, tokens.on(state.device), 0)

    return action


def _append(parts: list[Partial], part: Partial, total: Buffer) -> None:
    """A step may take many kernel calls. Totalling their results as they come bounds its memory."""
    if len(parts) == PARTS_PER_PASS:
        dtype, device = accum_dtype(total.dtype), part.value.device
        parts[:] = [tensors.merge(parts, total.shape, dtype, device, with_lse=part.lse is not None)]
    parts.append(part)


def _unless_zero(state: State, grad_lse: Buffer) -> Tensor | None:
    """It doubles the kernel calls, so it is worth one wait for the GPU to learn that it is zero."""
    if grad_lse.name not in state.is_zero:
        state.is_zero[grad_lse.name] = not (is_capturing(state.device) or state.buffers[grad_lse.name].any())
    return None if state.is_zero[grad_lse.name] else state.read(grad_lse)
