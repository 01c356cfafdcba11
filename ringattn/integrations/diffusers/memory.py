"""`memory=` for a diffusers model: checkpoint and offload its blocks, for one forward."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from ringattn._torch.compiler import outside_graph
from ringattn._torch.trees import flatten
from ringattn.memory.layers import around, is_checkpointed, layers_of, without_other_checkpoints
from ringattn.memory.recipe import Memory, run_layer


@contextmanager
def applying(recipe: Memory | None, model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        if recipe is not None:
            recipe = dataclasses.replace(recipe, checkpoint=recipe.checkpoint or is_checkpointed(model))
            stack.enter_context(without_other_checkpoints(model))
            for block in layers_of(model):
                stack.enter_context(around(block, partial(_block_forward, recipe, block)))
        yield


@outside_graph
def _block_forward(
    as_compiled: Callable[..., Any],
    recipe: Memory,
    block: nn.Module,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    tensors, rebuild = flatten((args, kwargs))

    def run(*inputs: Any) -> Any:
        own_args, own_kwargs = rebuild(inputs)
        with without_other_checkpoints(block):
            return as_compiled(forward)(*own_args, **own_kwargs)

    return run_layer(recipe, block, run, *tensors)
