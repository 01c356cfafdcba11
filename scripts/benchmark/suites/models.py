"""Suites of other shapes than Llama's, beside plain Ulysses with its heads padded until they divide."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import torch

import ringattn
from scripts.benchmark.cell import DTYPE, FLEX_BLOCK, ON_GPU, Cell
from scripts.benchmark.contenders import bare_kernel, ours_on, plain_ulysses_on_each_kernel
from scripts.benchmark.measure import Row, measure

from .options import SPEEDS, K, Options

Shape = tuple[int, dict[str, Any]]  # A length, and a cell's fields.
MODELS: dict[str, Shape] = {
    "deepseek-mla": (32 * K, {"heads": 32, "kv_heads": 32, "head_dim": 192, "value_dim": 128}),
    "qwen3.5": (64 * K, {"heads": 16, "kv_heads": 2, "head_dim": 256}),
    "wan": (32_760, {"heads": 12, "kv_heads": 12, "causal": False}),
    "gemma2": (32 * K, {"heads": 32, "kv_heads": 16, "softcap": 50.0}),
    "qwen2.5": (64 * K, {"heads": 28, "kv_heads": 4}),
    "gpt-oss": (64 * K, {"heads": 64, "kv_heads": 8, "head_dim": 64, "sinks": True}),
    "gemma4-global": (32 * K, {"heads": 32, "kv_heads": 4, "head_dim": 512}),
    "padded-batch": (32 * K, {"batch": 4, "valid": (32 * K, 27_200, 19_990, 12_125)}),
    "flux": (64 * K + 512, {"heads": 24, "kv_heads": 24, "causal": False, "replicated": 512}),
    "encoder": (32 * K, {"heads": 16, "kv_heads": 16, "head_dim": 64, "causal": False, "dropout": 0.1}),
}

KERNEL_WORK: dict[str, dict[str, Any]] = {
    **{str(size): {"head_dim": size} for size in (64, 96, 128, 256, 512)},
    "192/128": {"head_dim": 192, "value_dim": 128},
    "softcap": {"softcap": 50.0},
    "dropout": {"dropout": 0.1},
    **{name: {"modifier": name} for name in ("bias", "alibi", "holes")},
}


def shapes(options: Options) -> Iterator[Row]:
    """The attention of released models, with strategy and kernel on auto."""
    for name, shape in MODELS.items():
        yield from _measure(options, name, shape, SPEEDS)


def sweep(options: Options) -> Iterator[Row]:
    """Random head counts, sizes, lengths, batches and options, with strategy and kernel on auto."""
    for seed in range(options.draws):
        length, fields = random_shape(Random(seed))
        name = " ".join(f"{name}={value}" for name, value in fields.items())
        yield from _measure(options, name, (length, fields), SPEEDS[:1])


def kernels(options: Options) -> Iterator[Row]:
    """One GPU, 16 query and 4 key heads: ringattn on each of its fast kernels, beside bare FlexAttention."""
    for name, fields in KERNEL_WORK.items():
        torch.compiler.reset()
        for cell in options.cells(16 * K, links=SPEEDS[:1], heads=16, kv_heads=4, workload=name, **fields):
            cell = replace(cell, world=1)
            has_flex = ON_GPU and not cell.dropout and cell.head_dim <= 256
            contenders = [
                *map(ours_on, _fitting(cell)),
                *[bare_kernel("flex")] * has_flex,
            ]
            yield from measure(cell, contenders, options.effort(forward=False, ideal=False))


def _fitting(cell: Cell) -> list[str]:
    if not ON_GPU:
        return ["math"]
    # Any modifier leaves the kernels that holes do.
    options = {"softcap": cell.softcap, "dropout": cell.dropout, "holes": cell.modifier}
    fits = ringattn.list_kernels(
        dtype=DTYPE,
        head_size=cell.head_dim,
        value_size=cell.value_size,
        options=[option for option, given in options.items() if given],
    )
    return [fit.name for fit in fits if fit.fits and fit.name not in ("flex", "math", "sdpa")]


def random_shape(random: Random) -> Shape:
    kv_heads = random.choice([1, 2, 3, 4, 5, 8, 12, 16, 24, 32])
    group = random.choice([n for n in (1, 2, 3, 4, 6, 7, 8, 16) if 4 <= n * kv_heads <= 64])
    fields: dict[str, Any] = {
        "heads": group * kv_heads,
        "kv_heads": kv_heads,
        "head_dim": random.choice([64, 80, 96, 128, 128, 192, 256]),
        "batch": random.choice([1, 1, 2]),
        "causal": random.random() < 0.7,
    }
    if fields["head_dim"] == 192:
        fields["value_dim"] = 128
    else:
        fields |= random.choice([{}, {}, {"softcap": 30.0}, {"dropout": 0.1}, {"sinks": True}])
    multiple = FLEX_BLOCK if "softcap" in fields else 8  # What the peer needs.
    return random.randrange(32 * K, 64 * K, multiple), fields


def _measure(options: Options, name: str, shape: Shape, links: tuple[float, ...]) -> Iterator[Row]:
    length, fields = shape
    torch.compiler.reset()  # FlexAttention compiles for each shape, and would reach the limit on recompiles.
    for cell in options.cells(length, links=links, kernel="auto", workload=name, **fields):
        seq_len = cell.seq_len - cell.seq_len % cell.world  # Plain Ulysses needs equal shards.
        valid = cell.valid and tuple(tokens * seq_len // length for tokens in cell.valid)
        cell = replace(cell, seq_len=seq_len, valid=valid, replicated=cell.replicated * seq_len // length)
        contenders = [*options.ours("auto"), *plain_ulysses_on_each_kernel(cell)]
        yield from measure(cell, contenders, options.effort(forward=False))
