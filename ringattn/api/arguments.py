"""The arguments of a call, and the checks of their types and values."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.api.callbacks import Captures, Replay
from ringattn.comm.history import UNKNOWN
from ringattn.kernels.contract import FLOATS
from ringattn.kernels.registry import KernelLike
from ringattn.plan.limits import integer
from ringattn.plan.pattern import Pattern
from ringattn.sharders import Sharder
from ringattn.sharders.dtensor import is_dtensor
from ringattn.strategies.choice import STRATEGIES
from ringattn.tensors.eight_bit import FLOAT8

LAYOUTS = ("bhsd", "bshd", "sbhd", "thd")


class Inputs(NamedTuple):
    """In the layout that `Config` names, until `in_bhsd`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None  # Or `indices`, which also have a row for each query, and travel alike.
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    seed: Tensor | None

    def in_bhsd(self, layout: str) -> "Inputs":
        q, k, v = (to_bhsd(tensor, layout) for tensor in self[:3])
        return self._replace(query=q, key=k, value=v)


DIFFERENTIABLE = (*Inputs._fields, "score_mod")  # The last stands for the tensors that it captures.


class Config(NamedTuple):
    """Plain values, in the order of the operator's schema."""

    is_causal: bool
    scale: float | None
    dropout_p: float
    left: int
    right: int
    softcap: float | None
    align: str
    strategy: str
    kernel: str
    layout: str
    return_lse: bool
    first_head: int  # Where tensor parallelism has left this rank only some heads.
    gradients: int  # A bit for each of `DIFFERENTIABLE` that needs one.
    compiled: bool
    eight_bit: bool  # Whether there is a `transport_dtype`.
    index_heads: int  # How many lists of `indices` lie side by side in a query's row, or 0 without them.
    is_latent: bool  # Whether the values are also the start of the keys, of which `key` is the rest.

    @property
    def window(self) -> tuple[int, int]:
        return self.left, 0 if self.is_causal else self.right

    def needs_gradient(self, name: str) -> bool:
        return bool(self.gradients >> DIFFERENTIABLE.index(name) & 1)


class Callbacks(NamedTuple):
    """What only a handle can carry into the operator."""

    kernel: KernelLike | None = None
    mask_mod: Callable[..., Tensor] | None = None
    score_mod: Callable[..., Tensor] | None = None
    captures: Captures | None = None
    replay: Replay | None = None
    pattern: Pattern | None = None  # Of `block_mask`.
    full_blocks_are_plain: bool = False  # Whether `mask_mod` is the block mask's, and hides nothing in those.
    is_kept: bool = False  # Whether a checkpoint keeps the results, and so nothing else may be saved.


def token_dim(layout: str) -> int:
    return layout.index("t" if layout == "thd" else "s")


def to_bhsd(tensor: Tensor, layout: str) -> Tensor:
    if layout == "bhsd":
        return tensor
    if layout == "sbhd":
        return tensor.permute(1, 2, 0, 3)
    return (tensor.unsqueeze(0) if layout == "thd" else tensor).transpose(1, 2)


def from_bhsd(tensor: Tensor, layout: str) -> Tensor:
    if layout == "bhsd":
        return tensor
    if layout == "sbhd":
        return tensor.permute(2, 0, 1, 3)
    return tensor.transpose(1, 2).squeeze(0) if layout == "thd" else tensor.transpose(1, 2)


def check_inputs(query: Any, key: Any, value: Any, layout: Any) -> None:
    one_of(layout, LAYOUTS, "layout")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(
                f"{name} must be a dense tensor; got {type(tensor).__name__}. For packs, use cu_seqlens."
            )
        if tensor.dim() != len(layout):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; layout={layout!r} expects {len(layout)} dimensions. "
                f"Reshape it, or pass the layout it has: one of {', '.join(LAYOUTS)}."
            )
        if tensor.dtype not in FLOATS:
            raise TypeError(
                f"{name} is {tensor.dtype}; expected float16, bfloat16, float32 or float64. Cast it first."
            )


def check_local(**tensors: Tensor | None) -> None:
    """Either kind would divert the operator before its own checks ran."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor, which it can be only with a DTensor query (attn_mask never). "
                "Pass .to_local()."
            )
        if tensor.is_meta and not all(other is None or other.is_meta for other in tensors.values()):
            raise ValueError(f"{name} is on meta, which holds no data. Move it to the mesh's device.")


def check_sharders(sharder: Any, kv_sharder: Any) -> None:
    for name, given in (("sharder", sharder), ("kv_sharder", kv_sharder)):
        if given is not None and not isinstance(given, Sharder):
            raise TypeError(
                f"{name} must be a ringattn.Sharder, such as ZigzagSharder(mesh, seq_len); "
                f"got {type(given).__name__}."
            )
    if sharder is None and kv_sharder is not None:
        raise ValueError(
            "kv_sharder was given without sharder. For queries that every rank holds whole, pass "
            "EquipartitionSharder(mesh, q_len, replicated=(q_len, 0))."
        )


def check_optional(kind: Any, description: str, **values: Any) -> None:
    for name, value in values.items():
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be {description} or None; got {type(value).__name__}.")


def one_of(value: Any, choices: tuple[str, ...], name: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
    return value


def number(value: Any, name: str, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, (bool, str, Tensor)) or not (
        isinstance(value, (int, float)) or hasattr(value, "__float__")
    ):
        raise TypeError(f"{name} must be a Python number; got {type(value).__name__}.")
    if not (low <= value <= high and -math.inf < value < math.inf):
        raise ValueError(f"{name} is {value}; expected a finite number from {low} to {high}.")
    return float(value)


def window(window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return -1, -1
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(
            f"window_size must be a pair (left, right); got {window_size!r}. "
            "The last n tokens are (n - 1, 0)."
        )
    left, right = integer(window_size[0], "window_size[0]"), integer(window_size[1], "window_size[1]")
    if left < -1 or right < -1:
        raise ValueError(
            f"window_size is {window_size}; expected each side to be at least 0, or -1 for no bound."
        )
    return min(left, 1 << 40), min(right, 1 << 40)


def layer(layer_idx: Any) -> int:
    if layer_idx is not None and not isinstance(layer_idx, int):
        raise TypeError(f"layer_idx must be an integer or None; got {type(layer_idx).__name__}.")
    return UNKNOWN if layer_idx is None else layer_idx


def softcap(value: Any) -> float | None:
    if value is not None and number(value, "softcap") <= 0:
        raise ValueError(f"softcap is {value}; expected a number above 0, or None for no cap.")
    return None if value is None else float(value)


def eight_bit(dtype: Any, name: str = "transport_dtype") -> bool:
    if dtype is not None and dtype is not FLOAT8:
        raise ValueError(f"{name} is {dtype!r}; expected None or {FLOAT8}.")
    return dtype is not None


def strategy(value: Any) -> str:
    return one_of(value, STRATEGIES, "strategy")
