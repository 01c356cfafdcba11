"""Call a context-parallel model as on one device: shard the batch, run the shard, and gather the outputs."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor, nn

from ringattn.integrations.transformers.batch import KEY
from ringattn.integrations.transformers.outputs import whole_output
from ringattn.integrations.transformers.shard import Shard
from ringattn.layers.call import uncompiled

if TYPE_CHECKING:
    from ringattn.integrations.transformers.model import TransformersModel

_SHIFTED_WITH_LABELS = ("support_ids", "score_ids")  # Inputs of TRL's fused head.


@uncompiled
def by_name(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


def whole_forward(
    cp: "TransformersModel", module: Any, run_shard: Callable[..., Any], batch: dict[str, Any]
) -> Any:
    """`module` is the model or its backbone, and `run_shard` its forward on a shard."""
    return_dict = batch.pop("return_dict", None)
    # Given labels that are not shifted, TRL's fused head has one output for each token but the last.
    drops_last = module is cp._inner and batch.get("fused_lm_head") and batch.get("shift_labels") is None
    for name in _SHIFTED_WITH_LABELS if drops_last else ():
        if isinstance(batch.get(name), Tensor):
            batch[name] = F.pad(batch[name][:, 1:], (0, 0, 0, 1), value=-1)
    inputs = cp._shard_in_group(batch)
    output = run_shard(**inputs, return_dict=True)

    is_language_model = cp._head == "causal" or type(module).__name__.endswith("ForMaskedLM")
    hides_logits = is_language_model and "labels" in inputs and not cp._step.wants_logits
    output = gathered(output, inputs, hides_logits)
    if drops_last and "log_probs" in output:
        output = type(output)(**{n: v[:, :-1] if v.dim() > 1 else v for n, v in output.items()})
    return (
        output if (module.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
    )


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
