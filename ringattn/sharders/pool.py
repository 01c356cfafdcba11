"""One step's documents from all ranks: where this rank's go, and the sharder of those that come to it."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from ringattn.comm import Group
from ringattn.comm.route import End, Route
from ringattn.comm.topology import WITHIN_NODE
from ringattn.plan.pool import Cost, place
from ringattn.plan.ranges import Range, coalesce, expand
from ringattn.sharders.batch_plan import digest
from ringattn.sharders.sharder import Sharder


class Pool:
    """Building it does not communicate. Its tokens are numbered through all documents, rank after rank.

    The *owner* of a document is the rank that loaded it. This rank's subgroup lays its documents end to end,
    and that is the sequence which `sharder` shards.

    Args:
        lengths: For each rank, those of its documents.
        least: A rank that gets fewer tokens has a document of so many filler tokens after them.
    """

    def __init__(
        self,
        group: Group,
        lengths: Sequence[Sequence[int]],
        cost: Cost,
        least: int = 1,
        link_speed: float | tuple[float, ...] | None = None,
    ) -> None:
        self.group = group
        sizes = np.fromiter(chain.from_iterable(lengths), np.int64)
        owners = np.arange(group.size).repeat([len(own) for own in lengths])
        firsts = sizes.cumsum() - sizes
        pieces, subgroups, self.times = place(sizes, group.nodes, cost)
        self._name = f"pooling (#{digest(np.stack(pieces).tobytes())})"
        self._owners, self._holders = owners[pieces.documents], pieces.ranks
        self._spans = firsts[pieces.documents, None] + np.stack([pieces.starts, pieces.stops], axis=1)
        self._first = int(sizes[owners < group.rank].sum())

        members = np.flatnonzero(subgroups == subgroups[group.rank]).tolist()
        rows = np.stack(pieces, axis=1)[subgroups[pieces.ranks] == subgroups[group.rank]].tolist()
        ranges: dict[int, list[Range]] = {member: [] for member in members}
        places: dict[int, int] = {}  # Where each document starts in the subgroup's sequence.
        self.boundaries = [0]
        for document, start, stop, rank in rows:
            if document not in places:
                places[document] = self.boundaries[-1]
                self.boundaries.append(self.boundaries[-1] + int(sizes[document]))
            ranges[rank].append((places[document] + start, places[document] + stop))
        self._documents = [(int(firsts[d]), int(firsts[d] + sizes[d])) for d in places]
        self.real_tokens = sum(stop - start for start, stop in ranges[group.rank])  # On this rank.
        for own in ranges.values():
            if sum(stop - start for start, stop in own) < least:
                own.append((self.boundaries[-1], self.boundaries[-1] + least))
                self.boundaries.append(self.boundaries[-1] + least)

        nodes = group.nodes
        is_in_a_node = len({nodes[member] for member in members}) == 1
        self.subgroup = group.part(members)
        self.sharder = Sharder.from_ranges(
            self.subgroup,  # type: ignore[arg-type]
            [coalesce(own) for own in ranges.values()],
            cu_seqlens=self.boundaries,
            link_speed=link_speed or (WITHIN_NODE if is_in_a_node else group.link_speeds),
        )

    def tokens(self) -> np.ndarray:
        """The number of each token of the subgroup's sequence, up to any filler."""
        return expand(self._documents)

    def route(self, places: np.ndarray, rows: int, device: torch.device) -> Route:
        """To this rank's shard, from a tensor of so many rows that has its own tokens in these places."""
        size, rank = self.group.size, self.group.rank

        def end(rows: int, spans: np.ndarray, peers: np.ndarray) -> End:
            counts = np.bincount(peers, spans[:, 1] - spans[:, 0], size).astype(np.int64).tolist()
            return End(rows, expand(spans[peers.argsort(kind="stable")]), counts)

        is_owned, is_held = self._owners == rank, self._holders == rank
        source = end(rows, self._spans[is_owned] - self._first, self._holders[is_owned])
        sizes = np.diff(self._spans[is_held])
        held = sizes.cumsum()[:, None] - np.concatenate([sizes, 0 * sizes], axis=1)
        target = end(self.sharder.local_len, held, self._owners[is_held])
        return Route.from_ends(
            self.group, self._name, source._replace(places=places[source.places]), target, device
        )
