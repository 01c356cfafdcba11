"""What `parallelize` returns for a diffusers transformer."""

from collections.abc import Mapping
from typing import Any

from diffusers import ModelMixin
from torch import Tensor

from ringattn.integrations.diffusers.forward import ForwardWrappers
from ringattn.integrations.parallel_model import ContextParallelModel, Run, backward, probe_loss
from ringattn.sharders import EquipartitionSharder


class DiffusersModel(ContextParallelModel):
    """The model takes and returns whole tensors, the same on every rank of the mesh."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._inner: Any = next(m for m in self._model.modules() if isinstance(m, ModelMixin))
        if isinstance(self._memory, str) or (self._memory and self._memory.tile):
            raise ValueError(
                'A diffusers model takes neither tiles nor "auto". Pass a ringattn.Memory with checkpoint, '
                "keep_attention or offload."
            )
        self._wrappers = ForwardWrappers(
            self._inner,
            self._mesh,
            self._dp_group,
            self._options,
            self._on_our_link(self._sharder or EquipartitionSharder),
            self._memory,
        )

    def _install(self) -> None:
        self._replicas.attach(self._inner)
        self._wrappers.install(self._inner)

    def _switch(self, enabled: bool) -> bool:
        was_enabled, self._wrappers.enabled = self._wrappers.enabled, enabled
        return was_enabled

    def _runs(self, batch: Mapping[str, Any]) -> tuple[Run, Run]:
        inputs = {
            name: value.detach() if isinstance(value, Tensor) else value for name, value in batch.items()
        }

        def run_sharded() -> Tensor:
            return backward(probe_loss(self._model(**inputs)[0]))

        def run_whole() -> Tensor:
            with self.disabled():
                return run_sharded()

        return run_whole, run_sharded
