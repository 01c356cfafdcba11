"""The pieces of `parallelize(..., memory=)`, for models of your own."""

from ringattn.memory.checkpointing import checkpoint
from ringattn.memory.offloading import offload
from ringattn.memory.tiles import tiled, token_losses

__all__ = ["checkpoint", "offload", "tiled", "token_losses"]
