"""Ring Attention (Liu, Zaharia and Abbeel, 2023).

Queries stay where they are. At step s, a rank attends to the keys of the rank s places before it,
while the keys for the next step arrive. It differs from the paper in two ways. Keys come straight
from their owner, and only those that the mask shows. And their gradients go straight back, instead
of travelling round the ring in float32.
"""

from collections.abc import Iterable

from ringattn.runtime.schedule import Buffer, Operands
from ringattn.strategies.builder import Builder, pipeline
from ringattn.strategies.job import Job
from ringattn.strategies.kv_exchange import Fetched, exchanges
from ringattn.strategies.totals import Gradients, Output


class Ring:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._exchanges = exchanges(job, job.tuning.ranks_per_step)
        self._saved: list[Fetched] = []

    def forward(self, build: Builder, x: Operands) -> list[Buffer | None]:
        job, output = self.job, Output(build, self.job, x)
        arriving = self._fetch(build, x)
        output.add(build.attend(job.local_step, x))  # It hides the first fetch.
        for fetched in arriving:
            output.fold(but_newest=job.tuning.overlap)
            output.add(build.attend(fetched.step, fetched.x))
            if job.saves and job.plan.fetches_a_halo:
                self._saved.append(fetched)
        output.finish()
        return [*x, *(buffer for fetched in self._saved for buffer in (fetched.x.k, fetched.x.v))]

    def backward(self, build: Builder, x: Operands, grad: Operands) -> None:
        job, totals = self.job, Gradients(build, self.job, x, grad)
        arriving = self._saved or self._fetch(build, x)
        # The local blocks need no transfer. Half hide the first fetch, and the rest the last return.
        chunks = job.head_chunks(x)
        early = 0 if self._saved else len(chunks) // 2
        totals.add_local(chunks[:early])
        partials = (
            (
                fetched,
                build.attend_backward(fetched.step, fetched.x, grad.narrow(fetched.chunk)),
            )
            for fetched in arriving
        )
        for fetched, partial in pipeline(partials, build.lag):
            totals.q.add(partial.q)
            totals.q.fold(but_newest=False)
            totals.k.fold(but_newest=True)
            totals.v.fold(but_newest=True)
            fetched.exchange.send_back(build, partial, totals)
        totals.add_local(chunks[early:])
        totals.finish()

    def _fetch(self, build: Builder, x: Operands) -> Iterable[Fetched]:
        """Each step's keys and values. The fetch for one step starts before the previous one is computed."""
        chunks = self.job.head_chunks(x)
        return pipeline((step.fetch(build, x, chunk) for chunk in chunks for step in self._exchanges), 1)
