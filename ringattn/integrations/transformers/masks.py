"""Read which mask a layer wants from the function that transformers composes for it."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise, product
from typing import Any

from torch import Tensor

from ringattn._torch.compiler import uncompiled
from ringattn.integrations.transformers.context import Shard
from ringattn.masks import Mask
from ringattn.plan.blocks import UNBOUNDED, Block, join, tight
from ringattn.plan.pattern import Pattern


class LayerMask:
    """Stands in for a layer's attention mask. The sharder holds the documents and the padding."""

    ndim = 4  # So that a language model hands back a mask that its vision-language model made.

    def __init__(self, length: int, is_causal: bool, window_size: tuple[int, int] | None = None) -> None:
        self.is_causal, self.window_size, self.shape = is_causal, window_size, (1, 1, length, length)

    @property
    def reach(self) -> int:
        """How many earlier tokens a later query can see, or -1 for all."""
        return -1 if self.window_size is None else self.window_size[0]

    def is_causal_after(self, tokens: int) -> bool:
        """Whether each query after so many tokens sees all earlier keys in its reach, and no others."""
        return self.is_causal and type(self) is LayerMask

    def __getitem__(self, index: tuple[slice, ...]) -> "LayerMask | None":
        """Gemma 4 takes a slice of every query for the layers that share keys."""
        return self if all(part in (slice(None), slice(0, None)) for part in index) else None

    def as_applied(self, shard: Shard, layer_is_causal: bool) -> "LayerMask":
        """SDPA and FlashAttention go by the layer's `is_causal` where transformers builds them no mask."""
        if layer_is_causal == self.is_causal or type(self) is not LayerMask:
            return self
        if shard.is_pooled and shard.implementation != "eager":  # It would depend on each rank's padding.
            raise ValueError("A layer's is_causal contradicts the model's mask. Set it in the config.")
        is_unwindowed = self.window_size is None or shard.seq_len <= self.window_size[0]
        if "flash" in shard.implementation:
            if not is_unwindowed:
                raise ValueError("A layer's is_causal contradicts its sliding window. Set it in the config.")
        elif shard.implementation != "sdpa" or not is_unwindowed or shard.has_padding or shard.documents:
            return self
        return LayerMask(self.shape[-1], layer_is_causal)

    def arguments(self, shard: Shard) -> dict[str, Any]:
        """The keywords of `attention` that apply this mask."""
        if shard.block_mask is None:
            return {"is_causal": self.is_causal, "window_size": self.window_size}
        if self.window_size is None:
            return {"block_mask": shard.block_mask}
        left, right = self.window_size[0], shard.seq_len if self.is_causal else self.window_size[1]
        if (positions := shard.path_positions) is None:
            return {"block_mask": shard.block_mask, "window_size": (left, right)}

        def in_window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            distance = positions[b, i] - positions[b, j]
            return (distance <= left) & (distance >= -right)

        return {"block_mask": shard.block_mask, "mask_mod": in_window}


class _SparseMask(LayerMask):
    """A causal mask that `is_causal` and a window cannot express, and that becomes a block mask."""

    _block_mask: Mask | None = None

    @uncompiled
    def arguments(self, shard: Shard) -> dict[str, Any]:
        if shard.block_mask is not None:
            raise ValueError(
                "block_mask cannot replace this model's mask, which has chunks or bidirectional images."
            )
        if self._block_mask is None:  # The layers of a kind share it.
            samples = [tuple(filter(None, self._blocks(shard, i))) for i in range(len(shard.valid))]
            self._block_mask = _block_mask(shard.sharder.seq_len, tuple(samples))
        return {"block_mask": self._block_mask}

    def _blocks(self, shard: Shard, sample: int) -> Iterator[Block | None]:
        raise NotImplementedError


def _block_mask(length: int, samples: tuple[tuple[Block, ...], ...]) -> Mask:
    """Unlike those of `ringattn.masks`, it may differ by sample."""
    return Mask(Pattern.of(length, length, map(join, samples)), _block_mask, length, samples)


