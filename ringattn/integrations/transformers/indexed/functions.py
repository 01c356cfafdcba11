"""Step into the few functions of a modeling file through which an indexer reaches other tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringattn.integrations.transformers.context import NAME
from ringattn.integrations.transformers.indexed.keys import Keys
from ringattn.integrations.transformers.masks import LayerMask

CALL = "ringattn_indexer"  # The keyword that carries a `SparseCall`. The models pass their keywords on.
SELECTIONS = ("select_indexer_tokens", "select_compression_indices")
_MASK = "build_attention_mask_from_topk"


class SparseCall:
    """One call of a layer. It is also the layer's cache.

    A method that is named as one of the functions takes its place, and is given the original first.
    """

    def __init__(self, keys: Keys) -> None:
        self.keys, self.get_compression_tail = keys, keys.tail

    def prepare_indexer_keys(self, original: Any, keys: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.keys.compacted(original, keys)

    def prepare_compression_groups(
        self, original: Any, states: Tensor, _: Any, group_size: int, tail: Any = None, **__: Any
    ) -> Any:
        return self.keys.grouped(original, states, group_size, tail)

    def compress_kv(self, original: Any, *inputs: Tensor, tail: Any, overlap_groups: int, **_: Any) -> Any:
        kv, gate, bias, _counts = inputs
        return self.keys.compressed(original, torch.cat([kv, gate], dim=2), bias, overlap_groups, tail)


class _Hooked:
    def __init__(self, name: str, original: Callable[..., Any]) -> None:
        self._name, self.__wrapped__ = name, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if CALL in kwargs:
            return getattr(kwargs.pop(CALL), self._name)(self.__wrapped__, *args, **kwargs)
        if self._name == _MASK and args[0]._attn_implementation == NAME:
            return LayerMask(0, is_causal=True)  # The indices reach attention by themselves.
        return self.__wrapped__(*args, **kwargs)


def hook_functions(namespace: dict[str, Any]) -> None:
    """On every call, since the model may have been unpickled."""
    for name in namespace.keys() & {*SELECTIONS, _MASK, *(own for own in vars(SparseCall) if own[0] != "_")}:
        if not isinstance(namespace[name], _Hooked):
            namespace[name] = _Hooked(name, namespace[name])
