"""Turn what a collator gives into this rank's shard of it."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ringattn.comm import Group
from ringattn.masks.reading import pattern_of
from ringattn.sharders import Sharder, plan_of
from ringattn.sharders.sharder import multiple_in

IGNORE = -100
KEY = "ringattn_shard"
LOSS_KEYS = ("labels", "shift_labels", "num_items_in_batch")  # In any model, these are about the shard.

# They describe the whole sequence to other kernels, and the sharder replaces them.
_SUPERSEDED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position")
# How the names begin of a multimodal model's inputs that have the batch's shape only by chance.
MEDIA = ("pixel_", "image_", "video_", "audio_", "input_features", "feature_")
_READ_FROM_KEYWORDS = {"token_type_ids", "mm_token_type_ids", "block_sequence_ids", "position_ids"}
_MASKS = {"attention_mask", "block_mask"}  # With either, positions that restart are only positions.
_REFUSED = (
    "past_key_values",
    "cache",
    "cache_params",
    "use_cache",
    "output_attentions",
    "encoder_hidden_states",
    "deepstack_visual_embeds",
)


class WholeBatch:
    """A checked batch, with its mask, positions and documents spelled out and its labels shifted."""

    # If its padding was dropped: the batch that had it, and where in that, flattened, this one's tokens lie.
    padded: "tuple[WholeBatch, Tensor] | None" = None

    def __init__(
        self, batch: Mapping[str, Any], model: nn.Module, mesh: Any, shift: bool, is_multimodal: bool
    ) -> None:
        given = _checked(batch, is_multimodal)
        sample_labels = {"labels": given.pop("labels")} if _has_sample_labels(given) else {}
        if sample_labels and model.base_model is not model:
            raise ValueError(f"labels has one entry a sample, but {type(model).__name__} needs one a token.")
        inputs = given["input_ids"] if "input_ids" in given else given["inputs_embeds"]
        batch_size, self.seq_len = self.shape = inputs.shape[:2]
        self.mesh, self.is_multimodal = mesh, is_multimodal
        self.documents = _documents(given, batch_size, self.seq_len)
        self.block_mask = given.pop("block_mask", None)
        if self.block_mask is not None:
            _check_block_mask(self.block_mask, batch_size, self.seq_len)
        self.num_items_in_batch = given.pop("num_items_in_batch", None)
        if "position_ids" not in given and not is_multimodal:  # Those work out their own, from the images.
            given["position_ids"] = _positions(given, self.documents, model, inputs)
        self._text_positions = _text_positions(given)
        if (positions := given.get("position_ids")) is not None:
            positions = positions.expand(*positions.shape[:-2], *self.shape)
            given["position_ids"] = positions.movedim(0, -1) if positions.dim() == 3 else positions
        given.setdefault("attention_mask", torch.ones(self.shape, dtype=torch.long, device=inputs.device))
        if (labels := targets(given, shift)) is not None:
            given |= {"labels": labels, "shift_labels": labels} if shift else {"labels": labels}
        given = {name: value for name, value in given.items() if name not in _SUPERSEDED}
        # A multimodal model takes its own inputs whole, and they are sharded at its language model.
        taken_whole = _stock_inputs(model) if is_multimodal else set()
        # Each is `[batch, seq_len, ...]`, even M-RoPE's positions: see `for_model`.
        self.tokens = {
            name: value
            for name, value in given.items()
            if isinstance(value, Tensor) and value.shape[:2] == self.shape
            if not (name in taken_whole and name.startswith(MEDIA))
        }
        self.rest = {name: value for name, value in given.items() if name not in self.tokens} | sample_labels
        # The user's own tensors, such as a teacher's scores, belong beside a multimodal model's local logits.
        self.extras = self.tokens.keys() - taken_whole - set(LOSS_KEYS) if is_multimodal else set()

    def for_model(self, tokens: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
        """The model's keywords, with these in place of `tokens`."""
        if "position_ids" in tokens and tokens["position_ids"].dim() == 3:
            tokens = tokens | {"position_ids": tokens["position_ids"].movedim(-1, 0)}
        moved = self.rest | tokens if self.is_multimodal else tokens
        return self.rest | {
            name: value.to(device) for name, value in moved.items() if isinstance(value, Tensor)
        }

    def path_positions(self) -> Tensor | None:
        """What a window counts in under a `block_mask`, as along a tree's path. None means token indices."""
        positions = self._text_positions
        if self.block_mask is None or positions is None or (positions.diff() == 1).all():
            return None
        return positions.expand(self.shape)

    def boundaries(self, length: int) -> list[list[int]] | None:
        """`cu_seqlens`, with any filler as a document of its own so that no valid token sees it."""
        if length == self.seq_len:
            return self.documents
        return [[*edges, length] for edges in self.documents or [[0, self.seq_len]] * self.shape[0]]

    def sharder(self, build: Callable[..., Sharder], least: int, is_prompt: bool) -> Sharder:
        """Models cannot reshape an empty shard, so append filler tokens until every rank has `least`."""
        enough = least * Group.of(self.mesh).size
        for length in (max(self.seq_len, enough), self.seq_len + 2 * enough):
            if self.block_mask is not None and length > self.seq_len:
                raise ValueError("With a block_mask every rank needs a token. Use a longer sequence.")
            boundaries = self.boundaries(length)
            sharder = build(self.mesh, length, **({"cu_seqlens": boundaries} if boundaries else {}))
            if not isinstance(sharder, Sharder) or sum(plan_of(sharder).counts) != length:
                raise TypeError(f"sharder must build a Sharder that holds each of {length} tokens once.")
            if min(plan_of(sharder).counts) >= least:
                return sharder if multiple_in(sharder) == 1 else self._filled_up(sharder, is_prompt)
        raise ValueError(f"{sharder} leaves a rank without tokens enough: this model needs {least} on each.")

    def _filled_up(self, sharder: Sharder, is_prompt: bool) -> Sharder:
        """With the filler of `multiple_of` as tokens of the batch. Generation has none."""
        plan, length, placement = plan_of(sharder), sharder.seq_len, []
        for ranges, count in zip(plan.placement, plan.counts, strict=True):
            filler = 0 if is_prompt else -count % multiple_in(sharder)
            placement.append([*ranges, (length, length + filler)] if filler else ranges)
            length += filler
        if self.block_mask is not None and length > self.seq_len:
            raise ValueError("With a block_mask, the shards must be multiples of multiple_of by themselves.")
        options: Any = {"link_speed": plan.link_speed, "check_every_call": plan.check_every_call}
        return Sharder.from_ranges(self.mesh, placement, cu_seqlens=self.boundaries(length), **options)

    def kv_sharder(self, sharder: Sharder) -> Sharder | None:
        """A mask hides keys only: a padded query still attends, and may have a label."""
        if (mask := self.tokens["attention_mask"]).all():
            return None
        return Sharder.from_ranges(
            self.mesh,
            plan_of(sharder).placement,
            cu_seqlens=self.boundaries(sharder.seq_len),
            padding_mask=filled(mask, sharder.seq_len),
            link_speed=plan_of(sharder).link_speed or None,
        )


