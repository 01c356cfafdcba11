"""Refuse a user's kernel that depends on which samples, heads or tokens it has, and gets only some.

Everything here follows from the whole plan, so all ranks come to the same answer.
"""

from bisect import bisect_right

from ringattn.kernels.contract import Kernel, Problem
from ringattn.kernels.vetting.dependence import depends_on
from ringattn.plan.blocks import rectangles_and_triangles
from ringattn.plan.ranges import Range, coalesce
from ringattn.plan.steps import BlockPlan
from ringattn.strategies.choice import Choice
from ringattn.strategies.job import Job
from ringattn.strategies.reshard import on_zigzag_shards, reshards


def check_user_kernel(kernel: Kernel, problem: Problem, job: Job, choice: Choice) -> None:
    ulysses_ranks = job.links.shape[-1] if choice.strategy in ("ulysses", "hybrid") else 1
    plan = on_zigzag_shards(job.plan, job.links) if reshards(choice.strategy, job) else job.plan
    plan = plan.pooled(ulysses_ranks) if ulysses_ranks > 1 else plan
    in_chunks = choice.tuning.head_chunks > 1 and job.heads.key_heads > 1 and bool(plan.distances)
    cut = ["samples"] if plan.mask.samples > 1 else []
    if job.heads.heads > 1 and (ulysses_ranks > 1 or in_chunks):
        cut.append("heads")
    is_tiled = plan.mask.pattern is not None or any(
        [shape for shape, *_ in rectangles_and_triangles(block)] not in (["full"], ["lower"])
        for block in plan.mask.blocks
    )
    if is_tiled or not _has_whole_documents(plan):
        keeps_keys = plan.mask.keys.all_replicated and "is_causal" not in problem.keywords
        cut += ["queries"] if keeps_keys and not any(plan.mask.queries.replicated) else ["queries", "keys"]
    tokens = max(plan.mask.queries.length, plan.mask.keys.length)
    for what in cut:
        if not depends_on(what, kernel, problem, job.heads.heads, tokens):
            continue
        if what == "samples":
            reason = "which sample it is given, and samples whose masks differ reach it one at a time"
            hint = "Use score_mod, which is told each sample's number, with a built-in kernel."
        elif what == "heads":
            reason = f"which heads it is given, and strategy {choice.strategy!r} gives it only some at a time"
            hint = "Use alibi_slopes, or score_mod, which is told each head's number, with a built-in kernel."
        else:
            mask = "this block mask" if plan.mask.pattern else "this window or alignment"
            cause = mask if is_tiled else f"strategy {choice.strategy!r}"
            reason = f"the positions or number of its {what}, and {cause} gives it parts of a document"
            hint = (
                "Apply RoPE before the call, and use window_size, alibi_slopes or score_mod for the rest"
                + ("." if is_tiled else "; or use strategy='ulysses' on a 1-D mesh.")
            )
        raise ValueError(f"The kernel {kernel.name!r} cannot take this call: it depends on {reason}. {hint}")


def _has_whole_documents(plan: BlockPlan) -> bool:
    """Whether each document's queries and keys lie on one rank, in one piece."""
    whole: set[int] = set()
    for queries, keys in zip(plan.queries, plan.keys, strict=True):
        q_runs, k_runs = (sorted(coalesce((p.start, p.stop) for p in side)) for side in (queries, keys))
        for i in (i for run in q_runs for i in plan.mask.blocks_of_queries(*run)):
            b = plan.mask.blocks[i]
            if _contains(q_runs, b.q_start, b.q_stop) and _contains(k_runs, b.k_start, b.k_stop):
                whole.add(i)
    return len(whole) == len(plan.mask.blocks)


def _contains(runs: list[Range], start: int, stop: int) -> bool:
    i = bisect_right(runs, start, key=lambda run: run[0])
    return i > 0 and stop <= runs[i - 1][1]
