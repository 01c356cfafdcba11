"""Predict each rank's tokens, work and traffic under each sharder and strategy. It needs no GPU."""

import argparse
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ringattn import masks
from ringattn.cli import common, skew
from ringattn.comm.topology import BETWEEN_NODES, WITHIN_NODE
from ringattn.masks.reading import pattern_of
from ringattn.plan.heads import ulysses_chunks
from ringattn.plan.limits import check_ranks
from ringattn.plan.pattern import Pattern
from ringattn.plan.ranges import length
from ringattn.plan.sequence import Visibility
from ringattn.plan.steps import BlockPlan, Placement
from ringattn.sharders import placements
from ringattn.sharders.balanced import balanced
from ringattn.sharders.describe import describe
from ringattn.sharders.halving import Halving
from ringattn.strategies import choice
from ringattn.strategies.job import Heads, Links

_SHARDERS = {
    "equipartition": placements.equipartition,
    "zigzag": placements.zigzag,
    "zigzag_per_document": placements.zigzag_per_document,
    "balanced": balanced,
}
_QUICK_RANGES = 1 << 15  # Planning so many token ranges takes about a second.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "lengths",
        nargs="+",
        type=lambda text: common.positive(text) if text.lstrip("-").isdecimal() else Path(text),
        help="each document's tokens; or a file with one on each line, to see if own batches would pay",
    )
    parser.add_argument("--ranks", type=common.positive, required=True)
    parser.add_argument("--tokens", type=common.length, default="16K", help="with a file: on each rank")
    parser.add_argument("--node-size", type=common.positive, default=8, help="with a file: ranks in a node")
    parser.add_argument("--causal", action="store_true")
    parser.add_argument(
        "--window", nargs=2, type=int, default=(-1, -1), metavar=("LEFT", "RIGHT"), help="-1 is unbounded"
    )
    block_mask = parser.add_mutually_exclusive_group().add_argument
    block_mask(
        "--parents", nargs="+", type=int, help="the lengths are a prefix tree's segments; -1 is a root"
    )
    block_mask(
        "--bidirectional",
        nargs=2,
        type=int,
        action="append",
        metavar=("START", "STOP"),
        help="causal, but for this span; may be repeated",
    )
    block_mask(
        "--slice",
        nargs=5,
        action="append",
        metavar=("Q_START", "Q_STOP", "K_START", "K_STOP", "full|causal"),
        help="only such rectangles are visible; may be repeated",
    )
    for flag, default in (("--batch", 1), ("--heads", 32), ("--key-heads", 8)):
        parser.add_argument(flag, type=common.positive, default=default, help="default: %(default)s")
    common.add_tensor_arguments(parser)
    parser.add_argument("--link-speed", type=float, default=WITHIN_NODE, help="GB/s; default: %(default)g")
    parser.add_argument(
        "--ulysses-ranks",
        type=common.positive,
        metavar="U",
        help="also predict hybrid, on a mesh of shape (ranks / U, U)",
    )
    parser.add_argument(
        "--ring-link-speed",
        type=float,
        default=BETWEEN_NODES,
        help="GB/s of hybrid's ring, whose Ulysses runs at --link-speed; default: %(default)g",
    )
    parser.add_argument(
        "--sharders", nargs="+", choices=_SHARDERS, help="default: all that are quick to plan"
    )
    parser.add_argument("--picture", metavar="FILE", help="draw the mask coloured by rank; needs matplotlib")


