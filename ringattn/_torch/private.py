"""Private parts of torch that ringattn relies on. `tests/_torch/test_torch_private.py` watches each.

The attention operators of `torch.ops.aten` are private too; each lives in its kernel's adapter.
"""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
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


def backward_id() -> int:
    """A number unique to the running call of `backward`, or -1 outside of one."""
    return torch._C._current_graph_task_id()


def unfinished_nodes(forwards: list[list[Any]]) -> list[Any]:
    """The nodes of running forwards that show no `ctx`. Each is given as the functions that it may be of.

    Until the forward returns, only C++ refers to its node. But the node is new, so the garbage
    collector nearly always lists it in a young generation, and those are short.
    """
    types = {id(function._backward_cls) for functions in forwards for function in functions}
    nodes: list[Any] = []
    for generation in range(3):
        # A node learns its gradients' shapes when its forward returns.
        nodes += [o for o in gc.get_objects(generation) if id(type(o)) in types and not o._input_metadata]
        if len(nodes) >= len(forwards):
            break
    return nodes


def has_setup_context(node: Any) -> bool:
    """Whether this is the node of an autograd function that defines `setup_context`."""
    base = torch.autograd.Function
    return getattr(node, "_forward_cls", base).setup_context is not base.setup_context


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


def can_send_and_receive(group: Any, device: torch.device) -> bool:
    """gloo, for one, has no batched point-to-point transfers of GPU tensors."""
    return device.type == "cpu" or getattr(group._get_backend(device), "supports_coalescing", True)


def send_and_receive(
    group: Any, sends: list[tuple[torch.Tensor, int]], receives: list[tuple[torch.Tensor, int]]
) -> list[Any]:
    """`batch_isend_irecv` of (tensor, group rank) pairs, without the checks that take most of its time.

    The caller must keep the tensors until it has waited for what this returns.
    """
    device = (sends or receives)[0][0].device
    if batched := device.type != "cpu":
        sends, receives = ([(borrowed(tensor), peer) for tensor, peer in own] for own in (sends, receives))
        group._start_coalescing(device)
    works = [group.recv([tensor], peer, 0) for tensor, peer in receives]
    works += [group.send([tensor], peer, 0) for tensor, peer in sends]
    return [group._end_coalescing(device)] if batched else works


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that does not own it and that the caching allocator knows nothing of.

    NCCL's sends and receives call `record_stream`, which holds a freed buffer back until the GPU has
    caught up with the CPU, many layers later. On borrowed memory that call does nothing.
    """
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def before_free(tensor: torch.Tensor, function: Callable[..., object], *arguments: object) -> None:
    """Call `function` once the tensor's last view is gone, and before the allocator has the memory back."""
    weakref.finalize(tensor.untyped_storage(), function, *arguments).atexit = False


def triton_launch(compiled: Any, programs: int, device: int) -> Callable[..., None]:
    """A function that launches a compiled Triton kernel on the current stream, as Inductor's code does."""
    run, handles, stream = (
        compiled.run,
        (compiled.function, compiled.packed_metadata),
        torch._C._cuda_getCurrentRawStream,
    )
    no_hooks = None, None, None
    return lambda *arguments: run(programs, 1, 1, stream(device), *handles, *no_hooks, *arguments)


def before_each_call(module: Any, function: Callable[[], None]) -> None:
    """Unlike a hook, `function` runs before torch looks up the module's `forward`, and so may replace it."""
    for name in ("_call_impl", "_compiled_call_impl"):
        if call := getattr(module, name):
            setattr(module, name, partial(_call_after, function, call))


