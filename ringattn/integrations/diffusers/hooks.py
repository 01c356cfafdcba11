"""Live beside diffusers' hooks, whether they were applied before `parallelize` or after it.

Tensors are split and gathered outside those hooks, and attention is rerouted inside them. A block cache
therefore holds this rank's shards, and may skip any module. Its decisions must be the same on all ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ringattn.comm import Group
from ringattn.integrations.diffusers.shards import Shards
from ringattn.integrations.diffusers.stock import behaviour_of, hooks_of, stock_hook
from ringattn.integrations.parallel_model import is_wrapped, wrap_forward

# These decide from the step's number or its timestep, or from the model's whole inputs.
_EXACT_ON_SHARDS = (
    "pyramid_attention_broadcast:PyramidAttentionBroadcastHook",
    "faster_cache:FasterCacheDenoiserHook",
    "faster_cache:FasterCacheBlockHook",
    "taylorseer_cache:TaylorSeerCacheHook",
    "mag_cache:MagCacheHeadHook",
    "sea_cache:SeaCacheRootHook",
    "text_kv_cache:TextKVCacheTransformerHook",
    "text_kv_cache:TextKVCacheBlockHook",
)


@contextmanager
def without_caches(model: nn.Module) -> Iterator[None]:
    """A cache's hooks are passed over, so that they neither count nor skip a call.

    Only one of them need say that it keeps state. The others, from the same file, write to that state too.
    """
    hooks = [(hook, behaviour_of(type(hook)).__module__) for m in model.modules() for hook in hooks_of(m)]
    caches = {file for hook, file in hooks if hook._is_stateful}
    references = [hook.fn_ref for hook, file in hooks if file in caches]
    saved = [(own.pre_forward, own.forward, own.post_forward) for own in references]
    for own in references:
        own.pre_forward, own.post_forward = lambda _, /, *args, **kwargs: (args, kwargs), lambda _, out: out
        own.forward = own.original_forward or own.forward
    try:
        yield
    finally:
        for own, functions in zip(references, saved, strict=True):
            own.pre_forward, own.forward, own.post_forward = functions


def wrap_inside_hooks(module: nn.Module, wrapper: Callable[..., Any], *args: Any) -> None:
    """As `wrap_forward`, if it has no wrapper yet. A cache's hook may then skip the wrapper."""
    if is_wrapped(module):
        return None
    hooks = hooks_of(module)
    if not hooks or not _calls_hooks(module.forward, hooks[-1]):
        return wrap_forward(module, wrapper, *args)
    reference = hooks[0].fn_ref
    slot = "forward" if reference.original_forward is None else "original_forward"
    inner: Any = SimpleNamespace(forward=getattr(reference, slot))
    wrap_forward(inner, wrapper, *args)
    setattr(reference, slot, inner.forward)
    vars(module.forward).update(ringattn=True)  # For `is_wrapped`.


def _calls_hooks(forward: Any, outermost: Any) -> bool:
    """A registry keeps its hooks even after someone has put an older `forward` back."""
    inner = outermost.fn_ref.original_forward or outermost.fn_ref.forward
    while (forward := getattr(forward, "__wrapped__", None)) is not None:
        if forward == inner:
            return True
    return False


class Caches:
    """`current` gives the running forward's shards, or None if context parallelism is off."""

    def __init__(self, group: Group, current: Callable[[], Shards | None]) -> None:
        self._group, self._current = group, current

    def adopt(self, model: nn.Module) -> str:
        """Make the model's caches decide for all ranks, and describe them for the ranks to compare."""
        caches = set()
        for hook in (hook for module in model.modules() for hook in hooks_of(module)):
            name, kind = type(hook).__name__, behaviour_of(type(hook))
            if kind is stock_hook("first_block_cache:FBCHeadBlockHook"):
                _wrap_method(hook, "_should_compute_remaining_blocks", self._decide_from_whole_residuals)
            elif kind is stock_hook("mag_cache:MagCacheBlockHook"):
                _wrap_method(hook, "_perform_calibration_step", self._calibrate_on_whole_residuals)
            elif kind is stock_hook("sea_cache:SeaCacheLeaderBlockHook"):
                _wrap_method(hook.shared_state, "resolve_gate", self._decide_as_first_rank)
            elif isinstance(
                hook, stock_hook("smoothed_energy_guidance_utils:SmoothedEnergyGuidanceHook")
            ) or (hook._is_stateful and kind not in map(stock_hook, _EXACT_ON_SHARDS)):
                raise ValueError(
                    f"The hook {name} would see this rank's tokens only, which cannot be made exact. "
                    "Remove it, or use cp.disabled()."
                )
            if hook._is_stateful:
                caches.add(name)
        return ", ".join(sorted(caches)) or "none"

    def _decide_from_whole_residuals(self, hook: Any, decide: Any, residual: Tensor) -> bool:
        with self._whole(hook.state_manager.get_state(), "head_block_residual"):
            return self._decide_as_first_rank(hook, decide, self._gather(residual))

    def _calibrate_on_whole_residuals(self, hook: Any, calibrate: Any, state: Any, residual: Tensor) -> None:
        with self._whole(state, "previous_residual"):
            calibrate(state, self._gather(residual))

    def _decide_as_first_rank(self, owner: Any, decide: Any, *args: Any, **kwargs: Any) -> bool:
        """Near a threshold, even equal inputs could round to different decisions on different ranks."""
        decision = decide(*args, **kwargs)
        if (shards := self._current()) is None:
            return decision
        own = torch.tensor([int(decision)], device=self._group.control_device(shards.device))
        return bool(self._group.all_gather(own)[0])

    @contextmanager
    def _whole(self, state: Any, attribute: str) -> Iterator[None]:
        """Lend the cache the whole of a tensor of which it keeps a shard."""
        shard = getattr(state, attribute)
        setattr(state, attribute, None if shard is None else self._gather(shard))
        try:
            yield
        finally:
            setattr(state, attribute, shard)

    def _gather(self, residual: Tensor) -> Tensor:
        shards = self._current()
        return residual if shards is None else shards.gather(residual.detach(), 1)


def _wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make the method call `wrapper(owner, method, ...)`, unless it already does."""
    if not hasattr(owner, name):
        raise ValueError(
            f"ringattn does not know how this release's {type(owner).__name__} decides, so each rank could "
            "skip different blocks. Call disable_cache()."
        )
    if name not in vars(owner):
        setattr(owner, name, partial(torch.compiler.disable(wrapper), owner, getattr(owner, name)))
