"""Run a whole layer in tiles, without its code.

A layer that is exact on a shard treats each token alone, but for a few *mixing* operations: attention, a
convolution, a scan. So a tile is only a smaller shard. A *stage* runs the layer on every tile as far as the
next such operation, which then runs once on all tiles' inputs. Later stages are handed its results.

    stage 0    norm, projections, RoPE ->
    attention                              q, k, v -> out
    stage 1    norm, projections, RoPE, [out], projection, norm, MLP ->
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ringattn.memory.tiles import Tokens, TokenTiling
from ringattn.plan.ranges import Range

Operation = Callable[..., Sequence[Tokens]]
Mix = Callable[[Operation, Sequence[Tokens]], Sequence[Tensor]]  # How a layer runs a mixing operation.
Layer = Callable[[Mix, Range, list[Tensor]], Sequence[Tokens]]


def mix_at_once(operation: Operation, inputs: Sequence[Tokens]) -> list[Tensor]:
    return [output.tensor for output in operation(*[each.tensor for each in inputs])]


class _Reached(BaseException):
    """It leaves the layer at a mixing operation. A model's `except Exception` must not catch it."""


class Stages:
    """One call of a layer. A second `run` is a checkpoint's recomputation, and returns None."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._count: int | None = None  # Of mixing operations, once the layer has run.

    def run(self, tiling: TokenTiling, inputs: list[Tokens]) -> list[Tokens] | None:
        sizes: tuple[int, ...] = (len(inputs),)  # Of the layer's own inputs, and of each operation's results.
        while True:
            reached: list[Operation] = []
            only_save = len(sizes) - 1 == self._count
            outputs = tiling.run_in_tiles(partial(_stage, self._layer, sizes, reached), inputs, only_save)
            if only_save:
                return None
            if not reached:
                self._count = len(sizes) - 1
                return outputs
            results = reached[0](*(tensor for tensor, _ in outputs))
            inputs, sizes = [*inputs, *results], (*sizes, len(results))
            del outputs


def _stage(
    layer: Layer, sizes: tuple[int, ...], reached: list[Operation], span: Range, tiles: list[Tensor]
) -> Sequence[Tokens]:
    given, results = iter(tiles), []
    for size in sizes:
        results.append([next(given) for _ in range(size)])

    def mix(operation: Operation, inputs: Sequence[Tokens]) -> Any:
        if not results:
            raise _Reached(operation, inputs)
        return results.pop(0)

    try:
        return layer(mix, span, results.pop(0))
    except _Reached as stop:
        reached[:] = stop.args[:1]
        return stop.args[1]
