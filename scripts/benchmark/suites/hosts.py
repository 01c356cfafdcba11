"""Suites of the adapters. Each needs its host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from scripts.benchmark import hosts
from scripts.benchmark.cell import Cell, pack
from scripts.benchmark.contenders import Contender
from scripts.benchmark.measure import Row, measure

from .options import K, Options


def megatron(options: Options) -> Iterator[Row]:
    """Megatron-Core's core attention beside a direct call on the same shards."""
    return _dense_and_packed(options, hosts.megatron_contenders)


def torchtitan(options: Options) -> Iterator[Row]:
    """torchtitan's inner attention beside a direct call on the same shards, and beside its own."""
    return _dense_and_packed(options, hosts.torchtitan_contenders)


def _dense_and_packed(options: Options, contenders: Callable[[Cell], list[Contender]]) -> Iterator[Row]:
    effort = options.effort(ranks=(0, -1), forward=False, ideal=False)
    for cell in options.cells(64 * K):
        yield from measure(cell, contenders(cell), effort)
    for cell in options.cells(64 * K, workload="mixed"):
        for number in range(options.packs):
            unit = 2 * cell.world  # Megatron pads each document to a multiple.
            edges = pack(
                cell.seq_len // unit, max(cell.seq_len // 256 // unit, 1), cell.seq_len // 2 // unit, number
            )
            packed = replace(cell, cu_seqlens=tuple(edge * unit for edge in edges))
            yield from (row | {"pack": number} for row in measure(packed, contenders(packed), effort))
