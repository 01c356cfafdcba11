"""Which heads each Ulysses rank computes, round by round."""

from typing import NamedTuple

from ringattn.plan.ranges import Range, chunks


class HeadGroup(NamedTuple):
    """Query heads that divide evenly over their key heads, so that one kernel call takes them."""

    queries: Range
    keys: Range
    first: bool = True  # Whether this group is the first, and the last, to use these key heads.
    last: bool = True


NO_HEADS = HeadGroup((0, 0), (0, 0))


def head_groups(queries: Range, per_key: int, count: int, *, share_keys: bool) -> list[HeadGroup]:
    """Cut a range of query heads into about `count` groups.

    The range may begin or end inside a key head's queries, which then form a group of their own.
    With `share_keys`, several groups may use one key head.
    """
    start, stop = queries
    whole_start = min(-(-start // per_key) * per_key, stop)
    whole_stop = max(stop // per_key * per_key, whole_start)
    groups = []
    for low, high in ((start, whole_start), (whole_start, whole_stop), (whole_stop, stop)):
        if low == high:
            continue
        first_key, last_key = low // per_key, -(-high // per_key)
        wanted = max(1, count * (high - low) // (stop - start))
        key_chunks = chunks(first_key, last_key, min(wanted, last_key - first_key))
        for keys in key_chunks:
            heads = max(low, keys[0] * per_key), min(high, keys[1] * per_key)
            parts = min(wanted // len(key_chunks), heads[1] - heads[0]) if share_keys else 1
            groups += [
                HeadGroup(part, keys, i == 0, i == parts - 1) for i, part in enumerate(chunks(*heads, parts))
            ]
    return groups


def ulysses_rounds(
    heads: int, key_heads: int, ranks: int, count: int, *, share_keys: bool
) -> list[list[HeadGroup]]:
    """For each round, every rank's group. Ranks that have run out of heads get none."""
    groups = [
        head_groups(own, heads // key_heads, count, share_keys=share_keys) for own in chunks(0, heads, ranks)
    ]
    return [[own[i] if i < len(own) else NO_HEADS for own in groups] for i in range(max(map(len, groups)))]
