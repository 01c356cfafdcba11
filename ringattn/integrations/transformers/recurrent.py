"""Send a model's convolutions and scans through `ringattn.layers`.

A recurrent layer mixes tokens by calling a few functions, of which every modeling file has its own copy under
the same name. Each is replaced by a `_Hooked`, which is the original function to everyone but a
context-parallel layer while that is running.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringattn import layers
from ringattn._torch.compiler import uncompiled
from ringattn._torch.private import unseen_by_modes
from ringattn._torch.trees import flatten
from ringattn.integrations.transformers.anatomy import name_of
from ringattn.integrations.transformers.context import (
    NAME,
    RUNNING,
    Shard,
    TokensAlone,
    require_context,
    step_of,
)
from ringattn.integrations.transformers.fused_mamba import mamba1_layer, mamba2_layer
from ringattn.integrations.transformers.known_models import mixing_functions
from ringattn.layers.mamba import selective_scan
from ringattn.layers.scan import continuing
from ringattn.memory.tiles import Tokens
from ringattn.sharders import Sharder, plan_of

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

    # In a conversation, the model has put the last tokens of its cache before the shard's.
    x, cached = hidden_states.mT, hidden_states.shape[2] - sharder.local_len
    options: dict[str, Any] = {"bias": bias, "activation": activation}
    out = layers.causal_conv1d(x[:, cached:], weight, sharder, **options, dilation=dilation, conv=conv)[0]
    if not cached:
        return out.mT
    out = torch.cat([x[:, :cached], out], dim=1)
    if plan_of(sharder).indices[0] == 0:
        options |= {"dilation": dilation} if dilation > 1 else {}
        out[:, : 2 * cached] = conv(x[:, : 2 * cached], weight=weight, **options)
    return out.mT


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


class Mixing(NamedTuple):
    sharded: Function
    token_dim: int
    like_output: int = 0  # Which of its arguments has the output's shape.
    returns_state: bool = False


MIXING = {
    "causal_conv1d_fn": Mixing(_convolution, token_dim=2),
    "torch_chunk_gated_delta_rule": Mixing(partial(_delta_rule, layers.chunk_gated_delta_rule), 1, 2, True),
    "chunk_kimi_delta_attention": Mixing(partial(_delta_rule, layers.chunk_kda), 1, 2, True),
    "mamba2_chunk_scan": Mixing(_mamba2, token_dim=1),
    "mamba_selective_scan": Mixing(_mamba1, token_dim=2),
}
# Kernels for a whole layer. Without its kernel such a function returns None, and the layer calls those above.
_WHOLE_LAYERS: dict[str, Function] = {
    "mamba2_split_conv1d_scan_combined": mamba2_layer,
    "mamba_inner_fn": mamba1_layer,
}
_FINAL_STATE = ("output_final_state", "return_final_states", "return_last_state")  # Keywords that ask for it.
_OPERANDS = {"hidden_states", "weight", "bias", "query", "key", "value", "g", "beta"}
_OPERANDS |= {"D", "z", "dt_bias", "delta_bias"}
_INITIAL_STATE = ("initial_state", "initial_states")
_BOUNDARIES = ("cu_seqlens", "seq_idx")


class _Run(NamedTuple):
    layer: nn.Module
    context: Shard | TokensAlone
    namespace: dict[str, Any]  # The modeling file's globals.
    reached: set[str]


_run: ContextVar[_Run | None] = ContextVar("recurrent layer", default=None)


class _Hooked:
    def __init__(self, name: str, original: Function) -> None:
        self._name, self.__wrapped__ = name, original
        self._has_kernel: dict[str, bool] = {}  # By the type of device.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Context-parallel layers are never compiled, so this is another model's call if it is being traced.
        if torch.compiler.is_dynamo_compiling() or (run := _run.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        if self._name in _WHOLE_LAYERS:
            return None if isinstance(run.context, TokensAlone) else self._whole_layer(run, args, kwargs)
        initial = next((kwargs[name] for name in _INITIAL_STATE if kwargs.get(name) is not None), None)
        if any(kwargs.get(name) is not None for name in _BOUNDARIES) or (
            initial is not None and not step_of(run.context)
        ):
            raise ValueError(f"{self._name} got a cache or document boundaries, which do not fit a shard.")
        run.reached.add(self._name)
        mixing = MIXING[self._name]
        if isinstance(run.context, TokensAlone):
            return _each_token_alone(mixing, args, kwargs)
        sharded = partial(_run_sharded, mixing, self.__wrapped__, run.context.sharder)
        if any(map(kwargs.get, _FINAL_STATE)):
            with continuing(initial) as states:
                return sharded(*args, **kwargs), states[0]
        # A layer also passes on the model's own keywords, whose tensors are none of the function's.
        used = {name: value for name, value in kwargs.items() if name in _OPERANDS or not flatten(value)[0]}
        tensors, rebuild = flatten((args, used | {RUNNING: None}))

        def operation(*inputs: Tensor) -> list[Tokens]:
            own_args, own_kwargs = rebuild(inputs)
            return [Tokens(sharded(*own_args, **own_kwargs), mixing.token_dim)]

        with_tokens = _with_tokens(mixing, tensors)
        inputs = [
            Tokens(t, mixing.token_dim if any(t is own for own in with_tokens) else None) for t in tensors
        ]
        (output,) = run.context.mix(operation, inputs)
        return (output, None) if mixing.returns_state else output

    def _whole_layer(self, run: _Run, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        """Do as one device would. Only a call shows whether there is a kernel behind the function."""
        if (device := args[0].device.type) not in self._has_kernel:
            with torch.no_grad(), unseen_by_modes():  # A recomputation will not repeat this call.
                self._has_kernel[device] = self.__wrapped__(*args, **kwargs) is not None
        return _WHOLE_LAYERS[self._name](run.namespace, *args, **kwargs) if self._has_kernel[device] else None


def _run_sharded(mixing: Mixing, local: Function, sharder: Sharder, /, *args: Any, **kwargs: Any) -> Tensor:
    token = _run.set(None)  # The original may hide an earlier hook, if someone else has wrapped that.
    try:
        result = mixing.sharded(local, sharder, *args, **kwargs)
    finally:
        _run.reset(token)
    return result[0] if isinstance(result, tuple) else result


def _with_tokens(mixing: Mixing, tensors: list[Tensor]) -> list[Tensor]:
    main, dim = tensors[mixing.like_output], mixing.token_dim
    return [t for t in tensors if t.dim() > 2 and (len(t), t.shape[dim]) == (len(main), main.shape[dim])]


def _each_token_alone(mixing: Mixing, args: tuple, kwargs: dict[str, Any]) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    output = TokensAlone.combine(tensors[mixing.like_output], _with_tokens(mixing, tensors), mixing.token_dim)
    return (output, None) if mixing.returns_state or any(map(kwargs.get, _FINAL_STATE)) else output


def _hook_function(namespace: dict[str, Any], name: str) -> None:
    function, key = namespace[name], name
    # Hugging Face's `kernels` package turns the function into a module, and needs that global to unpickle.
    if isinstance(function, nn.Module):
        namespace, function, key = vars(function), function.forward, "forward"
    if not isinstance(function, _Hooked):
        namespace[key] = _Hooked(name, function)


@uncompiled
def recurrent_forward(place: tuple[nn.Module, Any], forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    (layer, config), outer = place, _run.get()
    if config._attn_implementation != NAME or (outer and outer.layer is layer):
        return forward(*args, **kwargs)
    if not isinstance(context := require_context(layer, kwargs), Shard | TokensAlone):
        return forward(*args, **kwargs)  # It decodes, from a state that every rank has.
    functions = mixing_functions(layer)
    assert functions is not None
    names, namespace = functions
    # On every call, since the model may have been unpickled, or the function replaced.
    for name in (MIXING.keys() | _WHOLE_LAYERS.keys()) & namespace.keys():
        _hook_function(namespace, name)
    token = _run.set(run := _Run(layer, context, namespace, set()))
    try:
        output = forward(*args, **kwargs)
    finally:
        _run.reset(token)
    if missed := set(names) - run.reached:
        raise ValueError(
            f"{name_of(layer)} cannot be made context-parallel: it mixed tokens without calling "
            f"{min(missed)}, as when a kernel replaces the whole layer, or its forward alone is compiled. "
            "Load the model without that kernel, or compile the layer instead."
        )
    return output
