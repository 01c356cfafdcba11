"""What runs around a diffusers model and its layers."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ringattn._torch.private import never_compiled
from ringattn._torch.recomputation import Scope
from ringattn.comm import Group, Mesh
from ringattn.integrations.diffusers.plans import Plan
from ringattn.integrations.parallel_model import is_wrapped, wrap_forward
from ringattn.integrations.same_inputs import require_same_inputs
from ringattn.integrations.sdpa import Reroute, sharded_sdpa
from ringattn.sharders import Sharder


class ForwardWrappers:
    """One model's wrappers. Its layers take no extra keywords, so a scope gives them the token count."""

    def __init__(
        self, plan: Plan, mesh: Mesh, options: dict[str, Any], build: Callable[..., Sharder]
    ) -> None:
        self.plan, self.options, self.group, self.enabled = plan, options, Group.of(mesh), True
        self._tokens: Scope[int | None] = Scope()
        # Sampling repeats one size many times, and a sharder keeps its plans.
        self._sharder = lru_cache(32)(lambda tokens, text: build(mesh, text + tokens, replicated=(text, 0)))

    def __deepcopy__(self, memo: object) -> "ForwardWrappers":
        return self

    def model(self, model: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._tokens.set(self._begin(model, forward, args, kwargs) if self.enabled else None):
            return forward(*args, **kwargs)

    def inputs(
        self, dims: dict[str, int], names: list[str], forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if sharder := self._current():
            args = tuple(
                _shard(sharder, value, dims.get(name)) for name, value in zip(names, args, strict=False)
            )
            kwargs = {name: _shard(sharder, value, dims.get(name)) for name, value in kwargs.items()}
        return forward(*args, **kwargs)

    def outputs(self, dims: dict[int, int], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        if sharder := self._current():
            return tuple(_shard(sharder, value, dims.get(index)) for index, value in enumerate(result))
        return result

    def gather(self, model: Any, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        result = forward(*args, **kwargs)
        if model.proj_out is module and (sharder := self._current()):
            return sharder.unshard(result, 1, sum_grad=True)
        return result

    @never_compiled
    def attention(self, name: str, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (image := self._current()) is None:
            return forward(*args, **kwargs)

        def attend(*args: Any, **kwargs: Any) -> Tensor:
            if mode.calls == 1:
                return self._attend(image, *args, **kwargs)
            if hasattr(module.processor, "to_k_ip"):  # An IP-Adapter's keys are whole.
                return F.scaled_dot_product_attention(*args, **kwargs)
            raise ValueError(f"{name} cannot be made context-parallel: its processor attends more than once.")

        with Reroute(attend) as mode:
            result = forward(*args, **kwargs)
        if not mode.calls:
            raise ValueError(
                f"{name} did not call scaled_dot_product_attention, so it saw this rank's tokens only. Use "
                "set_attention_backend('native') and the default processor, and choose with "
                "parallelize(kernel=...)."
            )
        return result

    def _attend(
        self,
        image: Sharder,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        sharder = self._sharder(image.seq_len, query.shape[2] - image.local_len)
        if attn_mask is not None:
            if attn_mask.shape == (len(query), sharder.seq_len):  # A key padding mask, to diffusers.
                attn_mask = attn_mask[:, None, None]
            if attn_mask.shape[-1] == sharder.local_len:  # The processor built it from its shard.
                attn_mask = sharder.unshard(attn_mask, -1)
            if attn_mask.dim() > 1 and attn_mask.shape[-2] == sharder.seq_len:
                attn_mask = sharder.shard(attn_mask, -2)
        return sharded_sdpa(sharder, self.options, query, key, value, attn_mask, *args, **kwargs)

    @never_compiled
    def _current(self) -> Sharder | None:
        tokens = self._tokens.get()
        return None if tokens is None else self._sharder(tokens, 0)

    @never_compiled
    def _begin(self, model: Any, forward: Any, args: tuple, kwargs: dict[str, Any]) -> int | None:
        """Check a call, and return the number of tokens to shard; None if a rank would get none."""
        inputs = dict(zip(parameter_names(forward), args, strict=False)) | kwargs
        error: Exception | None = None
        if getattr(model, "is_cache_enabled", False):
            error = ValueError("A cache would let each rank skip different blocks. Call disable_cache().")
        for name in self.plan.refused:
            if inputs.get(name) is not None:
                error = ValueError(
                    f"{name} does not work on a sharded sequence. Drop it, or use cp.disabled()."
                )
        if not isinstance(hidden := inputs.get("hidden_states"), Tensor):
            error = TypeError("The model needs hidden_states, whole, as a tensor.")
        require_same_inputs(self.group, inputs, error, {}, getattr(hidden, "device", None))
        if not is_wrapped(model.proj_out):  # Checked on each call, since loading a LoRA replaces the layer.
            wrap_forward(model.proj_out, self.gather, model, model.proj_out)
        tokens = self.plan.tokens(model.config, inputs)
        return tokens if min(self._sharder(tokens, 0)._sharding.counts) else None


def parameter_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)


def _shard(sharder: Sharder, value: Any, dim: int | None) -> Any:
    if dim is None or value is None:
        return value
    if isinstance(value, list | tuple):
        return [_shard(sharder, item, dim) for item in value]
    # A timestep is given for each token, or once for all of them.
    return value if value.dim() <= dim or value.shape[dim] == 1 else sharder.shard(value, dim)
