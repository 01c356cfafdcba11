"""Refuse what the stock trainers have not been run with."""

from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any

from ringattn.integrations.transformers.parallelism import hooked_model, settings_of


@cache
def guard_stock_trainers() -> None:
    """A model cannot see its trainer's settings, so only the trainers' base class can notice."""
    if find_spec("trl") is None:  # Only TRL's have `use_vllm`, and `Trainer` is slow to import.
        return
    from transformers import Trainer

    # The first comes before TRL starts vLLM. The others serve a model that was parallelized after that.
    for name in ("create_accelerator_and_postprocess", "train", "evaluate", "predict"):
        setattr(Trainer, name, _checked(getattr(Trainer, name)))


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(trainer.args, "use_vllm", False) and getattr(trainer.args, "vllm_mode", "") == "colocate":
            model = hooked_model(trainer.model)
            if model is not None and settings_of(model)["batches"] == "own":
                raise ValueError(
                    'vllm_mode="colocate", TRL\'s default, has not been run with own batches. Start a vLLM '
                    'server and pass vllm_mode="server", or leave out use_vllm.'
                )
        return method(trainer, *args, **kwargs)

    return checked
