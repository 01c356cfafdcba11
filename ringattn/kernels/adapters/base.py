"""What a built-in kernel knows of itself beyond the contract: its speeds and its known faults."""

from dataclasses import replace
from typing import ClassVar

from ringattn.kernels.contract import Kernel, Problem
from ringattn.tensors import hardware


class Adapter(Kernel):
    """A kernel is built in if it is one of these."""

    # What else, besides the GPU and torch, decides which code it runs. With None, no release vouches for
    # it, because a release's number says little about its build or the adapter has met only a stand-in.
    releases: ClassVar[tuple[str, ...] | None] = ()
    package: ClassVar[str | None] = None  # What to install for it, if that is worth advising.
    rocm_fault: ClassVar[str | None] = None
    needs_smooth_keys: ClassVar[bool] = False  # Whether the call must take the keys' mean out first.
    # From the benchmark on an H100: its speed by head sizes, in rising order, and the
    # share of its time that each option adds.
    _tflops: ClassVar[dict[tuple[int, int], float]] = {}
    _option_costs: ClassVar[dict[str, float]] = {}

    def known_fault(self, problem: Problem) -> str | None:
        """Why it fails on this GPU or release, on a problem that its declaration allows."""
        if problem.device.type != "cuda":
            return None
        gpu = hardware.gpu(problem.device)
        return self.rocm_fault if gpu.is_rocm else self._cuda_fault(gpu, problem)

    def _cuda_fault(self, gpu: hardware.Gpu, problem: Problem) -> str | None:
        return None

    def needs_self_check(self, problem: Problem) -> bool:
        """Whether it has never been run on this GPU with these releases."""
        if self.releases is None:
            return True
        return problem.device.type == "cuda" and not hardware.is_tested(problem.device, *self.releases)

    def flops_per_second(self, problem: Problem) -> float:
        """On long sequences. Heads below 64 count as 64, since they are slow on any kernel."""
        head_size, value_size = (max(size, 64) for size in problem.sizes)
        long = replace(problem, head_size=head_size, value_size=value_size, flops=1e18, ragged=False)
        return long.flops / self.seconds(long)

    def _speed(self, problem: Problem) -> float:
        tflops = self.supports.tflops
        if self._tflops:  # A head takes as long as the next larger one that was measured.
            larger = (
                own for own in self._tflops if problem.head_size <= own[0] and problem.value_size <= own[1]
            )
            sizes = next(larger, max(self._tflops))
            tflops = self._tflops[sizes] * min(sum(problem.sizes) / sum(sizes), 1)
        return tflops / (1 + sum(self._option_costs.get(option, 0) for option in problem.options))
