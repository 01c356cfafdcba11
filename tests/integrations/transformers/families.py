"""The census's tiny models beside copies that ringattn never touched."""

import copy

import pytest
import torch.distributed as dist

import ringattn

pytest.importorskip("transformers")

from scripts.census.compare import TOLERANCE, mean_over_ranks, step, worst_error
from scripts.census.tiny import tiny_model


class Pair:
    def __init__(self, mesh, name, options=None, **changes):
        self.reference = tiny_model(name, mesh.device_type, **changes)
        self.model = copy.deepcopy(self.reference)
        self.cp = ringattn.parallelize(self.model, mesh, **options or {})

    def check(self, batch, alone, checkpointing=(None,)):
        """Compare `batch` sharded with `alone` in one process. Checkpointing is off, or reentrant or not."""
        results = []
        for reentrant in checkpointing:
            self.model.gradient_checkpointing_disable()
            if reentrant is not None:
                self.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            results.append(mean_over_ranks(step(self.model, self.cp.shard_batch(batch))))
        if dist.get_rank():  # The means are the same on every rank.
            return 0.0
        expected = step(self.reference, alone)
        error, name = max(worst_error(actual, expected) for actual in results)
        assert error < TOLERANCE, (type(self.model).__name__, name, error)
        return error
