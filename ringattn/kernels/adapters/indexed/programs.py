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
def _load(vectors, inside, start, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """A tile of `SIZE` numbers from `start` on, for each of a list of pointers."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(vectors[:, None] + start + columns, inside[:, None] & (columns < SIZE), other=0.0)


@triton.jit
def _store(vectors, inside, start, tile, SIZE: tl.constexpr):
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(vectors[:, None] + start + columns, tile, inside[:, None] & (columns < SIZE))


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _place(key_heads, queries, GROUP: tl.constexpr, BLOCK_H: tl.constexpr):
    """A program's sample, key head and query; its query heads; and which of those exist."""
    program, parts = tl.program_id(0).to(tl.int64), (GROUP + BLOCK_H - 1) // BLOCK_H
    within = program % parts * BLOCK_H + tl.arange(0, BLOCK_H)
    query, program = program // parts % queries, program // parts // queries
    return (
        program // key_heads,
        program % key_heads,
        query,
        program % key_heads * GROUP + within,
        within < GROUP,
    )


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


@triton.jit
def _scores(
    q_first, q_rest, k_rows, v_rows, held, scale, softcap,
    FIRST: tl.constexpr, REST: tl.constexpr, DV: tl.constexpr, WV: tl.constexpr,
    LATENT: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    """With the two parts of the keys, and the values."""
    values = _load(v_rows, held, 0, DV, WV)
    k_first = values if LATENT else _load(k_rows, held, 0, FIRST, q_first.shape[1])
    k_rest, score = k_first, _dot(q_first, tl.trans(k_first))
    if REST > 0:
        k_rest = _load(k_rows, held, 0 if LATENT else FIRST, REST, q_rest.shape[1])
        score = _dot(q_rest, tl.trans(k_rest), score)
    score *= scale
    if CAPPED:
        score = softcap * tanh(score / softcap, False)
    return score, k_first, k_rest, values


@triton.jit(do_not_specialize=["key_heads", "queries"])
def forward(
    q, k, v, rows, counts, out, lse, key_heads, queries, scale, softcap,
    GROUP: tl.constexpr, FIRST: tl.constexpr, REST: tl.constexpr, DV: tl.constexpr,
    W_FIRST: tl.constexpr, W_REST: tl.constexpr, WV: tl.constexpr,
    LATENT: tl.constexpr, CAPPED: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    sample, key_head, query, heads, inside = _place(key_heads, queries, GROUP, BLOCK_H)
    q_first = _load(_at(q, sample, heads, query), inside, 0, FIRST, W_FIRST)
    q_rest = _load(_at(q, sample, heads, query), inside, FIRST, REST, W_REST)
    count = tl.load(_at(counts, sample, key_head, query))
    row_max, row_sum = tl.full([BLOCK_H], -INF, tl.float32), tl.zeros([BLOCK_H], tl.float32)
    total = tl.zeros([BLOCK_H, WV], tl.float32)
    for start in range(0, count, BLOCK_N):
        entries = start + tl.arange(0, BLOCK_N)
        held = entries < count
        row = tl.load(_at(rows, sample, key_head, query) + entries, held, other=0).to(tl.int64)
        k_rows, v_rows = _at(k, sample, key_head, row), _at(v, sample, key_head, row)
        score, _, _, values = _scores(
            q_first, q_rest, k_rows, v_rows, held, scale, softcap, FIRST, REST, DV, WV, LATENT, CAPPED
        )
        score = tl.where(held[None, :], score * LOG2E, -INF)
        new_max = tl.maximum(row_max, tl.max(score, 1))
        p, decay = tl.exp2(score - new_max[:, None]), tl.exp2(row_max - new_max)
        total = _dot(p, values, total * decay[:, None])
        row_sum, row_max = row_sum * decay + tl.sum(p, 1), new_max
    _store(
        _at(out, sample, heads, query), inside, 0, total * tl.where(count > 0, 1 / row_sum, 0.0)[:, None], DV
    )
    tl.store(_at(lse, sample, heads, query), (row_max + tl.log2(row_sum)) / LOG2E, inside)


@triton.jit(do_not_specialize=["key_heads", "queries"])
def dq(
    q, k, v, rows, counts, grad_out, out, grad_q, lse, lse_grad, probabilities, score_grads,
    key_heads, queries, scale, softcap,
    GROUP: tl.constexpr, FIRST: tl.constexpr, REST: tl.constexpr, DV: tl.constexpr,
    W_FIRST: tl.constexpr, W_REST: tl.constexpr, WV: tl.constexpr,
    LATENT: tl.constexpr, CAPPED: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    sample, key_head, query, heads, inside = _place(key_heads, queries, GROUP, BLOCK_H)
    q_first = _load(_at(q, sample, heads, query), inside, 0, FIRST, W_FIRST)
    q_rest = _load(_at(q, sample, heads, query), inside, FIRST, REST, W_REST)
    grad = _load(_at(grad_out, sample, heads, query), inside, 0, DV, WV)
    delta = tl.sum(grad.to(tl.float32) * _load(_at(out, sample, heads, query), inside, 0, DV, WV), 1)
    if lse_grad is not None:
        delta -= tl.load(_at(lse_grad, sample, heads, query), inside, other=0.0)
    own_lse = tl.load(_at(lse, sample, heads, query), inside, other=0.0)
    count = tl.load(_at(counts, sample, key_head, query))
    dq_first, dq_rest = tl.zeros([BLOCK_H, W_FIRST], tl.float32), tl.zeros([BLOCK_H, W_REST], tl.float32)
    for start in range(0, count, BLOCK_N):
        entries = start + tl.arange(0, BLOCK_N)
        held = entries < count
        row = tl.load(_at(rows, sample, key_head, query) + entries, held, other=0).to(tl.int64)
        k_rows, v_rows = _at(k, sample, key_head, row), _at(v, sample, key_head, row)
        score, k_first, k_rest, values = _scores(
            q_first, q_rest, k_rows, v_rows, held, scale, softcap, FIRST, REST, DV, WV, LATENT, CAPPED
        )
        p = tl.where(held[None, :], tl.exp2((score - own_lse[:, None]) * LOG2E), 0.0)
        ds = p * (_dot(grad, tl.trans(values)) - delta[:, None]) * scale
        if CAPPED:
            ds *= 1 - (score / softcap) * (score / softcap)
        dq_first = _dot(ds, k_first, dq_first)
        if REST > 0:
            dq_rest = _dot(ds, k_rest, dq_rest)
        _store(_at(probabilities, sample, heads, query), inside, start, p, BLOCK_N)
        _store(_at(score_grads, sample, heads, query), inside, start, ds, BLOCK_N)
    _store(_at(grad_q, sample, heads, query), inside, 0, dq_first, FIRST)
    _store(_at(grad_q, sample, heads, query), inside, FIRST, dq_rest, REST)


@triton.jit(do_not_specialize=["key_heads", "queries", "n"])
def add(
    total, rows, counts, weights, vectors, more_weights, more_vectors, key_heads, queries, n,
    GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr, ATOMIC: tl.constexpr,
):  # fmt: skip
    """Without `ATOMIC`, `total` has a row for each pair."""
    program, slices = tl.program_id(0).to(tl.int64), (SIZE + BLOCK_D - 1) // BLOCK_D
    query, columns = program % queries, program // queries % slices * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    sample, key_head = program // queries // slices // key_heads, program // queries // slices % key_heads
    heads, inside = key_head * GROUP + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_H) < GROUP
    exists = inside[:, None] & (columns < SIZE)
    own = tl.load(_at(vectors, sample, heads, query)[:, None] + columns, exists, other=0.0)
    if more_vectors is not None:
        more = tl.load(_at(more_vectors, sample, heads, query)[:, None] + columns, exists, other=0.0)
    count = tl.load(_at(counts, sample, key_head, query))
    for start in range(0, count, BLOCK_N):
        entries = start + tl.arange(0, BLOCK_N)
        # What lies past `count` may be anything, and reaches only rows of the product that are dropped.
        part = _dot(tl.trans(_load(_at(weights, sample, heads, query), inside, start, BLOCK_N, BLOCK_N)), own)
        if more_vectors is not None:
            tile = _load(_at(more_weights, sample, heads, query), inside, start, BLOCK_N, BLOCK_N)
            part = _dot(tl.trans(tile), more, part)
        held = (entries < count)[:, None] & (columns < SIZE)
        if ATOMIC:
            row = tl.load(_at(rows, sample, key_head, query) + entries).to(tl.int64)
            tl.atomic_add(_at(total, sample, key_head, row)[:, None] + columns, part, held, sem="relaxed")
        else:
            tl.store(_at(total, sample, key_head, query * n + entries)[:, None] + columns, part, held)
