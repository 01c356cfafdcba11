"""Run the attention of a model's blocks across the mesh."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ringattn.comm import Group
from ringattn.integrations.diffusers.comparison import gathered_counts, is_whole
from ringattn.integrations.diffusers.overrides import TextSide
from ringattn.integrations.diffusers.shards import Shards
from ringattn.integrations.diffusers.stock import hooks_of
from ringattn.integrations.torch.sdpa import Reroute, sharded_sdpa
from ringattn.sharders import Sharder

_BY_HAND = "Shard the model yourself, with ringattn.context_parallel."


class BlockAttention:
    """A `_cp_plan` says neither which attention is over sharded tokens nor where the text is.

    For a model with no override the first is guessed from names. Each module's first call then checks
    the guess, and finds the text, by which keys are the same on all ranks.
    """

    def __init__(self, group: Group, options: dict[str, Any]) -> None:
        self._group, self._options = group, options
        self._checked: set[str] = set()
        self._text_sides: dict[str, TextSide] = {}

    def run(self, shards: Shards, name: str, module: Any, forward: Any, args: tuple, kwargs: dict) -> Any:
        """Call an attention module's `forward`."""
        kind = shards.plan.attention[name]
        is_local = kind == "local"
        if (is_local and name in self._checked) or (kind == "sharded" and _is_perturbed(module, kwargs)):
            return forward(*args, **kwargs)

        def attend(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if is_local:
                self._check_whole(name, key)
            elif mode.calls == 1:
                return self._attend(shards, name, query, key, *args, **kwargs)
            elif not hasattr(module.processor, "to_k_ip"):  # An IP-Adapter's keys are whole.
                raise ValueError(
                    f"{name} cannot be made context-parallel: its processor attends more than once."
                )
            return F.scaled_dot_product_attention(query, key, *args, **kwargs)

        with Reroute(attend) as mode:
            result = forward(*args, **kwargs)
        if not mode.calls:
            raise ValueError(
                f"{name} did not call scaled_dot_product_attention, so it saw this rank's tokens only. Use "
                "set_attention_backend('native') and the default processor, and choose with "
                "parallelize(kernel=...)."
            )
        self._checked.add(name)
        return result

    def _attend(
        self,
        shards: Shards,
        name: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        image = shards.sharder()
        assert image is not None
        text = key.shape[2] - image.local_len
        if shards.plan.is_guessed and name not in self._checked:
            self._check_lengths(name, query, key, text)
        is_last = text > 0 and self._text_side(shards, name, key, text) == "last"
        queries = keys = shards.sharder((0, text) if is_last else (text, 0))
        assert queries is not None and keys is not None
        options = self._options
        if shards.plan.attention[name] == "whole queries":
            queries, options = shards.replicated(query.shape[2]), options | {"kv_sharder": keys}
        if attn_mask is not None:
            attn_mask = _local_rows(attn_mask, len(query), queries, keys)
        return sharded_sdpa(queries, options, query, key, value, attn_mask, *args, **kwargs)

    def _text_side(self, shards: Shards, name: str, key: Tensor, text: int) -> TextSide:
        if side := shards.plan.override.text or self._text_sides.get(name):
            return side
        if self._group.size == 1:  # Nothing moves, so either side is right.
            return "first"
        first, last = is_whole(self._group, key[:, :, :text]), is_whole(self._group, key[:, :, -text:])
        if first == last:
            raise ValueError(
                f"{name} attends to {text} tokens beside the sharded ones, and it does not show whether they "
                f"come first or last. Unless that is because the input is constant: {_BY_HAND}"
            )
        self._text_sides[name] = "first" if first else "last"
        return self._text_sides[name]

    def _check_lengths(self, name: str, query: Tensor, key: Tensor, text: int) -> None:
        texts, surplus = gathered_counts(self._group, key.device, text, query.shape[2] - key.shape[2])
        if text < 0 or len(set(texts)) > 1 or any(surplus):
            raise ValueError(
                f"{name} was taken for self-attention over the sharded tokens, and is not. {_BY_HAND}"
            )

    def _check_whole(self, name: str, key: Tensor) -> None:
        if not is_whole(self._group, key):
            raise ValueError(f"{name} was taken for attention to text, but its keys are sharded. {_BY_HAND}")


def _is_perturbed(module: Any, kwargs: dict[str, Any]) -> bool:
    """Whether guidance has each token take its own value in place of attention, which needs no other rank."""
    by_hook = any(getattr(hook, "skip_attention_scores", False) for hook in hooks_of(module))
    return by_hook or bool(kwargs.get("all_perturbed"))


def _local_rows(mask: Tensor, batch: int, queries: Sharder, keys: Sharder) -> Tensor:
    """The mask of this rank's queries and all keys."""
    if mask.shape == (batch, keys.seq_len):  # A key padding mask, to diffusers.
        mask = mask[:, None, None]
    if mask.shape[-1] == keys.local_len:  # The processor built it from its shard.
        mask = keys.unshard(mask, -1)
    elif mask.shape[-1] == keys.seq_len + keys.local_len:  # The processor padded it by its shard's length.
        mask = mask[..., : keys.seq_len]
    return queries.shard(mask, -2) if mask.dim() > 1 and mask.shape[-2] == queries.seq_len else mask
