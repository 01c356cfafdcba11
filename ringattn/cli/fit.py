"""Say what memory a training step takes, and the longest sequence that fits. It needs no GPU."""

import argparse
from bisect import bisect_left
from typing import NamedTuple

from ringattn.cli.common import length, positive, table
from ringattn.memory.budget import LEAST_SPARE, SPARE
from ringattn.memory.prediction import RECIPES, Batch, Model, Prediction, larger_groups, ranked

_GIB = 2**30
_RANKS, _GPU, _HOST = 8, 78, 256  # A node of H100s, with the GiB that each rank may use.
_STEP = 1024  # Tokens on each rank, in the search for the longest sequence.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a transformers config: its file, its folder, or a name on the Hugging Face Hub")
    add("--ranks", type=positive, default=_RANKS, help="GPUs, for both the sequence and FSDP (default: 8)")
    add("--tokens", type=length, required=True, help="of one sequence, such as 1M or 256K")
    add("--document", type=length, help="the tokens of each of its documents (default: one document)")
    add("--gpu", type=positive, default=_GPU, help="GiB that torch may use on each GPU (default: 78)")
    add("--host", type=positive, default=_HOST, help="GiB of host memory for each GPU (default: 256)")


class Setup(NamedTuple):
    """A model on some ranks, with the GiB that each may use."""

    model: Model
    weights: int
    ranks: int = _RANKS
    gpu: int = _GPU
    host: int = _HOST
    document: int | None = None

    @property
    def state(self) -> float:
        return training_state(self.model, self.weights, self.ranks)

    @property
    def free(self) -> tuple[float, float]:
        """Bytes on the device and on the host."""
        return (self.gpu * _GIB - self.state) * (1 - SPARE) - LEAST_SPARE, self.host * _GIB * (1 - SPARE)

    def batch(self, tokens: int) -> Batch:
        own, document = -(-tokens // self.ranks), min(self.document or tokens, tokens)
        return Batch(own, document / 2, min(document, tokens - own))

    def best(self, tokens: int) -> Prediction | None:
        (device, host), predictions = self.free, ranked(self.model, self.batch(tokens), RECIPES)
        return next((p for p in predictions if p.device <= device and p.host <= host), None)

    def ranks_for(self, tokens: int) -> int | None:
        """More ranks also take smaller shares of the weights."""
        return next((n for n in larger_groups(self.ranks) if self._replace(ranks=n).best(tokens)), None)

    def longest(self) -> int:
        lengths = range(self.ranks * _STEP, 1 << 32, self.ranks * _STEP)
        return bisect_left(lengths, True, key=lambda tokens: self.best(tokens) is None) * self.ranks * _STEP


def run(arguments: argparse.Namespace) -> int:
    from ringattn.integrations.transformers.memory.profile import measure_config

    setup = Setup(
        *measure_config(arguments.model), arguments.ranks, arguments.gpu, arguments.host, arguments.document
    )
    rows = [
        (
            "weights and optimizer",
            f"{setup.state / _GIB:.1f} GiB on each GPU, with Adam in float32 under FSDP",
        )
    ]
    if chosen := setup.best(arguments.tokens):
        rows += [
            ("recipe", str(chosen.recipe)),
            ("GPU memory", f"{(setup.state + chosen.device) / _GIB:.1f} GiB at the peak"),
            ("host memory", f"{chosen.host / _GIB:.1f} GiB for each GPU"),
            ("step", f"{chosen.seconds:.1f} s on H100s, predicted"),
        ]
    else:
        more = setup.ranks_for(arguments.tokens)
        rows.append(("recipe", "none fits" + (f"; {more} ranks would do" if more else "")))
    print(table([*rows, ("longest sequence", f"{setup.longest():,} tokens")]))
    return 0 if chosen else 1


def training_state(model: Model, weights: int, ranks: int) -> float:
    """In bytes: a rank's share of weights, gradients and two moments in float32, and what FSDP gathers."""
    layers = [layer.weights for layer in model.layers]
    # The embedding and the head stay gathered in 16 bits. A layer is, with the next one and its gradients.
    return 16 * weights / ranks + 2 * (weights - sum(layers)) + 6 * max(layers)