class _Chunks(_SparseMask):
    """Causal within each chunk. Chunks count from a document's first valid token."""

    def __init__(self, length: int, size: int) -> None:
        super().__init__(length, True)
        self._size = size

    def _blocks(self, shard: Shard, sample: int) -> Iterator[Block | None]:
        for start, stop in shard.spans(sample):
            first = start + int(shard.whole_mask[sample, start:stop].argmax())
            for chunk in pairwise([*range(first, stop, self._size), stop]):
                yield tight(*chunk, *chunk, high=0)


class ImagesMask(_SparseMask):
    """Causal, and tokens with the same id, unless it is -1, see each other both ways."""

    def __init__(self, length: int, ids: Tensor, window: int | None, beyond_window: bool) -> None:
        super().__init__(length, True)
        self.ids, self.window, self.beyond_window = ids.tolist(), window, beyond_window
        self._left = UNBOUNDED if window is None else window - 1

    @property
    def reach(self) -> int:
        return -1 if self.window is None else self._left

    def is_causal_after(self, tokens: int) -> bool:
        return all(image < 0 for ids in self.ids for image in ids[tokens:])

    def _blocks(self, shard: Shard, sample: int) -> Iterator[Block | None]:
        if not shard.is_multimodal or self.shape[-1] != shard.seq_len:
            raise ValueError(
                "This model cannot be made context-parallel: it looks for bidirectional images in a shard."
            )
        ids, length = self.ids[sample % len(self.ids)], shard.sharder.seq_len
        yield tight(0, length, 0, length, low=-self._left, high=0)
        for start, stop in shard.spans(sample):
            runs = defaultdict(list)
            for image, tokens in groupby(ids[start:stop]):
                end = start + len(list(tokens))
                if image >= 0:
                    runs[image].append((start, end))
                start = end
            for queries, keys in (pair for own in runs.values() for pair in product(own, own)):
                yield tight(*queries, *keys, low=1)
                if self.beyond_window:
                    yield tight(*queries, *keys, high=-self._left - 1)


def layer_mask(
    *,
    mask_function: Callable[..., Tensor],
    kv_length: int,
    config: Any = None,
    attention_mask: Any = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    **_: Any,
) -> LayerMask | None:
    """What transformers' mask registry calls. None is a mask that ringattn cannot apply."""
    if isinstance(attention_mask, LayerMask):
        return attention_mask
    # transformers allows a skip when nothing has been laid over the plain pattern. This much compiles.
    if allow_is_bidirectional_skip:
        return LayerMask(kv_length, False, None if local_size is None else (local_size, local_size))
    if allow_is_causal_skip and (local_size is None or getattr(config, "attention_chunk_size", None) is None):
        return _causal(kv_length, local_size)
    return _read(mask_function, kv_length)


def _causal(length: int, window: int | None) -> LayerMask:
    return LayerMask(length, True, None if window is None else (window - 1, 0))


@uncompiled
def _read(function: Callable[..., Tensor], length: int) -> LayerMask | None:
    match _tree(function):
        case ["causal_mask_function"]:
            return _causal(length, None)
        case ["and_masks", ["sliding_window_overlay", {"sliding_window": window}], ["causal_mask_function"]]:
            return _causal(length, window)
        case ["and_masks", ["chunked_overlay", {"chunk_size": size}], ["causal_mask_function"]]:
            return _Chunks(length, size)
        case ["or_masks", ["causal_mask_function"], ["blockwise_overlay", images]]:
            window, beyond_window = None, False
        case [  # Gemma 3
            "or_masks",
            ["and_masks", ["sliding_window_overlay", {"sliding_window": window}], ["causal_mask_function"]],
            ["blockwise_overlay", images],
        ]:
            beyond_window = True
        case [  # Gemma 4
            "and_masks",
            ["or_masks", ["causal_mask_function"], ["blockwise_overlay", images]],
            ["sliding_window_overlay", {"sliding_window": window}],
        ]:
            beyond_window = False
        case _:
            return None
    ids = images["block_sequence_ids"]
    return ImagesMask(length, ids, window, beyond_window) if (ids >= 0).any() else _causal(length, window)


def _tree(function: Callable[..., Tensor]) -> list[Any]:
    """The name of what made a mask function, and then its operands' trees or any arguments."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return []
    maker, arguments = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    if "mask_functions" in arguments:
        return [maker, *map(_tree, arguments["mask_functions"])]
    return [maker, arguments] if arguments else [maker]
