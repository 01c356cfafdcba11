"""Run a function that treats each token alone on a few tokens at a time, in backward too.

Nothing is saved but the inputs. Backward runs each tile again, and sums the weights' gradients in float32, so
DDP, FSDP and DeepSpeed see one gradient a weight, as they do without tiles.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ringattn._torch.compiler import uncompiled
from ringattn._torch.private import without_gradient_hooks
from ringattn.memory.forward_state import ForwardState
from ringattn.plan.ranges import Range, chunks
from ringattn.tensors import accum_dtype, default_generator

TILE_TOKENS = 8192  # Over all samples. Products of matrices are at their full speed, even an expert's.
TILE_LOGITS = 1 << 28


class Tokens(NamedTuple):
    tensor: Tensor
    dim: int | None  # Where its tokens lie. None is for what every tile shares, such as a weight.


# From a range of tokens, and the inputs cut to it, to the outputs for those tokens.
TileFunction = Callable[[Range, list[Tensor]], Sequence[Tokens]]


@uncompiled
def tiled(module: nn.Module, *inputs: Tensor, tokens: int | None = None) -> Tensor:
    """`module(*inputs)`, in tiles of tokens. Only one tile's activations exist at a time.

    Args:
        module: It must treat each token alone, as an MLP or a norm does, and store no activation. Under
            FSDP, call this inside the module that is sharded.
        inputs: Each is `[batch, tokens, ...]`, and so is the output.
        tokens: The most in a tile, over all samples. By default 8,192.

    Returns:
        The module's output.

    Raises:
        RuntimeError: A tensor that it uses needs a gradient, and is neither an input nor a parameter. Or a
            parameter was changed in place before backward.

    Example:
        mlp = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.GELU(), torch.nn.Linear(128, 32))
        x = torch.randn(1, 100, 32, device=device)
        ringattn.memory.tiled(mlp.to(device), x, tokens=40).sum().backward()
    """
    tiling = TokenTiling(inputs[0], tokens or TILE_TOKENS, module.modules())
    (output,) = tiling.run(lambda _, tiles: [Tokens(module(*tiles), 1)], [Tokens(x, 1) for x in inputs])
    return output.tensor


@uncompiled
def token_losses(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of each token, with the logits of only one tile at a time.

    Args:
        head: From hidden states to logits, with any scaling or softcap.
        hidden: `[batch, tokens, size]`.
        targets: `[batch, tokens]`: what each token must predict, or -100 for nothing.

    Returns:
        `[batch, tokens]` in float32 or wider, with 0 where there is no target. It is differentiable.

    Raises:
        RuntimeError: As for `tiled`.

    Example:
        head, hidden = torch.nn.Linear(32, 1000, device=device), torch.randn(1, 100, 32, device=device)
        targets = torch.randint(1000, (1, 100), device=device)
        ringattn.memory.token_losses(head, hidden, targets).mean().backward()
    """
    with torch.no_grad():
        vocabulary = head(hidden[:, :1]).shape[-1]
    return losses_in_tiles(head, head.modules(), vocabulary, hidden, targets)


