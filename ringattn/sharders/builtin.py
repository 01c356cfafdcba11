"""The built-in sharders. Each is a rule that places the tokens."""

from collections.abc import Callable
from typing import Any, Unpack

from ringattn.comm import Mesh
from ringattn.masks.reading import pattern_of
from ringattn.plan.limits import integer
from ringattn.plan.ranges import Range
from ringattn.plan.sequence import Sequence
from ringattn.plan.steps import Placement
from ringattn.sharders import placements
from ringattn.sharders.balanced import balanced
from ringattn.sharders.describe import describe, flag
from ringattn.sharders.halving import Halving
from ringattn.sharders.sharder import Sharder, SharderOptions


class EquipartitionSharder(Sharder):
    """Contiguous shards: rank r of W holds chunk r. It sends the least for sliding windows.

    Args:
        mesh, seq_len: As for `Sharder`.
        options: The keywords of `Sharder`.

    Raises:
        TypeError, ValueError: As for `Sharder`.

    Example:
        sharder = ringattn.EquipartitionSharder(mesh, 8)
        assert sharder.indices.tolist() in ([0, 1, 2, 3], [4, 5, 6, 7])
    """

    def __init__(self, mesh: Mesh, seq_len: int, **options: Unpack[SharderOptions]) -> None:
        self._build_by_rule(mesh, seq_len, placements.equipartition, options)


class ZigzagSharder(Sharder):
    """Rank r of W holds chunks r and 2W-1-r of 2W, as in Megatron. It balances causal attention.

    Args:
        mesh, seq_len: As for `Sharder`.
        per_document: Split each packed document this way, instead of the whole sequence.
        options: The keywords of `Sharder`.

    Raises:
        TypeError, ValueError: As for `Sharder`.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 8)
        assert sharder.indices.tolist() in ([0, 1, 6, 7], [2, 3, 4, 5])
    """

    def __init__(
        self, mesh: Mesh, seq_len: int, *, per_document: bool = False, **options: Unpack[SharderOptions]
    ) -> None:
        rule = placements.zigzag_per_document if flag(per_document, "per_document") else placements.zigzag
        self._build_by_rule(mesh, seq_len, rule, options)


class BalancedSharder(Sharder):
    """For packed documents, of which it keeps short ones whole, and for block masks.

    The ranks' token counts differ by at most one, their work is nearly equal, and little is sent.

    Args:
        mesh, seq_len: As for `Sharder`.
        block_mask: The mask whose visible pairs to even out. It only guides the placement, so give it
            to `attention` too.
        options: The keywords of `Sharder`.

    Raises:
        TypeError, ValueError: As for `Sharder`.

    Example:
        sharder = ringattn.BalancedSharder(mesh, 100, cu_seqlens=[0, 70, 75, 100])
        assert sharder.local_len == 50
    """

    def __init__(
        self, mesh: Mesh, seq_len: int, *, block_mask: Any = None, **options: Unpack[SharderOptions]
    ) -> None:
        self._build_by_rule(mesh, seq_len, _balancing_rule(block_mask), options)

    @staticmethod
    def ranges(
        ranks: int,
        seq_len: int,
        *,
        cu_seqlens: Any = None,
        padding_mask: Any = None,
        replicated: tuple[int, int] = (0, 0),
        block_mask: Any = None,
    ) -> list[list[Range]]:
        """Compute the balanced placement without a mesh, as in a data loader's worker.

        Args:
            ranks: The number of ranks.
            seq_len, cu_seqlens, padding_mask, replicated: As for `Sharder`.
            block_mask: As for `BalancedSharder`.

        Returns:
            Each rank's `(start, stop)` token ranges, for `Sharder.from_ranges`.

        Raises:
            TypeError, ValueError: As for `Sharder`, or `ranks` is below 1.

        Example:
            ranges = ringattn.BalancedSharder.ranges(2, 100, cu_seqlens=[0, 70, 75, 100])
            same = ringattn.Sharder.from_ranges(mesh, ranges, cu_seqlens=[0, 70, 75, 100])
            assert torch.equal(same.indices, sharder.indices)
        """
        if integer(ranks, "ranks") < 1:
            raise ValueError(f"ranks is {ranks}; expected at least 1.")
        sequence = describe(seq_len, cu_seqlens, padding_mask, replicated).sequence
        return _balancing_rule(block_mask)(sequence, ranks)


def _balancing_rule(block_mask: Any) -> Callable[[Sequence, int], Placement]:
    if block_mask is None:
        return balanced
    return Halving(pattern_of(block_mask))
