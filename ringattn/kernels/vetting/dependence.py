"""Find out whether a user's kernel cares which samples, heads and tokens it is given."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringattn.kernels.contract import Kernel, Problem
from ringattn.kernels.vetting.trials import Fault, RandomInputs, reordered_tolerance, run_trial
from ringattn.kernels.vetting.verdicts import remembered

_SHORT = 64
_LONGEST = 8192  # It shows a window of 4,096, and a kernel can still afford a square mask of this side.


def depends_on(what: str, kernel: Kernel, problem: Problem, heads: int, tokens: int) -> bool:
    """`what` is "samples", "heads", or the positions of "queries" or "keys"."""
    is_causal, trials = "is_causal" in problem.keywords, _Trials(kernel, problem)
    lengths = _SHORT, min(_LONGEST, max(2 * _SHORT, 1 << (tokens - 1).bit_length()))
    cases: list[tuple[Any, ...]]
    if what in ("samples", "heads"):
        sizes = (2, 2, 0) if what == "samples" else (1, heads, 1)
        cases = [(trials.apart, *sizes, causal) for causal in {False, is_causal}]
    elif what == "queries":
        cases = [(trials.queries_shuffled, n) for n in lengths]
    else:
        cases = [(trials.keys_doubled,), *((trials.keys_shuffled, n) for n in lengths)]
        cases += [(trials.causal_last_queries, n) for n in lengths if is_causal]

    def fails(trial: Any, *arguments: Any) -> bool:
        question = trial.__name__, arguments, problem.device, problem.dtype, problem.sizes
        failure = remembered(kernel, question, lambda: run_trial(partial(trial, *arguments), problem))
        # A shape that the kernel refuses proves nothing. If the call needs it, the call will raise.
        return failure is not None and not failure.raised

    return any(fails(*case) for case in cases)


class _Trials:
    """Each makes two calls, which agree for a kernel that only looks at its tensors."""

    def __init__(self, kernel: Kernel, problem: Problem) -> None:
        self.kernel, self.problem = kernel, problem

    def apart(self, batch: int, heads: int, dim: int, is_causal: bool, inputs: RandomInputs) -> None:
        qkv = inputs.qkv(_SHORT, _SHORT, heads, batch)
        for *own, out in zip(
            *(t.split(1, dim) for t in (*qkv, self.attend(*qkv, causal=is_causal))), strict=True
        ):
            self.compare(self.attend(*own, causal=is_causal), out)

    def queries_shuffled(self, queries: int, inputs: RandomInputs) -> None:
        (q, k, v), order = inputs.qkv(queries, _SHORT), inputs.uniform(queries).argsort()
        self.compare(self.attend(q[:, :, order], k, v), self.attend(q, k, v)[:, :, order])

    def keys_shuffled(self, keys: int, inputs: RandomInputs) -> None:
        (q, k, v), order = inputs.qkv(_SHORT, keys), inputs.uniform(keys).argsort()
        self.compare(self.attend(q, k[:, :, order], v[:, :, order]), self.attend(q, k, v))

    def keys_doubled(self, inputs: RandomInputs) -> None:
        q, k, v = inputs.qkv(_SHORT, _SHORT)
        self.compare(self.attend(q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1)), self.attend(q, k, v))

    def causal_last_queries(self, tokens: int, inputs: RandomInputs) -> None:
        """They see every key. A long call has one short side, which depends on how the kernel aligns it."""
        q, k, v = inputs.qkv(_SHORT, tokens)
        square = self.attend(q, k[:, :, :_SHORT], v[:, :, :_SHORT], causal=True)
        if self.agree(self.attend(q, k, v, causal=True), square):  # Aligned top-left.
            q, k, v = inputs.qkv(tokens, _SHORT)
        last = slice(_SHORT - 1, None)
        self.compare(self.attend(q, k, v, causal=True)[:, :, last], self.attend(q, k, v)[:, :, last])

    @torch.no_grad()
    def attend(self, *qkv: Tensor, causal: bool = False) -> Tensor:
        return self.kernel.forward(*qkv, is_causal=causal, scale=self.problem.head_size**-0.5)[0].float()

    def compare(self, a: Tensor, b: Tensor) -> None:
        if not self.agree(a, b):
            raise Fault("the outputs differ")

    def agree(self, a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape:
            return False
        errors, sizes = (tensor.square().sum((0, 1, 3)) for tensor in (a - b, b))  # Of each query.
        limit = reordered_tolerance(self.kernel, self.problem.dtype)
        return bool((errors <= limit**2 * sizes.maximum(sizes.mean())).all())
