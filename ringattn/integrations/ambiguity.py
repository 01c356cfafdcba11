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
from ringattn.sharders import Sharder

RESHAPES = (Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten)
_SCRIPTED_ATTENTION = ("scaled_dot_product", "multi_head_attention", "transformer_encoder_layer")
_KEEP_LOCAL = "put it in `with ringattn.context_parallel(None):`"


class Guard:
    """Watches one region's calls, and refuses those that rerouting could get wrong."""

    def __init__(self, sharder: Sharder, kv_sharder: Sharder | None) -> None:
        self._sharder, self._kv_sharder = sharder, kv_sharder
        self._swapped: list[tuple[int, int]] = []  # The batch size and length that each swap leads to.
        self._multihead_kinds: set[str] = set()
        self._scripts: dict[int, Any] = {}  # Those that hold no attention.

    def refuse(self, query: object, error: Exception) -> NoReturn:
        """Raise on every rank that is comparing its arguments."""
        keys = None if self._kv_sharder is None else self._kv_sharder._handle
        refuse(query, self._sharder._handle, keys, error)

    def note_reshape(self, x: Any = None, *_: Any) -> None:
        """Temporal attention starts by swapping frames and tokens in `[batch, frames, tokens, ...]`."""
        if type(x) is Tensor and not x.is_nested and x.layout == torch.strided and x.dim() >= 4:
            batch, outer, inner = x.shape[:3]
            if outer == inner > 1 and x.stride(1) < x.stride(2):
                self._swapped.append((batch * outer, inner))

    def check_attention(self, query: Tensor, *_: Any, **__: Any) -> None:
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
        queries = self._sharder._sharding
        if self._kv_sharder is None:
            has_documents = any(len(row) > 2 for row in queries.boundaries)
            if query is not key and (has_documents or queries.valid is not None):
                raise ValueError(
                    "nn.MultiheadAttention attends to a memory, which would get the queries' padding and "
                    "documents. Put it in a nested context_parallel with the memory's kv_sharder, or with "
                    "kv_sharder=sharder if they are the same."
                )
        elif len(self._multihead_kinds) == 2 and self._kv_sharder._sharding.key != queries.key:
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
        return self._sharder._sharding.group.size > 1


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
