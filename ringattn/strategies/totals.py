"""The running totals of a rank's partial outputs and partial gradients."""

from ringattn.plan.heads import HeadChunk
from ringattn.plan.ranges import Range
from ringattn.runtime.schedule import AllReduce, Buffer, Merge, Operands, Part, Sinks
from ringattn.strategies.builder import Builder
from ringattn.strategies.job import Job, replicated
from ringattn.tensors import TokenIndex, accum_dtype


class Total:
    """Collects the parts of one buffer, and merges them chunk of heads by chunk."""

    def __init__(self, build: Builder, into: Buffer, chunks: list[Range], lse: Buffer | None = None) -> None:
        self._build, self._into, self._lse = build, into, lse
        self._parts: dict[Range, list[Part]] = {heads: [] for heads in chunks}
        self._newest = ""

    def add(self, buffer: Buffer, tokens: TokenIndex | None = None) -> None:
        self._newest = buffer.name
        for heads, parts in self._parts.items():
            if buffer.heads[0] <= heads[0] and heads[1] <= buffer.heads[1]:
                parts.append(Part(buffer.narrow(heads), tokens))

    def fold(self, *, but_newest: bool) -> None:
        """Merge the parts so far into one in float32, which frees them. The newest may not be ready yet."""
        build = self._build
        for heads, parts in self._parts.items():
            ready = [part for part in parts if not (but_newest and part.buffer.name == self._newest)]
            # Overlapped steps are small, so their parts can wait for a merge of three.
            if len(ready) >= 2 + build.lag:
                total = build.like(self._into, heads, dtype=accum_dtype(self._into.dtype))
                build.add(Merge(total, tuple(ready), self._lse, is_partial=True))
                parts[: len(ready)] = [Part(total)]

    def finish(self) -> None:
        for heads, parts in self._parts.items():
            lse = self._lse and self._lse.narrow(heads)
            self._build.defer(Merge(self._into.narrow(heads), tuple(parts), lse))


class Output(Total):
    def __init__(self, build: Builder, job: Job, x: Operands) -> None:
        super().__init__(build, x.out, [chunk.queries for chunk in job.head_chunks(x)], x.lse)
        self._job, self._x = job, x

    def finish(self) -> None:
        build, job, x = self._build, self._job, self._x
        if job.has_sinks:
            sunk = build.like(x.out)
            build.add(Sinks(_counted_queries(job), x._replace(out=sunk)))
            self.add(sunk)
        super().finish()
        if job.plan.size > 1 and (tokens := replicated(job.plan, job.rank)).count:
            # Each rank has met the replicated queries with its own keys only.
            build.add(AllReduce(x.out, tokens, len(job.links.shape), x.lse))


class Gradients:
    """The totals of dq, dk and dv."""

    def __init__(self, build: Builder, job: Job, x: Operands, grad: Operands) -> None:
        self._build, self._job, self._x, self._grad = build, job, x, grad
        chunks = job.head_chunks(x)
        self.q = Total(build, grad.q, [chunk.queries for chunk in chunks])
        self.k, self.v = (Total(build, into, [chunk.keys for chunk in chunks]) for into in (grad.k, grad.v))

    def add_local(self, chunks: list[HeadChunk]) -> None:
        """The gradients that the rank's own keys give, for some successive chunks of heads."""
        if chunks:
            first, last, job = chunks[0], chunks[-1], self._job
            heads = HeadChunk((first.queries[0], last.queries[1]), (first.keys[0], last.keys[1]))
            x, grad = self._x.narrow(heads), self._grad.narrow(heads)
            partial = self._build.attend_backward(job.local_step, x, grad)
            self.q.add(partial.q)
            self.k.add(partial.k)
            self.v.add(partial.v)

    def finish(self) -> None:
        if self._job.has_sinks:
            self._build.add(Sinks(_counted_queries(self._job), self._x, self._grad))
        for total in (self.q, self.k, self.v):
            total.finish()


def _counted_queries(job: Job) -> TokenIndex:
    """Those that meet their sink on this rank. Replicated queries do so only on the first."""
    return TokenIndex(p.span for p in job.plan.queries[job.rank] if not p.replicated or job.rank == 0)
