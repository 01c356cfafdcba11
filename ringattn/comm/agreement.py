"""Make every rank raise when one has an error, or when their arguments or their earlier calls differ."""

import hashlib
import json
import secrets

import torch

from ringattn._torch.private import outside_transforms, unseen_by_modes
from ringattn.comm.group import Group
from ringattn.comm.history import by_value, disagreements


def agree(
    group: Group, fields: dict[str, str], error: Exception | None = None, device: torch.device | None = None
) -> None:
    """Compare `fields`, and the group's history, between the ranks. When all is well this sends 24 bytes.

    `device` is that of the call's tensors, which need not be the current one.
    """
    if group.size == 1:
        if error:
            raise error
        return
    group.meet(device)
    device = group.control_device(device)
    problem = error and {"is_type_error": isinstance(error, TypeError), "text": _text(error)}
    own = {"fields": fields, "problem": problem, "history": group.history.report()}
    report = json.dumps(own).encode()
    digest = int.from_bytes(hashlib.blake2b(report, digest_size=7).digest())
    with outside_transforms(), unseen_by_modes():
        message = torch.tensor([digest, len(report), secrets.randbits(63)], device=device)
        digests, sizes, tokens = group.all_gather(message).T.tolist()
        reports: list[dict] = [own]
        if len(set(digests)) > 1:
            text = torch.tensor(list(report), dtype=torch.uint8, device=device)
            parts = group.concatenate(text, sizes).split(sizes)
            reports = [json.loads(bytes(part.tolist())) for part in parts]
    earlier = group.history.restart([r["history"] for r in reports], tokens[0], group.rank, group.size)
    lines = [f"{line} Pass the same on every rank." for line in disagreements(r["fields"] for r in reports)]
    problems = [r["problem"] for r in reports]
    if not (earlier or lines) and all(other == problem for other in problems):
        if error:
            raise error
        return
    errors = [f"On {ranks}: {text}" for text, ranks in by_value(p and p["text"] for p in problems) if text]
    kind = TypeError if any(p and p["is_type_error"] for p in problems) else ValueError
    raise kind("\n".join(errors + lines + earlier)) from error


def _text(error: Exception) -> str:
    is_ours = isinstance(error, TypeError | ValueError) and str(error)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
