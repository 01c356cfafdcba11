"""Compare a model's sharded loss and gradients with its unsharded ones."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from ringattn.comm import Group, agreement
from ringattn.sharders.dtensor import is_dtensor

_FLOAT32, _TF32, _HALF = 1e-4, 1e-2, 0.1  # The relative error that rounding can explain.


def compare_runs(
    model: nn.Module,
    whole: Callable[[], Tensor],
    sharded: Callable[[], Tensor],
    group: Group,
    dp_group: Group,
    tolerance: float | None,
) -> dict[str, float]:
    for module in model.modules():
        if hasattr(module, "reshard"):  # After a forward alone, FSDP2 shows copies that get no gradient.
            cast(Any, module).reshard()
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = [(p, p.grad) for p in parameters.values()]
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:  # `eval()` could also switch the model to its inference kernels.
        module.training = False
    try:
        with observing_precision(model) as tolerances:
            expected_loss, expected = _reference(whole, parameters, (group, dp_group))
        loss, actual = _measure(sharded, parameters)
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, training in modes:
            module.training = training

    norms, differences = {}, {}
    for name in parameters:
        reference = _mean(expected.pop(name), group)
        norms[name], differences[name] = (
            reference.norm().item(),
            (_mean(actual.pop(name), group) - reference).norm().item(),
        )
    # A gradient that is zero in theory, such as a key bias's, is all rounding error.
    floor = 1e-3 * max(norms.values(), default=0.0) or 1.0
    errors = [differences[name] / max(norms[name], floor) for name in parameters]
    expected_loss = _mean(expected_loss, group)  # Own batches may differ.
    loss_error = (_mean(loss, group) - expected_loss).abs().item() / (expected_loss.abs().item() or 1.0)

    # Take the worst of all ranks, so that they all raise or none does.
    limits = max(tolerances), max(*tolerances, _rounding_in_head(model) if loss.is_cuda else 0.0)
    worst = torch.tensor([*limits, loss_error, *errors], device=loss.device).nan_to_num(math.inf, math.inf)
    for ranks in (group, dp_group):
        worst = ranks.all_gather(worst).amax(0)
    loss_limit, gradient_limit, loss_error, *errors = worst.tolist()
    error, name = max(zip(errors, parameters, strict=True), default=(0.0, "no parameter"))

    if tolerance is not None:
        loss_limit = gradient_limit = tolerance
    if loss_error > loss_limit or error > gradient_limit:
        raise ValueError(
            f"The sharded model differs from the unsharded one: by {loss_error:.1e} in the loss, and by "
            f"{error:.1e} in the gradient of {name} (relative; the tolerances are {loss_limit:.0e} and "
            f"{gradient_limit:.0e}). Unless that is rounding, a layer mixes tokens outside attention or "
            "derives positions from its input's length."
        )
    return {"loss": loss_error, "gradients": error}


@contextmanager
def observing_precision(model: nn.Module) -> Iterator[set[float]]:
    """The tolerances that a forward calls for. The weights do not tell, since FSDP2 casts them."""
    tolerances = {_FLOAT32}

    def observe(layer: nn.Module, _: Any, output: Any) -> None:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return
        if output.element_size() < 4:
            tolerances.add(_HALF)
        elif output.is_cuda and output.dtype == torch.float32 and _multiplies_in_tf32(layer):
            tolerances.add(_TF32)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(observe))
        yield tolerances


def _multiplies_in_tf32(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return torch.backends.cudnn.allow_tf32
    # Fused scans always do. A recurrent layer is known by the convolution that it holds.
    is_recurrent = any(isinstance(child, nn.Conv1d) for child in layer.children())
    has_fused_scans = any(name in sys.modules for name in ("fla", "mamba_ssm", "kernels"))
    return torch.backends.cuda.matmul.allow_tf32 or (is_recurrent and has_fused_scans)


def _rounding_in_head(model: nn.Module) -> float:
    """The LM head's backward reduces over the vocabulary, in an order that cuBLAS picks for each shape."""
    heads = (
        cast(Any, m).get_output_embeddings() for m in model.modules() if hasattr(m, "get_output_embeddings")
    )
    return getattr(next(heads, None), "out_features", 0) * torch.finfo(torch.float32).eps


def _reference(
    run: Callable[[], Tensor], parameters: dict[str, nn.Parameter], groups: tuple[Group, ...]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The unsharded results. If there are none to compare with, every rank says so."""
    device = next((p.device for p in parameters.values()), None)
    with agreement(groups[1], device), agreement(groups[0], device):
        try:
            loss, gradients = _measure(run, parameters)
        except Exception as error:
            raise _no_reference(f"it raised {error!r}") from error
        results = {"loss": loss} | {f"gradient of {name}": gradient for name, gradient in gradients.items()}
        for name, result in results.items():
            local = result.to_local() if is_dtensor(result) else result  # type: ignore[attr-defined]
            if not local.isfinite().all():
                raise _no_reference(f"its {name} is not finite")
    return loss, gradients


def _no_reference(problem: str) -> ValueError:
    return ValueError(
        f"verify has no reference: the unsharded model fails by itself on this batch, where {problem}. "
        "That says nothing about the sharded model. Try a shorter batch without padding, in float32."
    )


def _measure(
    run: Callable[[], Tensor], parameters: dict[str, nn.Parameter]
) -> tuple[Tensor, dict[str, Tensor]]:
    for parameter in parameters.values():
        parameter.grad = None
    with torch.enable_grad():
        loss = run()
    return loss, {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters.items()}


def _mean(tensor: Tensor, group: Group) -> Tensor:
    """The mean over ranks, which changes nothing if DDP or FSDP2 has taken it already."""
    whole = tensor.full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
    return group.all_reduce(whole.float()) / group.size
