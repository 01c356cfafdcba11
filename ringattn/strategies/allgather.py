"""All-gather context parallelism, as in the training of Llama 3 (Grattafiori et al., 2024).

Queries stay where they are, and a rank gathers the keys of all other ranks at once. Backward
reduce-scatters their gradients. Here only the keys that the mask shows are gathered, and they come
in chunks of heads, so that later chunks arrive while earlier ones are computed.
"""

from ringattn.runtime.schedule import Buffer, Operands
from ringattn.strategies.builder import Builder, pipeline
from ringattn.strategies.job import Job
from ringattn.strategies.kv_exchange import Fetched, exchanges
from ringattn.strategies.totals import Gradients, Output


class AllGather:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._exchanges = exchanges(job, job.plan.size)  # One, or none if no rank needs another's keys.
        self._saved: list[Fetched] = []

    def forward(self, build: Builder, x: Operands) -> list[Buffer | None]:
        job, output = self.job, Output(build, self.job, x)
        gathered = self._gather(build, x)
        output.add(build.attend(job.local_step, x))
        for fetched in gathered:
            output.add(build.attend(fetched.step, fetched.x))
        output.finish()
        if job.saves and job.plan.fetches_a_halo:
            self._saved = gathered
        return [*x, *(buffer for fetched in self._saved for buffer in (fetched.x.k, fetched.x.v))]

    def backward(self, build: Builder, x: Operands, grad: Operands) -> None:
        job, totals = self.job, Gradients(build, self.job, x, grad)
        gathered = self._saved or self._gather(build, x)
        # The local blocks need no transfer. Half hide the first gather, and the rest the last scatter.
        chunks = job.head_chunks(x)
        early = 0 if self._saved else len(chunks) // 2
        totals.add_local(chunks[:early])
        partials = (
            (
                fetched,
                build.attend_backward(fetched.step, fetched.x, grad.narrow(fetched.chunk)),
            )
            for fetched in gathered
        )
        for fetched, partial in pipeline(partials, build.lag):
            totals.q.add(partial.q)
            fetched.exchange.send_back(build, partial, totals)
        totals.add_local(chunks[early:])
        totals.finish()

    def _gather(self, build: Builder, x: Operands) -> list[Fetched]:
        return [step.fetch(build, x, chunk) for chunk in self.job.head_chunks(x) for step in self._exchanges]
