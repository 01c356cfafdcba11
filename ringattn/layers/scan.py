"""Any linear recurrence across ranks, by passing states.

The state after a fragment, and each of its outputs, are affine functions of the state before it. So no
rank waits for another's scan:

1. Each rank scans its fragments from a state of zeros. A cut fragment also gives a *summary*, whose size
   does not depend on its length: its final state, and the *transition* that it applies to an initial one.
2. The summaries are chained, in float32 or wider, which gives every fragment its true initial state.
3. Each rank adds to its outputs what those states contribute.

Autograd differentiates all three steps. A token whose inputs are all zero must leave the state as it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ringattn.layers.call import LayerCall
from ringattn.layers.exchange import across_ranks
from ringattn.layers.fragments import Chains, Fragments
from ringattn.tensors import protect_tables


class Started(NamedTuple):
    """A bucket of cut fragments, scanned from zeros."""

    final_state: Tensor  # [fragments, heads, ..., width]
    transition: Tensor  # As the final state, but with a last dimension of its own.
    finish: Callable[[Tensor], Tensor]  # From the true initial states to the outputs.


class Recurrence(ABC):
    """Inputs and outputs are `[fragments, tokens, ...]`."""

    @abstractmethod
    def whole(self, *inputs: Tensor) -> Tensor:
        """The outputs of whole documents."""

    @abstractmethod
    def start(self, *inputs: Tensor) -> Started: ...

    def carry(self, transition: Tensor, state: Tensor) -> Tensor:
        """What is left of an initial state after a fragment."""
        return transition * state


def check_final_state(state: Tensor | None, *inputs: Tensor) -> None:
    """Every rank scans a cut fragment if any does, so they all raise."""
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    if state is None or (trains and not state.requires_grad):
        raise ValueError(
            f"scan returned {'no final state' if state is None else 'a final state without a gradient'}, but "
            "a document's later shards depend on it. Pass a scan whose final state is differentiable."
        )


class Continued(NamedTuple):
    """For inference, on one document a sample."""

    initial: Tensor | None  # Each sample's state before its first token.
    finals: list[Tensor]  # For each scan, every sample's state after its last cut fragment on this rank.


_continued: ContextVar[Continued | None] = ContextVar("continued", default=None)


@contextmanager
def continuing(initial: Tensor | None) -> Iterator[list[Tensor]]:
    """The scans inside start from these states. It gives their `finals`."""
    token = _continued.set(continued := Continued(initial, []))
    try:
        yield continued.finals
    finally:
        _continued.reset(token)


def sharded_scan(call: LayerCall, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
    fragments = call.fragments
    by_bucket = zip(*(fragments.to_buckets(fragments.zero_padding(each)) for each in inputs), strict=True)
    started, outputs = [], []
    for bucket, own in zip(fragments.buckets, by_bucket, strict=True):
        if bucket.is_cut:
            started.append(recurrence.start(*own))
        else:
            outputs.append(recurrence.whole(*own))
    if started:
        dtype, continued = torch.promote_types(inputs[0].dtype, torch.float32), _continued.get()
        summaries = torch.cat([torch.cat([s.final_state, s.transition], dim=-1) for s in started]).to(dtype)
        width = started[0].final_state.shape[-1]
        chain = partial(_initial_states, recurrence, fragments.chains, width)
        with torch.autocast(summaries.device.type, enabled=False):
            if continued and continued.initial is not None:
                cut = [fragment for fragment in fragments.local if fragment.is_cut]
                given = torch.stack([continued.initial[f.sample].to(dtype) * (not f.continues) for f in cut])
                summaries[..., :width] += recurrence.carry(summaries[..., width:], given)
                all_states = across_ranks(call, summaries, chain) + given
            else:
                all_states = across_ranks(call, summaries, chain)
        states = all_states.split([len(s.final_state) for s in started])
        if continued:
            continued.finals.append(_last_states(recurrence, fragments, started, states))
        outputs[:0] = [s.finish(state) for s, state in zip(started, states, strict=True)]
    out = fragments.zero_padding(fragments.from_buckets(outputs))
    protect_tables(out.device)
    return out


def _last_states(
    recurrence: Recurrence, fragments: Fragments, started: list[Started], initial: Sequence[Tensor]
) -> Tensor:
    pairs = zip(started, initial, strict=True)
    finals = torch.cat([s.final_state + recurrence.carry(s.transition.to(i.dtype), i) for s, i in pairs])
    cut = enumerate(fragment for fragment in fragments.local if fragment.is_cut)
    last = {fragment.sample: i for i, fragment in sorted(cut, key=lambda pair: pair[1].start)}
    return finals[[last[sample] for sample in sorted(last)]]


def _initial_states(recurrence: Recurrence, chains: Chains, width: int, summaries: Tensor) -> Tensor:
    halves = chains.by_level(summaries).split([width, summaries.shape[-1] - width], dim=-1)
    finals, transitions = (half.split([level.size for level in chains.levels]) for half in halves)
    states = [torch.zeros_like(finals[0])]
    for final, transition, level in zip(finals, transitions, chains.levels[1:], strict=False):
        states.append(
            level.predecessors(final + recurrence.carry(transition, states[-1]) if states[1:] else final)
        )
    return chains.by_rank(torch.cat(states))
