"""Calls under `context_parallel` whose shapes fit the sharder, but which may not be over its tokens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from threading import Lock
from typing import Any, NoReturn

import torch
from torch import Tensor

from ringattn._torch.private import SCRIPT_CALLABLES, function_modes, never_compiled, script_operators
from ringattn.api.lockstep import refuse
from ringattn.integrations.torch.whole_inputs import WholeInputs
from ringattn.sharders import Sharder, handles_of, plan_of

RESHAPES = (Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten)
PRODUCTS = (
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
    torch.bmm,
    Tensor.bmm,
    torch.baddbmm,
    torch.einsum,
)
SOFTMAXES = (torch.softmax, Tensor.softmax, torch.nn.functional.softmax)
_SCRIPTED_ATTENTION = ("scaled_dot_product", "multi_head_attention", "transformer_encoder_layer")
_KEEP_LOCAL = "put it in `with ringattn.context_parallel(None):`"


class Guard:
    """Watches one region's calls, and refuses those that rerouting could get wrong."""

    def __init__(self, sharder: Sharder, kv_sharder: Sharder | None) -> None:
        self._sharder, self._kv_sharder = sharder, kv_sharder
        self._swapped: list[tuple[int, int]] = []  # The batch size and length that each swap leads to.
        self._multihead_kinds: set[str] = set()
        self._scripts: dict[int, Any] = {}  # Those that hold no attention.
        self.is_innermost = True
        self._has_scores = self._attends_by_hand = False
        sides = plan_of(sharder), plan_of(kv_sharder or sharder)
        self._whole_inputs = WholeInputs(sides[0].group)
        # Only then can a whole sequence fit the sharder on every rank.
        self._is_even = all(len(set(s.counts)) == 1 and not s.sequence.all_replicated for s in sides)
        self._hides_keys = any(s.valid is not None or max(map(len, s.boundaries)) > 2 for s in sides)
        is_telling = self._is_sharded and min(min(side.counts) for side in sides) > 1
        self._scores_shape = tuple(side.local_len for side in sides) if is_telling else None

    def refuse(self, query: object, error: Exception) -> NoReturn:
        """Raise on every rank that is comparing its arguments."""
        keys = handles_of(self._kv_sharder).handle
        refuse(query, handles_of(self._sharder).handle, keys, error)

    def note_reshape(self, x: Any = None, *_: Any) -> None:
        """Temporal attention starts by swapping frames and tokens in `[batch, frames, tokens, ...]`."""
        if type(x) is Tensor and not x.is_nested and x.layout == torch.strided and x.dim() >= 4:
            batch, outer, inner = x.shape[:3]
            if outer == inner > 1 and x.stride(1) < x.stride(2):
                self._swapped.append((batch * outer, inner))

    def note_product(self, arguments: tuple[Any, ...], result: Tensor) -> None:
        """Scores are a product of two activations, which have more dimensions than a weight."""
        if self._looks_like_scores(result) and all(a.dim() > 2 for a in arguments if isinstance(a, Tensor)):
            self._has_scores = True

    def note_softmax(self, result: Tensor) -> None:
        if self._has_scores and self._looks_like_scores(result):
            self._attends_by_hand = True

    def note_attention(self, query: Tensor, key: Tensor, value: Tensor, depends_on_order: bool) -> None:
        if self._is_sharded and self._is_even:
            self._whole_inputs.note(query, key, value, depends_on_order or self._hides_keys)

    @never_compiled
    def check_calls_so_far(self) -> None:
        """Before backward, and at the region's end."""
        self._whole_inputs.compare()
        if self._attends_by_hand:
            raise RuntimeError(
                "Something inside ringattn.context_parallel took the softmax of its own scores of a shard's "
                "queries and keys, and so saw this rank's tokens only. Call scaled_dot_product_attention; or "
                f"if it is not over the sharded tokens, {_KEEP_LOCAL}."
            )

    def _looks_like_scores(self, x: Tensor) -> bool:
        return self.is_innermost and not x.is_nested and x.dim() > 2 and x.shape[-2:] == self._scores_shape

    def check_attention(self, query: Tensor) -> None:
        tokens = self._sharder.local_len
        if self._is_sharded and query.dim() > 2 and (len(query), tokens) in self._swapped:
            message = (
                f"Two dimensions of the shard's length, {tokens}, were swapped and one was folded into the "
                "batch, so context_parallel cannot tell which holds the sharded tokens. If this attention is "
                f"over the other, as temporal attention is, {_KEEP_LOCAL}. If it is over the sharded tokens, "
                "give it a region of its own, entered after the reshape."
            )
            self.refuse(query, ValueError(message))

    def check_multihead(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        """`nn.MultiheadAttention` shows whether it attends to its own input or to a memory."""
        if query is not key and key is not value:
            return
        self._multihead_kinds.add("self" if query is key else "cross")
        queries = plan_of(self._sharder)
        if self._kv_sharder is None:
            has_documents = any(len(row) > 2 for row in queries.boundaries)
            if query is not key and (has_documents or queries.valid is not None):
                raise ValueError(
                    "nn.MultiheadAttention attends to a memory, which would get the queries' padding and "
                    "documents. Put it in a nested context_parallel with the memory's kv_sharder, or with "
                    "kv_sharder=sharder if they are the same."
                )
        elif len(self._multihead_kinds) == 2 and plan_of(self._kv_sharder).key != queries.key:
            raise ValueError(
                "This context_parallel has a kv_sharder, but holds both self-attention and cross-attention, "
                "so the former would get the memory's padding and documents. Pass kv_sharder to a nested "
                "region around the cross-attention only."
            )

    def check_script(self, script: Any, arguments: tuple[Any, ...]) -> None:
        if not self._is_sharded or id(script) in self._scripts:
            return
        if any(name in operator for operator in script_operators(script) for name in _SCRIPTED_ATTENTION):
            message = (
                f"The TorchScript function {script.name!r} holds attention, which context_parallel cannot "
                f"reroute. Call the original Python code; or if it should see this rank only, {_KEEP_LOCAL}."
            )
            self.refuse(next((a for a in arguments if isinstance(a, Tensor)), None), ValueError(message))
        self._scripts[id(script)] = script

    @cached_property
    def _is_sharded(self) -> bool:
        return plan_of(self._sharder).group.size > 1


_lock = Lock()
_regions = 0
_script_calls = {kind: vars(kind)["__call__"] for kind in SCRIPT_CALLABLES}


@contextmanager
def watching_scripts() -> Iterator[None]:
    """No torch function mode sees into TorchScript, so its entry points are wrapped during a region."""
    global _regions
    with _lock:
        _regions += 1
        for kind, call in _watched_calls.items():
            kind.__call__ = call
    try:
        yield
    finally:
        with _lock:
            _regions -= 1
            for kind, call in () if _regions else _script_calls.items():
                kind.__call__ = call


def _watched(call: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    def watched(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        guards = [mode.guard for mode in function_modes() if hasattr(mode, "guard")]
        if guards and isinstance(guards[-1], Guard):
            guards[-1].check_script(script, args)
        return call(script, *args, **kwargs)

    return watched


_watched_calls = {kind: _watched(call) for kind, call in _script_calls.items()}
