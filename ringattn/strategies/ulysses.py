"""DeepSpeed-Ulysses (Jacobs et al., 2023).

An all-to-all gives each rank some heads of all the tokens. It attends to them as one device would,
and a second all-to-all returns the output. Here the heads need not divide over the ranks, and they
go in chunks, so that one chunk travels while another is computed.
"""

from collections.abc import Iterator

from ringattn.runtime.schedule import Buffer, Operands, Zero
from ringattn.strategies.builder import Builder, pipeline
from ringattn.strategies.head_exchange import HeadExchange
from ringattn.strategies.job import Job, Tuning, replicated
from ringattn.strategies.ring import Ring


class Ulysses:
    """`pooled` is the attention between the all-to-alls. It is a ring, by default of one rank."""

    def __init__(self, job: Job, pooled: Job | None = None) -> None:
        pooled = pooled or job._replace(plan=job.plan.pooled(job.plan.size), rank=0)
        self.job, self._exchange = job, HeadExchange(job, job.plan.size // pooled.plan.size)
        self._attention = Ring(pooled._replace(tuning=Tuning(), saves=False))

    def forward(self, build: Builder, x: Operands) -> list[Buffer | None]:
        exchange = self._exchange

        def attend(chunk: int) -> int:
            self._attention.forward(build, exchange.operands(build, chunk, x))
            return chunk

        arriving = pipeline(self._seq_to_head(build, x.q, x.k, x.v, x.mask), 1)
        for chunk in pipeline(map(attend, arriving), build.lag):
            exchange.head_to_seq(build, chunk, [x.out, x.lse if self.job.returns_lse else None])
        if not self.job.saves:
            exchange.by_head.clear()  # Backward then exchanges the inputs and the results again.
        return [*exchange.by_head.values()] or [*x]

    def backward(self, build: Builder, x: Operands, grad: Operands) -> None:
        exchange, plan, rank = self._exchange, self.job.plan, self.job.rank
        # An output that travelled in eight bits is too coarse for backward, which then computes it again.
        recomputes = self.job.heads.eight_bit and not self.job.saves
        results = () if recomputes else (x.out, x.lse)

        def attend(chunk: int) -> int:
            if recomputes:
                self._attention.forward(build, exchange.operands(build, chunk, x))
            self._attention.backward(build, *(exchange.operands(build, chunk, each) for each in (x, grad)))
            return chunk

        arriving = pipeline(self._seq_to_head(build, grad.out, grad.lse, *x[:3], *results, x.mask), 1)
        for chunk in pipeline(map(attend, arriving), build.lag):
            exchange.head_to_seq(build, chunk, [grad.q, grad.k, grad.v, grad.mask])
        # Every rank has received the replicated tokens' gradients, and only the first keeps them.
        for shard in (grad.q, grad.k, grad.v):
            if exchange.rank and (tokens := replicated(plan, rank, keys=shard is not grad.q)).count:
                build.add(Zero(shard, tokens))

    def _seq_to_head(self, build: Builder, *shards: Buffer | None) -> Iterator[int]:
        for chunk in range(len(self._exchange.chunks)):
            self._exchange.seq_to_head(build, chunk, shards)
            yield chunk
