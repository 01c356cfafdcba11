"""Split a vision tower's images, or a video's frames, over the ranks."""

import inspect
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ringattn._torch.compiler import uncompiled
from ringattn.integrations.transformers.context import RUNNING, Shard, find_shard, running
from ringattn.sharders import Sharder

# Models whose tower encodes each image and each frame by itself. Any other runs whole on every rank.
SPLIT_ENCODERS = frozenset(
    {
        "aya_vision",
        "cohere2_vision",
        "gemma3",
        "gemma4",
        "internvl",
        "llama4",
        "llava",
        "mistral3",
        "paligemma",
        "qwen2_5_vl",
        "qwen2_vl",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_vl",
        "qwen3_vl_moe",
    }
)

# Those that do nothing to embeddings and features but place the one among the other.
LATE_EMBEDDINGS = SPLIT_ENCODERS - {"gemma4", "llama4"}


@uncompiled
def shared_encoding(_: nn.Module, encode: Any, /, *args: Any, **kwargs: Any) -> Any:
    shard = find_shard(kwargs)
    if shard is None or shard.is_pooled or shard.groups[0].size == 1:
        return encode(*args, **kwargs)
    parameters = list(inspect.signature(encode).parameters)
    given = dict(zip(parameters, args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if name not in (RUNNING, *shard.local_keys)}
    with running(None):  # A video's frames may be encoded as images, and must not be split again.
        if any(isinstance(value, Tensor) for name, value in given.items() if name not in parameters):
            # Precomputed tables describe all the images together, so every rank encodes them all.
            output = encode(**given)
            return _gathered(output, shard.groups[0].rank == 0, shard) if shard.late else output
        local, has_own = _local_images(given, parameters[0], shard.groups[0].rank, shard.groups[0].size)
        output = encode(**local)
    return _gathered(output, has_own, shard)


def _local_images(given: dict[str, Any], pixels: str, rank: int, ranks: int) -> tuple[dict[str, Any], bool]:
    """The arguments for this rank's images, and whether it has any."""
    local = dict(given)
    grid = next((name for name in given if name.endswith("grid_thw")), None)
    if grid:  # The pixels are patches, laid end to end. Every frame becomes an image.
        frames = [(1, h, w) for t, h, w in given[grid].tolist() for _ in range(t)]
        local[grid], sizes = given[grid].new_tensor(frames), [h * w for _, h, w in frames]
    else:
        sizes = [1] * len(given[pixels])
    edges = list(accumulate(sizes, initial=0))
    own = [i for i, (a, b) in enumerate(pairwise(edges)) if (a + b) * ranks // (2 * edges[-1]) == rank]
    # A rank without images encodes one all the same, since FSDP2 and DDP expect it to use the tower.
    first, last = (own[0], own[-1]) if own else (sizes.index(min(sizes)),) * 2
    for name, value in local.items():
        if name == pixels:
            local[name] = value[edges[first] : edges[last + 1]]
        elif name == "num_frames_per_video" and value is not None:
            local[name] = value.new_tensor([last + 1 - first])
        elif isinstance(value, Tensor) or (name == "image_sizes" and value is not None):
            local[name] = value[first : last + 1]
    return local, bool(own)


def _gathered(output: Any, has_own: bool, shard: Shard) -> Any:
    """All ranks' features. Where the model expects one piece an image, it joins the pieces at once."""

    def own_rows(features: Any) -> Tensor:
        rows = features if isinstance(features, Tensor) else torch.cat(list(features))
        return rows if has_own else rows[:0]

    group, rows = shard.groups[0], own_rows(output.pooler_output)
    counts = group.all_gather(torch.tensor(len(rows), device=group.control_device(rows.device))).tolist()
    sharder = Sharder.from_ranges(shard.mesh, [[span] for span in pairwise(accumulate(counts, initial=0))])

    def gather(features: Any) -> Any:
        if shard.late:
            rows = shard.late.in_place_of_features(own_rows(features), counts)
        else:
            rows = sharder.unshard(own_rows(features), 0, sum_grad=True)
        return rows if isinstance(features, Tensor) else (rows,)

    whole = type(output)()  # Without the tower's hidden states, which are of this rank's images only.
    whole.pooler_output = gather(output.pooler_output)
    if "deepstack_features" in output:
        whole.deepstack_features = [gather(features) for features in output.deepstack_features]
    return whole
