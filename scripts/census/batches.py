"""Documents for any model, with images where it takes them, as plain, padded and packed batches."""

import inspect
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from scripts.census.tiny import FIRST_WORD, VOCAB

KINDS = ("plain", "padded", "packed")
Batch = dict[str, Any]


class Media(NamedTuple):
    """The images or videos of a batch."""

    inputs: Batch
    tokens: list[list[int]]  # The placeholders of each.


def make_batches(model: Any, kind: str, media: Media | None, length: int = 23) -> tuple[Batch, Batch]:
    """A batch of three documents, and what it means to a model that knows nothing of packing."""
    generator = torch.Generator().manual_seed(1)
    placeholders = media.tokens if media else [[], [], []]
    length += max(map(len, placeholders))
    shorter = {"plain": (0, 0, 0), "padded": (9, 7, 0), "packed": (length // 2, 3, 21)}[kind]
    documents = []
    for i, tokens in enumerate(placeholders):
        words = torch.randint(
            FIRST_WORD, VOCAB, (max(length - shorter[i], len(tokens) + 2),), generator=generator
        )
        cut = round(len(words) / (3, 3, 4)[i])  # A zigzag over 2, 3 or 4 ranks cuts at one of these.
        start = max(cut - len(tokens) // 2, 1)
        words[start : start + len(tokens)] = torch.tensor(tokens)
        documents.append(_document(model, words, bool(media)))

    def joined(join: Any) -> Batch:
        batch = {
            name: join([d[name] for d in documents], -100 if name == "labels" else 0) for name in documents[0]
        }
        return {name: t.to(model.device) for name, t in (batch | (media.inputs if media else {})).items()}

    alone = joined(lambda parts, filler: pad_sequence(parts, True, filler))
    if kind == "packed":
        packed = joined(lambda parts, _: torch.cat(parts)[None])
        del packed["attention_mask"]
        edges = list(accumulate((len(d["labels"]) for d in documents), initial=0))
        return packed | {"cu_seq_lens_q": torch.tensor(edges)}, alone
    if kind == "padded":  # On the right, on the left, and a hole.
        for name in documents[0]:
            alone[name][1] = alone[name][1].roll(shorter[1])
        alone["attention_mask"][2, -5:-3], alone["labels"][2, -5:-2] = 0, -100
    return alone, alone


def _document(model: Any, ids: Tensor, has_media: bool) -> Batch:
    document = {"input_ids": ids, "labels": ids.where(ids >= FIRST_WORD, -100), "attention_mask": ids * 0 + 1}
    document["labels"][0] = -100
    if has_media:
        parameters, config = inspect.signature(model.forward).parameters, model.config
        kinds = (ids == config.image_token_id) + 2 * (ids == (getattr(config, "video_token_id", None) or -1))
        if config.model_type == "paligemma":  # Its prefix, the image and all before it, is of type 0.
            kinds = (kinds.flip(0).cumsum(0).flip(0) == 0).long()
        document |= dict.fromkeys({"mm_token_type_ids", "token_type_ids"} & parameters.keys(), kinds)
    return document


@torch.no_grad()
def make_images(model: Any) -> Media:
    """Three images, of different sizes where the model allows it."""
    torch.manual_seed(2)
    vision, parameters = model.config.vision_config, inspect.signature(model.forward).parameters
    if "image_grid_thw" in parameters:
        images = [
            _patches(vision, "pixel_values", "image_grid_thw", grid)
            for grid in ((1, 4, 6), (1, 2, 2), (1, 8, 4))
        ]
    elif "image_position_ids" in parameters:
        images = [
            _placed_patches(vision, "pixel_values", "image_position_ids", 1, width) for width in (2, 6, 4)
        ]
    elif hasattr(model.config, "image_grid_pinpoints"):  # An overview and two tiles.
        size = torch.tensor([[32, 16]])
        images = [{"pixel_values": torch.randn(1, 3, 3, 16, 16), "image_sizes": size} for _ in range(3)]
    elif model.config.model_type in ("idefics2", "idefics3", "smolvlm"):  # A list of images for each sample.
        images = [{"pixel_values": torch.randn(1, 1, 3, 16, 16)} for _ in range(3)]
    else:
        images = [{"pixel_values": torch.randn(1, 3, 16, 16)} for _ in range(3)]
        if vision.model_type == "pixtral":
            images = [
                each | {"image_sizes": torch.tensor([[16, w]])}
                for each, w in zip(images, (16, 8, 16), strict=True)
            ]
    tokens = [[model.config.image_token_id] * _count(model, "get_image_features", each) for each in images]
    return Media({name: torch.cat([each[name] for each in images]) for name in images[0]}, tokens)


@torch.no_grad()
def make_video_and_images(model: Any) -> Media:
    """A video of five frames in the first document, and an image in each. For Qwen's models and Gemma 4."""
    images, vision, config = make_images(model), model.config.vision_config, model.config
    if config.model_type == "gemma4":
        video = _placed_patches(vision, "pixel_values_videos", "video_position_ids", 5, 2)
        if "num_frames_per_video" in inspect.signature(model.forward).parameters:
            video["num_frames_per_video"] = torch.tensor([5])
        else:  # Earlier releases have a dimension for the videos.
            video = {name: tensor[None] for name, tensor in video.items()}
    else:
        video = _patches(vision, "pixel_values_videos", "video_grid_thw", (5, 2, 4))
    frame = [config.video_token_id] * (_count(model, "get_video_features", video) // 5)
    timestamp = [] if config.model_type.startswith("qwen2") else [FIRST_WORD]
    first = (timestamp + frame) * 5 + [FIRST_WORD] + images.tokens[0]
    return Media(images.inputs | video, [first, *images.tokens[1:]])


def _patches(vision: Any, pixels: str, grid: str, size: tuple[int, int, int]) -> Batch:
    width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    return {pixels: torch.randn(size[0] * size[1] * size[2], width), grid: torch.tensor([size])}


def _placed_patches(vision: Any, pixels: str, places: str, frames: int, width: int) -> Batch:
    """Frames of 4 x `width` patches, padded to 24."""
    grid = torch.cartesian_prod(torch.arange(4), torch.arange(width)).flip(1)
    grid = torch.nn.functional.pad(grid, (0, 0, 0, 24 - len(grid)), value=-1)
    return {pixels: torch.rand(frames, 24, 3 * vision.patch_size**2), places: grid.repeat(frames, 1, 1)}


def _count(model: Any, method: str, inputs: Batch) -> int:
    owner = model.base_model if hasattr(model.base_model, method) else model
    features = getattr(owner, method)(
        **{name: t.to(model.device) for name, t in inputs.items()}
    ).pooler_output
    return sum(piece[..., 0].numel() for piece in features)
