"""Predict each rank's tokens, work and traffic under each sharder and strategy. It needs no GPU."""

import argparse
from itertools import accumulate

import numpy as np

from ringattn.cli import common
from ringattn.plan import cost
from ringattn.plan.heads import ulysses_rounds
from ringattn.plan.ranges import length
from ringattn.plan.ring import RingPlan
from ringattn.plan.sequence import Mask
from ringattn.sharders import placements
from ringattn.sharders.balanced import balanced
from ringattn.sharders.describe import describe
from ringattn.sharders.sharding import WITHIN_NODE

_SHARDERS = {
    "equipartition": placements.equipartition,
    "zigzag": placements.zigzag,
    "zigzag_per_document": placements.zigzag_per_document,
    "balanced": balanced,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("lengths", nargs="+", type=common.positive, help="each document's tokens")
    parser.add_argument("--ranks", type=common.positive, required=True)
    parser.add_argument("--causal", action="store_true")
    parser.add_argument(
        "--window", nargs=2, type=int, default=(-1, -1), metavar=("LEFT", "RIGHT"), help="-1 is unbounded"
    )
    for flag, default in (("--batch", 1), ("--heads", 32), ("--key-heads", 8)):
        parser.add_argument(flag, type=common.positive, default=default, help="default: %(default)s")
    common.add_tensor_arguments(parser)
    parser.add_argument("--link-speed", type=float, default=WITHIN_NODE, help="GB/s; default: %(default)g")
    parser.add_argument("--sharders", nargs="+", choices=_SHARDERS, default=list(_SHARDERS))
    parser.add_argument("--picture", metavar="FILE", help="draw the mask coloured by rank; needs matplotlib")


def run(arguments: argparse.Namespace) -> int:
    a = arguments
    if a.heads % a.key_heads:
        raise ValueError(f"--key-heads is {a.key_heads}, which does not divide --heads {a.heads}.")
    if min(a.window) < -1:
        raise ValueError(f"--window is {a.window}; expected sides of at least 0, or -1 for no bound.")
    if not 0 < a.link_speed < np.inf:
        raise ValueError(f"--link-speed is {a.link_speed}; expected GB/s above 0.")
    sequence = describe(sum(a.lengths), [0, *accumulate(a.lengths)], None, (0, 0)).sequence
    mask = Mask(sequence, sequence, (a.window[0], 0 if a.causal else a.window[1]))
    heads = cost.Heads(a.batch, a.heads, a.key_heads, a.head_size, a.head_size, common.dtype(a).itemsize)
    plans = {}
    for name in a.sharders:
        placement = _SHARDERS[name](sequence, a.ranks)
        plans[name] = RingPlan(mask, placement, placement)
    if a.picture:
        from ringattn.cli.picture import draw

        draw(plans, a.picture)

    print(f"{sequence.length} tokens in {len(a.lengths)} document(s) on {a.ranks} rank(s).")
    print("Work is visible pairs over the ranks' mean. MiB are sent, in forward and backward together.")
    for name, plan in plans.items():
        print(f"\n{name}\n{_ranks(plan, heads)}")
    print(f"\nPredicted, not measured: ms of forward and backward on H100s at {a.link_speed:g} GB/s.")
    print(_times(plans, heads, a.link_speed * 1e9))
    return 0


def _ranks(plan: RingPlan, heads: cost.Heads) -> str:
    tokens = np.array([sum(piece.stop - piece.start for piece in pieces) for pieces in plan.queries])
    ring_sent = plan.sent * heads.key_heads * heads.head_bytes
    groups = list(
        zip(*ulysses_rounds(heads.heads, heads.key_heads, plan.size, 1, share_keys=False), strict=True)
    )
    own_heads = np.array([length([group.queries for group in own]) for own in groups])
    own = own_heads + [length([group.keys for group in own]) for own in groups]
    # A rank sends its tokens of the others' heads, and returns the others' tokens of its own.
    ulysses_sent = (tokens * (own.sum() - own) + (tokens.sum() - tokens) * own) * heads.head_bytes
    columns = {
        "rank": range(plan.size),
        "tokens": tokens,
        "ring, allgather: work": _shares(np.array(plan.pairs)),
        "MiB": [f"{sent / 2**20:.1f}" for sent in ring_sent],
        "ulysses: work": _shares(own_heads),
        "MiB ": [f"{sent / 2**20:.1f}" for sent in ulysses_sent],
    }
    return common.table([list(columns), *zip(*columns.values(), strict=True)])


def _shares(work: np.ndarray) -> list[str]:
    return [f"{share:.2f}" for share in work / work.mean()]


def _times(plans: dict[str, RingPlan], heads: cost.Heads, speed: float) -> str:
    rows = []
    for name, plan in plans.items():
        estimates = cost.estimates(plan, heads, speed)
        rows.append([name, *(f"{e.seconds * 1e3:.2f}" for e in estimates), cost.fastest(estimates).strategy])
    return common.table([["sharder", *(e.strategy for e in estimates), '"auto" takes'], *rows])
