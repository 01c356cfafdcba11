"""The calls that a rank has made on a group since its ranks last compared, and how such lists differ."""

import hashlib
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from ringattn._torch.private import backward_id

UNKNOWN = -1  # In place of a call's number, or of a digest.
LIMIT = 1 << 56  # Digests lie below it.
_REMEMBERED = 4096  # Calls. They only serve to explain an error: the digest covers all.

ADVICE = (
    "Every rank must make the same calls, and run their backwards, in the same order. "
    "Build the sharder with check_every_call=True to raise at the call itself."
)


class Entry(NamedTuple):
    signature: str
    layer: int  # Or UNKNOWN.
    thread: str  # Empty for the thread that made the last comparison.
    distance: int  # 0 for a forward. For a backward, how many calls earlier its forward was, or UNKNOWN.


def signature(fields: Mapping[str, object]) -> str:
    """What the ranks must agree on in a call, as text. Signatures can be joined with +."""
    return "".join(f"{name}\t{value}\n" for name, value in fields.items())


@lru_cache(maxsize=256)
def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


class History:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Held during a call, so that two threads' transfers never interleave.
        self.comparisons = 0
        self.chain = 0  # A digest of all the calls in order, or UNKNOWN.
        self.last_forward = UNKNOWN  # Its number, for its backward to give to `record`.
        self.parted: str | None = None  # The error that every call raises until the next comparison.
        self.transfer_failed = False  # If so, the other ranks can be told nothing.
        self.alarms: dict[Any, Any] = {}  # For each device, what remembers that a stamp differed.
        self.has_unread_stamps = False
        self._count = self._compared_at = self._reliable_from = 0
        self._calls: deque[Entry] = deque(maxlen=_REMEMBERED)
        self._thread = 0
        # A CUDA graph's replay runs no Python, and one rank may replay what another runs. So a capture
        # makes the chain unknown until the next comparison, and from then on all ranks leave such calls out.
        self.captured: set[str] = set()

    def record(
        self, signature: str, capturing: bool, forward: int | None = None, layer: int = UNKNOWN
    ) -> tuple[int, int, int]:
        """Note a forward, or the backward of the call numbered `forward`, before it sends anything.

        Returns digests of the call and of all calls so far, and for a backward its forward's distance.
        """
        own = hash((digest(signature), forward is None)) % LIMIT
        if capturing and signature not in self.captured:
            self.captured.add(signature)
            self.chain = UNKNOWN
        if self.chain == UNKNOWN or signature in self.captured:
            self.last_forward = UNKNOWN
            return own, UNKNOWN, UNKNOWN
        self._count += 1
        in_backward, thread = backward_id() >= 0, ""
        if forward is None:
            # After a recomputation, a compiled backward refers to it, and an eager one to the original.
            self.last_forward, distance = UNKNOWN if in_backward else self._count, 0
        else:
            distance = self._count - forward if forward > self._reliable_from else UNKNOWN
        if not in_backward and threading.get_ident() != self._thread:
            thread = threading.current_thread().name
        self._calls.append(Entry(signature, layer, thread, distance))
        self.chain = hash((self.chain, own, layer, digest(thread) if thread else 0)) % LIMIT
        return own, self.chain, distance

    def record_failure(self) -> None:
        """Without it, a rank that catches an error and goes on would seem to be at the others' call."""
        self.record(signature({"the call": "one that raised"}), capturing=False)

    def alarm_has_rung(self) -> bool:
        """Whether a stamp has differed. It waits for the GPU, if any has arrived there since it last did."""
        if not self.has_unread_stamps:
            return False
        has_rung = any(alarm.has_rung() for alarm in self.alarms.values())
        self.has_unread_stamps = has_rung or bool(self.captured)
        return has_rung

    def report(self) -> dict[str, Any]:
        """For `differences`."""
        signatures: dict[str, int] = {}
        calls = [(signatures.setdefault(call.signature, len(signatures)), *call[1:]) for call in self._calls]
        count = self._count - self._compared_at
        return {"chain": self.chain, "count": count, "signatures": list(signatures), "calls": calls}

    def restart(self, in_step: bool) -> None:
        """After the ranks have compared."""
        if not in_step:
            self._reliable_from = self._count
            for alarm in self.alarms.values():
                alarm.reset()
        self._calls.clear()
        self.chain, self._compared_at, self._thread = 0, self._count, threading.get_ident()


def differences(reports: list[dict[str, Any]]) -> list[str]:
    """Lines that describe the first call in which the ranks differ, if there is one."""
    chains = {report["chain"] for report in reports}
    if UNKNOWN in chains:
        return []
    made = "; ".join(f"{count} on {ranks}" for count, ranks in by_value(str(r["count"]) for r in reports))
    forgotten = max(report["count"] - len(report["calls"]) for report in reports)
    by_call = zip_longest(*(_described(own, forgotten) for own in reports), fillvalue={"the call": "none"})
    for number, calls in enumerate(by_call, forgotten + 1):
        if len({call["the call"] for call in calls}) > 1:  # Their other fields are then beside the point.
            calls = tuple({"the call": call["the call"]} for call in calls)
        if lines := disagreements(calls):
            return [f"The ranks parted ways at call {number} since they last compared ({made}).", *lines]
    return [f"The ranks parted ways in their first {forgotten} calls ({made})."] if len(chains) > 1 else []


def _described(report: dict[str, Any], first: int) -> Iterator[dict[str, str]]:
    for index, layer, thread, distance in report["calls"][first - report["count"] + len(report["calls"]) :]:
        lines = report["signatures"][index].splitlines()
        fields = {"the call": "several"} | dict(line.partition("\t")[::2] for line in lines)
        fields["layer_idx"] = str(None if layer == UNKNOWN else layer)
        fields["the thread"] = thread or "the one that made the first call"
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
