"""What `parallelize` returns for a diffusers transformer."""

import re
from collections.abc import Mapping
from typing import Any

from diffusers import ModelMixin
from torch import Tensor

from ringattn.integrations.diffusers.forward import ForwardWrappers, parameter_names
from ringattn.integrations.diffusers.plans import PLANS
from ringattn.integrations.parallel_model import ContextParallelModel, Run, backward, probe_loss, wrap_forward
from ringattn.sharders import EquipartitionSharder

# What torch.compile and the checkpoint wrapper add to a module's name.
_WRAPPERS = re.compile(r"\.(_orig_mod|_checkpoint_wrapped_module)\b")


class DiffusersModel(ContextParallelModel):
    """The model takes and returns whole tensors, the same on every rank of the mesh."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._inner: Any = next(m for m in self._model.modules() if isinstance(m, ModelMixin))
        plan = next(
            (PLANS[base.__name__] for base in type(self._inner).__mro__ if base.__name__ in PLANS), None
        )
        if plan is None:
            raise ValueError(
                f"{type(self._inner).__name__} cannot be made context-parallel: which of its tensors hold "
                f"tokens is known only for {', '.join(PLANS)}. Shard it yourself, with "
                "ringattn.context_parallel."
            )
        if (
            getattr(getattr(self._inner, "_parallel_config", None), "context_parallel_config", None)
            is not None
        ):
            raise ValueError("The model already uses diffusers' own context parallelism. Use one of the two.")
        self._wrappers = ForwardWrappers(
            plan, self._mesh, self._options, self._sharder or EquipartitionSharder
        )

    def _install(self) -> None:
        wrappers, plan = self._wrappers, self._wrappers.plan
        # A wrapper and the module inside it have one name, and the inner comes last.
        modules = {_WRAPPERS.sub("", name): module for name, module in self._inner.named_modules()}
        for name, module in modules.items():
            pattern = re.sub(r"\.\d+\b", ".*", name)
            if pattern in plan.attention:
                wrap_forward(module, wrappers.attention, name, module)
            if dims := plan.inputs.get(name) or plan.inputs.get(pattern):
                wrap_forward(module, wrappers.inputs, dims, parameter_names(module.forward))
            if name in plan.outputs:
                wrap_forward(module, wrappers.outputs, plan.outputs[name])
        wrap_forward(self._inner, wrappers.model, self._inner)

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