def losses_in_tiles(
    head: Callable[[Tensor], Tensor],
    modules: Iterable[nn.Module],
    vocabulary: int,
    hidden: Tensor,
    targets: Tensor,
) -> Tensor:
    def losses(_: Range, tiles: list[Tensor]) -> list[Tokens]:
        return [Tokens(cross_entropy(head(tiles[0]), tiles[1]), 1)]

    tiling = TokenTiling(hidden, TILE_LOGITS // vocabulary, modules)
    return tiling.run(losses, [Tokens(hidden, 1), Tokens(targets.to(hidden.device), 1)])[0].tensor


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    rows = logits.flatten(0, 1).to(accum_dtype(logits.dtype))
    return F.cross_entropy(rows, targets.flatten().to(rows.device), reduction="none").view(targets.shape)


class TokenTiling:
    """The tiles of a `[batch, tokens, ...]` tensor. A tile gets the same random numbers whenever it runs."""

    def __init__(self, like: Tensor, tokens: int, modules: Iterable[nn.Module]) -> None:
        """`modules` are all that the tiles run, with their submodules."""
        (batch, length), self.device = like.shape[:2], like.device
        # Each has two tokens or more, since a model may take a single one for a step of decoding.
        self.spans = chunks(0, length, max(min(-(-batch * length // max(tokens, 1)), length // 2), 1))
        self.state = ForwardState(modules)
        self.parameters = [parameter for parameter in self.state.parameters() if parameter.requires_grad]
        self._seed: int | None = None
        self._has_drawn = False

    def run(self, function: TileFunction, inputs: Sequence[Tokens]) -> list[Tokens]:
        if len(self.spans) == 1:
            return list(function(self.spans[0], [tensor for tensor, _ in inputs]))
        return self.run_in_tiles(function, inputs)

    def run_in_tiles(
        self, function: TileFunction, inputs: Sequence[Tokens], only_save: bool = False
    ) -> list[Tokens]:
        """With `only_save` it computes nothing, for a recomputation that wants only what backward needs."""
        if self._seed is None:
            kind = self.device.type
            self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
            state = default_generator(self.device).get_state().numpy().tobytes()
            self._seed = int.from_bytes(hashlib.blake2b(state, digest_size=7).digest())
        tensors = *(tensor for tensor, _ in inputs), *self.parameters
        if torch.is_grad_enabled() and not any(tensor.requires_grad for tensor in tensors):
            function = partial(_without_leaves, function)
        job = _Job(self, function, [dim for _, dim in inputs], [], only_save)
        outputs = _InTiles.apply(job, *tensors)
        if torch.is_grad_enabled():
            self.state.record()
        # The next tiling then has another seed. Otherwise the generator stays as on a rank with no tiles.
        if self._has_drawn:
            torch.rand((), device=self.device)
        return list(map(Tokens, outputs, job.output_dims))

    @contextmanager
    def tile(self, number: int) -> Iterator[None]:
        generator = default_generator(self.device)
        state = generator.get_state()
        seeded = generator.manual_seed((self._seed or 0) + number).get_state()
        try:  # A cast of a weight that is cached without gradients would later lose them.
            with torch.autocast(self.device.type, *self._autocast, cache_enabled=False):
                yield
        finally:
            self._has_drawn |= not torch.equal(generator.get_state(), seeded)
            generator.set_state(state)


class _Job(NamedTuple):
    tiling: TokenTiling
    function: TileFunction
    input_dims: list[int | None]
    output_dims: list[int | None]  # The first tile fills it in.
    only_save: bool


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.job, inputs, length = job, tensors[: len(job.input_dims)], job.tiling.spans[-1][1]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        if job.only_save:
            return (inputs[0].new_empty(0),)
        outputs: list[Tensor] = []
        for number, span in enumerate(job.tiling.spans):
            with job.tiling.tile(number):
                parts = job.function(
                    span, [_cut(*own, span) for own in zip(inputs, job.input_dims, strict=True)]
                )
            if not number:
                outputs = [_for_all_tokens(*part, length) for part in parts]
                job.output_dims.extend(dim for _, dim in parts)
            for output, (part, _), dim in zip(outputs, parts, job.output_dims, strict=True):
                if dim is not None:
                    _cut(output, dim, span).copy_(part)
            del parts
        ctx.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        job, inputs = ctx.job, ctx.saved_tensors
        needs, parameters = ctx.needs_input_grad[1 : 1 + len(inputs)], job.tiling.parameters
        dims = [*job.input_dims, *[None] * len(parameters)]
        totals: list[Any] = [None] * len(dims)
        # The hooks must see the total, and only that.
        with without_gradient_hooks(parameters), job.tiling.state.restored():
            for number, span in enumerate(job.tiling.spans):
                tiles = [
                    _cut(tensor, dim, span).detach().requires_grad_(need)
                    for tensor, dim, need in zip(inputs, job.input_dims, needs, strict=True)
                ]
                for i, grad in _tile_gradients(job, number, tiles, grads):
                    if dims[i] is None:
                        totals[i] = (
                            grad.to(accum_dtype(grad.dtype), copy=True)
                            if totals[i] is None
                            else totals[i].add_(grad)
                        )
                        continue
                    if totals[i] is None:
                        totals[i] = torch.zeros_like(inputs[i])
                    _cut(totals[i], dims[i], span).copy_(grad)
        for i, tensor in enumerate((*inputs, *parameters)):
            totals[i] = None if totals[i] is None else totals[i].to(tensor.dtype)
        return None, *totals


def _tile_gradients(
    job: _Job, number: int, tiles: list[Tensor], grads: Sequence[Tensor | None]
) -> list[tuple[int, Tensor]]:
    """Each with its number among the inputs and then the parameters."""
    span = job.tiling.spans[number]
    with torch.enable_grad(), job.tiling.tile(number):
        parts = job.function(span, tiles)
    pairs = [
        (part, _cut(grad, dim, span))
        for (part, _), dim, grad in zip(parts, job.output_dims, grads, strict=True)
        if grad is not None and part.requires_grad and (dim is not None or not number)
    ]
    if not pairs:
        return []
    outputs, output_grads = zip(*pairs, strict=True)
    leaves = {i: leaf for i, leaf in enumerate((*tiles, *job.tiling.parameters)) if leaf.requires_grad}
    if not number:
        _require_no_other_leaves(outputs, leaves.values())
    found = torch.autograd.grad(outputs, list(leaves.values()), output_grads, allow_unused=True)
    return [(i, grad) for i, grad in zip(leaves, found, strict=True) if grad is not None]


def _without_leaves(function: TileFunction, span: Range, tiles: list[Tensor]) -> Sequence[Tokens]:
    """Raise if a tile uses a tensor that needs a gradient. Backward checks that, but none will run here."""
    with torch.enable_grad():
        parts = function(span, tiles)
    _require_no_other_leaves([tensor for tensor, _ in parts], [])
    return parts


def _require_no_other_leaves(outputs: Sequence[Tensor], leaves: Iterable[Tensor]) -> None:
    known, nodes = set(map(id, leaves)), [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in known:
            raise RuntimeError(
                f"A tensor of shape {list(leaf.shape)} would get no gradient, since it is used in tiles "
                "and is neither an input nor a parameter of the module. Make it one, or do without tiles."
            )
        nodes += (new := {following for following, _ in node.next_functions if following} - seen)
        seen |= new


def _cut(tensor: Tensor, dim: int | None, span: Range) -> Tensor:
    return tensor if dim is None else tensor.narrow(dim, span[0], span[1] - span[0])


def _for_all_tokens(part: Tensor, dim: int | None, length: int) -> Tensor:
    """In memory its tokens follow its samples, as the kernels like them."""
    if dim is None:
        return part.clone()
    place = min(dim, 1)
    shape = list(part.movedim(dim, place).shape)
    shape[place] = length
    return part.new_empty(shape).movedim(place, dim).detach()
