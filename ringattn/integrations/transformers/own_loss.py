"""Notice a loss that someone's own `forward` computes as if its shard were the whole sequence.

A shard's loss must take its targets from `shift_labels`, and divide their sum by `num_items_in_batch`.
transformers' heads are checked by their source. Any other is watched to see that it reads both.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

_NEEDED = ("shift_labels", "num_items_in_batch")


class _Watched(Tensor):
    """Each has a subclass of its own, since `__torch_function__` is told the classes that take part."""

    plain: Tensor
    was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if issubclass(kind, _Watched):
                kind.was_read = True
        return Tensor.__torch_function__(func, (), args, kwargs)


def watch_loss_inputs(forward: Any, keywords: dict[str, Any]) -> dict[str, _Watched]:
    """What to pass to a causal model's `forward` in place of these keywords."""
    if torch.compiler.is_compiling() or str(getattr(forward, "__module__", "")).startswith("transformers."):
        return {}
    watched: dict[str, _Watched] = {}
    for name in _NEEDED:
        if isinstance(plain := keywords.get(name), Tensor):
            watched[name] = plain.as_subclass(type("Watched", (_Watched,), {}))
            watched[name].plain = plain
    return watched


def unwatched(keywords: dict[str, Any]) -> dict[str, Any]:
    """For the backbone, whose hooks would read every keyword."""
    return keywords | {name: own.plain for name in _NEEDED if isinstance(own := keywords.get(name), _Watched)}


def check_loss(
    model: nn.Module, loss: Tensor | None, watched: dict[str, _Watched], is_gathered: bool
) -> None:
    unread = [name for name, tensor in watched.items() if not tensor.was_read]
    if not unread or loss is None or not loss.any():  # A shard with no labels may return zero at once.
        return
    news = (
        f"The forward of {type(model).__name__} computed a loss without {' or '.join(unread)}, as if this "
        "rank's tokens were the whole sequence. Call self.loss_function(logits, labels, vocab_size, "
        "**kwargs), or parallelize only the backbone, with whole_batches=True."
    )
    if is_gathered:
        raise ValueError(news)
    warnings.warn(news, stacklevel=2)  # A caller of shard_batch may be making up for it outside the model.
