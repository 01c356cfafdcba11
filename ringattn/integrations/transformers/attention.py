"""The attention and mask functions that transformers' registries call."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ringattn.api.attention import attention
from ringattn.integrations.transformers.batch import KEY, Shard

NAME = "ringattn"

# Keywords that change other attention functions' results, and that ours cannot apply.
_UNSUPPORTED = ("position_bias", "indices", "block_indices", "head_mask")


class Pattern:
    """Stands in for a layer's attention mask. The sharder holds the documents and the padding."""

    def __init__(self, is_causal: bool, window_size: tuple[int, int] | None) -> None:
        self.is_causal, self.window_size = is_causal, window_size


def _mask(
    *,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    **_: Any,
) -> Pattern | None:
    # transformers allows a skip exactly when nothing has been laid over the plain pattern.
    if allow_is_causal_skip:
        return Pattern(True, None if local_size is None else (local_size - 1, 0))
    if allow_is_bidirectional_skip:
        return Pattern(False, None if local_size is None else (local_size, local_size))
    return None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    shard: Shard | None = kwargs.get(KEY)
    if shard is None:
        raise ValueError(
            f"{_name(module)} got no sharded batch. Call model(**cp.shard_batch(batch)), or run whole "
            "batches and generate inside `with cp.disabled():`. If the batch was sharded, this model "
            "does not pass keywords on to its attention, and cannot be made context-parallel."
        )
    if not isinstance(attention_mask, Pattern):
        raise ValueError(
            f"{_name(module)} cannot be made context-parallel: its mask is not plain causal, bidirectional "
            "or sliding-window attention."
        )
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise ValueError(
                f"{_name(module)} cannot be made context-parallel: it derives {name} from its shard."
            )
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        shard.sharder,
        kv_sharder=shard.kv_sharder,
        is_causal=attention_mask.is_causal,
        window_size=attention_mask.window_size,
        scale=scaling,
        dropout_p=dropout,
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux", kwargs.get("sinks")),
        layout="bshd",
        **shard.options,
    )
    return out, None


def _name(module: nn.Module) -> str:
    index = getattr(module, "layer_idx", None)
    return type(module).__name__ + ("" if index is None else f" of layer {index}")


# On import, so that a model unpickled in a new process finds them without a call of `parallelize`.
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
