"""A model's sharded loss and gradients against those of a copy that ringattn never touched."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from ringattn import Memory
from ringattn.memory import offloading, prediction, tiles
from ringattn.plan import pool

TOLERANCE = 1e-4
EVERYTHING = Memory(checkpoint=True, keep_attention=True, tile=True, offload=True)
torch.backends.cudnn.allow_tf32 = False  # On a GPU, convolutions would round by more than that.
Results = dict[str, Tensor]


@contextmanager
def small_pieces() -> Iterator[None]:
    """So that even a tiny model runs in tiles and in groups of heads, and is offloaded."""
    with (
        patch.multiple(tiles, TILE_TOKENS=12, TILE_LOGITS=1000),
        patch.object(prediction, "GROUP_BYTES", 1),
        patch.multiple(offloading, SMALLEST=1, _PIECE=1024),
    ):
        yield


def eager_splits() -> AbstractContextManager[Any]:
    """So that even a tiny model's documents are worth splitting."""
    return patch.multiple(pool, WEIGHT_FLOPS=1e-4, ATTENTION_FLOPS=1e-5, SMALLEST_CAP=1)


def step(model: Any, batch: dict[str, Any]) -> Results:
    """The loss and every gradient."""
    model.zero_grad()
    loss = model(**batch | {"use_cache": False}).loss
    loss.backward()
    named = model.named_parameters()
    return {"loss": loss.detach()} | {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in named}


def mean_over_ranks(tensors: Results) -> Results:
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors.values()])
    dist.all_reduce(flat)
    parts = flat.div_(dist.get_world_size()).split([tensor.numel() for tensor in tensors.values()])
    return {name: part.view_as(tensor) for (name, tensor), part in zip(tensors.items(), parts, strict=True)}


def worst_error(actual: Results, expected: Results) -> tuple[float, str]:
    """The largest relative error of any tensor, and its name.

    A gradient that is zero in theory, such as a key bias's, is judged against a thousandth of the largest.
    """
    assert actual.keys() == expected.keys()
    # Read back together: ranks that share a GPU wait for their turn at every read.
    norms = torch.stack([n for name, t in expected.items() for n in (t.norm(), (actual[name] - t).norm())])
    sizes, differences = norms.detach().cpu().view(-1, 2).unbind(1)
    floor = 1e-3 * max(size for name, size in zip(expected, sizes, strict=True) if name != "loss")
    errors = (differences / sizes.clamp(min=floor)).nan_to_num(torch.inf)
    return max(zip(errors.tolist(), expected, strict=True))
