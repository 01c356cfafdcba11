"""Reroute torch's attention functions across the mesh, however they were imported."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ringattn._torch.private import (
    function_modes,
    has_setup_context,
    never_compiled,
    only_inlined,
    traces_a_body,
)
from ringattn._torch.recomputation import Carrier
from ringattn._torch.redirect import Redirect
from ringattn.api.attention import attention
from ringattn.integrations.options import check_options
from ringattn.integrations.torch.ambiguity import PRODUCTS, RESHAPES, SOFTMAXES, Guard, watching_scripts
from ringattn.integrations.torch.flex import sharded_flex_attention, sharded_varlen_attn
from ringattn.integrations.torch.multihead import checked_call, multi_head_attention
from ringattn.sharders import Sharder, plan_of

_OPERATOR = torch.ops.aten.scaled_dot_product_attention
_SDPA = (F.scaled_dot_product_attention, _OPERATOR, _OPERATOR.default)
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# Set while a local call passes through the modes of the regions around it.
_stays_local: ContextVar[bool] = ContextVar("stays_local", default=False)


@contextmanager
def context_parallel(
    sharder: Sharder | None,
    *,
    kv_sharder: Sharder | None = None,
    strategy: str = "auto",
    kernel: Any = "auto",
) -> Iterator[None]:
    """Run torch's attention across the mesh, on shards.

    That is `scaled_dot_product_attention`, `nn.MultiheadAttention`, `flex_attention` and `varlen_attn`.
    The `BlockMask` and the boundaries that the last two take describe the whole sequence.

    Checkpoints made inside recompute the same way, whenever backward runs. Regions nest, and the
    innermost decides.

    Args:
        sharder: As for `attention`. With None, attention stays local: torch runs it on this rank's tensors.
        kv_sharder, strategy, kernel: As for `attention`.

    Returns:
        A context manager.

    Raises:
        TypeError, ValueError: The sharder, strategy or kernel is not valid; or a call may not be over the
            sharder's tokens, or is in TorchScript. Inputs that turn out to be whole on every rank raise
            before backward, or at the region's end.
        RuntimeError: No attention was rerouted, so the model's own must have seen one shard only; or
            some was written by hand; or attention ran inside an autograd function with `setup_context`.

    Example:
        sharder = ringattn.ZigzagSharder(mesh, 100)
        q, k, v = torch.randn(3, 1, 4, sharder.local_len, 32, device=device)
        with ringattn.context_parallel(sharder):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    """
    if sharder is None:
        if (kv_sharder, strategy, kernel) != (None, "auto", "auto"):
            raise ValueError(
                "context_parallel(None) leaves attention to torch, so it takes no other argument."
            )
        with _nested(), Reroute(None):
            yield
        return
    for given in (sharder, sharder if kv_sharder is None else kv_sharder):
        if not isinstance(given, Sharder):
            raise TypeError(
                f"context_parallel takes a sharder, such as ZigzagSharder(mesh, seq_len); got {given!r}."
            )
    check_options(plan_of(sharder).group, strategy, kernel)
    options = {"kv_sharder": kv_sharder, "strategy": strategy, "kernel": kernel}
    guard = Guard(sharder, kv_sharder)
    with _nested(), watching_scripts(), _region(sharder, options, guard) as mode:
        yield
    if not mode.calls:
        raise RuntimeError(
            "Nothing inside ringattn.context_parallel called scaled_dot_product_attention, flex_attention "
            "or varlen_attn, so any attention there saw this rank's tokens only. Switch the model to one of "
            "them, or call ringattn.attention without this context."
        )
    guard.check_calls_so_far()


@contextmanager
def _nested() -> Iterator[None]:
    """The modes of the regions around a new one still see its operations, and must not judge them."""
    guards = [mode.guard for mode in function_modes() if isinstance(mode, Reroute)]
    outer = next((guard for guard in guards if guard and guard.is_innermost), None)
    if outer:
        outer.is_innermost = False
    try:
        yield
    finally:
        if outer:
            outer.is_innermost = True


@contextmanager
def _region(sharder: Sharder, options: dict[str, Any], guard: Guard | None = None) -> Iterator["Reroute"]:
    with ExitStack() as stack:
        for redirect in _redirects():
            stack.enter_context(redirect.active())
        yield stack.enter_context(Reroute(partial(sharded_sdpa, sharder, options), guard, (sharder, options)))


@cache
def _redirects() -> list[Redirect]:
    from torch.nn.attention.flex_attention import flex_attention
    from torch.nn.attention.varlen import varlen_attn

    def target(sharded: Callable[..., Any]) -> Callable[..., Any] | None:
        modes = [mode for mode in function_modes() if isinstance(mode, Reroute)]
        return modes[-1].in_place_of(sharded) if modes else None

    pairs = (flex_attention, sharded_flex_attention), (varlen_attn, sharded_varlen_attn)
    return [Redirect(function, partial(target, sharded)) for function, sharded in pairs]


class Reroute(TorchFunctionMode):
    """Sends calls of `scaled_dot_product_attention` to `target`, in checkpoints' recomputation too.

    With no target they stay local. A recomputation has no guard, since its forward has passed one.
    `region` is the sharder and options of `context_parallel`, which reroutes more functions.
    """

    def __init__(
        self,
        target: Callable[..., Tensor] | None,
        guard: Guard | None = None,
        region: tuple[Sharder, dict[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        self.target, self.guard, self._region, self.calls = target, guard, region, 0
        self._carrier = Carrier()
        self._carrier.carry(None)  # Checkpoints around the region enter it again by themselves.

    @only_inlined  # Compiled alone, it would answer for one tensor method with the code of another.
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A mode does not see the calls inside multi_head_attention_forward.
        if func in _SDPA or func is F.multi_head_attention_forward:
            return self._route(func, args, kwargs or {})
        if self.guard is not None and func in RESHAPES:
            self.guard.note_reshape(*args)
        if torch.compiler.is_compiling() and traces_a_body(func):  # Its body would not see this mode.
            return _uncompiled(func, *args, **kwargs or {})
        if self.guard is not None and func in _BACKWARDS:
            self.guard.check_calls_so_far()
        result = func(*args, **kwargs or {})
        if self.guard is not None and func in PRODUCTS and isinstance(result, Tensor):
            self.guard.note_product(args, result)
        if self.guard is not None and func in SOFTMAXES:
            self.guard.note_softmax(result)
        return result

    def in_place_of(self, sharded: Callable[..., Any]) -> Callable[..., Any] | None:
        """What runs a call of `flex_attention` or `varlen_attn`, or None if it stays local."""
        self._count_call()
        return self._region and never_compiled(partial(sharded, *self._region, self.guard))

    @never_compiled  # Compiled code would not look for checkpoints on each call.
    def _route(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _stays_local.get():
            return func(*args, **kwargs)
        if self.target is None:
            self._count_call()
            token = _stays_local.set(True)
            try:
                return func(*args, **kwargs)
            finally:
                _stays_local.reset(token)
        if func in _SDPA:
            return self._attend(*args, **kwargs)
        try:
            call = checked_call(*args, **kwargs)
            if self.guard:
                self.guard.check_multihead(call.query, call.key, call.value)
        except ValueError as error:
            if self.guard:
                self.guard.refuse(args[0], error)
            raise
        return multi_head_attention(self._attend, call)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        assert self.target is not None
        if self.guard:
            self.guard.check_attention(query)
        self._count_call()
        out = self.target(query, key, value, attn_mask, dropout_p, is_causal, **options)
        if self.guard:
            self.guard.note_attention(query, key, value, is_causal or attn_mask is not None)
        return out

    def _count_call(self) -> None:
        """And make the checkpoints around it recompute it in the same way."""
        self.calls += 1
        again = partial(_region, *self._region) if self._region else partial(Reroute, self.target)
        for checkpoint in self._carrier.carry(again):
            if self.target and has_setup_context(checkpoint):
                raise RuntimeError(
                    f"Attention ran inside the autograd function of {checkpoint.name()}, which defines "
                    "setup_context. Enter ringattn.context_parallel inside the function that it recomputes."
                )


@never_compiled
def _uncompiled(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


def sharded_sdpa(
    sharder: Sharder,
    options: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`ringattn.attention` behind torch's signature. It needs no flag for GQA."""
    missing = (None,) * max(0, 4 - query.dim())
    out = attention(
        query[missing],
        key[missing],
        value[missing],
        sharder,
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        **options,
    )
    return out[(0,) * len(missing)]
