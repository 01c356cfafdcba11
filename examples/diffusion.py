"""Train a small Flux transformer by flow matching, then sample from it, with its image tokens sharded.

torchrun --standalone --nproc-per-node 2 examples/diffusion.py

For a pretrained pipeline the one line is `ringattn.parallelize(pipeline.transformer, mesh)`.
"""

import os

import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel
from torch.nn.parallel import DistributedDataParallel

import ringattn

SIDE, TEXT, CHANNELS = 9, 5, 4


def main(steps: int = 30) -> tuple[list[float], torch.Tensor]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = ringattn.init_mesh(device)["cp"]
    torch.manual_seed(0)  # The ranks of a group must draw the same noise.
    model = FluxTransformer2DModel(
        in_channels=CHANNELS,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=3,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
    ).to(device)
    ringattn.parallelize(model, mesh)
    averaged = DistributedDataParallel(model)

    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(SIDE) * 1.0, torch.arange(SIDE) * 1.0).to(device)
    image = (grid[None, :, 1:2] / SIDE + torch.arange(CHANNELS, device=device)).cos()
    prompt = {
        "encoder_hidden_states": torch.randn(1, TEXT, 16, device=device),
        "pooled_projections": torch.randn(1, 16, device=device),
        "txt_ids": torch.zeros(TEXT, 3, device=device),
        "img_ids": grid,
    }

    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        noise, time = torch.randn_like(image), torch.rand(1, device=device)
        velocity = averaged(image.lerp(noise, time), timestep=time, **prompt).sample  # Whole in, whole out.
        loss = (velocity - (noise - image)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    sample = torch.randn_like(image)
    with torch.no_grad():
        for time in torch.linspace(1, 0.25, 4, device=device):
            sample -= 0.25 * model(sample, timestep=time[None], **prompt).sample
    if dist.get_rank() == 0:
        error = (sample - image).abs().mean()
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; the sample's mean error is {error:.3f}")
    return losses, sample.cpu()


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
