"""Private parts of torch that ringattn relies on. `tests/test_torch_private.py` watches each.

The attention operators of `torch.ops.aten` are private too; each lives in its kernel's adapter.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from inspect import currentframe
from traceback import walk_stack
from typing import Any, TypeVar, cast

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import _CheckpointFrame

Function = TypeVar("Function", bound=Callable[..., Any])

_AUTOGRAD_AND_VMAP = (
    "AutogradFunctionality",
    "AutogradOther",
    "ADInplaceOrView",
    "FuncTorchBatched",
    "FuncTorchVmapMode",
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchDynamicLayerBackMode",
)
_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter, type(None)}


def next_autograd_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def running_autograd_number() -> int | None:
    """The number of the node whose backward is running, if one is; in a nested backward, the outermost."""
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    for frame, _ in walk_stack(currentframe()):
        if frame.f_code is BackwardCFunction.apply.__code__:
            node = frame.f_locals["self"]
    return node._sequence_nr()


@contextmanager
def outside_operator() -> Iterator[None]:
    """Bring back autograd and vmap, which the dispatcher switches off inside an operator."""
    with ExitStack() as stack:
        for name in _AUTOGRAD_AND_VMAP:
            key = getattr(torch._C.DispatchKey, name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def as_inside_operator() -> AbstractContextManager[None]:
    """Switch off autograd and its tracking of views, as the dispatcher does inside an operator."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def is_profiling() -> bool:
    """Whether a profiler or `emit_nvtx` is recording. Ranges cost microseconds even when none is."""
    return torch.autograd._profiler_enabled()


def is_watched(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether a mode, a tracer or a tensor subclass expects to see the operators on these tensors."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    return not _PLAIN_TYPES.issuperset(map(type, tensors))


def many_compiles() -> AbstractContextManager[None]:
    """Lift the limit of eight variants a compiled function, past which FlexAttention is not fused."""
    return torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096)


def open_checkpoints() -> list[Any]:
    """The non-reentrant checkpoints whose forward is running. Each will later call its `recompute_fn`."""
    autograd: Any = torch._C._autograd
    stack = []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    cells = (cell for pack, _ in stack for cell in getattr(pack, "__closure__", None) or ())
    return [cell.cell_contents for cell in cells if isinstance(cell.cell_contents, _CheckpointFrame)]


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler until the function is called."""
    return cast(Function, torch._disable_dynamo(function))


def traces_a_body(function: object) -> bool:
    """Whether it is an operator that takes a function, as a checkpoint becomes under `torch.compile`."""
    return isinstance(function, torch._ops.HigherOrderOperator)


def sdpa_priority() -> list[int]:
    """The values of `SDPBackend`, in the order that `scaled_dot_product_attention` tries them."""
    return torch._C._get_sdp_priority_order()
