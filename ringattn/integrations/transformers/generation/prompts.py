"""The new tokens of one forward: which samples are alike, and where a long prompt is cut."""

import copy
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ringattn.integrations.transformers.anatomy import language_model_of, recurrent_layers
from ringattn.integrations.transformers.batch import MEDIA
from ringattn.integrations.transformers.known_models import has_users_code, mixing_functions

CHUNK_TOKENS = 32_768  # The most that a rank computes at once, over all samples.
SHARDED_FROM = 512  # Tokens a rank. A shorter turn is faster whole, since no key then moves.


class Prompt:
    """`batch` has the model's keywords. Its mask covers the `past` cached tokens too."""

    valid: np.ndarray | None = None  # The mask, once it has been read. A decoding step does not wait for it.

    def __init__(self, batch: dict[str, Any], past: int) -> None:
        self.batch, self.past = {name: value for name, value in batch.items() if value is not None}, past
        self.samples, self.tokens = self.batch[
            "inputs_embeds" if "inputs_embeds" in self.batch else "input_ids"
        ].shape[:2]
        encoded = self.batch.get("mm_encoder_outputs", {}).values()  # Empty for text alone.
        self.has_media = any(name.startswith(MEDIA) for name in self.batch) or any(
            each is not None for each in encoded
        )

    def read_mask(self) -> None:
        mask, shape = self.batch.get("attention_mask"), (self.samples, self.past + self.tokens)
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != shape):
            raise ValueError(
                f"attention_mask must be {list(shape)}: the cache's tokens, and then the new ones."
            )
        self.valid = np.ones(shape, dtype=bool) if mask is None else mask.bool().numpy(force=True)

    def check(self, model: Any, cached: np.ndarray | None) -> None:
        """`cached` says which of the cache's tokens were valid when they came."""
        assert self.valid is not None
        if (self.valid.any(1) & ~self.valid[:, -1]).any():
            raise ValueError(
                "With context parallelism, each turn is padded on the left only. Set the tokenizer's "
                "padding_side='left'."
            )
        if cached is None:
            return
        kept = self.valid[:, : self.past]
        if (kept != cached & (cached.cumsum(1) <= kept.sum(1, keepdims=True))).any():
            raise ValueError(
                "attention_mask may hide a cache's last tokens, and must leave the others as they were."
            )
        if self.tokens > 1 and drops_its_state(model):
            raise ValueError("In transformers, Mamba 1 forgets its state at a new turn. Leave out the cache.")

    def of_samples(self, samples: np.ndarray) -> "Prompt":
        if len(samples) == self.samples:
            return self
        fewer, index = copy.copy(self), torch.from_numpy(samples)
        fewer.samples, fewer.valid = len(samples), None if self.valid is None else self.valid[samples]
        fewer.batch = self.batch | {
            name: tensor.index_select(dim, index.to(tensor.device))
            for name, tensor, dim in self.by_token()
            if tensor.shape[dim] > 1
        }
        return fewer

    def piece(self, start: int, stop: int) -> dict[str, Any]:
        """The keywords for some of the tokens. What covered the cached tokens covers all before `stop`."""
        if stop - start == self.tokens:
            return self.batch
        pieces = {}
        for name, tensor, dim in self.by_token():
            first = 0 if name == "attention_mask" else tensor.shape[dim + 1] - self.tokens + start
            pieces[name] = tensor.narrow(dim + 1, first, tensor.shape[dim + 1] - self.tokens + stop - first)
        return self.batch | pieces

    def by_token(self) -> list[tuple[str, Tensor, int]]:
        """Each tensor that has a value for every token, with the dimension of its samples."""
        tensors = [(name, t) for name, t in self.batch.items() if isinstance(t, Tensor) and t.dim() > 1]
        found = [(name, t, int(name == "position_ids" and t.dim() == 3)) for name, t in tensors]
        return [
            (name, t, dim)
            for name, t, dim in found
            if t.shape[dim] in (1, self.samples)
            and t.shape[dim + 1] in (self.tokens, self.past + self.tokens)
        ]

    def cuts(self, ranks: int, is_one_piece: bool) -> list[tuple[int, int, bool]]:
        """The range of each step, and whether to shard it. A sharded one has padding only at its start."""
        if self.valid is None:
            return [(0, self.tokens, False)]
        valid = self.valid[:, self.past :]
        # After each, the next piece would begin with some sample's padding.
        edges = [0, *(np.flatnonzero((valid[:, :-1] > valid[:, 1:]).any(0)) + 1).tolist(), self.tokens]
        is_opening, least = not self.past and len(edges) == 2, SHARDED_FROM * ranks
        if is_one_piece or self.has_media:
            return [(0, self.tokens, is_opening or (len(edges) == 2 and self.tokens >= least))]
        spans: list[tuple[int, int, bool]] = []
        done = 0
        for start, stop in pairwise(edges):
            # Recurrent layers take a single token for a step of decoding, and would not hide its padding.
            start, stop = start + (start - done == 1), stop - (self.tokens - stop == 1)
            if is_opening or stop - start >= least:
                spans += (done, start, False), (start, stop, True)
                done = stop
        steps = []
        for start, stop, is_sharded in (*spans, (done, self.tokens, False)):
            most = max(CHUNK_TOKENS * (ranks if is_sharded else 1) // self.samples, 4)
            count = -(-(stop - start) // most)
            ends = np.linspace(start, stop, count + 1).astype(int).tolist()
            steps += [(a, b, is_sharded) for a, b in pairwise(ends)]
        return steps


def drops_its_state(model: Any) -> bool:
    functions = map(mixing_functions, recurrent_layers(language_model_of(model)))
    return any(own and "mamba_selective_scan" in own[0] for own in functions)


def _may_tell_samples_apart(model: nn.Module) -> bool:
    """As by a hook that steers one of them, an adapter for each, or dropout."""
    parts = [part for part in model.modules() if part is not model]
    rates = (getattr(part, name, 0) for part in parts if part.training for name in ("p", "attention_dropout"))
    return has_users_code(model, parts) or any(isinstance(rate, float) and rate for rate in rates)


def distinct_samples(model: nn.Module, prompt: Prompt, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first sample of each kind, and each sample's kind. Alike samples come from one row of the cache."""
    by_token = prompt.by_token()
    has_more = sum(isinstance(value, Tensor) for value in prompt.batch.values()) > len(by_token)
    if (
        prompt.has_media
        or has_more
        or "inputs_embeds" in prompt.batch
        or len(set(rows.tolist())) == len(rows)
        or _may_tell_samples_apart(model)
    ):
        return np.arange(len(rows)), np.arange(len(rows))
    # A decoding step's mask is as long as the cache, and alike in samples that were alike.
    tensors = [
        t.movedim(dim, 0) for name, t, dim in by_token if prompt.valid is not None or name == "input_ids"
    ]
    arrays = [t.numpy(force=True) for t in tensors if len(t) > 1]
    kinds: dict[Any, int] = {}
    found = [
        kinds.setdefault((row, *(a[i].tobytes() for a in arrays)), len(kinds)) for i, row in enumerate(rows)
    ]
    return np.unique(found, return_index=True)[1], np.array(found)


def joined(outputs: list[Any], rows: np.ndarray) -> Any:
    """The steps' outputs as one, for each sample. `generate` reads only the last logits."""
    output = outputs[-1]
    if outputs[1:] and output.get("hidden_states"):
        output.hidden_states = tuple(
            torch.cat(own, dim=1) for own in zip(*(o.hidden_states for o in outputs), strict=True)
        )
    if len(output.logits) < len(rows):
        output.logits = output.logits[rows.tolist()]
        if output.get("hidden_states"):
            output.hidden_states = tuple(hidden[rows.tolist()] for hidden in output.hidden_states)
    return output
