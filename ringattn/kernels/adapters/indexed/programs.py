"""Device code. A tensor arrives as a tuple of its pointer and its strides."""

import triton
import triton.language as tl

from ringattn.kernels.adapters.triton.options import INDEX, INF, LOG2E, MASK_ROW, tanh
from ringattn.plan import tokens

SAMPLE = tl.constexpr(tokens.SAMPLE)


@triton.jit
def _at(tensor, sample, head, token):
    return tensor[0] + sample * tensor[1] + head * tensor[2] + token * tensor[3]


@triton.jit
def _load(vectors, inside, start, stop, WIDTH: tl.constexpr):
    """A tile of the columns from `start` on, for each of a list of pointers. It is zero from `stop` on."""
    columns = start + tl.arange(0, WIDTH)[None, :]
    return tl.load(vectors[:, None] + columns, inside[:, None] & (columns < stop), other=0.0)


@triton.jit
def _store(vectors, inside, start, stop, tile):
    columns = start + tl.arange(0, tile.shape[1])[None, :]
    tl.store(vectors[:, None] + columns, tile, inside[:, None] & (columns < stop))


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _place(key_heads, queries, GROUP: tl.constexpr, BLOCK_H: tl.constexpr, slices):
    """A program's sample, key head and query; its query heads, and which of those exist; and its slice.

    All queries run on one slice of the columns before the next, so that it stays in the L2 cache.
    """
    program, parts = tl.program_id(0).to(tl.int64), (GROUP + BLOCK_H - 1) // BLOCK_H
    within = program % parts * BLOCK_H + tl.arange(0, BLOCK_H)
    query, program = program // parts % queries, program // parts // queries
    own_slice, program = (program % slices).to(tl.int32), program // slices
    sample, key_head = program // key_heads, program % key_heads
    return sample, key_head, query, key_head * GROUP + within, within < GROUP, own_slice


@triton.jit
def _chosen(rows, start, count, BLOCK_N: tl.constexpr):
    """A tile of a query's rows of the keys, and which of those exist."""
    entries = start + tl.arange(0, BLOCK_N)
    return tl.load(rows + entries, entries < count, other=0).to(tl.int64), entries < count


