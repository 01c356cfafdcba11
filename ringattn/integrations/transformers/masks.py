"""Read which mask a layer wants from the function that transformers composes for it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringattn.integrations.transformers.batch import filled
from ringattn.integrations.transformers.shard import Shard


class Pattern:
    """Stands in for a layer's attention mask. The sharder holds the documents and the padding."""

    ndim = 4  # So that a language model hands back a pattern that its vision-language model made.

    def __init__(self, is_causal: bool, window_size: tuple[int, int] | None, length: int) -> None:
        self.is_causal, self.window_size, self.shape = is_causal, window_size, (1, 1, length, length)
        self.chunk_size: int | None = None
        self.blocks: _Blocks | None = None

    def __getitem__(self, index: tuple[slice, ...]) -> "Pattern | None":
        """Gemma 4 takes a slice of every query for the layers that share keys."""
        return self if all(part in (slice(None), slice(0, None)) for part in index) else None

    def arguments(self, shard: Shard) -> dict[str, Any] | None:
        """The keywords of `attention` that apply this mask, or None if there are none."""
        sharders = (
            (shard.sharder, shard.kv_sharder) if self.chunk_size is None else shard.chunked(self.chunk_size)
        )
        arguments = {"sharder": sharders[0], "kv_sharder": sharders[1]}
        if self.blocks is None:
            return arguments | {"is_causal": self.is_causal, "window_size": self.window_size}
        if not shard.is_multimodal or self.shape[-1] != shard.seq_len:  # The blocks were found in a shard.
            return None
        return arguments | self.blocks.arguments(self.window_size, shard.sharder.seq_len)


class _Blocks:
    """Tokens with the same id, unless it is -1, see each other both ways, as those of an image do."""

    def __init__(self, ids: Tensor, within_window: bool) -> None:
        self.ids, self.within_window = ids, within_window
        self.reach = 0  # The greatest distance between two tokens of a block.
        for sample in ids.cpu():
            for block in sample[sample >= 0].unique():
                tokens = (sample == block).nonzero()
                self.reach = max(self.reach, int(tokens[-1] - tokens[0]))

    def arguments(self, window_size: tuple[int, int] | None, length: int) -> dict[str, Any]:
        ids, left = filled(self.ids, length, filler=-1), length if window_size is None else window_size[0]

        def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return ((j <= i) & (i - j <= left)) | ((ids[b, i] == ids[b, j]) & (ids[b, i] >= 0))

        # What lies outside this band is neither computed nor sent.
        band = (
            -1 if window_size is None else left if self.within_window else max(left, self.reach),
            self.reach,
        )
        return {"mask_mod": mask_mod, "window_size": band}


def pattern_of(
    *,
    mask_function: Callable[..., Tensor],
    kv_length: int,
    config: Any = None,
    attention_mask: Any = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    **_: Any,
) -> Pattern | None:
    """What transformers' mask registry calls. None is a mask that ringattn cannot apply."""
    if isinstance(attention_mask, Pattern):
        return attention_mask
    # transformers allows a skip when nothing has been laid over the plain pattern. This much compiles.
    if allow_is_bidirectional_skip:
        return Pattern(False, None if local_size is None else (local_size, local_size), kv_length)
    if allow_is_causal_skip and (local_size is None or getattr(config, "attention_chunk_size", None) is None):
        return Pattern(True, None if local_size is None else (local_size - 1, 0), kv_length)
    read = torch.compiler.disable(_read) if torch.compiler.is_compiling() else _read
    return read(mask_function, kv_length)


def _read(function: Callable[..., Tensor], length: int) -> Pattern | None:
    pattern = Pattern(True, None, length)
    match _tree(function):
        case ["causal_mask_function", _]:
            return pattern
        case ["and_masks", ["chunked_overlay", chunk], ["causal_mask_function", _]]:
            pattern.chunk_size = chunk["chunk_size"]
            return pattern
        case ["and_masks", ["sliding_window_overlay", window], ["causal_mask_function", _]]:
            return Pattern(True, (window["sliding_window"] - 1, 0), length)
        case ["or_masks", ["causal_mask_function", _], ["blockwise_overlay", blocks]]:
            window, within_window = None, False
        case [
            "or_masks",
            ["and_masks", ["sliding_window_overlay", window], ["causal_mask_function", _]],
            ["blockwise_overlay", blocks],
        ]:
            within_window = False
        case [
            "and_masks",
            ["or_masks", ["causal_mask_function", _], ["blockwise_overlay", blocks]],
            ["sliding_window_overlay", window],
        ]:
            within_window = True
        case _:
            return None
    pattern.window_size = None if window is None else (window["sliding_window"] - 1, 0)
    if (found := _Blocks(blocks["block_sequence_ids"], within_window)).reach:
        pattern.blocks = found
    return pattern


def _tree(function: Callable[..., Tensor]) -> list[Any]:
    """The name of what made a mask function, and then its operands' trees or its arguments."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return []
    maker, arguments = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    return (
        [maker, *map(_tree, arguments["mask_functions"])]
        if "mask_functions" in arguments
        else [maker, arguments]
    )
