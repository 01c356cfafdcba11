"""What `parallelize` returns for a transformers model."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ringattn._torch.data_parallel import is_flattened, is_under_fsdp
from ringattn.integrations.parallel_model import ContextParallelModel, Run
from ringattn.integrations.transformers.anatomy import (
    backbone_of,
    head_of,
    language_model_of,
    outermost_model,
)
from ringattn.integrations.transformers.batch import IGNORE, KEY, targets
from ringattn.integrations.transformers.context import RUNNING
from ringattn.integrations.transformers.guard import guard_all_models
from ringattn.integrations.transformers.install import (
    gather_whole_layers,
    hook_outermost,
    install,
    own_configs,
    uninstall,
)
from ringattn.integrations.transformers.migration import migrate
from ringattn.integrations.transformers.parallelism import (
    PARALLELISM,
    SETTINGS,
    Parallelism,
    hooked_model,
    is_copy,
    is_on,
    settings_of,
    shifts_labels,
    switch,
    total,
)
from ringattn.integrations.transformers.refusals import check_adapters, check_model, refusal
from ringattn.integrations.transformers.trial import needs_trial, objection_to, switches_of
from ringattn.integrations.transformers.verification import runs


class TransformersModel(ContextParallelModel):
    """The model takes this rank's shard from `shard_batch`, or with `whole_batches` a whole batch."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        outermost = outermost_model(self._model)
        # A head that pools runs on the gathered output of the backbone, which alone gets the hooks.
        self._inner = backbone_of(outermost) if head_of(outermost) == "pooled" else outermost
        check_adapters(self._model, self._batches == "own")
        check_model(self._inner)
        self.parallelism = Parallelism(
            self,
            self._mesh,
            self._group,
            self._dp_group,
            self._options,
            self._sharder,
            self._link_speed,
            self._memory,
        )

    def shard_batch(
        self, batch: Mapping[str, Any], *, num_items_in_batch: int | Tensor | None = None
    ) -> dict[str, Any]:
        model = self._inner
        guard_all_models()
        hook_outermost(model)
        inputs = self.parallelism.shard(model, batch, num_items_in_batch, self._dp_group)
        self._replicas.before_batch(with_dp_ranks=True)
        # The forward checks the model too, but that would break the graph of one that is compiled whole.
        if not needs_trial(model):
            inputs[KEY].checked = True
        elif self._can_run() and not objection_to(model, settings_of(model)["head"], model.forward, inputs):
            inputs[KEY].checked = switches_of(model, inputs)
        return inputs

    def count_labels(self, batches: Iterable[Mapping[str, Any]]) -> int:
        shifts = shifts_labels(self._inner)
        labels = (targets(batch, shifts) for batch in batches)
        count = sum(int((each != IGNORE).sum()) for each in labels if each is not None)
        return total(count, self._dp_group, self.parallelism.device(self._inner))

    def unshard(self, tensor: Tensor, shard: Mapping[str, Any], dim: int = 1) -> Tensor:
        if (state := shard.get(KEY, shard.get(RUNNING))) is None:
            raise ValueError("unshard takes the result of shard_batch, which knows where each token went.")
        return state.unshard(tensor, dim)

    def generate(self, input_ids: Tensor | None = None, **options: Any) -> Any:
        if not self._inner.can_generate():
            raise TypeError(
                f"{type(self._inner).__name__} cannot generate, since it has no language-model head."
            )
        with self.parallelism.asking(generates=True):
            return getattr(self._model, "generate", self._inner.generate)(inputs=input_ids, **options)

    def _is_taken(self, model: nn.Module) -> bool:
        migrate(model)
        return (hooked := hooked_model(model)) is not None and not is_copy(hooked)

    def _install(self) -> None:
        model, outermost = self._inner, outermost_model(self._model)
        if (before := vars(model).get(SETTINGS)) is None:  # A copy has its own configs already.
            own_configs(outermost)
        else:
            uninstall(model)
        install(model, self._batches)
        vars(model)[PARALLELISM] = self.parallelism
        self._replicas.attach(model)
        self._settings_before = before
        if self._memory is not None:
            gather_whole_layers(model)

        backbone = language_model_of(model).base_model
        is_due = needs_trial(model) and self._can_run() and _has_embeddings(backbone)
        if is_due and (objection := objection_to(backbone, "none", backbone.forward, {})):
            raise refusal(outermost, objection.reason) from objection.cause
        if (
            model is not outermost and self._batches == "shards"
        ):  # After the checks, so that the advice works.
            raise ValueError(
                f"{type(outermost).__name__} cannot take shards: its head is not known to treat each token "
                "alone, as ForCausalLM, ForMaskedLM and ForTokenClassification do. Pass whole_batches=True."
            )

    def _uninstall(self) -> None:
        uninstall(self._inner)
        if before := self._settings_before:
            install(self._inner, before["batches"])

    def _can_run(self) -> bool:
        """Whether the model has its weights outside a forward. If not, its trial waits for the first one."""
        model = self._inner
        has_weights = not any(p.is_meta or is_flattened(p) for p in model.parameters())
        is_on_device = self.parallelism.device(model).type == model.device.type
        return has_weights and is_on_device and is_on(model) and not any(map(is_under_fsdp, model.modules()))

    def _switch(self, enabled: bool) -> bool:
        was_enabled = is_on(self._inner)
        switch(self._inner, on=enabled)
        return was_enabled

    def _runs(self, batch: Mapping[str, Any]) -> tuple[Run, Run]:
        hook_outermost(self._inner)
        return runs(self.parallelism, self._model, self._inner, batch)


def _has_embeddings(backbone: Any) -> bool:
    """Without them only the whole model can be tried, on its first batch."""
    try:
        return backbone.get_input_embeddings() is not None
    except NotImplementedError:
        return False