def one_document_a_sample(tensor: Tensor, documents: list[list[int]] | None, filler: int = 0) -> Tensor:
    """A `[batch, seq_len, ...]` tensor as `[documents, longest, ...]`."""
    if documents is None:
        return tensor
    samples = zip(tensor, documents, strict=True)
    parts = [sample[a:b] for sample, edges in samples for a, b in pairwise(edges) if a < b]
    return pad_sequence(parts, batch_first=True, padding_value=filler)


def filled(tensor: Tensor, length: int, dim: int = 1, filler: int = 0) -> Tensor:
    if tensor.shape[dim] == length:
        return tensor
    padding = (0, 0) * (tensor.dim() - 1 - dim % tensor.dim()) + (0, length - tensor.shape[dim])
    return F.pad(tensor, padding, value=filler)


def filler_of(name: str) -> int:
    return IGNORE if name.endswith("labels") else 0


def targets(batch: Mapping[str, Any], shift: bool) -> Tensor | None:
    """What each token of a whole batch must predict."""
    if shift and batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    labels = batch.get("labels")
    if labels is None or not shift or _has_sample_labels(batch):
        return labels
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE)


def _stock_inputs(model: nn.Module) -> set[str]:
    """The names that transformers' own code takes, in this model or in any model inside it."""
    kinds = {kind for m in model.modules() if hasattr(m, "base_model_prefix") for kind in type(m).__mro__}
    stock = (
        kind for kind in kinds if kind.__module__.startswith("transformers.") and "forward" in vars(kind)
    )
    named = {name for kind in stock for name in inspect.signature(vars(kind)["forward"]).parameters}
    return named | _READ_FROM_KEYWORDS


