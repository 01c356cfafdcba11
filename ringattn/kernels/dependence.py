"""Find out whether a user's kernel cares which heads and tokens it is given, since it cannot know."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ringattn.kernels.contract import HALF, Kernel, Problem
from ringattn.kernels.isolated import isolated

_SHORT = 64
_LONGEST = 8192  # It shows a window of 4,096, and a kernel can still afford a square mask of this side.


def depends_on(what: str, kernel: Kernel, problem: Problem, heads: int, tokens: int) -> bool:
    """`what` is "heads", or the positions of "queries" or "keys". The answer is kept with the kernel."""
    size = heads if what == "heads" else min(_LONGEST, max(2 * _SHORT, 1 << (tokens - 1).bit_length()))
    is_causal = "is_causal" in problem.keywords
    key = what, size, is_causal, problem.device, problem.dtype, problem.head_size, problem.value_size
    known = vars(kernel).setdefault("_depends_on", {})
    if key not in known:
        known[key] = isolated(
            problem.device, partial(_Trials(kernel, problem).any_fails, what, size, is_causal)
        )
    return known[key]


class _Trials:
    """Each says whether two calls differ, which would agree for a kernel that only looks at its tensors."""

    def __init__(self, kernel: Kernel, problem: Problem) -> None:
        self.kernel, self.problem = kernel, problem
        self.generator = torch.Generator().manual_seed(0)

    def any_fails(self, what: str, size: int, is_causal: bool) -> bool:
        trials: list[Callable[[], bool]]
        if what == "heads":
            trials = [partial(self.heads_apart, size, causal) for causal in {False, is_causal}]
        elif what == "queries":
            trials = [partial(self.queries_shuffled, n) for n in (_SHORT, size)]
        else:
            trials = [self.keys_doubled, *(partial(self.keys_shuffled, n) for n in (_SHORT, size))]
            trials += [partial(self.causal_last_queries, n) for n in (_SHORT, size) if is_causal]
        for trial in trials:
            # A shape that the kernel refuses proves nothing. If the call needs it, the call will raise.
            with suppress(Exception), torch.no_grad():
                if trial():
                    return True
        return False

    def heads_apart(self, heads: int, is_causal: bool) -> bool:
        q, k, v = self.random(_SHORT, _SHORT, heads)
        by_head = zip(
            *(tensor.split(1, 1) for tensor in (q, k, v, self.attend(q, k, v, is_causal))), strict=True
        )
        return any(self.differ(self.attend(q, k, v, is_causal), out) for q, k, v, out in by_head)

    def queries_shuffled(self, queries: int) -> bool:
        (q, k, v), order = self.random(queries, _SHORT), self.order(queries)
        return self.differ(self.attend(q[:, :, order], k, v), self.attend(q, k, v)[:, :, order])

    def keys_shuffled(self, keys: int) -> bool:
        (q, k, v), order = self.random(_SHORT, keys), self.order(keys)
        return self.differ(self.attend(q, k[:, :, order], v[:, :, order]), self.attend(q, k, v))

    def keys_doubled(self) -> bool:
        q, k, v = self.random(_SHORT, _SHORT)
        return self.differ(self.attend(q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1)), self.attend(q, k, v))

    def causal_last_queries(self, tokens: int) -> bool:
        """They see every key. A long call has one short side, which depends on how the kernel aligns it."""
        q, k, v = self.random(_SHORT, tokens)
        square = self.attend(q, k[:, :, :_SHORT], v[:, :, :_SHORT], True)
        if not self.differ(self.attend(q, k, v, True), square):  # Aligned top-left.
            q, k, v = self.random(tokens, _SHORT)
        last = slice(_SHORT - 1, None)
        return self.differ(self.attend(q, k, v, True)[:, :, last], self.attend(q, k, v)[:, :, last])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
        return self.kernel.forward(q, k, v, is_causal=is_causal, scale=self.problem.head_size**-0.5)[
            0
        ].float()

    def random(self, queries: int, keys: int, heads: int = 2) -> tuple[Tensor, Tensor, Tensor]:
        p = self.problem
        q, k, v = (
            torch.randn(1, heads, tokens, size, generator=self.generator).to(p.device, p.dtype)
            for tokens, size in ((queries, p.head_size), (keys, p.head_size), (keys, p.value_size))
        )
        return q, k, v

    def order(self, tokens: int) -> Tensor:
        return torch.randperm(tokens, generator=self.generator).to(self.problem.device)

    def differ(self, a: Tensor, b: Tensor) -> bool:
        """By more than rounding, which for 16-bit inputs may be that of an 8-bit kernel."""
        limit = 0.15 if self.problem.dtype in HALF or self.kernel.supports.approximate else 0.05
        if a.shape != b.shape:
            return True
        errors, sizes = (tensor.square().sum((0, 1, 3)) for tensor in (a - b, b))  # Of each query.
        return not (errors <= limit**2 * sizes.maximum(sizes.mean())).all()
