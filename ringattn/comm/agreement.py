"""Make every rank raise when one has bad arguments, or when theirs differ."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable

import torch

from ringattn.comm.group import Group


def agree(
    group: Group, fields: dict[str, str], error: Exception | None = None, device: torch.device | None = None
) -> None:
    """Compare `fields` between the ranks. When all is well this is one message of 16 bytes.

    `device` is that of the call's tensors, which need not be the current one.
    """
    if group.size == 1:
        if error:
            raise error
        return
    device = group.control_device(device)
    problem = error and [isinstance(error, TypeError), str(error)]
    report = json.dumps([fields, problem]).encode()
    digest = int.from_bytes(hashlib.blake2b(report, digest_size=7).digest())
    digests, sizes = group.all_gather(torch.tensor([digest, len(report)], device=device)).T.tolist()
    if len(set(digests)) == 1:
        if error:
            raise error
        return

    text = torch.tensor(list(report), dtype=torch.uint8, device=device)
    reports = [json.loads(bytes(part.tolist())) for part in group.concatenate(text, sizes).split(sizes)]
    problems = [problem for _, problem in reports]
    lines = [f"On {ranks}: {text}" for text, ranks in _by_value(p and p[1] for p in problems) if text]
    for name in dict.fromkeys(name for fields, _ in reports for name in fields):
        values = [(v, ranks) for v, ranks in _by_value(fields.get(name) for fields, _ in reports) if v]
        if len(values) > 1:
            seen = "; ".join(f"{value} on {ranks}" for value, ranks in values)
            lines.append(f"The ranks disagree on {name}: {seen}. Pass the same on every rank.")
    kind = TypeError if any(p and p[0] for p in problems) else ValueError
    raise kind("\n".join(lines)) from error


def _by_value(values: Iterable[str | None]) -> list[tuple[str | None, str]]:
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(str(rank))
    return [(value, f"rank{'s' * (len(r) > 1)} {', '.join(r)}") for value, r in ranks.items()]