def _has_sample_labels(batch: Mapping[str, Any]) -> bool:
    labels, inputs = batch.get("labels"), batch.get("input_ids", batch.get("inputs_embeds"))
    return isinstance(labels, Tensor) and isinstance(inputs, Tensor) and labels.shape == inputs.shape[:1]


def _checked(batch: Mapping[str, Any], is_multimodal: bool) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"A batch must be a mapping such as {{'input_ids': ...}}; got {type(batch).__name__}."
        )
    given = {name: value for name, value in batch.items() if value is not None}
    if KEY in given:
        raise ValueError("The batch is already sharded. Pass the whole batch, once.")
    for name, value in given.items():
        if name in _REFUSED and (not isinstance(value, int) or value):
            raise ValueError(f"{name} does not work on a sharded sequence. Drop it, or use cp.disabled().")
        if name.startswith(("pixel_values", "mm_encoder_outputs")) and not is_multimodal:
            raise ValueError(
                f"{name} does not work on a sharded sequence, unless parallelize was given a whole "
                "vision-language model, with a language_model inside it."
            )
    if given.get("ignore_index", IGNORE) != IGNORE:
        raise ValueError(f"ignore_index does not work on a sharded sequence. Set those labels to {IGNORE}.")
    if ("input_ids" in given) == ("inputs_embeds" in given):
        raise ValueError(f"A batch needs either input_ids or inputs_embeds; it has {sorted(given)}.")
    first = "input_ids" if "input_ids" in given else "inputs_embeds"
    per_token = ("labels", "shift_labels", "attention_mask", "position_ids", "token_type_ids", "seq_idx")
    for name in (first, *per_token):
        if name not in given or (name == "labels" and _has_sample_labels(given)):
            continue
        if not isinstance(tensor := given[name], Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}. Use return_tensors='pt'.")
        shape = given[first].shape[:2]
        if name == "position_ids" and tensor.dim() == 3 and len(tensor) in (3, 4):  # M-RoPE's axes.
            tensor = tensor[0]
        fits = tensor.shape[:2] == shape or (name == "position_ids" and tensor.shape == (1, *shape[1:]))
        if tensor.dim() != 2 + (name == "inputs_embeds") or not fits or not tensor.numel():
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected [batch, seq_len], not empty and the same "
                f"for the whole batch, whose {first} is {list(given[first].shape)}."
            )
    if (
        "attention_mask" in given
        and not ((given["attention_mask"] == 0) | (given["attention_mask"] == 1)).all()
    ):
        raise ValueError("attention_mask has values other than 0 and 1. Mark documents with position_ids.")
    return given


def _check_block_mask(block_mask: Any, batch_size: int, seq_len: int) -> None:
    pattern = pattern_of(block_mask)
    if (pattern.queries, pattern.keys) != (seq_len, seq_len) or pattern.batch not in (None, batch_size):
        raise ValueError(
            f"block_mask is for {pattern.batch or 'any number of'} samples of {pattern.queries} by "
            f"{pattern.keys} tokens, but the batch has {batch_size} of {seq_len}."
        )