@triton.jit(do_not_specialize=["heads", "queries", "n", "length", "blocks"])
def select(
    indices, rows, counts, tokens, bounds, row_of, valid_queries, valid_keys,
    heads, queries, n, length, blocks, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    batch, head, query = program // queries // heads, program // queries % heads, program % queries
    token = tokens[0] + query * tokens[1]
    sample = tl.load(token + SAMPLE).to(tl.int64)  # Either this or `batch` is 0.
    given = _at(indices, batch + sample, head, tl.load(token + MASK_ROW).to(tl.int64))
    if valid_queries is not None:
        n *= tl.load(valid_queries[0] + (batch + sample) * valid_queries[1] + tl.load(token + INDEX)).to(
            tl.int32
        )
    count = 0
    for start in range(0, n, BLOCK):
        entries = start + tl.arange(0, BLOCK)
        index = tl.load(given + entries, entries < n, other=-1)
        exists = (index >= 0) & (index < length)
        if valid_keys is not None:
            exists &= tl.load(valid_keys[0] + (batch + sample) * valid_keys[1] + index, exists, other=0) != 0
        row = tl.load(row_of[0] + sample * row_of[1] + index, exists, other=-1)
        is_seen = tl.zeros([BLOCK], tl.int32)
        for block in range(blocks):
            bound = bounds[0] + query * bounds[1] + 2 * block
            is_seen |= ((tl.load(bound) <= row) & (row < tl.load(bound + 1))).to(tl.int32)
        tl.store(_at(rows, batch, head, query) + count + tl.cumsum(is_seen, 0) - 1, row, is_seen != 0)
        count += tl.sum(is_seen)
    tl.store(_at(counts, batch, head, query), count)


@triton.jit(do_not_specialize=["key_heads", "queries"])
def forward(
    q, k, v, rows, counts, out, lse, scale, softcap,
    D: tl.constexpr, DV: tl.constexpr, FIRST: tl.constexpr, W_FIRST: tl.constexpr, W_REST: tl.constexpr,
    WV: tl.constexpr, LATENT: tl.constexpr, CAPPED: tl.constexpr,
    key_heads, queries, GROUP: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A key is read in two parts, so that 576 or 192 numbers need no tile of 1,024 or 256."""
    sample, key_head, query, heads, inside, _ = _place(key_heads, queries, GROUP, BLOCK_H, 1)
    q_first = _load(_at(q, sample, heads, query), inside, 0, FIRST, W_FIRST)
    q_rest = _load(_at(q, sample, heads, query), inside, FIRST, D, W_REST)
    count = tl.load(_at(counts, sample, key_head, query))
    row_max, row_sum = tl.full([BLOCK_H], -INF, tl.float32), tl.zeros([BLOCK_H], tl.float32)
    total = tl.zeros([BLOCK_H, WV], tl.float32)
    for start in range(0, count, BLOCK_N):
        row, held = _chosen(_at(rows, sample, key_head, query), start, count, BLOCK_N)
        keys, values = _at(k, sample, key_head, row), _load(_at(v, sample, key_head, row), held, 0, DV, WV)
        score = _dot(q_first, tl.trans(values if LATENT else _load(keys, held, 0, FIRST, W_FIRST)))
        if D > FIRST:
            k_rest = _load(keys, held, FIRST - LATENT * DV, D - LATENT * DV, W_REST)
            score = _dot(q_rest, tl.trans(k_rest), score)
        score = softcap * tanh(score * scale / softcap, False) if CAPPED else score * scale
        score = tl.where(held[None, :], score * LOG2E, -INF)
        new_max = tl.maximum(row_max, tl.max(score, 1))
        p, decay = tl.exp2(score - new_max[:, None]), tl.exp2(row_max - new_max)
        total = _dot(p, values, total * decay[:, None])
        row_sum, row_max = row_sum * decay + tl.sum(p, 1), new_max
    total *= tl.where(count > 0, 1 / row_sum, 0.0)[:, None]
    _store(_at(out, sample, heads, query), inside, 0, DV, total)
    tl.store(_at(lse, sample, heads, query), (row_max + tl.log2(row_sum)) / LOG2E, inside)


@triton.jit(do_not_specialize=["key_heads", "queries"])
def pairs(
    q, k, v, rows, counts, grad_out, out, lse, lse_grad, probabilities, score_grads, scale, softcap,
    D: tl.constexpr, DV: tl.constexpr, LATENT: tl.constexpr, CAPPED: tl.constexpr,
    key_heads, queries, GROUP: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Each pair's probability and score gradient. It computes S transposed, with the keys as rows."""
    sample, key_head, query, heads, inside, _ = _place(key_heads, queries, GROUP, BLOCK_H, 1)
    own_q, own_grad = _at(q, sample, heads, query), _at(grad_out, sample, heads, query)
    delta = tl.zeros([BLOCK_H], tl.float32)
    for column in range(0, DV, BLOCK_D):
        own_out = _load(_at(out, sample, heads, query), inside, column, DV, BLOCK_D).to(tl.float32)
        delta += tl.sum(own_out * _load(own_grad, inside, column, DV, BLOCK_D), 1)
    if lse_grad is not None:
        delta -= tl.load(_at(lse_grad, sample, heads, query), inside, other=0.0)
    own_lse = tl.load(_at(lse, sample, heads, query), inside, other=0.0)
    count = tl.load(_at(counts, sample, key_head, query))
    for start in range(0, count, BLOCK_N):
        row, held = _chosen(_at(rows, sample, key_head, query), start, count, BLOCK_N)
        score, dp = tl.zeros([BLOCK_N, BLOCK_H], tl.float32), tl.zeros([BLOCK_N, BLOCK_H], tl.float32)
        for column in range(0, DV, BLOCK_D):
            values = _load(_at(v, sample, key_head, row), held, column, DV, BLOCK_D)
            dp = _dot(values, tl.trans(_load(own_grad, inside, column, DV, BLOCK_D)), dp)
            if LATENT:
                score = _dot(values, tl.trans(_load(own_q, inside, column, DV, BLOCK_D)), score)
        for column in range(0, D - LATENT * DV, BLOCK_D):
            keys = _load(_at(k, sample, key_head, row), held, column, D - LATENT * DV, BLOCK_D)
            score = _dot(keys, tl.trans(_load(own_q, inside, column + LATENT * DV, D, BLOCK_D)), score)
        score, slope = tl.trans(score) * scale, scale
        if CAPPED:
            bent = tanh(score / softcap, False)
            score, slope = softcap * bent, scale * (1 - bent * bent)
        p = tl.where(held[None, :], tl.exp2((score - own_lse[:, None]) * LOG2E), 0.0)
        ds = p * (tl.trans(dp) - delta[:, None]) * slope
        _store(_at(probabilities, sample, heads, query) + start, inside, 0, BLOCK_N, p)
        _store(_at(score_grads, sample, heads, query) + start, inside, 0, BLOCK_N, ds)


@triton.jit(do_not_specialize=["key_heads", "queries"])
def dq(
    grad_q, rows, counts, score_grads, k, SIZE: tl.constexpr,
    key_heads, queries, GROUP: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    SLICES: tl.constexpr = (SIZE + BLOCK_D - 1) // BLOCK_D
    sample, key_head, query, heads, inside, own_slice = _place(key_heads, queries, GROUP, BLOCK_H, SLICES)
    count, column = tl.load(_at(counts, sample, key_head, query)), own_slice * BLOCK_D
    total = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    for start in range(0, count, BLOCK_N):
        row, held = _chosen(_at(rows, sample, key_head, query), start, count, BLOCK_N)
        ds = _load(_at(score_grads, sample, heads, query) + start, inside, 0, BLOCK_N, BLOCK_N)
        total = _dot(ds, _load(_at(k, sample, key_head, row), held, column, SIZE, BLOCK_D), total)
    _store(_at(grad_q, sample, heads, query), inside, column, SIZE, total)


@triton.jit(do_not_specialize=["key_heads", "queries", "n", "parts"])
def add(
    total, rows, counts, skipped, weights, vectors, more_weights, more_vectors, n, parts,
    SIZE: tl.constexpr, ATOMIC: tl.constexpr,
    key_heads, queries, GROUP: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program takes one of `parts` of a query's entries, but for the `skipped` first ones.

    Without `ATOMIC`, `total` has a row for each pair, and a program must have all the group's heads.
    """
    slices = (SIZE + BLOCK_D - 1) // BLOCK_D * parts
    sample, key_head, query, heads, inside, own_slice = _place(key_heads, queries, GROUP, BLOCK_H, slices)
    count, column = tl.load(_at(counts, sample, key_head, query)), own_slice // parts * BLOCK_D
    own = _load(_at(vectors, sample, heads, query), inside, column, SIZE, BLOCK_D)
    if more_vectors is not None:
        more = _load(_at(more_vectors, sample, heads, query), inside, column, SIZE, BLOCK_D)
    columns = column + tl.arange(0, BLOCK_D)[None, :]
    first = 0 if skipped is None else tl.load(_at(skipped, sample, key_head, query))
    span = tl.cdiv(n, parts * BLOCK_N) * BLOCK_N
    begin = own_slice % parts * span
    stop = tl.where(first < count, tl.minimum(count, begin + span), 0)
    for start in range(tl.maximum(first // BLOCK_N * BLOCK_N, begin), stop, BLOCK_N):
        row, held = _chosen(_at(rows, sample, key_head, query), start, count, BLOCK_N)
        held &= start + tl.arange(0, BLOCK_N) >= first
        tile = _load(_at(weights, sample, heads, query) + start, inside, 0, BLOCK_N, BLOCK_N)
        part = _dot(tl.trans(tile), own)
        if more_vectors is not None:
            tile = _load(_at(more_weights, sample, heads, query) + start, inside, 0, BLOCK_N, BLOCK_N)
            part = _dot(tl.trans(tile), more, part)
        if ATOMIC:
            at = _at(total, sample, key_head, row)[:, None] + columns
            tl.atomic_add(at, part, held[:, None] & (columns < SIZE), sem="relaxed")
        else:
            pair = query * n + start + tl.arange(0, BLOCK_N)
            _store(_at(total, sample, key_head, pair), held, column, SIZE, part)


@triton.jit(do_not_specialize=["key_heads", "queries"])
def tally(
    rows, counts, lengths, totals, places, key_heads, queries,
    RUNS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A pass of the counting sort: a histogram of the runs' first rows, or with `places` the scatter."""
    program = tl.program_id(0).to(tl.int64)
    query, program = program % queries, program // queries
    sample, key_head = program // key_heads, program % key_heads
    most, members = tl.load(_at(counts, sample, key_head, query)) // RUN, tl.arange(0, RUN)[None, :]
    runs = most
    for start in range(0, most, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        entries = _at(rows, sample, key_head, query) + numbers * RUN
        firsts = _load(entries, numbers < runs, 0, RUN, RUN) - members  # A run's are all equal.
        first = tl.min(firsts, 1)
        runs = tl.min(tl.where(first == tl.max(firsts, 1), runs, tl.minimum(numbers, runs)))
        place = tl.atomic_add(_at(totals, sample, key_head, first), 1, numbers < runs, sem="relaxed")
        if places is not None:
            tl.store(places[0] + place, query * RUNS + numbers, numbers < runs)
    tl.store(_at(lengths, sample, key_head, query), runs * RUN)


@triton.jit(do_not_specialize=["key_heads", "stretches"])
def add_runs(
    total, places, starts, weights, vectors, key_heads, stretches, RUNS: tl.constexpr,
    SIZE: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program sums the runs that begin in a stretch of `RUN` rows. A tile has `HEADS` rows for each."""
    program, SLICES = tl.program_id(0).to(tl.int64), (SIZE + BLOCK_D - 1) // BLOCK_D
    top, program = (program % stretches).to(tl.int32) * RUN, program // stretches
    column, program = (program % SLICES).to(tl.int32) * BLOCK_D, program // SLICES
    sample, key_head = program // key_heads, program % key_heads
    within, members = tl.arange(0, BLOCK_N) % HEADS, tl.arange(0, 16)
    heads, columns = key_head * GROUP + within, column + tl.arange(0, BLOCK_D)[None, :]
    for row in range(top, top + RUN):
        first = tl.load(_at(starts, sample, key_head, row))
        stop = tl.load(_at(starts, sample, key_head, row + 1))
        if first < stop:
            part = tl.zeros([16, BLOCK_D], tl.float32)
            for start in range(first, stop, BLOCK_N // HEADS):
                own = start + tl.arange(0, BLOCK_N) // HEADS
                inside = (own < stop) & (within < GROUP)
                place = tl.load(places[0] + own, inside, other=0)
                query, entry = (place // RUNS).to(tl.int64), place % RUNS * RUN
                tile = _load(_at(weights, sample, heads, query) + entry, inside, 0, RUN, 16)
                theirs = _load(_at(vectors, sample, heads, query), inside, column, SIZE, BLOCK_D)
                part = _dot(tl.trans(tile), theirs, part)
            at = _at(total, sample, key_head, (row + members).to(tl.int64))[:, None] + columns
            tl.atomic_add(at, part, (members < RUN)[:, None] & (columns < SIZE), sem="relaxed")
