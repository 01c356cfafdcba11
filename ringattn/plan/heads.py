"""Head chunks: the heads are computed a few at a time, so that some travel while others are computed."""

from functools import lru_cache
from typing import NamedTuple

from ringattn.plan.ranges import Range, chunks


class HeadChunk(NamedTuple):
    """Query heads that divide evenly over their key heads, so that one kernel call takes them."""

    queries: Range
    keys: Range
    first: bool = True  # Whether this chunk is the first, and the last, to use these key heads.
    last: bool = True


NO_HEADS = HeadChunk((0, 0), (0, 0))


@lru_cache(maxsize=1024)
def head_chunks(queries: Range, per_key: int, count: int, share_keys: bool) -> list[HeadChunk]:
    """Cut a range of query heads into about `count` chunks.

    The range may begin or end inside a key head's queries, which then form a chunk of their own.
    With `share_keys`, several chunks may use one key head.
    """
    start, stop = queries
    whole_start = min(-(-start // per_key) * per_key, stop)
    whole_stop = max(stop // per_key * per_key, whole_start)
    result = []
    for low, high in ((start, whole_start), (whole_start, whole_stop), (whole_stop, stop)):
        if low == high:
            continue
        first_key, last_key = low // per_key, -(-high // per_key)
        wanted = max(1, count * (high - low) // (stop - start))
        key_chunks = chunks(first_key, last_key, min(wanted, last_key - first_key))
        for keys in key_chunks:
            heads = max(low, keys[0] * per_key), min(high, keys[1] * per_key)
            parts = min(wanted // len(key_chunks), heads[1] - heads[0]) if share_keys else 1
            result += [
                HeadChunk(part, keys, i == 0, i == parts - 1) for i, part in enumerate(chunks(*heads, parts))
            ]
    return result


@lru_cache(maxsize=256)
def ulysses_chunks(
    heads: int, key_heads: int, ranks: int, count: int, share_keys: bool
) -> list[list[HeadChunk]]:
    """Every rank's first chunk, then every rank's second, and so on. Some ranks may run out of heads."""
    by_rank = [head_chunks(own, heads // key_heads, count, share_keys) for own in chunks(0, heads, ranks)]
    return [[own[i] if i < len(own) else NO_HEADS for own in by_rank] for i in range(max(map(len, by_rank)))]
