"""A batch sampler for own batches, which fills each step of the whole pool to a budget of tokens."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from torch.utils.data import Sampler

from ringattn.plan.limits import integer

_CLASS_RATIO = 1.03  # Samples whose lengths differ by less change places from epoch to epoch.


class TokenBudgetSampler(Sampler[list[int]]):
    """A batch sampler whose steps hold at most `tokens` on all ranks together, for `own_batches=True`.

    One sample may take nearly a whole step, however many ranks there are. Every epoch has the same number of
    steps, and visits each sample once. Every rank gets a batch in every step, of samples of like length. The
    order depends only on the arguments and the epoch.

    Args:
        lengths: Each sample's number of tokens.
        tokens: The budget of a step, without padding.
        ranks: The number of ranks.
        rank: Whose batches to give. By default it gives those of all ranks in turn, for a loader that
            accelerate prepares, since that deals them out.
        seed: The same on every rank.

    Raises:
        ValueError: There are fewer samples than ranks, or they cannot be kept within the budget.

    Example:
        data = [torch.ones(length) for length in (900, 10, 20, 30, 500, 400)]
        sampler = ringattn.TokenBudgetSampler([len(x) for x in data], tokens=1000, ranks=2, rank=0)
        loader = torch.utils.data.DataLoader(data, batch_sampler=sampler, collate_fn=list)
        assert len(list(loader)) == 2
    """

    def __init__(
        self, lengths: Sequence[int], tokens: int, ranks: int, rank: int | None = None, seed: int = 0
    ) -> None:
        self._lengths, self._rank, self._seed = np.array(list(lengths)), rank, integer(seed, "seed") % 2**64
        self._ranks, tokens = integer(ranks, "ranks"), integer(tokens, "tokens")
        if ranks < 1 or not (rank is None or 0 <= integer(rank, "rank") < ranks):
            raise ValueError(f"rank is {rank} and ranks is {ranks}; expected 0 <= rank < ranks.")
        if len(self._lengths) < ranks:
            raise ValueError(
                f"There are {len(self._lengths)} samples; expected one for each of {ranks} ranks."
            )
        if self._lengths.ndim != 1 or self._lengths.dtype.kind not in "iu" or self._lengths.min() < 1:
            raise ValueError("lengths must have a whole number of at least 1 for each sample.")
        self._classes = (np.log(self._lengths) / np.log(_CLASS_RATIO)).astype(np.int64)
        # The steps have slots, each for any sample of a class. So the budget holds in every epoch.
        longest = np.zeros(self._classes.max() + 1, dtype=np.int64)
        np.maximum.at(longest, self._classes, self._lengths)
        self._steps = _fewest_steps(longest[np.sort(self._classes)].tolist(), tokens, ranks)
        self.set_epoch(0)

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        """Choose the order of the next pass. The `Trainer` calls it itself.

        Args:
            epoch: Its number, from 0.
            step: To resume, how many of its steps are done.

        Raises:
            ValueError: Either is out of range.

        Example:
            sampler.set_epoch(3, step=1)
            assert len(list(loader)) == 1
        """
        if integer(epoch, "epoch") < 0 or not 0 <= integer(step, "step") <= len(self._steps):
            raise ValueError(f"There is no step {step} of epoch {epoch}: an epoch has {len(self._steps)}.")
        self._epoch, self._first = epoch, step

    @property
    def batch_sampler(self) -> "TokenBudgetSampler":
        """Itself. The `Trainer` sets the epoch on a loader's `batch_sampler.batch_sampler`."""
        return self

    def __len__(self) -> int:
        return (len(self._steps) - self._first) * (self._ranks if self._rank is None else 1)

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng([self._seed, self._epoch])
        in_slots = np.lexsort([random.random(len(self._classes)), self._classes])
        for step in random.permutation(len(self._steps))[self._first :]:
            samples = in_slots[self._steps[step]]
            samples = samples[np.argsort(-self._lengths[samples], kind="stable")]
            batches = [samples[a:b].tolist() for a, b in _deal(self._lengths[samples].tolist(), self._ranks)]
            yield from batches if self._rank is None else [batches[self._rank]]


def _fewest_steps(slots: list[int], tokens: int, ranks: int) -> list[list[int]]:
    """Each step's slots, whose sizes rise."""
    most = len(slots) // ranks
    count = min(-(-sum(slots) // max(tokens, 1)), most)
    while True:
        steps = _fill(slots, count, ranks)
        if (fullest := max(sum(slots[slot] for slot in step) for step in steps)) <= tokens:
            return steps
        if count == most or slots[-1] > tokens:
            raise ValueError(
                f"With a sample for each of {ranks} ranks, a step would have {fullest} tokens; the budget is "
                f"{tokens}. Raise it, or shorten the longest samples."
            )
        count = min(count + 1 + count // 50, most)


def _fill(slots: list[int], count: int, ranks: int) -> list[list[int]]:
    """Each step starts with one of the longest, and enough of the shortest for the other ranks."""
    others = ranks - 1
    steps = [[len(slots) - 1 - i, *range(i * others, (i + 1) * others)] for i in range(count)]
    emptiest = sorted((sum(slots[slot] for slot in step), i) for i, step in enumerate(steps))
    for slot in reversed(range(count * others, len(slots) - count)):
        size, i = emptiest[0]
        steps[i].append(slot)
        heapq.heapreplace(emptiest, (size + slots[slot], i))
    return steps


def _deal(lengths: list[int], ranks: int) -> list[tuple[int, int]]:
    """Cut samples of falling length into a batch for each rank, so that the largest, padded, is smallest."""

    def cuts(size: int) -> list[int]:
        edges = [0]
        for waiting in reversed(range(ranks)):
            edges.append(min(edges[-1] + max(size // lengths[edges[-1]], 1), len(lengths) - waiting))
        return edges

    sizes = range(lengths[0] * len(lengths) + 1)
    return list(pairwise(cuts(bisect_left(sizes, len(lengths), key=lambda size: cuts(size)[-1]))))