def run(arguments: argparse.Namespace) -> int:
    a = arguments
    check_ranks(a.ranks)
    if a.heads % a.key_heads:
        raise ValueError(f"--key-heads is {a.key_heads}, which does not divide --heads {a.heads}.")
    if min(a.window) < -1:
        raise ValueError(f"--window is {a.window}; expected sides of at least 0, or -1 for no bound.")
    for flag, speed in (("--link-speed", a.link_speed), ("--ring-link-speed", a.ring_link_speed)):
        if not 0 < speed < np.inf:
            raise ValueError(f"{flag} is {speed}; expected GB/s above 0.")
    if a.ulysses_ranks and a.ranks % a.ulysses_ranks:
        raise ValueError(f"--ulysses-ranks is {a.ulysses_ranks}, which does not divide --ranks {a.ranks}.")
    if files := [each for each in a.lengths if isinstance(each, Path)]:
        if a.lengths[1:]:
            raise ValueError(f"expected whole numbers of at least 1, or one file; got {str(files[0])!r}")
        if a.parents or a.bidirectional or a.slice or a.picture or a.sharders or a.ulysses_ranks:
            raise ValueError(
                "Block masks, sharders, hybrid and pictures are about one batch, and take no file."
            )
        print(skew.report(skew.read_lengths(files[0]), a))
        return 0
    documents = [sum(a.lengths)] if a.parents else a.lengths
    sequence = describe(sum(documents), [0, *accumulate(documents)], None, (0, 0)).sequence
    mask = Visibility(sequence, sequence, (a.window[0], 0 if a.causal else a.window[1]), pattern=_pattern(a))
    if not mask.blocks:
        raise ValueError("The mask shows no pair of tokens, so there is nothing to plan.")
    heads = Heads(a.batch, a.heads, a.key_heads, a.head_size, a.head_size, common.dtype(a))
    plans, sharders = {}, a.sharders or list(_SHARDERS)
    ranges = sum(min(tokens, 2 * a.ranks) for tokens in documents)
    if leaves_out := not a.sharders and len(documents) > 1 and ranges > _QUICK_RANGES:
        sharders.remove("zigzag_per_document")
    elif "zigzag_per_document" in sharders:  # Refused before the others are planned.
        placements.document_segments(sequence, a.ranks)
    for name in sharders:
        placement = _place(name, mask, a.ranks)
        plans[name] = BlockPlan(mask, placement, placement)
    if a.picture:
        from ringattn.cli.picture import draw

        draw(plans, a.picture)

    print(f"{sequence.length} tokens in {len(documents)} document(s) on {a.ranks} rank(s).")
    if leaves_out:
        print(f"zigzag_per_document would cut them into {ranges:,} ranges. Name it in --sharders to plan it.")
    print("Work is visible pairs over the ranks' mean. MiB are sent, in forward and backward together.")
    for name, plan in plans.items():
        print(f"\n{name}\n{_ranks(plan, heads)}")
    print(f"\nPredicted, not measured: ms of forward and backward on H100s at {a.link_speed:g} GB/s.")
    print(_times(plans, heads, Links((a.ranks,), (a.link_speed * 1e9,))))
    if a.ulysses_ranks:
        shape = a.ranks // a.ulysses_ranks, a.ulysses_ranks
        links = Links(shape, (a.ring_link_speed * 1e9, a.link_speed * 1e9))
        print(f"\nPredicted for hybrid on a mesh of shape {shape}, its ring at {a.ring_link_speed:g} GB/s.")
        print(_hybrid(mask, sharders, heads, links))
    return 0


def _pattern(a: argparse.Namespace) -> Pattern | None:
    if a.parents:
        return pattern_of(masks.prefix_tree(a.lengths, a.parents))
    if a.bidirectional:
        return pattern_of(masks.causal(sum(a.lengths), a.bidirectional))
    if a.slice:
        slices: Any = [(*map(int, edges), kind) for *edges, kind in a.slice]
        return pattern_of(masks.from_slices(sum(a.lengths), slices))
    return None


def _place(sharder: str, mask: Visibility, ranks: int) -> Placement:
    if sharder == "balanced" and mask.pattern:
        return Halving(mask.pattern)(mask.queries, ranks)
    return _SHARDERS[sharder](mask.queries, ranks)


def _ranks(plan: BlockPlan, heads: Heads) -> str:
    tokens = np.array(plan.query_counts)
    ring_sent = plan.sent * heads.key_heads * heads.head_bytes
    groups = list(
        zip(*ulysses_chunks(heads.heads, heads.key_heads, plan.size, 1, share_keys=False), strict=True)
    )
    own_heads = np.array([length([group.queries for group in own]) for own in groups])
    own = own_heads + [length([group.keys for group in own]) for own in groups]
    # A rank sends its tokens of the others' heads, and returns the others' tokens of its own.
    ulysses_sent = (tokens * (own.sum() - own) + (tokens.sum() - tokens) * own) * heads.head_bytes
    columns = {
        "rank": range(plan.size),
        "tokens": tokens,
        "ring, allgather: work": _shares(np.array(plan.pairs, dtype=float)),
        "MiB": [f"{sent / 2**20:.1f}" for sent in ring_sent],
        "ulysses: work": _shares(own_heads),
        "MiB ": [f"{sent / 2**20:.1f}" for sent in ulysses_sent],
    }
    return common.table([list(columns), *zip(*columns.values(), strict=True)])


def _shares(work: np.ndarray) -> list[str]:
    return [f"{share:.2f}" for share in work / work.mean()]


def _times(plans: dict[str, BlockPlan], heads: Heads, links: Links) -> str:
    rows = []
    for name, plan in plans.items():
        estimates = choice.estimates(plan, heads, links)
        times = [f"{estimate.price.seconds * 1e3:.2f}" for estimate in estimates]
        rows.append([name, *times, choice.choose("auto", plan, heads, links).strategy])
    return common.table([["sharder", *(e.strategy for e in estimates), '"auto" takes'], *rows])


def _hybrid(mask: Visibility, sharders: list[str], heads: Heads, links: Links) -> str:
    rows = [["sharder", "ms", "ring: most work", "MiB sent by rank 0"]]
    ring_ranks, ulysses_ranks = links.shape
    for name in sharders:
        placement = placements.split_ring_shards(_place(name, mask, ring_ranks), ulysses_ranks)
        plan = BlockPlan(mask, placement, placement)
        price = choice.estimate("hybrid", plan, heads, links).price
        work = max(_shares(np.array(plan.pooled(ulysses_ranks).pairs, dtype=float)), key=float)
        rows.append([name, f"{price.seconds * 1e3:.2f}", work, f"{price.sent_bytes / 2**20:.1f}"])
    return common.table(rows)