def _call_after(first: Callable[[], None], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first()
    return call(*args, **kwargs)


def version(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to a tensor and its views. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def without_gradient_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Those of `register_hook`, which `torch.autograd.grad` would run too."""
    saved = [(hooks, hooks.copy()) for tensor in tensors if (hooks := tensor._backward_hooks)]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in saved:
            hooks.update(entries)


def unseen_by_modes() -> AbstractContextManager[None]:
    return torch._C._DisableTorchDispatch()


def outside_transforms() -> AbstractContextManager[None]:
    """Keep `torch.func` from wrapping the tensors that are made here."""
    return torch._C._DisableFuncTorch()


def active_transform(tensors: Iterable[torch.Tensor | None]) -> str | None:
    """The name of what transforms these tensors or their gradients beyond ordinary autograd, if any does."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func transforms, such as grad, vmap and jvp"
    for tensor in tensors:
        if tensor is None:
            continue
        if torch._C._functorch.is_legacy_batchedtensor(tensor):
            return "batched gradients (is_grads_batched, or vectorize=True)"
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            return "forward-mode differentiation"
    return None


def may_transform() -> bool:
    """Whether `active_transform` could find any. `torch.compile` calls it while tracing, as a constant."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


# This is `torch.compiler.assume_constant_result`, without importing the compiler.
vars(may_transform)["_dynamo_marked_constant"] = True


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_faking() -> bool:
    """Whether new tensors are fake."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def add_flop_formulas(formulas: dict[Any, Callable[..., int]]) -> None:
    """Give them to the open `FlopCounterMode`s and to later ones, if anyone has imported that.

    Registering them up front would import Triton along with this package.
    """
    if module := sys.modules.get("torch.utils.flop_counter"):
        modes = [mode for mode in _get_current_dispatch_mode_stack() if type(mode) is module._FlopCounterMode]
        for owner in (module, *(mode.counter for mode in cast(Any, modes))):
            for operator, formula in formulas.items():
                owner.flop_registry.setdefault(operator, formula)


class _KeepingHooks:
    def __init__(self, pack: Any, unpack: Any, is_kept: Callable[[torch.Tensor], bool]) -> None:
        self._pack, self._unpack, self._is_kept = pack, unpack, is_kept

    def __call__(self, tensor: torch.Tensor) -> tuple[Any, torch.Tensor | None]:
        return self._pack(tensor), tensor if self._is_kept(tensor) else None

    def unpack(self, saved: tuple[Any, torch.Tensor | None]) -> torch.Tensor:
        packed, original = saved
        tensor = self._unpack(packed)
        return tensor if original is None or self._is_kept(tensor) else original


def keep_through_hooks(is_kept: Callable[[torch.Tensor], bool]) -> None:
    """Make the open saved-tensor hooks give backward these tensors themselves, rather than copies.

    A checkpoint's hooks are left alone, since it makes the tensors again.
    """
    autograd: Any = torch._C._autograd
    if hooks := autograd._top_saved_tensors_default_hooks(True):
        pack, unpack = hooks
        if (
            not isinstance(pack, _KeepingHooks)
            and getattr(pack, "__module__", "") != _CheckpointFrame.__module__
        ):
            keeping = _KeepingHooks(pack, unpack, is_kept)
            autograd._pop_saved_tensors_default_hooks()
            autograd._push_saved_tensors_default_hooks(keeping, keeping.unpack)


def many_compiles() -> AbstractContextManager[None]:
    """Lift the limit of eight variants a compiled function, past which FlexAttention is not fused."""
    return torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=4096)


class _ForeignUnpack:
    """Wraps another library's unpack hook, which may recompute the forward, as torch's own does."""

    def __init__(self, unpack: Callable[[Any], torch.Tensor]) -> None:
        self.recompute_fn = unpack

    def __call__(self, packed: Any) -> torch.Tensor:
        return self.recompute_fn(packed)


def open_checkpoints() -> list[Any]:
    """The non-reentrant checkpoints whose forward is running. Each will later call its `recompute_fn`.

    Saved-tensor hooks from outside torch count as checkpoints, for the tensors saved from now on.
    """
    autograd: Any = torch._C._autograd
    stack = []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    found: list[Any] = []
    for pack, unpack in reversed(stack):
        if isinstance(unpack, _ForeignUnpack):
            found.append(unpack)
        elif str(getattr(unpack, "__module__", "")).startswith("torch."):
            cells = getattr(pack, "__closure__", None) or ()
            found += [
                cell.cell_contents for cell in cells if isinstance(cell.cell_contents, _CheckpointFrame)
            ]
        else:
            unpack = _ForeignUnpack(unpack)
            found.append(unpack)
        autograd._push_saved_tensors_default_hooks(pack, unpack)
    return found


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler until the function is called."""
    return cast(Function, torch._disable_dynamo(function))


def only_inlined(function: Function) -> Function:
    """Dynamo may trace it into a caller's graph, but does not compile it as a frame of its own."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def function_modes() -> list[Any]:
    """This thread's torch function modes, the innermost last."""
    return torch.overrides._get_current_function_mode_stack()


SCRIPT_CALLABLES: tuple[Any, ...] = torch._C.ScriptFunction, torch._C.ScriptMethod


def script_operators(script: Any) -> set[str]:
    """The operators in a TorchScript function or method, and in all that it calls."""
    kinds, blocks = set(), [script.inlined_graph]
    for block in blocks:
        for node in block.nodes():
            kinds.add(node.kind())
            blocks += node.blocks()
    return kinds


def traces_a_body(function: object) -> bool:
    """Whether it is an operator that takes a function, as a checkpoint becomes under `torch.compile`.

    FlexAttention's functions do not count, since they can hold no attention.
    """
    return isinstance(function, torch._ops.HigherOrderOperator) and function._name != "flex_attention"


def sdpa_priority() -> list[int]:
    """The values of `SDPBackend`, in the order that `scaled_dot_product_attention` tries them."""
    return torch._C._get_sdp_priority_order()
