"""Where a call of the model or its backbone goes: to a shard, a whole or own batch, or generation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ringattn._torch.compiler import uncompiled
from ringattn.integrations.replicas import replicas_of
from ringattn.integrations.transformers.anatomy import by_name
from ringattn.integrations.transformers.batch import KEY
from ringattn.integrations.transformers.context import RUNNING, Shard, TokensAlone, find_context, running
from ringattn.integrations.transformers.own_batches import run_own_batch
from ringattn.integrations.transformers.parallelism import (
    batches_of,
    is_copy,
    is_on,
    parallelism_of,
    settings_of,
    switched_off,
)
from ringattn.integrations.transformers.refusals import refusal
from ringattn.integrations.transformers.shards import head_in, run_shard
from ringattn.integrations.transformers.trial import objection_to, switches_of
from ringattn.integrations.transformers.whole_batches import run_whole_batch

Forward = Callable[..., Any]


def model_forward(model: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if RUNNING in kwargs:  # Someone has wrapped the hook, and it was put on once more.
        return forward(*args, **kwargs)
    with running(None):  # A model that another one calls must not find that one's shard.
        return _enter(model, model, forward, args, kwargs)


def backbone_forward(model: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A user, or a head that needs the whole sequence, may call the backbone by itself."""
    if KEY in kwargs or (context := find_context(kwargs)) is None:
        return _enter(model, model.base_model, forward, args, kwargs)
    if not (settings_of(model)["balances_experts"] and isinstance(context, Shard | TokensAlone)):
        return forward(*args, **kwargs)
    if isinstance(context, Shard) and "attention_mask" in kwargs:
        # The head was told that there is no padding.
        kwargs["attention_mask"] = context.attention_mask
    output = forward(*args, **kwargs)
    context.router_logits = getattr(output, "router_logits", None)  # A fused head does not return them.
    return output


def _enter(model: Any, module: Any, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> Any:
    if KEY in kwargs:
        checked = kwargs[KEY].checked  # A graph need not break for a check that `shard_batch` has made.
        if not (
            torch.compiler.is_compiling() and (checked is True or checked == switches_of(module, kwargs))
        ):
            _check_shard(model, module, forward, args, kwargs)
        return run_shard(model, module, forward, *args, **kwargs)
    if not is_on(model):
        return forward(*args, **kwargs)
    parallelism = parallelism_of(model)
    if parallelism and parallelism.generation:
        batch = by_name(module, args, kwargs)
        check = partial(_require_exact, model, module, forward, batch)
        return parallelism.generation(module, forward, batch, check)
    if batches_of(model) != "shards":
        if parallelism is None:
            raise ValueError("This model was pickled, and has lost its mesh. Call parallelize on it again.")
        batch = by_name(module, args, kwargs)
        if batches_of(model) == "own":
            return run_own_batch(parallelism, model, module, forward, batch)
        if module is not model.base_model and uncompiled(objection_to)(
            module, head_in(model, module), forward, batch
        ):
            return forward(*args, **kwargs)  # The head then runs on the backbone's gathered output.
        _require_exact(model, module, forward, batch)
        return run_whole_batch(parallelism, model, module, forward, batch)
    if not is_copy(model):
        return forward(*args, **kwargs)  # Its first layer raises, and says what to do.
    with switched_off(model):
        return forward(*args, **kwargs)


@uncompiled
def _check_shard(model: Any, module: Any, forward: Forward, args: tuple, kwargs: dict[str, Any]) -> None:
    if is_on(model):
        _require_exact(model, module, forward, by_name(module, args, kwargs))
    if kwargs[KEY].made_for != id(model):
        replicas_of(model, *kwargs[KEY].groups).before_batch(with_dp_ranks=True)


@uncompiled
def _require_exact(model: Any, module: Any, forward: Forward, batch: dict[str, Any]) -> None:
    if objection := objection_to(module, head_in(model, module), forward, batch):
        advice = ". If its head is at fault, pass whole_batches=True, and that will see the whole sequence"
        raise refusal(
            module, objection.reason + advice * (module is not model.base_model)
        ) from objection.cause
