"""The integers that are planned. Each limit is checked before the work that it bounds."""

import operator
from typing import Any

LIMITS = {
    "ranks": 1 << 14,
    "tokens in a sequence": 1 << 40,
    "documents in all samples": 1 << 20,
    "token ranges on all ranks": 1 << 22,
    "blocks in a mask": 1 << 20,
}


def integer(value: Any, name: str) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer; got {value!r}.")


def check_limit(what: str, count: int, hint: str) -> None:
    if count > LIMITS[what]:
        raise ValueError(f"There are {count:,} {what}; ringattn takes at most {LIMITS[what]:,}. {hint}")


def check_ranks(ranks: int) -> None:
    check_limit("ranks", ranks, "Count only those that share one sequence.")
