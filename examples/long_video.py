"""Train a small random Qwen3-VL to say whether a long video grows brighter or darker.

torchrun --standalone --nproc-per-node 2 examples/long_video.py

The ranks share the frames in the vision tower, and the tokens in the language model. With a pretrained model,
pass what its processor returns to `shard_batch` in the same way.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

import ringattn

TIMESTAMP, VIDEO, QUESTION, BRIGHTER, DARKER = range(1, 6)  # Token ids.
PATCH, SIDE = 4, 4  # A frame is SIDE x SIDE patches of PATCH x PATCH pixels. Four patches make a token.


def small_model() -> Qwen3VLForConditionalGeneration:
    sizes = {"hidden_size": 32, "intermediate_size": 64}
    text = {"vocab_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {
        "depth": 2,
        "num_heads": 2,
        "patch_size": PATCH,
        "temporal_patch_size": 1,
        "out_hidden_size": 32,
    }
    config = Qwen3VLConfig(
        text_config=sizes | text | {"head_dim": 16, "rope_parameters": rope},
        vision_config=sizes | vision | {"deepstack_visual_indexes": [0], "num_position_embeddings": SIDE**2},
        video_token_id=VIDEO,
    )
    return Qwen3VLForConditionalGeneration(config)


def video_batch(frames: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Two videos and their answers, laid out as Qwen3-VL's processor would."""
    brightness = torch.stack([torch.linspace(-1, 1, frames), torch.linspace(1, -1, frames)])
    noise = torch.randn(2, frames, SIDE**2, 3 * PATCH**2, generator=generator)
    prompt = [TIMESTAMP, *[VIDEO] * (SIDE**2 // 4)] * frames + [QUESTION]
    ids = torch.tensor([[*prompt, BRIGHTER], [*prompt, DARKER]])
    return {
        "input_ids": ids,
        "labels": ids.where(ids >= BRIGHTER, -100),
        "mm_token_type_ids": 2 * (ids == VIDEO),
        "pixel_values_videos": (brightness[..., None, None] + 0.3 * noise).flatten(0, 2),
        "video_grid_thw": torch.tensor([[frames, SIDE, SIDE]] * 2),
    }


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--frames", type=int, default=256)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = ringattn.init_mesh(device)["cp"]
    torch.manual_seed(0)
    model = small_model().to(device)
    cp = ringattn.parallelize(model, mesh)

    generator = torch.Generator().manual_seed(0)  # The ranks of a group need the same videos.
    errors = cp.verify(video_batch(8, generator))
    if dist.get_rank() == 0:
        print(f"relative errors against one process: {errors}")

    model = DistributedDataParallel(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for step in range(args.steps):
        loss = model(**cp.shard_batch(video_batch(args.frames, generator))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(cp.global_loss(loss).item())
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
