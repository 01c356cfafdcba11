"""The suites. Each yields rows as it measures them, and its docstring heads its table."""

from collections.abc import Callable, Iterator

from scripts.benchmark.measure import Row

from . import dense, hosts, indexers, inference, masks, models, recurrent, transfers
from .options import Options

__all__ = ["SUITES", "Options"]

SUITES: dict[str, Callable[[Options], Iterator[Row]]] = {
    suite.__name__: suite
    for suite in (
        transfers.link,
        *(dense.dense, dense.graph, dense.variants, dense.hybrid, dense.flash, dense.traffic),
        *(dense.memory, dense.million, dense.lengths, dense.overhead, dense.step),
        *(masks.packs, masks.window, masks.sparse),
        *(models.shapes, models.sweep, models.kernels, recurrent.delta),
        *(indexers.indexed, indexers.indexer, hosts.megatron, hosts.torchtitan),
        *(inference.decode, inference.prefill, inference.float8, inference.fp8),
    )
}
