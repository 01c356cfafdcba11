"""Suites of forward passes alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

import ringattn
from scripts.benchmark import caches, kernels, llama
from scripts.benchmark.cell import ON_GPU, Cell, random_tensor
from scripts.benchmark.contenders import bare_kernel, ours, ours_on
from scripts.benchmark.link import Link
from scripts.benchmark.measure import (
    UNSEEN_IN_A_GRAPH,
    Row,
    in_a_graph,
    measure,
    one_call,
    without,
    without_backward,
)

from .options import SPEEDS, K, Options


def decode(options: Options) -> Iterator[Row]:
    """One layer's step for one new token, eager and from a CUDA graph (on the CPU, both eager)."""
    effort, step = options.effort(forward=False, ideal=False), without_backward(one_call)
    contenders = [caches.DECODING, caches.EIGHT_BIT_DECODING, caches.HAND_WRITTEN]
    for name, workload, unseen in (("eager", step, ()), ("graph", in_a_graph(step), UNSEEN_IN_A_GRAPH)):
        for cell in options.cells(128 * K, workload=name):
            for row in measure(cell, contenders, effort, workload):
                yield without(row, "forward_flops", *unseen)


def prefill(options: Options) -> Iterator[Row]:
    """Four layers of Llama-3-8B's shape fill their caches. Ideal is one GPU with no cache, over the ranks."""
    effort = options.effort(ranks=(0, -1), forward=False, ideal=False)
    for cell in options.cells(128 * K, links=SPEEDS[:1]):
        layers = without_backward(llama.TrainingStep(cell))
        whole = replace(cell, world=1, link=Link(math.inf))
        kernel = bare_kernel(kernels.candidates(cell)[0])
        (alone,) = measure(whole, [kernel], replace(effort, only="", skip=None), layers)
        ideal = {"ideal_ms": alone["ms"] / cell.world} if "ms" in alone else {}
        for row in (alone, *(row | ideal for row in measure(cell, [caches.PREFILL], effort, layers))):
            yield without(row, "forward_flops") | {"tokens": cell.seq_len}


def float8(options: Options) -> Iterator[Row]:
    """A forward with eight-bit transport, beside one in 16 bits."""
    effort = options.effort(forward=False, ideal=False)
    for cell in options.cells(16 * K, 64 * K, links=(25.0, *SPEEDS[::-1])):
        contenders = [
            ours(strategy, layout=options.layout, eight_bit=eight_bit)
            for strategy in options.strategies or ("ring", "ulysses", "auto")
            for eight_bit in (False, True)
        ]
        for row in measure(cell, contenders, effort, without_backward(one_call)):
            yield without(row, "forward_flops")


def fp8(options: Options) -> Iterator[Row]:
    """The kernel "fp8" beside cuDNN in 16 bits, with its output's error on one key head of normal inputs."""
    names = ("cudnn", "fp8") if ON_GPU else ("auto",)
    for cell in options.cells(128 * K, links=SPEEDS[:1]):
        rows = measure(cell, [ours_on(name) for name in names], options.effort(ranks=(3,), ideal=False))
        exact, *others = (_on_one_key_head(cell, name) for name in names)
        for row, out in zip(rows[1:], others, strict=False):
            row["relative_error"] = ((out - exact).norm() / exact.norm()).item()
        yield from rows


def _on_one_key_head(cell: Cell, kernel: str) -> Tensor:
    heads = {"query": cell.heads // cell.kv_heads, "key": 1, "value": 1}
    q, k, v = (random_tensor(role, 1, count, cell.seq_len, cell.head_dim) for role, count in heads.items())
    return ringattn.attention(q, k, v, is_causal=True, kernel=kernel).float()
