"""`memory=` for a transformers model: choose a recipe for the batch, and apply it for one forward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ringattn._torch.compiler import outside_graph, uncompiled
from ringattn._torch.modules import CALL_METHODS
from ringattn.integrations.transformers.anatomy import decoder_of, multimodal_parts
from ringattn.integrations.transformers.context import Shard
from ringattn.integrations.transformers.embeddings import LateEmbeddings
from ringattn.integrations.transformers.fused_head import FUSED
from ringattn.integrations.transformers.known_models import is_stock
from ringattn.integrations.transformers.memory.choice import choose, profile_for
from ringattn.integrations.transformers.memory.head import forward_without_logits, with_token_losses
from ringattn.integrations.transformers.memory.layers import applying
from ringattn.integrations.transformers.vision_encoder import LATE_EMBEDDINGS
from ringattn.memory.layers import around, is_checkpointed, without_other_checkpoints
from ringattn.memory.recipe import Memory


@outside_graph
def forward_in_little_memory(
    as_compiled: Callable[..., Any],
    module: Any,
    forward: Callable[..., Any],
    shard: Shard,
    tiles_head: bool,
    kept: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`kept` are the local positions whose logits are wanted beside the loss, if any are."""
    must_checkpoint, backbone = is_checkpointed(module), decoder_of(module)
    with ExitStack() as stack:
        stack.enter_context(without_other_checkpoints(module))
        profile = profile_for(module, forward, shard, kwargs)

        logits = _tokens_with_logits(shard, tiles_head, kept, kwargs)

        def begin(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            shard.recipe = choose(module, profile, shard, must_checkpoint, logits)
            with applying(shard.recipe, backbone):
                return as_compiled(inner)(*args, **kwargs)

        run = partial(begin, forward)
        if shard.is_multimodal:
            # The choice waits until the encoders have taken their memory. Only they could say how much.
            asked = shard.memory if isinstance(shard.memory, Memory) else Memory(checkpoint=True)
            for_encoders = Memory(checkpoint=asked.checkpoint or must_checkpoint, offload=asked.offload)
            stack.enter_context(applying(for_encoders, module, but=backbone))
            stack.enter_context(around(backbone, outside_graph(lambda _, *a, **k: begin(*a, **k))))
            stack.enter_context(_embedding_late(module, shard, kwargs))
            run = as_compiled(forward)
        if tiles_head:
            return forward_without_logits(module, run, kept, *args, **kwargs)
        output = run(*args, **kwargs)
        return output if shard.is_pooled else with_token_losses(output, kwargs)


def _tokens_with_logits(shard: Shard, tiles_head: bool, kept: Any, keywords: dict[str, Any]) -> int:
    if tiles_head or keywords.get(FUSED) or isinstance(keywords.get("logits_to_keep"), Tensor):
        return 0 if kept is None else len(shard.valid) * len(kept)
    if shard.is_pooled or (shard.is_gathered and (shard.wants_logits or keywords.get("labels") is None)):
        return shard.given_shape.numel()
    return shard.valid.numel()


@contextmanager
def _embedding_late(model: Any, shard: Shard, keywords: dict[str, Any]) -> Iterator[None]:
    parts = multimodal_parts(model)
    is_known = parts and model.config.model_type in LATE_EMBEDDINGS and is_stock(parts.owner)
    is_given = any(keywords.get(name) is not None for name in ("inputs_embeds", "mm_encoder_outputs"))
    if not is_known or is_given or shard.is_pooled or shard.groups[0].size == 1:
        yield
        return
    shard.late = LateEmbeddings(shard.groups[0], shard.sharder)
    try:
        with around(model.get_input_embeddings(), uncompiled(shard.late.in_place_of_words), *CALL_METHODS):
            yield
    finally:
        shard.late = None
