"""A language model's loss without its logits, and without its code.

The model runs with no labels. When it calls its head, that computes each token's loss in tiles, and returns
only the logits that were asked for. What the model then does to logits, such as scaling or a softcap, a tile
gets from the model itself: its class's `forward` runs again, with stand-ins for the backbone and the head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ringattn._torch.compiler import outside_graph
from ringattn._torch.data_parallel import gathers_itself
from ringattn._torch.modules import CALL_METHODS
from ringattn.integrations.transformers.anatomy import decoder_of, language_model_of
from ringattn.integrations.transformers.batch import LOSS_KEYS, MEDIA
from ringattn.integrations.transformers.experts import weight_of_balancing_loss
from ringattn.memory.layers import around
from ringattn.memory.tiles import cross_entropy, losses_in_tiles


def forward_without_logits(model: Any, run: Any, kept: Tensor | None, /, *args: Any, **kwargs: Any) -> Any:
    """`run` is the model's `forward`, with the recipe for its layers."""
    inner = language_model_of(model)
    owner = inner if inner.can_generate() else model  # Llama 4's language model has the head.
    decoder = decoder_of(owner)  # OPT's head calls it, and not the backbone around it.
    settings = {name: value for name, value in kwargs.items() if _is_setting(name, value)}
    # Not `owner.forward`: accelerate's wrapper around it is not reentrant, and would leave autocast on.
    finish = partial(type(owner).forward, owner, **settings)
    head = _Head(owner, finish, kwargs["shift_labels"], kept)
    with (
        around(head.backbone, partial(head.note_backbone, head.backbone), *CALL_METHODS),
        around(decoder, partial(head.note_backbone, decoder), *CALL_METHODS),
        around(head.module, outside_graph(partial(head.call)), *CALL_METHODS),
    ):
        output = run(*args, **{name: value for name, value in kwargs.items() if name not in LOSS_KEYS})
    (losses,) = head.results
    head.results.clear()  # The graph holds the head.
    loss = losses.sum() / kwargs["num_items_in_batch"]
    if isinstance(output.get("aux_loss"), Tensor):
        loss = loss + weight_of_balancing_loss(model, kwargs) * output.aux_loss
    logits = None if kept is None else output.logits
    return _with_field(output.__class__)(**{**output, "loss": loss, "logits": logits, "token_losses": losses})


def _is_setting(name: str, value: Any) -> bool:
    """Whether a keyword is about no token, as a temperature is."""
    is_small = isinstance(value, int | float | str) or (isinstance(value, Tensor) and value.dim() < 2)
    return is_small and not name.startswith(("output_", "logits_to_keep", *LOSS_KEYS, *MEDIA))


def with_token_losses(output: Any, kwargs: dict[str, Any]) -> Any:
    """For a loss of the model's own, which has built its logits after all."""
    targets, logits = kwargs.get("shift_labels"), output.get("logits")
    if targets is None or output.get("loss") is None or logits is None or logits.shape[:2] != targets.shape:
        return output
    return _with_field(output.__class__)(**output, token_losses=cross_entropy(logits, targets))


@cache
def _with_field(kind: type) -> Any:
    """DDP and FSDP rebuild an output from its fields, so `token_losses` must be one."""
    namespace: dict[str, Any] = {"__annotations__": {"token_losses": Tensor | None}, "token_losses": None}
    namespace["__reduce__"] = lambda output: (_unpickled, (kind, dict(output)))
    return dataclass(type(kind.__name__, (kind,), namespace | {"__module__": __name__}))


def _unpickled(kind: type, fields: dict[str, Any]) -> Any:
    return _with_field(kind)(**fields)


class _Head:
    def __init__(self, owner: Any, forward: Callable[..., Any], targets: Tensor, kept: Tensor | None) -> None:
        self.backbone = decoder_of(owner) if owner.base_model is owner else owner.base_model
        self.module = owner.get_output_embeddings()
        self.results: list[Tensor] = []
        self._owner, self._forward, self._targets, self._kept = owner, forward, targets, kept

    def note_backbone(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        self.backbone = module  # The outermost one ends last.
        self._output_type, self._one_state = type(output), output[0][:1, :1].detach().clone()
        return output

    def call(self, _: Any, call: Any, hidden: Tensor) -> Tensor:
        if gathers_itself(self.module):  # Inside its hooks, so that it gathers its weights only once.
            with around(self.module, self._complex_losses_and_logits):
                losses, logits = call(hidden)
            losses = losses.real.contiguous()
        else:
            losses, logits = self._losses_and_logits(call, hidden)
        self.results.append(losses)
        return logits

    def _complex_losses_and_logits(self, project: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """FSDP casts real outputs to its `output_dtype`. As complex numbers, the losses stay unrounded."""
        losses, logits = self._losses_and_logits(project, hidden)
        return torch.complex(losses, torch.zeros_like(losses)), logits

    def _losses_and_logits(self, project: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
        # Whatever else lies outside the backbone may touch the logits.
        inside = set(self.backbone.modules())
        modules = *self.module.modules(), *(each for each in self._owner.modules() if each not in inside)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._kept is not None):
            logits = project(hidden[:, :1] if self._kept is None else hidden[:, self._kept])
        head = partial(self._final_logits, project)
        return losses_in_tiles(head, modules, logits.shape[-1], hidden, self._targets), logits

    def _final_logits(self, project: Any, hidden: Tensor) -> Tensor:
        logits, shape = project(hidden), hidden.shape[:2]
        states = self._output_type(
            last_hidden_state=self._one_state.expand(*shape, *self._one_state.shape[2:])
        )
        with (
            around(self.backbone, lambda *_, **__: states, *CALL_METHODS),
            around(self.module, lambda *_: logits, *CALL_METHODS),
        ):
            ids = hidden.new_zeros(shape, dtype=torch.int64)
            return self._forward(input_ids=ids, use_cache=False, return_dict=True).logits
