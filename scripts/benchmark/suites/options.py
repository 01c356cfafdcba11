"""What all suites share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from scripts.benchmark.cell import Cell
from scripts.benchmark.contenders import Contender, ours
from scripts.benchmark.link import Link
from scripts.benchmark.measure import Effort
from scripts.benchmark.ranks import REAL_WORLD

K = 1024
LAYERS = 32  # that share one plan
SPEEDS = (300.0, 40.0)  # GB/s: NVLink, and one InfiniBand card


@dataclass(frozen=True)
class Options:
    """What the user asked for in place of a suite's own choices."""

    lengths: Sequence[int] | None = None
    links: Sequence[float] | None = None
    priority: str = Link.priority
    worlds: Sequence[int] | None = None
    strategies: Sequence[str] | None = None
    workloads: Sequence[str] | None = None
    kernel: str | None = None
    layout: str = "bshd"
    head_dim: int | None = None
    shrink: int = 1  # divides every length
    packs: int = 8
    steps: int = 50
    draws: int = 40
    effort_changes: dict[str, Any] = field(default_factory=dict)

    def effort(self, **defaults: Any) -> Effort:
        return Effort(**defaults | self.effort_changes)

    def ours(self, *strategies: str) -> list[Contender]:
        return [ours(strategy, layout=self.layout) for strategy in self.strategies or strategies]

    def cells(
        self, *lengths: int, links: Sequence[float] = SPEEDS, worlds: Sequence[int] = (8,), **fields: Any
    ) -> list[Cell]:
        if self.workloads is not None and fields.get("workload", Cell.workload) not in self.workloads:
            return []
        links, worlds = self.links or links, self.worlds or worlds
        if REAL_WORLD is not None:  # there is one link, whose speed ringattn is told, and one size
            links, worlds = links[:1], [REAL_WORLD]
        if self.kernel is not None:
            fields["kernel"] = self.kernel
        if self.head_dim is not None:
            fields |= {"head_dim": self.head_dim, "value_dim": None}
        return [
            Cell(length // self.shrink, link, world, **fields)
            for length in self.lengths or lengths
            for world in worlds
            for link in (Link(speed, priority=self.priority) for speed in links)
        ]
