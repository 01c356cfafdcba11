"""One call that makes a transformers or diffusers model context-parallel."""

from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from ringattn.comm import Group, Mesh, agreement
from ringattn.integrations.parallel_model import ContextParallelModel
from ringattn.memory.recipe import Memory
from ringattn.sharders import Sharder
from ringattn.sharders.describe import flag


def parallelize(
    model: nn.Module,
    mesh: Mesh,
    *,
    dp_mesh: Mesh = None,
    strategy: str = "auto",
    kernel: Any = "auto",
    sharder: Callable[..., Sharder] | None = None,
    link_speed: float | tuple[float, ...] | None = None,
    whole_batches: bool = False,
    own_batches: bool = False,
    memory: Memory | Literal["auto"] | None = None,
) -> ContextParallelModel:
    """Make a transformers or diffusers model context-parallel, in place.

    The mean of the ranks' losses is the one-process loss, and after backward every rank has the one-process
    gradients. DDP, FSDP2 or DeepSpeed may span all data- and context-parallel ranks, and need no scaling.
    Without them ringattn averages the gradients, and gives every rank the first one's weights. State-dict
    keys don't change.

    Args:
        model: The model, or a wrapper around it such as a `PeftModel`.
        mesh: The ranks that share a sequence. They must all call it.
        dp_mesh: The ranks that hold different batches.
        strategy, kernel: As for `attention`.
        sharder: A sharder class, or a function with its signature. By default each batch gets
            the one that suits it.
        link_speed: As for a sharder. By default it is read from the topology.
        whole_batches: A transformers model then takes the whole batch and returns what one process would,
            the same on every rank of `mesh`. But given labels, a language model returns logits only for
            `logits_to_keep`. A diffusers model always works this way.
        own_batches: Every rank then gives a transformers model a batch of its own, as under DDP, and gets
            what it would alone. Inside, all ranks' documents are balanced over `mesh`, which is all
            data-parallel ranks. Given labels, a language model returns logits only for `logits_to_keep`,
            or in evaluation mode without gradients.
        memory: A `Memory`, or "auto" for each batch's fastest recipe that fits. With either, a language
            model that is given labels builds no logits but those of `logits_to_keep`, and its output has
            `token_losses`: the cross-entropy of each target, and 0 where there is none.

    Returns:
        A `ContextParallelModel`, which shards batches and gathers outputs. Go on calling `model` itself.

    Raises:
        TypeError: It is not a transformers or diffusers model.
        ValueError: The model cannot be made exact, and the message names the layer; or it is already
            context-parallel; or the meshes overlap.

    Example:
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(vocab_size=100, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        model = LlamaForCausalLM(config).to(device)
        cp = ringattn.parallelize(model, mesh)
        ids = torch.randint(100, (2, 37))
        model(**cp.shard_batch({"input_ids": ids, "labels": ids})).loss.backward()
    """
    group, options = Group.of(mesh), {"strategy": strategy, "kernel": kernel}
    with agreement(group) as fields:
        fields.update({"the model": type(model).__name__, "whole_batches": str(whole_batches)})
        fields.update({"own_batches": str(own_batches), "memory": str(memory)})
        if flag(whole_batches, "whole_batches") & flag(own_batches, "own_batches"):
            raise ValueError("whole_batches and own_batches exclude each other. Pass one of them.")
        batches: Any = "own" if own_batches else "whole" if whole_batches else "shards"
        kind = _class_for(model, own_batches)
        cp = kind(model, mesh, dp_mesh, options, sharder, link_speed, batches, memory)
    try:
        with agreement(group):
            cp._install()
    except Exception:
        cp._uninstall()
        raise
    return cp


def _class_for(model: nn.Module, own_batches: bool) -> type[ContextParallelModel]:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(module).__mro__}
        if ("transformers", "PreTrainedModel") in bases:
            from ringattn.integrations.transformers.model import TransformersModel
            from ringattn.integrations.transformers.own_batches.model import OwnBatchesModel

            return OwnBatchesModel if own_batches else TransformersModel
        if ("diffusers", "ModelMixin") in bases:
            from ringattn.integrations.diffusers.model import DiffusersModel

            if own_batches:
                raise ValueError("own_batches is for transformers models. Leave it out.")
            return DiffusersModel
    raise TypeError(
        f"parallelize takes a transformers or diffusers model; got {type(model).__name__}. For a diffusers "
        "pipeline pass its transformer; for any other model use ringattn.context_parallel or "
        "ringattn.attention."
    )
