"""Checkpoint, tile and offload a transformers model's layers, without their code."""

import copy
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.utils import output_capturing

from ringattn._torch.compiler import outside_graph
from ringattn._torch.data_parallel import gathers_inside
from ringattn._torch.modules import unwrapped
from ringattn._torch.trees import flatten
from ringattn.integrations.transformers.anatomy import name_of
from ringattn.integrations.transformers.context import RUNNING, Shard, find_context, running
from ringattn.integrations.transformers.known_models import is_library_code, users_hooks
from ringattn.memory import tiles
from ringattn.memory.layers import around, layers_of, without_other_checkpoints
from ringattn.memory.recipe import Memory, run_layer
from ringattn.memory.stages import Mix, Stages
from ringattn.memory.tiles import Tokens, TokenTiling
from ringattn.plan.ranges import Range
from ringattn.sharders import plan_of


@contextmanager
def applying(recipe: Memory, model: nn.Module, but: nn.Module | None = None) -> Iterator[None]:
    skipped = set(but.modules()) if but else set()
    layers = {layer: recipe for layer in layers_of(model) if layer not in skipped and recipe != Memory()}
    if recipe.tile:  # The last norm too, whose copies in float32 would outgrow a tiled layer.
        norms = (unwrapped(child) for child in model.children() if not layers_of(child))
        layers |= {norm: Memory(tile=True) for norm in norms if any(True for _ in norm.parameters())}
    with ExitStack() as stack:
        for layer, own in layers.items():
            stack.enter_context(around(layer, partial(_layer_forward, own, layer)))
        yield


