"""Call a context-parallel model as on one device: shard the batch, run the shard, and gather the outputs."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ringattn._torch.compiler import uncompiled
from ringattn.comm import Group
from ringattn.integrations.replicas import replicas_of
from ringattn.integrations.transformers.batch import KEY
from ringattn.integrations.transformers.context import Shard
from ringattn.integrations.transformers.fused_head import FUSED, as_if_shifted, without_last
from ringattn.integrations.transformers.outputs import whole_output
from ringattn.integrations.transformers.padding import asks_for
from ringattn.integrations.transformers.parallelism import Parallelism
from ringattn.integrations.transformers.refusals import has_adapters_by_sample
from ringattn.integrations.transformers.shards import head_in, run_shard
from ringattn.integrations.transformers.trial import needs_trial


def run_whole_batch(
    parallelism: Parallelism, model: Any, module: Any, forward: Callable[..., Any], batch: dict[str, Any]
) -> Any:
    """`forward` is that of `module`, which is the parallelized model or its backbone."""
    return_dict = batch.pop("return_dict", None)
    drops_last = module is model and batch.get(FUSED) and batch.get("shift_labels") is None
    drops_padding = _returns_only_losses(parallelism, model, module, batch)
    inputs = shard_in_group(parallelism, model, as_if_shifted(batch) if drops_last else batch, drops_padding)
    output = run_shard(model, module, forward, **inputs, return_dict=True)

    has_vocabulary = head_in(model, module) != "none" and module.get_output_embeddings() is not None
    output = gathered(output, inputs, has_vocabulary and "labels" in inputs and not parallelism.wants_logits)
    if drops_last and "log_probs" in output:
        output = without_last(output)
    return (
        output if (module.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
    )


@uncompiled
def _returns_only_losses(parallelism: Parallelism, model: Any, module: Any, batch: Mapping[str, Any]) -> bool:
    """Those are zero at padding without a target, so it need not be computed."""
    if head_in(model, module) != "causal" or batch.get("labels") is None or has_adapters_by_sample(model):
        return False
    keep = batch.get("logits_to_keep")
    has_logits = parallelism.wants_logits or isinstance(keep, Tensor) or keep
    has_more = asks_for("hidden_states", model, batch) or asks_for("router_logits", model, batch)
    return bool(batch.get(FUSED)) or not (has_logits or has_more or needs_trial(model))


@uncompiled
def shard_in_group(
    parallelism: Parallelism, model: Any, batch: Mapping[str, Any], drops_padding: bool = False
) -> dict[str, Any]:
    """A whole batch's loss is its own, and not that of all data-parallel ranks."""
    inputs = parallelism.shard(model, batch, None, Group(), drops_padding)
    replicas_of(model, parallelism.group, parallelism.dp_group).before_batch(with_dp_ranks=False)
    inputs[KEY].is_gathered = True
    if parallelism.in_lockstep:  # The auxiliary loss can then count all ranks' tokens.
        inputs[KEY].groups = parallelism.group, parallelism.dp_group
    return inputs


@uncompiled
def gathered(output: Any, inputs: dict[str, Any], hides_logits: bool = False) -> Any:
    shard: Shard = inputs[KEY]
    keep, fields = inputs.get("logits_to_keep"), {}
    for name, value in output.items():
        if name == "logits" and (isinstance(keep, Tensor) or keep):  # Those are whole already.
            fields[name] = value
        elif name != "logits" or not hides_logits:
            fields[name] = whole_output(name, value, shard)
    return type(output)(**fields)
