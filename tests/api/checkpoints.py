"""Activation checkpoints, `run(function, x)`, of the kinds that torch and training libraries bring."""

from functools import partial
from itertools import count

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(grad)
        return None, ctx.x.grad


class SetupContext(Recompute):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs[0], inputs[1].detach().requires_grad_()


class DeletedContext(Recompute):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        del ctx
        return function(x)


def hook_checkpoint(function, x):
    """Non-reentrant, on saved-tensor hooks of its own."""
    saved, numbers = [], count()

    def unpack(number):
        if not saved:
            with torch.enable_grad(), saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: None):
                function(x.detach().requires_grad_())
        return saved[number]

    with saved_tensors_hooks(lambda _: next(numbers), unpack):
        return function(x)


CHECKPOINTS = {
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "autograd function": Recompute.apply,
    "setup_context": SetupContext.apply,
    "deleted ctx": DeletedContext.apply,
    "saved-tensor hooks": hook_checkpoint,
}