def _documents(batch: dict[str, Any], batch_size: int, seq_len: int) -> list[list[int]] | None:
    """Each sample's document boundaries, or None if no sample is packed."""
    documents = [[0, seq_len]] * batch_size
    if batch.keys() & {"cu_seq_lens_q", "cu_seq_lens_k"}:
        documents = _by_sample(batch, batch_size, seq_len)
    elif (positions := _text_positions(batch)) is not None and not batch.keys() & _MASKS:
        documents = _split(documents, positions.diff() != 1)
    if "seq_idx" in batch:
        documents = _split(documents, batch["seq_idx"].diff() != 0)
    return documents if any(len(edges) > 2 for edges in documents) else None


def _split(documents: list[list[int]], is_last: Tensor) -> list[list[int]]:
    """With a further boundary behind each token for which `is_last` is true."""
    samples = zip(documents, is_last.cpu().expand(len(documents), -1), strict=True)
    return [sorted({*edges, *(own.nonzero().flatten() + 1).tolist()}) for edges, own in samples]


def _by_sample(batch: dict[str, Any], batch_size: int, seq_len: int) -> list[list[int]]:
    """FlashAttention's boundaries count in the flattened batch."""
    name = "cu_seq_lens_q" if "cu_seq_lens_q" in batch else "cu_seq_lens_k"
    edges = torch.as_tensor(batch[name]).flatten().tolist()
    starts = range(0, batch_size * seq_len + 1, seq_len)
    if edges != sorted(edges) or not set(starts) <= set(edges) or (edges[0], edges[-1]) != (0, starts[-1]):
        raise ValueError(
            f"{name} is {edges}; expected boundaries that rise from 0 to {starts[-1]}, "
            "with one at the end of each row."
        )
    if torch.as_tensor(batch.get("cu_seq_lens_k", edges)).flatten().tolist() != edges:
        raise ValueError("cu_seq_lens_k differs from cu_seq_lens_q; self-attention needs them equal.")
    return [[edge - start for edge in edges if start <= edge <= stop] for start, stop in pairwise(starts)]


def _text_positions(batch: dict[str, Any]) -> Tensor | None:
    """M-RoPE's three axes stand still and jump within a document. A fourth, before them, counts tokens."""
    positions = batch.get("position_ids")
    if positions is None or positions.dim() == 2:
        return positions
    return positions[0] if len(positions) == 4 else None


def _positions(
    batch: dict[str, Any], documents: list[list[int]] | None, model: nn.Module, inputs: Tensor
) -> Tensor:
    """The positions that the model would give each document by itself."""
    if documents is None:
        return default_positions(model, inputs, batch.get("attention_mask"))
    positions = [
        torch.cat([default_positions(model, sample[None, a:b], None) for a, b in pairwise(edges)], dim=1)
        for sample, edges in zip(inputs, documents, strict=True)
    ]
    return torch.cat(positions)


def default_positions(model: nn.Module, inputs: Tensor, mask: Tensor | None) -> Tensor:
    positions = torch.arange(inputs.shape[1], device=inputs.device)[None]
    base: Any = model.base_model
    embeddings = getattr(base, "embeddings", None)
    if embeddings is not None and hasattr(embeddings, "create_position_ids_from_inputs_embeds"):
        # RoBERTa and its kin count valid tokens, from one past the padding token's id.
        valid = inputs != embeddings.padding_idx if inputs.dim() == 2 else torch.ones_like(positions)
        return valid.cumsum(1) * valid + embeddings.padding_idx
    if mask is not None and base.config.model_type == "opt":
        return mask.long().cumsum(1) * mask.long() - 1  # OPT skips padding.
    if mask is not None and any(getattr(layer, "compressor", None) for layer in base.modules()):
        return (mask.long().cumsum(1) - 1).clamp(min=0)  # So does DeepSeek-V4, if it pools keys.
    return positions
