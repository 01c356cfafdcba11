"""The tensors inside nested tuples, lists and dicts."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import register_pytree_node, tree_flatten, tree_unflatten


def register_container(kind: type, take_apart: Callable[..., Any], put_together: Callable[..., Any]) -> None:
    """torch then looks inside it, wherever it looks inside a list."""
    register_pytree_node(kind, take_apart, put_together)


def flatten(tree: Any) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """Its tensors, and a function that builds it again around others. That function holds no tensor."""
    leaves, structure = tree_flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    tensors, rest = (
        [leaves[i] for i in places],
        [None if isinstance(leaf, Tensor) else leaf for leaf in leaves],
    )

    def rebuild(others: Sequence[Tensor]) -> Any:
        given = dict(zip(places, others, strict=True))
        return tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(rest)], structure)

    return tensors, rebuild
