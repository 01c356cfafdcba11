"""The calls that a rank has made since its group last compared, to notice ranks that have parted ways.

Every comparison of the ranks (`agree`) includes it. So that a long run of calls without one is checked
too, a rank also posts each block of calls to torch's key-value store, and reads the other ranks' blocks
one block later. That involves no GPU and no collective, and waits only for a rank that is a block behind.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from ringattn._torch.private import backward_id, default_store

BLOCK = 128
UNKNOWN = -1  # In place of a call's number.


class Entry(NamedTuple):
    signature: str
    distance: int  # 0 for a forward. For a backward, how many calls earlier its forward was, or UNKNOWN.


def signature(fields: Mapping[str, object]) -> str:
    """What the ranks must agree on in a call, as text. Signatures can be joined with +."""
    return "".join(f"{name}\t{value}\n" for name, value in fields.items())


class History:
    def __init__(self, has_store: bool) -> None:
        self.last_forward = UNKNOWN  # Its number, for its backward to give to `record`.
        self._has_store = has_store
        self._count = self._reliable_from = self._blocks = 0
        self._calls: list[Entry] = []
        self._posted: list[Entry] = []  # The previous block, which has not been compared yet.
        self._keys: list[str] = []  # This rank's, in the store.
        self._prefix, self._rank, self._size = "", 0, 1
        # A CUDA graph's replay runs no Python, and one rank may replay what another runs. So a capture
        # pauses the history until the next comparison, and from then on all ranks leave such calls out.
        self._paused = True
        self._captured: set[str] = set()
        self._newly_captured: set[str] = set()

    def record(self, signature: str, capturing: bool, forward: int | None = None) -> None:
        """Note a forward, or the backward of the call numbered `forward`, before it sends anything."""
        if capturing and signature not in self._captured:
            self._newly_captured.add(signature)
            if not self._paused and self._has_store:
                self._post(None)
            self._paused = True
        if self._paused or signature in self._captured:
            self.last_forward = UNKNOWN
            return
        self._count += 1
        if forward is None:
            # After a recomputation, a compiled backward refers to it, and an eager one to the original.
            self.last_forward, distance = self._count if backward_id() < 0 else UNKNOWN, 0
        else:
            distance = self._count - forward if forward > self._reliable_from else UNKNOWN
        self._calls.append(Entry(signature, distance))
        if len(self._calls) == BLOCK:
            self._end_block()

    def report(self) -> dict[str, Any]:
        calls = None if self._paused else _compact(self._posted + self._calls)
        return {"calls": calls, "captured": sorted(self._newly_captured)}

    def restart(self, reports: list[dict[str, Any]], token: int, rank: int, size: int) -> list[str]:
        """After a comparison, which gave all ranks one new `token`. Returns how their reports differ."""
        lines = _differences([report["calls"] for report in reports])
        if lines or any(report["calls"] is None for report in reports):
            self._reliable_from = self._count
        self._captured.update(*(report["captured"] for report in reports))
        self._newly_captured.clear()
        self._delete_keys(len(self._keys))
        self._calls, self._posted, self._blocks, self._paused = [], [], 0, False
        self._prefix, self._rank, self._size = f"ringattn/{token:x}", rank, size
        return lines

    def _end_block(self) -> None:
        block, self._calls = self._calls, []
        if not self._has_store:
            digest = hashlib.blake2b(repr([e.signature for e in self._posted + block]).encode()).hexdigest()
            self._posted = [Entry(signature({"a digest of earlier calls": digest[:16]}), 0)]
            return
        if self._posted:
            keys = [f"{self._prefix}/{self._blocks}/{rank}" for rank in range(self._size)]
            texts = default_store().multi_get(keys)
            self._delete_keys(len(self._keys) - 1)  # A rank posts a block after reading the one before.
            if any(text != texts[0] for text in texts):
                blocks = [json.loads(text) for text in texts]
                self._paused = None in blocks
                if lines := _differences(blocks):
                    self._posted, self._reliable_from = [], self._count
                    raise ValueError("\n".join(lines))
        self._posted = block
        self._post(_compact(block))

    def _post(self, block: object) -> None:
        self._blocks += 1
        self._keys.append(f"{self._prefix}/{self._blocks}/{self._rank}")
        default_store().set(self._keys[-1], json.dumps(block))

    def _delete_keys(self, count: int) -> None:
        for _ in range(count):
            default_store().delete_key(self._keys.pop(0))


def _compact(calls: list[Entry]) -> dict[str, list[Any]]:
    signatures: dict[str, int] = {}
    indices = [signatures.setdefault(call.signature, len(signatures)) for call in calls]
    return {"signatures": list(signatures), "indices": indices, "distances": [c.distance for c in calls]}


def _differences(blocks: list[Any]) -> list[str]:
    """Lines that describe the first call in which the ranks differ, if there is one."""
    if None in blocks or all(block == blocks[0] for block in blocks):
        return []
    for number, calls in enumerate(zip_longest(*map(_described, blocks), fillvalue={"the call": "none"}), 1):
        if len({call["the call"] for call in calls}) > 1:  # Their other fields are then beside the point.
            calls = tuple({"the call": call["the call"]} for call in calls)
        if lines := disagreements(calls):
            counts = [str(len(block["indices"])) for block in blocks]
            made = "; ".join(f"{count} on {ranks}" for count, ranks in by_value(counts))
            return [
                f"The ranks parted ways at call {number} of those not yet compared ({made}), so results "
                "since then may be wrong.",
                *lines,
                "Every rank must make the same calls, and run their backwards, in the same order. "
                "Build the sharder with check_every_call=True to raise at the call itself.",
            ]
    return []


def _described(block: dict[str, list[Any]]) -> Iterator[dict[str, str]]:
    for index, distance in zip(block["indices"], block["distances"], strict=True):
        lines = block["signatures"][index].splitlines()
        fields = {"the call": "several"} | dict(line.partition("\t")[::2] for line in lines)
        if distance:
            fields["the call"] += "'s backward"
        if distance > 0:
            fields["which forward this backward is of"] = f"the one {distance} call(s) earlier"
        yield fields


def disagreements(fields_by_rank: Iterable[Mapping[str, str]]) -> list[str]:
    """A sentence for each field that differs between the ranks that have it."""
    lines, by_rank = [], list(fields_by_rank)
    for name in dict.fromkeys(name for fields in by_rank for name in fields):
        values = [(value, ranks) for value, ranks in by_value(f.get(name) for f in by_rank) if value]
        if len(values) > 1:
            seen = "; ".join(f"{value} on {ranks}" for value, ranks in values)
            lines.append(f"The ranks disagree on {name}: {seen}.")
    return lines


def by_value(values: Iterable[str | None]) -> list[tuple[str | None, str]]:
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(str(rank))
    return [(value, f"rank{'s' * (len(r) > 1)} {', '.join(r)}") for value, r in ranks.items()]
