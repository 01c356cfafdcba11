"""What a kernel must do, and how it says what it can."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32, torch.float64)

# What a mask's blocks cannot express. "holes" is padding inside a document, and "score_mod gradient"
# is that of the tensors that it captures. "latent" is a `value` that is a size, beside indices.
OPTIONS = (
    "softcap",
    "alibi_slopes",
    "attn_mask",
    "attn_mask gradient",
    "holes",
    "dropout",
    "mask_mod",
    "score_mod",
    "score_mod gradient",
    "indices",
    "latent",
)
DENSE_OPTIONS = OPTIONS[:-2]


@dataclass(frozen=True, kw_only=True)
class Support:
    """What a kernel can do. ringattn never hands a kernel anything outside this declaration.

    Args:
        devices: Device types.
        capabilities: The lowest and highest major CUDA compute capability.
        dtypes: The dtypes of query, key and value.
        head_sizes: The head sizes it takes; None for any.
        value_size: Whether the value's head size may differ from the key's.
        grouped_heads: Whether it takes GQA: fewer key heads than query heads. If not, they are repeated.
        masks: What one call can express. Every mask runs on every kernel, cut into such calls:
            "causal" is a whole rectangle or a causal square, "varlen" many windowed sequences, and
            "blocks" anything. The last two are for built-in kernels.
        options: The score modifiers it applies. "softcap" arrives as a keyword of `forward` and
            `backward`; the others reach only "blocks" kernels.
        backward: Whether it has a backward.
        lse: Whether it returns the log-sum-exp (LSE), without which partial outputs cannot be merged.
        deterministic: Whether it repeats bit for bit under `torch.use_deterministic_algorithms`.
        approximate: Whether it computes in less precision than its inputs'. `kernel="auto"` never takes it.
        tflops: Its rough speed. `kernel="auto"` never takes a kernel that gives none.
        call_seconds: The rough fixed cost of a forward and a backward call.

    Raises:
        ValueError: `masks` is unknown, or one of `options` would never reach the kernel.

    Example:
        supports = ringattn.Support(devices=("cuda",), dtypes=(torch.bfloat16,), head_sizes=(64, 128))
    """

    devices: tuple[str, ...] = ("cpu", "cuda")
    capabilities: tuple[int, int] = (0, 99)
    dtypes: tuple[torch.dtype, ...] = FLOATS
    head_sizes: range | tuple[int, ...] | None = None
    value_size: bool = True
    grouped_heads: bool = False
    masks: Literal["causal", "varlen", "blocks"] = "causal"
    options: tuple[str, ...] = ()
    backward: bool = True
    lse: bool = True
    deterministic: bool = False
    approximate: bool = False
    tflops: float = 0.0
    call_seconds: float = 1e-4

    def __post_init__(self) -> None:
        if self.masks not in ("causal", "varlen", "blocks"):
            raise ValueError(f"masks is {self.masks!r}; expected 'causal', 'varlen' or 'blocks'.")
        passed = OPTIONS if self.masks == "blocks" else ("softcap",)
        if lost := [option for option in self.options if option not in passed]:
            raise ValueError(
                f"options has {lost}, which would never reach the kernel: with masks={self.masks!r} "
                f"it can be given {', '.join(map(repr, passed))}."
            )


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What a call asks of a kernel."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    value_size: int
    options: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()  # Which of "is_causal" and "scale" will differ from their defaults.
    backward: bool = True
    deterministic: bool = False
    flops: float = 1e13  # Of one step on one rank, forward and backward.
    tiles: int = 1  # About how many rectangles and triangles a rank's mask is made of.
    layers: int = 1  # The most blocks that one query lies in.
    ragged: bool = False  # Documents, padding or a window: shapes that seldom repeat.

    @property
    def sizes(self) -> tuple[int, int]:
        return self.head_size, self.value_size


class Kernel:
    """Attention on one device. Tensors are `[batch, heads, tokens, size]`, with any strides but the last.

    Subclass it, set `name` and `supports`, and write `forward` and `backward`. Neither may change
    its inputs. `ringattn.testing.check_kernel` holds a kernel to this contract.

    Attributes:
        name: What `register_kernel` and error messages call it.
        supports: A `Support`, which says what it can be given.

    Example:
        def scores(q, k, is_causal, scale):
            s = q @ k.mT * scale
            return s + torch.full_like(s, -torch.inf).triu(1) if is_causal else s

        class Dense(ringattn.Kernel):
            name = "dense"
            supports = ringattn.Support(dtypes=(torch.float32,))

            def forward(self, q, k, v, *, is_causal, scale):
                s = scores(q, k, is_causal, scale)
                return s.softmax(3) @ v, s.logsumexp(3)

            def backward(self, grad_out, q, k, v, out, lse, *, is_causal, scale):
                p = (scores(q, k, is_causal, scale) - lse.unsqueeze(3)).exp()
                ds = p * (grad_out @ v.mT - (grad_out * out).sum(3, keepdim=True)) * scale
                return ds @ k, ds.mT @ q, p.mT @ grad_out

        q, k, v = torch.randn(3, 1, 4, 100, 32, device=device)
        out = ringattn.attention(q, k, v, kernel=Dense())
    """

    name: str = "custom"
    supports: Support = Support()
    no_lse_reason: str = "it returns only the output"  # For error messages, when `supports.lse` is false.
    _any_stream = False  # Whether two of its calls may run at once, each on the stream that was current.
    _tolerance = 0.1  # If it is approximate: how far the self-check lets its results be from the true ones.
    _trial_heads = 4, 2  # The self-check's query and key heads.
    _most_blocks_a_query: int | None = None  # In one call of a "blocks" kernel.
    # Pairs of key and value head sizes that it takes besides those in `supports`.
    _large_heads: tuple[tuple[int, int], ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """`forward(q, k, v, *, is_causal, scale)`: attend to these keys, which may be only some of all.

        Args:
            args: `q`, `k` and `v`. Every query sees at least one key.
            kwargs: `is_causal`, which is aligned top-left, and `scale`. Also `softcap`, if it is
                declared and in use.

        Returns:
            The output and its natural-log LSE, `[batch, heads, queries]`, in float32 or wider. The LSE
            is None if `supports.lse` is false.

        Raises:
            NotImplementedError: The subclass does not define it.

        Example:
            out, lse = Dense().forward(q, k, v, is_causal=True, scale=32**-0.5)
        """
        raise NotImplementedError

    def backward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """`backward(grad_out, q, k, v, out, lse, *, is_causal, scale)`: the gradients through these keys.

        Args:
            args: `grad_out`, `q`, `k`, `v`, `out` and `lse`. The last two are merged over all keys, of
                which `k` and `v` may be only some.
            kwargs: As for `forward`.

        Returns:
            dq, dk and dv.

        Raises:
            NotImplementedError: The subclass does not define it.

        Example:
            out, lse = Dense().forward(q, k, v, is_causal=True, scale=0.2)
            dq, dk, dv = Dense().backward(torch.ones_like(out), q, k, v, out, lse, is_causal=True, scale=0.2)
        """
        raise NotImplementedError

    def load(self) -> None:
        """Import what the kernel needs, before its first use. Any exception only makes it unavailable.

        Example:
            class Optional(Dense):
                def load(self):
                    import einops

                    self.rearrange = einops.rearrange

            out = ringattn.attention(q, k, v, kernel=Optional())
        """

    def current(self) -> "Kernel":
        """Asked on every call. A kernel that follows outside state keeps one object for each state."""
        return self

    def specialize(self, problem: Problem) -> "Kernel":
        """The kernel that does the work, for one that stands for several. It must keep that alive."""
        return self

    def unsupported_reason(self, problem: Problem) -> str | None:
        """Why the kernel cannot take the problem, if it cannot."""
        s, p = self.supports, problem
        if p.device.type not in s.devices:
            return f"it runs on {' and '.join(s.devices)}, not {p.device.type}"
        if p.device.type == "cuda" and not s.capabilities[0] <= capability(p.device) <= s.capabilities[1]:
            return f"it does not run on compute capability {capability(p.device)}"
        if p.dtype not in s.dtypes:
            return f"it takes {', '.join(map(dtype_name, s.dtypes))}, not {dtype_name(p.dtype)}"
        if p.sizes not in self._large_heads:
            if s.head_sizes is not None and any(size not in s.head_sizes for size in p.sizes):
                return f"it takes head sizes {describe_sizes(self)}, not {_describe_pair(*p.sizes)}"
            if p.value_size != p.head_size and not s.value_size:
                return "it needs one head size for keys and values"
        if missing := [option for option in p.options if option not in s.options]:
            return f"it does not take {', '.join(missing)}"
        if p.backward and (not s.backward or getattr(self.backward, "__func__", None) is Kernel.backward):
            return "it has no backward; call it under torch.no_grad()"
        if p.deterministic and not s.deterministic:
            return "it is not deterministic"
        return None

    def seconds(self, problem: Problem) -> float:
        """A rough time, good only for ranking kernels."""
        calls = {"causal": problem.tiles, "varlen": problem.layers, "blocks": 1}[self.supports.masks]
        return problem.flops / (self._speed(problem) * 1e12) + calls * self.supports.call_seconds

    def _prepare(self, *_: Any) -> None:
        """A "blocks" kernel may derive its tables here, ahead of its first call. See `Launch.prepare`."""

    def _speed(self, problem: Problem) -> float:
        """In TFLOP/s."""
        return self.supports.tflops


@cache
def capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def usable_device(device: torch.device | str | None) -> torch.device:
    """The device that was asked for, or by default the GPU if there is one."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but this machine has no GPU that torch can use.")
    return device


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_sizes(kernel: Kernel) -> str:
    sizes = kernel.supports.head_sizes
    if sizes is None:
        return "any"
    usual = ", ".join(map(str, sizes))
    if isinstance(sizes, range):
        usual = f"{sizes[0]} to {sizes[-1]}" + (f" in steps of {sizes.step}" if sizes.step > 1 else "")
    return "; ".join([usual, *(_describe_pair(*pair) for pair in kernel._large_heads)])


def _describe_pair(head_size: int, value_size: int) -> str:
    return str(head_size) if head_size == value_size else f"{head_size} with values of {value_size}"
