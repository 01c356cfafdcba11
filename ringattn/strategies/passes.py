"""From a strategy's name to the schedules of a call's forward and backward pass."""

from collections.abc import Callable, Iterator

from ringattn.runtime.schedule import AllReduce, Buffer, Operands, Schedule, Zero
from ringattn.strategies.allgather import AllGather
from ringattn.strategies.builder import Builder
from ringattn.strategies.hybrid import hybrid
from ringattn.strategies.job import Job, Strategy, replicated
from ringattn.strategies.reshard import Resharded, reshards
from ringattn.strategies.ring import Ring
from ringattn.strategies.ulysses import Ulysses
from ringattn.tensors import accum_dtype

BY_NAME: dict[str, Callable[[Job], Strategy]] = {
    "ring": Ring,
    "allgather": AllGather,
    "ulysses": Ulysses,
    "hybrid": hybrid,
}


def write_passes(name: str, job: Job) -> Iterator[Builder]:
    """One rank's operations, forward and then backward. The second can wait until the GPU is busy."""
    strategy = Resharded(job, BY_NAME[name]) if reshards(name, job) else BY_NAME[name](job)
    x, grad = _operands(job, ""), _operands(job, "d")
    forward = Builder(job.tuning.overlap and name != "hybrid")
    saved = strategy.forward(forward, x)
    forward.complete(x.out, x.lse if job.returns_lse else None, *saved)
    yield forward

    grad = grad._replace(lse=grad.lse if job.has_lse_gradient else None)
    backward = Builder(bool(forward.lag), forward.numbers)
    if job.plan.size > 1 and (tokens := replicated(job.plan, job.rank)).count:
        for share in filter(None, (grad.out, grad.lse)):  # Each rank has only a share of their gradient.
            backward.add(AllReduce(share, tokens, len(job.links.shape)))
    if job.mask and job.learns_mask:
        mask_grad = job.mask._replace(name="dmask", dtype=accum_dtype(job.heads.dtype))
        backward.add(Zero(mask_grad))
        grad = grad._replace(mask=mask_grad)
    strategy.backward(backward, x, grad)
    backward.complete(grad.q, grad.k, grad.v, grad.mask)
    yield backward


def schedules(name: str, job: Job) -> Iterator[Schedule]:
    return (builder.schedule() for builder in write_passes(name, job))


def _operands(job: Job, prefix: str) -> Operands:
    """The call's own tensors on this rank, or with the prefix "d" their gradients."""
    batch, heads, key_heads, size, value_size, dtype = job.heads[:6]
    plan = job.plan
    queries, keys = (plan.mask.samples * counts[job.rank] for counts in (plan.query_counts, plan.key_counts))
    return Operands(
        Buffer(prefix + "q", batch, (0, heads), (0, heads), queries, size, dtype),
        Buffer(prefix + "k", batch, (0, key_heads), (0, key_heads), keys, job.heads.key_size, dtype),
        Buffer(prefix + "v", batch, (0, key_heads), (0, key_heads), keys, value_size, dtype),
        Buffer(prefix + "out", batch, (0, heads), (0, heads), queries, value_size, dtype),
        Buffer(prefix + "lse", batch, (0, heads), (0, heads), queries, None, accum_dtype(dtype)),
        None if prefix else job.mask,
    )
