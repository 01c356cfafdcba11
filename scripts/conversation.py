"""Times a conversation's turns and weighs its cache, as one rank of eight on an emulated link of 300 GB/s.

    python -m scripts.conversation
    python -m scripts.conversation --perplexity text.txt

The model is Llama-3-8B with random weights, and the perplexity is SmolLM2-135M's.
"""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringattn
from ringattn.cli.common import length
from ringattn.testing import run_on_ranks
from scripts.benchmark.cell import DEVICE, DTYPE
from scripts.benchmark.link import Link, emulate
from scripts.benchmark.ranks import clock
from scripts.steps.models import config_of

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
CACHE_DTYPES = None, torch.float8_e4m3fn


def turns(tokens: int, turn: int, layers: int, shrink: int) -> dict[str, float]:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config_of("Llama-3-8B", layers, shrink), dtype=DTYPE).eval()
    cp = ringattn.parallelize(model, init_device_mesh(DEVICE, (8,)), link_speed=300)
    ids = torch.randint(1, model.config.vocab_size, (1, tokens + turn), device=DEVICE)  # 0 is padding.

    def generate(prompt: Tensor, new: int = 1, **options: Any) -> tuple[float, Any]:
        lengths, start = {"min_new_tokens": new, "max_new_tokens": new}, clock()
        out = cp.generate(prompt, return_dict_in_generate=True, pad_token_id=0, **lengths, **options)
        return clock() - start, out.past_key_values

    def nbytes(**options: Any) -> int:
        return generate(ids[:, :tokens], 8, **options)[1].ringattn_conversation.nbytes

    _, cache = generate(ids[:, :tokens])
    prefill = min(generate(ids)[0] for _ in range(3))
    later = min(generate(ids, past_key_values=copy.deepcopy(cache))[0] for _ in range(3))
    one = nbytes()
    return {
        "a new prefill, ms": 1e3 * prefill,
        "a later turn, ms": 1e3 * later,
        "the prefill over the turn": prefill / later,
        "eight samples' cache over one's": nbytes(do_sample=True, num_return_sequences=8) / one,
        "the eight-bit cache over the plain one": nbytes(cache_dtype=torch.float8_e4m3fn) / one,
    }


def perplexities(mesh: DeviceMesh, text: str, prompt: int, scored: int) -> dict[str, float]:
    """Of the tokens after a prompt, each decoded from the cache."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=DTYPE).to(DEVICE)
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids.to(DEVICE)
    cp, targets, results = ringattn.parallelize(model, mesh), ids[0, prompt : prompt + scored], {}
    for dtype in CACHE_DTYPES:
        out = cp.generate(
            ids[:, :prompt],
            prefix_allowed_tokens_fn=lambda _, so_far: [int(ids[0, len(so_far)])],
            max_new_tokens=len(targets),
            cache_dtype=dtype,
            output_logits=True,
            return_dict_in_generate=True,
        )
        loss = torch.nn.functional.cross_entropy(torch.cat(out.logits), targets)
        results[f"perplexity with a cache in {dtype or DTYPE}"] = math.exp(loss)
    return results


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--tokens", type=length, default="128K", help="before the turn")
    add("--turn", type=length, default="1K")
    add("--layers", type=int, default=32)
    add("--shrink", type=int, default=1, help="divide the widths by this, to try things out")
    add("--perplexity", type=Path, metavar="TEXT", help="score 256 of its tokens after its first 1,024")
    given = parser.parse_args(argv)
    if given.perplexity:
        results = run_on_ranks(perplexities, 2, given.perplexity.read_text(), 1024, 256)[0]
    else:
        with emulate(0, 8, Link(300)):  # The first rank sends the logits.
            results = turns(given.tokens, given.turn, given.layers, given.shrink)
    for name, value in results.items():
        print(f"{name}: {value:.3f}")
    return results


if __name__ == "__main__":
    main()
