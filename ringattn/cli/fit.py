"""Say what memory a training step takes, and the longest sequence that fits. It needs no GPU."""

import argparse
from bisect import bisect_left

from ringattn.cli.common import length, positive, table
from ringattn.memory.budget import LEAST_SPARE, SPARE
from ringattn.memory.prediction import RECIPES, Batch, Model, Prediction, ranked, ranks_that_would_fit

_GIB = 2**30
_STEP = 1024  # Tokens on each rank, in the search for the longest sequence.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a transformers config: its file, its folder, or a name on the Hugging Face Hub")
    add("--ranks", type=positive, default=8, help="GPUs, for both the sequence and FSDP (default: 8)")
    add("--tokens", type=length, required=True, help="of one sequence, such as 1M or 256K")
    add("--document", type=length, help="the tokens of each of its documents (default: one document)")
    add("--gpu", type=positive, default=78, help="GiB that torch may use on each GPU (default: 78)")
    add("--host", type=positive, default=256, help="GiB of host memory for each GPU (default: 256)")


def run(arguments: argparse.Namespace) -> int:
    from ringattn.integrations.transformers.memory.profile import measure_config

    model, weights = measure_config(arguments.model)
    ranks, state = arguments.ranks, training_state(model, weights, arguments.ranks)
    device, host = (
        (arguments.gpu * _GIB - state) * (1 - SPARE) - LEAST_SPARE,
        arguments.host * _GIB * (1 - SPARE),
    )

    def batch(tokens: int) -> Batch:
        return Batch(-(-tokens // ranks), min(arguments.document or tokens, tokens) / 2)

    def best(tokens: int) -> Prediction | None:
        fitting = (p for p in ranked(model, batch(tokens), RECIPES) if p.device <= device and p.host <= host)
        return next(fitting, None)

    lengths = range(ranks * _STEP, 1 << 32, ranks * _STEP)
    longest = bisect_left(lengths, True, key=lambda tokens: best(tokens) is None) * ranks * _STEP
    rows = [("weights and optimizer", f"{state / _GIB:.1f} GiB on each GPU, with Adam in float32 under FSDP")]
    if chosen := best(arguments.tokens):
        rows += [
            ("recipe", str(chosen.recipe)),
            ("GPU memory", f"{(state + chosen.device) / _GIB:.1f} GiB at the peak"),
            ("host memory", f"{chosen.host / _GIB:.1f} GiB for each GPU"),
            ("step", f"{chosen.seconds:.1f} s on H100s, predicted"),
        ]
    else:
        more = ranks_that_would_fit(model, batch(arguments.tokens), ranks, RECIPES, device, host)
        rows.append(("recipe", "none fits" + (f"; {more} ranks would do" if more else "")))
    print(table([*rows, ("longest sequence", f"{longest:,} tokens")]))
    return 0 if chosen else 1


def training_state(model: Model, weights: int, ranks: int) -> float:
    """In bytes: a rank's share of weights, gradients and two moments in float32, and what FSDP gathers."""
    layers = [layer.weights for layer in model.layers]
    # The embedding and the head stay gathered in 16 bits. A layer is, with the next one and its gradients.
    return 16 * weights / ranks + 2 * (weights - sum(layers)) + 6 * max(layers)