@outside_graph
def _layer_forward(
    as_compiled: Callable[..., Any],
    recipe: Memory,
    layer: nn.Module,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    context, run = find_context(kwargs), as_compiled(forward)
    shard = context if isinstance(context, Shard) else None  # A trial run has none.
    if not args and "hidden_states" in kwargs:  # Only what is passed by position is offloaded.
        args, run = (kwargs.pop("hidden_states"),), partial(_by_keyword, run)
    hidden, rest = args[:1], args[1:]  # Closures keep the rest, and must not keep the hidden states.

    hooks = hooks_inside(layer)

    def whole(*hidden: Any) -> Any:
        if hooks_inside(layer) != hooks:
            raise RuntimeError(
                f"A forward hook inside {name_of(layer)} was added or removed between its forward and its "
                "backward, which computes the layer again. Keep the hook until after backward."
            )
        with without_other_checkpoints(layer), running(context):
            return run(*hidden, *rest, **kwargs)

    # All of a tiled stage's outputs need gradients, so either every rank tiles or none does.
    is_long = shard and len(shard.valid) * max(plan_of(shard.sharder).counts) > tiles.TILE_TOKENS
    if recipe.tile and shard and is_long:
        if can_tile(layer, shard, args, kwargs):
            return run_layer(recipe, layer, _TiledLayer(layer, run, shard, rest, kwargs), *hidden)
        if hooks and not hidden[0].requires_grad and any(p.requires_grad for p in layer.parameters()):
            # Ranks without the hooks tile, and so compute the keys' gradients. This one must join in.
            hidden = (hidden[0].detach().requires_grad_(),)
    return run_layer(recipe, layer, whole, *hidden)


def _by_keyword(forward: Any, hidden: Tensor, /, **kwargs: Any) -> Any:
    return forward(hidden_states=hidden, **kwargs)


def hooks_inside(layer: nn.Module) -> set[int]:
    return set(users_hooks(part for part in layer.modules() if part is not layer))


def can_tile(layer: nn.Module, shard: Shard, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Not if it shares state with other layers, as in Gemma 4, nor if FSDP would gather for each tile.

    Nor if it has hooks inside, which would see tiles that have no gradients. A user's own module might
    store such a tile, so "auto" never tiles one.
    """
    batch, length = shard.valid.shape
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return False
    others = [*args[1:], *kwargs.values()]
    tensors = [t for t in flatten(others)[0] if _token_dim(t, batch, length) is None]
    return (
        args[0].shape[:2] == (batch, length)
        and not any(isinstance(value, MutableMapping | MutableSequence) for value in others)
        and not any(length in tensor.shape for tensor in tensors)
        and not (gathers_inside(layer) or hooks_inside(layer))
        and (isinstance(shard.memory, Memory) or all(map(is_library_code, layer.modules())))
    )


class _TiledLayer:
    def __init__(
        self, layer: nn.Module, forward: Any, shard: Shard, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        self._layer = layer
        tensors, rebuild = flatten((args, kwargs))
        self._inputs = [Tokens(tensor, _token_dim(tensor, *shard.valid.shape)) for tensor in tensors]
        self._recorded = _collector().get()
        self._on_tile = _OnTile(layer, forward, shard, rebuild, list(self._recorded or ()))
        self._stages = Stages(self._on_tile)

    def __call__(self, hidden: Tensor) -> Any:
        tiling = TokenTiling(hidden, tiles.TILE_TOKENS, self._layer.modules())
        if (outputs := self._stages.run(tiling, [Tokens(hidden, 1), *self._inputs])) is None:
            return None
        on_tile = self._on_tile
        output, recorded = on_tile.rebuild_outputs(
            [
                t.flatten(0, 1) if is_flat else t
                for (t, _), is_flat in zip(outputs, on_tile.are_flat, strict=True)
            ]
        )
        for name, values in recorded.items():
            self._recorded[name] += values
        self._recorded = None  # It holds this call's outputs, whose graph holds this object.
        return output


class _OnTile:
    """The layer as `Stages` calls it. What transformers records, such as router logits, is an output."""

    def __init__(
        self, layer: nn.Module, forward: Any, shard: Shard, rebuild: Any, recorded: list[str]
    ) -> None:
        self._layer, self._forward, self._shard, self._rebuild = layer, forward, shard, rebuild
        self._recorded = [name for name in recorded if name.lstrip("_").partition("_")[0] != "hidden"]

    def __call__(self, mix: Mix, span: Range, inputs: list[Tensor]) -> list[Tokens]:
        shard = copy.copy(self._shard)
        shard.mix, shard.span = mix, span
        args, kwargs = self._rebuild(inputs[1:])
        recorded: dict[str, list[Any]] = {name: [] for name in self._recorded}
        token = _collector().set(recorded)
        try:
            with without_other_checkpoints(self._layer), running(shard):
                output = self._forward(
                    inputs[0], *args, **kwargs | ({RUNNING: shard} if RUNNING in kwargs else {})
                )
        finally:
            _collector().reset(token)
        tensors, self.rebuild_outputs = flatten((output, recorded))
        batch, length = inputs[0].shape[:2]
        # A router lays the samples end to end.
        self.are_flat = [t.dim() == 2 and len(t) == batch * length for t in tensors]
        tensors = [
            t.unflatten(0, (batch, -1)) if flat else t for t, flat in zip(tensors, self.are_flat, strict=True)
        ]
        outputs = [Tokens(tensor, _token_dim(tensor, batch, length)) for tensor in tensors]
        if shapes := [list(tensor.shape) for tensor, dim in outputs if dim is None]:
            raise ValueError(
                f"{type(self._layer).__name__} cannot run in tiles: it returns a tensor of shape "
                f"{shapes[0]}, which has no tokens. Pass a ringattn.Memory without tile."
            )
        return outputs


def _token_dim(tensor: Tensor, batch: int, length: int) -> int | None:
    """The tokens follow the samples, as in `[batch, tokens, size]` and M-RoPE's `[3, batch, tokens]`."""
    sizes = (1, *tensor.shape)
    dims = [dim for dim in range(tensor.dim()) if sizes[dim + 1] == length and sizes[dim] in (1, batch)]
    return next((dim for dim in dims if dim or tensor.dim() == 1), None)


def _collector() -> Any:
    """Where transformers' hooks put the outputs that were asked for."""
    return output_capturing._active_collector
