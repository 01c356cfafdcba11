"""What a running forward works on, and how its layers find that.

It is a `Shard`, or a `Step` of generation whose tokens every rank has, or `TokensAlone` in a trial run.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ringattn._torch.compiler import uncompiled
from ringattn._torch.recomputation import Scope
from ringattn.comm import Group
from ringattn.integrations.transformers.anatomy import name_of
from ringattn.integrations.transformers.batch import KEY, LOSS_KEYS, WholeBatch, filled
from ringattn.integrations.transformers.embeddings import LateEmbeddings
from ringattn.memory.recipe import Memory
from ringattn.memory.stages import Mix, mix_at_once
from ringattn.plan.ranges import Range
from ringattn.sharders import Sharder

NAME = "ringattn"  # In transformers' registries. A config names it while context parallelism is on.
RUNNING = "ringattn_running"  # The keyword that carries the context, once the model's hook has taken `KEY`.
ATTEND = "ringattn_attend"  # The keyword through which a layer's hook replaces its attention.


class Step(Protocol):
    """One forward within `generate`. See `generation/step.py`."""

    hf_cache: Any  # transformers' own, with the states of recurrent layers and indexers.
    valid: np.ndarray
    tokens: int
    own: np.ndarray
    last_position: Tensor | None

    @property
    def seen(self) -> np.ndarray: ...

    @property
    def counts(self) -> Tensor: ...

    def whole(self, tensor: Tensor) -> Tensor: ...

    def window(self, left: int) -> Tensor: ...

    def recent(self, layer: int, tensor: Tensor, count: int) -> Tensor: ...

    def attend(self, module: nn.Module, *inputs: Any, **options: Any) -> Tensor: ...


class TokensAlone:
    """In place of attention and the scans, each token gets a function of its own inputs."""

    router_logits: tuple[Tensor, ...] | None = None

    def __init__(self, last_position: Tensor) -> None:
        self.last_position = last_position

    @staticmethod
    def combine(main: Tensor, others: list[Tensor], dim: int) -> Tensor:
        """`main`, with a share of each token's values in the others. Tokens lie along `dim` in all."""
        shape = [1] * main.dim()
        shape[0], shape[dim] = len(main), main.shape[dim]
        shares = (other.movedim(dim, 1).reshape(shape[0], shape[dim], -1).mean(2).tanh() for other in others)
        return main + sum(share.view(shape).to(main.dtype) for share in shares)


class Shard:
    """One batch's state. It is a plain class, because DDP and FSDP2 take tuples among the keywords apart."""

    made_for = 0  # The id of the model. Others may take the shard too, as a pipeline's stages do.
    draws_per_token = False  # Whether the forward draws dropout masks.
    is_gathered = False  # Whether the model was given the whole batch, and will return whole outputs.
    is_pooled = False  # Whether it was given this rank's own batch, of which the shard is no part.
    implementation = "eager"  # The model's own attention, whose result a shard must give.
    checked: tuple[Any, ...] | bool = False  # The kind of call that is known to be exact, or True for all.
    step: Step | None = None  # Within `generate`.
    num_items: Tensor | None = None  # What this rank divides its summed token losses by.
    memory: Memory | str | None = None  # What was asked for.
    wants_logits = False  # Even beside labels, with `memory`.
    recipe = Memory()  # What was chosen.
    mix: Mix = staticmethod(mix_at_once)  # How a layer runs attention or a scan. A tile has its own.
    scoring_flops = 0.0  # Of the last indexer, for each pair of tokens. The memory's profile reads it.
    late: LateEmbeddings | None = None  # With `memory`, if no rank need embed the whole sequence.
    span: Range | None = None  # Which of the shard's tokens a tile holds.
    router_logits: tuple[Tensor, ...] | None = None  # On their way from the backbone to the auxiliary loss.

    def __init__(
        self,
        batch: WholeBatch,
        sharder: Sharder,
        kv_sharder: Sharder | None,
        options: dict[str, Any],
        groups: tuple[Group, ...],
        device: torch.device,
    ) -> None:
        self.seq_len = batch.seq_len  # Without the filler tokens that `WholeBatch.sharder` may add.
        self.sharder, self.options, self.groups, self.mesh = sharder, options, groups, batch.mesh
        self.is_multimodal, self.documents = batch.is_multimodal, batch.documents
        self.local_keys = (*LOSS_KEYS, *batch.extras)  # Even a multimodal model gets these sharded.
        self.has_positions = "position_ids" in batch.tokens
        given, places = batch.padded or (batch, None)
        self.given_shape, self._places = given.shape, places
        self.last_position = given.tokens["position_ids"].max() if self.has_positions else None

        self.block_mask = batch.block_mask
        positions = batch.path_positions()
        self.path_positions = None if positions is None else positions.to(device)

        mask = batch.tokens["attention_mask"]
        self.valid = self.take(mask).to(device)
        self.attention_mask = mask.to(device) if self.is_multimodal else self.valid  # The backbone's.
        self.whole_mask = filled(mask, sharder.seq_len).bool().numpy(force=True)
        self._boundaries = batch.boundaries(sharder.seq_len)
        self.kv_sharder, self.has_padding = kv_sharder, kv_sharder is not None

    def take(self, tensor: Tensor, dim: int = 1, filler: int = 0) -> Tensor:
        """This rank's tokens of a whole tensor."""
        return self.sharder.shard(filled(tensor, self.sharder.seq_len, dim, filler), dim)

    def unshard(self, tensor: Tensor, dim: int = 1) -> Tensor:
        whole = self.sharder.unshard(tensor, dim, sum_grad=True).narrow(dim, 0, self.seq_len)
        if self._places is None:
            return whole
        padded = whole.new_zeros(self.given_shape.numel(), *whole.shape[2:])
        return padded.index_copy(0, self._places.to(whole.device), whole[0]).unflatten(0, self.given_shape)

    def spans(self, sample: int) -> list[tuple[int, int]]:
        """Where each of a sample's documents starts and stops."""
        edges = self._boundaries[sample] if self._boundaries else [0, self.seq_len]
        return [(start, stop) for start, stop in pairwise(edges) if start < stop]


Context = Shard | TokensAlone | Step

# For models that do not pass their keywords on. It reaches recomputation, but not compiled code.
_running: Scope[Context] = Scope()


def running(context: Context | None) -> AbstractContextManager[None]:
    return nullcontext() if torch.compiler.is_compiling() else _running.set(context)


def find_context(keywords: Mapping[str, Any]) -> Context | None:
    if RUNNING in keywords:
        return keywords[RUNNING]
    return keywords[KEY] if KEY in keywords else _running_context()


@uncompiled
def _running_context() -> Context | None:
    return _running.get()


def find_shard(keywords: Mapping[str, Any]) -> Shard | None:
    return context if isinstance(context := find_context(keywords), Shard) else None


def step_of(context: Context) -> Step | None:
    if isinstance(context, Shard):
        return context.step
    return None if isinstance(context, TokensAlone) else context


def require_context(layer: nn.Module, keywords: Mapping[str, Any]) -> Context:
    if (context := find_context(keywords)) is None:
        raise ValueError(
            f"{name_of(layer)} got no sharded batch. Call model(**cp.shard_batch(batch)) or cp.generate, "
            "parallelize with whole_batches=True, or run inside `with cp.disabled():`. If the batch was "
            "sharded, this model does not pass keywords on to its layers: call the whole model, and compile "
            "only its layers."
        )
    return context
