"""Send a model's convolutions and scans through `ringattn.layers`.

A *mixer* is a layer that mixes tokens by calling one of a few functions, of which every modeling file
has its own copy under the same name. Those names are the *seams*. Each is wrapped in a `_Seam`, which is
the original function to everyone but a context-parallel mixer while that is running.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringattn import layers
from ringattn._torch.private import before_each_call, unseen_by_modes
from ringattn.integrations.parallel_model import wrap_forward
from ringattn.integrations.transformers import generation
from ringattn.integrations.transformers.fused_mamba import mamba1_layer, mamba2_layer
from ringattn.integrations.transformers.shard import NAME, find_shard, name_of, require_shard
from ringattn.integrations.transformers.source import forwards_of
from ringattn.layers.call import uncompiled
from ringattn.layers.mamba import selective_scan
from ringattn.layers.scan import final_states
from ringattn.sharders import Sharder

Function = Callable[..., Any]


def _convolution(
    local: Function,
    sharder: Sharder,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    def conv(x: Tensor, **arguments: Any) -> Tensor:
        return local(x.mT, **arguments).mT

    x = hidden_states.mT
    return layers.causal_conv1d(
        x, weight, sharder, bias=bias, activation=activation, dilation=dilation, conv=conv
    )[0].mT


def _delta_rule(
    sharded: Function,
    local: Function,
    sharder: Sharder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    return sharded(
        query, key, value, g, beta, sharder, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, scan=local
    )


def _mamba2(local: Function, sharder: Sharder, *inputs: Tensor, **given: Any) -> Tensor:
    x, dt, A, B, C = inputs
    options = {
        name: given[name]
        for name in given.keys() & {"chunk_size", "D", "z", "dt_bias", "dt_softplus", "dt_limit"}
    }
    return layers.mamba_chunk_scan_combined(x, dt, A, B, C, sharder, scan=local, **options)


def _mamba1(local: Function, sharder: Sharder, *inputs: Tensor, **given: Any) -> Tensor:
    x, dt, A, B, C = inputs
    return selective_scan(
        x.mT,
        dt.mT,
        A,
        B.mT,
        C.mT,
        sharder,
        D=given.get("D"),
        z=None if given.get("z") is None else given["z"].mT,
        dt_bias=given.get("delta_bias"),
        dt_softplus=given.get("delta_softplus", False),
        scan=partial(local, use_mambapy=given.get("use_mambapy", False)),
    ).mT


SEAMS: dict[str, Function] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": partial(_delta_rule, layers.chunk_gated_delta_rule),
    "chunk_kimi_delta_attention": partial(_delta_rule, layers.chunk_kda),
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
}
# Kernels for a whole mixer. Without its kernel such a function returns None, and the mixer calls the seams.
_WHOLE_LAYERS: dict[str, Function] = {
    "mamba2_split_conv1d_scan_combined": mamba2_layer,
    "mamba_inner_fn": mamba1_layer,
}
_FINAL_STATE = ("output_final_state", "return_final_states", "return_last_state")  # Keywords that ask for it.
_STATES = ("initial_state", "initial_states", "cu_seqlens", "seq_idx")  # Keywords that a shard cannot take.
# Functions through which a mixer reaches a seam.
_CALLERS = {
    "causal_conv1d_forward": "causal_conv1d_fn",
    "mamba2_scan_forward": "mamba2_chunk_scan",
    "mamba_scan_forward": "mamba_selective_scan",
}


class Seams(NamedTuple):
    names: frozenset[str]
    namespace: dict[str, Any]  # The modeling file's globals.


def seams_of(kind: type[nn.Module]) -> Seams | None:
    """The seams that a kind of layer calls, if it is a mixer."""
    for forward in forwards_of(kind):
        used = {_CALLERS.get(name, name) for name in forward.__code__.co_names}
        # Another library's function of the same name has other arguments.
        if (names := used & SEAMS.keys()) and forward.__module__.startswith("transformers."):
            return Seams(frozenset(names), forward.__globals__)
    return None


def mixers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if seams_of(type(module))]


def wrap_mixer(mixer: nn.Module, config: Any) -> None:
    """Shard a mixer, and keep it sharded if its `forward` is later replaced.

    A pretrained model reselects its kernels in `train` and `eval`, which resets some mixers' `forward`.
    That may come at any time, even between a forward and its recomputation.
    """
    _ensure_wrapped(mixer, config)
    before_each_call(mixer, partial(_ensure_wrapped, mixer, config))


@uncompiled
def _ensure_wrapped(mixer: nn.Module, config: Any) -> None:
    if getattr(mixer.forward, "func", None) is not sharded_mixer:
        wrap_forward(mixer, sharded_mixer, mixer, config)


class _Run(NamedTuple):
    mixer: nn.Module
    sharder: Sharder
    namespace: dict[str, Any]
    reached: set[str]


_run: ContextVar[_Run | None] = ContextVar("mixer", default=None)


class _Seam:
    def __init__(self, name: str, original: Function) -> None:
        self._name, self.__wrapped__ = name, original
        self._has_kernel: dict[str, bool] = {}  # By the type of device.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Context-parallel mixers are never compiled, so this is another model's call if it is being traced.
        if torch.compiler.is_dynamo_compiling() or (run := _run.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        if self._name in _WHOLE_LAYERS:
            return self._whole_layer(run, args, kwargs)
        if any(kwargs.get(name) is not None for name in _STATES):
            raise ValueError(f"{self._name} got a cache or document boundaries, which do not fit a shard.")
        run.reached.add(self._name)
        token = _run.set(None)  # The original may hide an earlier seam, if someone else has wrapped that.
        try:
            sharded = partial(SEAMS[self._name], self.__wrapped__, run.sharder, *args, **kwargs)
            if not any(map(kwargs.get, _FINAL_STATE)):
                return sharded()
            with final_states() as states:
                result = sharded()
            return result[0] if isinstance(result, tuple) else result, states[0]
        finally:
            _run.reset(token)

    def _whole_layer(self, run: _Run, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        """Do as one device would. Only a call shows whether there is a kernel behind the function."""
        if (device := args[0].device.type) not in self._has_kernel:
            with torch.no_grad(), unseen_by_modes():  # A recomputation will not repeat this call.
                self._has_kernel[device] = self.__wrapped__(*args, **kwargs) is not None
        return _WHOLE_LAYERS[self._name](run.namespace, *args, **kwargs) if self._has_kernel[device] else None


def _install_seam(namespace: dict[str, Any], name: str) -> None:
    function, key = namespace[name], name
    # Hugging Face's `kernels` package turns the function into a module, and needs that global to unpickle.
    if isinstance(function, nn.Module):
        namespace, function, key = vars(function), function.forward, "forward"
    if not isinstance(function, _Seam):
        namespace[key] = _Seam(name, function)


@uncompiled
def sharded_mixer(mixer: nn.Module, config: Any, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    is_decoding = generation.running() and not find_shard(kwargs)  # From a state that every rank has.
    is_wrapped_twice = (outer := _run.get()) and outer.mixer is mixer
    if config._attn_implementation != NAME or is_decoding or is_wrapped_twice:
        return forward(*args, **kwargs)
    seams = seams_of(type(mixer))
    assert seams is not None
    run = _Run(mixer, require_shard(mixer, kwargs).sharder, seams.namespace, set())
    # On every call, since the model may have been unpickled, or the function replaced.
    for name in (SEAMS.keys() | _WHOLE_LAYERS.keys()) & seams.namespace.keys():
        _install_seam(seams.namespace, name)
    token = _run.set(run)
    try:
        output = forward(*args, **kwargs)
    finally:
        _run.reset(token)
    if missed := seams.names - run.reached:
        raise ValueError(
            f"{name_of(mixer)} cannot be made context-parallel: it mixed tokens without calling "
            f"{min(missed)}, as when a kernel replaces the whole layer, or its forward alone is compiled. "
            "Load the model without that kernel, or compile the layer instead."
        )
    return output
