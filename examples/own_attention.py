"""Three ways to make your own model context-parallel, each checked against one device.

torchrun --standalone --nproc-per-node 2 examples/own_attention.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import ringattn


class LocalAttention(nn.Module):
    """The attention that you already have. It knows nothing of ranks."""

    def forward(self, query, key, value, *, is_causal=False, scale=None):
        return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scale)


class Block(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attend = LocalAttention()

    def forward(self, x, **options):
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(
            self.attend(query, key, value, is_causal=True, **options).transpose(1, 2).flatten(2)
        )


def main() -> dict[str, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = ringattn.init_mesh(device)["cp"]
    torch.manual_seed(0)
    block, x = Block().to(device), torch.randn(2, 101, 64, device=device)
    expected = block(x)
    sharder = ringattn.ZigzagSharder(mesh, x.shape[1])
    local, outputs = sharder.shard(x, dim=1), {}

    with ringattn.context_parallel(sharder):  # Leave the model as it is.
        outputs["context_parallel"] = block(local)

    block.attend = ringattn.ContextParallelAttention(block.attend)  # Keep your attention, and wrap it.
    outputs["wrapped module"] = block(local, sharder=sharder)

    block.attend = ringattn.ContextParallelAttention()  # Let ringattn choose the kernel.
    outputs["built-in kernel"] = block(local, sharder=sharder)

    errors = {
        name: (sharder.unshard(out, dim=1) - expected).abs().max().item() for name, out in outputs.items()
    }
    if dist.get_rank() == 0:
        for name, error in errors.items():
            print(f"{name}: at most {error:.1e} from one device")
    return errors


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
