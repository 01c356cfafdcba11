"""Times and weighs whole training steps, as one rank of eight on an emulated link of 300 GB/s.

    python -m scripts.steps Qwen3-8B --tokens 1M --contenders auto
    python -m scripts.steps Qwen3-8B --layers 2 --tokens 256K 1M --contenders auto TRL ringmaster

A step is forward and backward through transformers' own classes, in bfloat16. The GPU also holds what a rank
would under FSDP with Adam in float32: the weights and some ballast make up that much. Gradients come on top,
and each is dropped as it arrives. The optimizer's step and FSDP's own transfers are left out.
"""

import argparse
import gc
import json
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

from ringattn import Memory
from ringattn.cli.common import length
from ringattn.cli.fit import Setup, training_state
from ringattn.comm import Group
from ringattn.integrations.transformers.memory import choice
from ringattn.memory import budget, offloading
from ringattn.memory.prediction import predict
from scripts.benchmark.cell import DEVICE, ON_GPU
from scripts.benchmark.link import Link, emulate
from scripts.benchmark.ranks import clock
from scripts.steps.contenders import contender
from scripts.steps.models import SHAPES, config_of, profile_of

RANKS, RANK, GIB = 8, 3, 2**30


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", choices=SHAPES)
    add("--tokens", nargs="+", type=length, required=True)
    add(
        "--contenders",
        nargs="+",
        default=["auto"],
        help="auto, plain, checkpoint+tile and so on, TRL, ringmaster",
    )
    add("--layers", type=int, help="run only so many")
    add("--small-state", action="store_true", help="hold only those layers' share of FSDP's state")
    add("--document", type=length, help="pack documents of this length")
    add("--gpu", type=float, help="GiB that torch may use")
    add("--pin", type=int, default=0, help="GiB of host memory to pin beforehand, as an earlier step would")
    add("--steps", type=int, default=1, help="of which the last counts. A short one always warms up.")
    add("--shrink", type=int, default=1, help="divide the widths by this, to try things out")
    add("--json", type=Path, help="append the rows to this file")
    given, rows = parser.parse_args(argv), []
    if given.gpu:
        torch.cuda.set_per_process_memory_fraction(given.gpu * GIB / torch.cuda.mem_get_info()[1])
    if given.pin:
        print(f"Pinning {given.pin} GiB took {_pin(given.pin * GIB):.1f} s", file=sys.stderr)
    with (
        emulate(RANK, RANKS, Link(300)),
        patch.object(budget, "still_to_come", lambda _: (0, 0)),  # The ballast stands for that.
        patch.object(Group, "neighbours", 1),  # This machine's host memory is one rank's share.
    ):
        for name in given.contenders:
            for row in _measure(given, name):
                rows.append(row)
                print(json.dumps(row), flush=True)
                if given.json:
                    with given.json.open("a") as file:
                        print(json.dumps(row), file=file)
            gc.collect()
    return rows


def _pin(nbytes: int) -> float:
    """Fill torch's cache of pinned memory, which offloading then reuses. Returns the seconds taken."""
    start, size = clock(), offloading._PIECE
    pieces = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(nbytes // size)]
    del pieces
    return clock() - start


def _measure(given: argparse.Namespace, name: str) -> Any:
    config = config_of(given.model, given.layers, given.shrink)
    profile, weights = profile_of(config)
    whole = (
        (profile, weights) if given.small_state else profile_of(config_of(given.model, None, given.shrink))
    )
    state, depth = training_state(*whole, RANKS), len(whole[0].layers)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).train()
    ballast = torch.empty(max(int(state) - 2 * weights, 0), dtype=torch.uint8, device=DEVICE)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    step, marks = contender(name)(model, init_device_mesh(DEVICE, (RANKS,), mesh_dim_names=("cp",))), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: _mark(marks, args[0]))
    model.model.layers[-1].register_forward_hook(lambda _, __, out: _mark(marks, out))

    def run(tokens: int) -> object:
        marks.clear()
        positions = torch.arange(tokens)[None] % (given.document or tokens)
        # With fewer layers, "auto" still takes the recipe that all of them would need.
        with (
            patch.object(choice, "measure", lambda *_: whole[0])
            if name == "auto" and depth > len(profile.layers)
            else nullcontext()
        ):
            return step(torch.randint(config.vocab_size, (1, tokens)), positions)

    run(min(given.tokens[0], max(16 * 8192, 2 * (given.document or 0))))
    for tokens in given.tokens:
        row = {"model": given.model, "layers": len(profile.layers), "tokens": tokens, "contender": name}
        row["device"] = torch.cuda.get_device_name() if ON_GPU else "CPU"
        gc.collect()
        torch.cuda.empty_cache()
        try:
            for _ in range(given.steps):
                if ON_GPU:
                    torch.cuda.reset_peak_memory_stats()
                start, recipe = clock(), run(tokens)
                seconds = clock() - start
        except torch.OutOfMemoryError as error:
            yield row | {"out of memory": str(error).splitlines()[0][:200]}
            continue
        row["seconds"] = seconds
        if ON_GPU:
            first, last, back, end = marks[-4:]
            layer = (first.elapsed_time(last) + back.elapsed_time(end)) / 1e3 / row["layers"]
            row |= {"a layer": layer, "all layers": seconds + layer * (depth - row["layers"])}
            row |= {
                "allocated": torch.cuda.max_memory_allocated() / GIB,
                "reserved": torch.cuda.max_memory_reserved() / GIB,
            }
        if isinstance(recipe, Memory):
            predicted = predict(profile, Setup(*whole, RANKS, document=given.document).batch(tokens), recipe)
            row |= {"recipe": str(recipe), "predicted": (state + predicted.device) / GIB}
            row |= {"predicted seconds": predicted.seconds, "host": predicted.host / GIB}
        yield {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
    del ballast


def _mark(marks: list[Any], hidden: torch.Tensor | None, *_: object) -> None:
    """Note the time now, and when backward reaches this tensor."""
    if ON_GPU:
        marks.append(event := torch.cuda.Event(enable_timing=True))
        event.record()
        if hidden is not None and hidden.requires_grad:
            hidden.register_hook(partial(_mark, marks, None))


if __name__ == "__main__":
    main()
