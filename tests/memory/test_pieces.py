"""`ringattn.memory` on a model of one's own: the same gradients, from less."""

import gc
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import ringattn
from ringattn.api.call import Call
from ringattn.memory import checkpoint, offload, offloading, tiled, tiles, token_losses
from ringattn.tensors import default_generator
from tests.cases import DEVICE, grid, on_ranks


def gradients(loss, *tensors):
    return loss.detach(), *torch.autograd.grad(loss, tensors)


@on_ranks(4)
@pytest.mark.parametrize("strategy", ["ring", "allgather", "ulysses", "hybrid"])
def test_kept_attention_runs_once_and_keeps_only_its_output_and_lse(mesh, strategy):
    sharder = ringattn.ZigzagSharder(grid(mesh.device_type) if strategy == "hybrid" else mesh, 37)
    torch.manual_seed(0)
    x = sharder.shard(torch.randn(2, 4, 37, 8, device=mesh.device_type), 2).requires_grad_()

    def layer(x):
        out, lse = ringattn.attention(
            x.sin(),
            x.cos(),
            2 * x,
            sharder,
            is_causal=True,
            dropout_p=0.2,
            strategy=strategy,
            return_lse=True,
        )
        return out.tanh() * lse[..., None]

    torch.manual_seed(1)
    expected = gradients(layer(layer(x)).sum(), x)
    torch.manual_seed(1)
    with (
        patch.object(Call, "forward", autospec=True, side_effect=Call.forward) as forward,
        patch.object(offloading, "SMALLEST", 1),
    ):
        hidden = x * 1
        for _ in range(2):
            with offload():
                hidden = checkpoint(layer, hidden)
        stored = [sum(map(len, saved._host)) for saved in offloading._last.get()().alive()]
        assert sorted(stored) == [x.nbytes // 8, x.nbytes, x.nbytes]  # The LSE, the input and the output.
        torch.autograd.grad(hidden.sum(), x, retain_graph=True)
        torch.testing.assert_close(gradients(hidden.sum(), x), expected)
    assert forward.call_count == 2


@on_ranks(2)
def test_torchs_checkpoint_inside_one_that_keeps_attention(mesh):
    sharder = ringattn.ZigzagSharder(mesh, 37)
    x = sharder.shard(torch.randn(2, 4, 37, 8, device=mesh.device_type), 2).requires_grad_()

    def attend(x):
        return ringattn.attention(x.sin(), x.cos(), x, sharder, is_causal=True).tanh()

    def layer(x):
        return attend(torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False))

    expected = gradients(attend(attend(x)).sum(), x)
    torch.testing.assert_close(gradients(checkpoint(layer, x).sum(), x), expected)


@pytest.mark.parametrize("with_checkpoint", [False, True])
def test_offloaded_layers_leave_the_device_and_come_back(with_checkpoint):
    layers = [nn.Sequential(nn.Linear(512, 512), nn.GELU()).to(DEVICE) for _ in range(4)]
    x, weights = torch.randn(2, 600, 512, device=DEVICE), [layer[0].weight for layer in layers]
    expected = gradients(nn.Sequential(*layers)(x).square().mean(), *weights)
    storages = []
    for layer in layers:
        with offload():
            x = checkpoint(layer, x) if with_checkpoint else layer(x)
        storages.append(StorageWeakRef(x.untyped_storage()))
    assert [storage.expired() for storage in storages] == [True, True, False, False]
    torch.testing.assert_close(gradients(x.square().mean(), *weights), expected)


def test_a_saved_tensor_that_is_overwritten_raises():
    x = torch.randn(1024, 512, device=DEVICE, requires_grad=True)
    with offload():
        y = x.exp()
    y.add_(1)
    with offload():
        z = y.sin()
    with pytest.raises(RuntimeError, match="changed in place"):
        z.sum().backward()


def test_tiles_give_the_gradients_of_their_own_dropout_masks():
    torch.manual_seed(0)
    x = torch.ones(2, 40, 16, device=DEVICE, requires_grad=True)
    out = tiled(nn.Dropout(0.5), x, tokens=16)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert len(out.flatten(0, 1).unique(dim=0)) > 75
    assert not torch.equal(out, tiled(nn.Dropout(0.5), x, tokens=16))


def test_tiles_that_draw_nothing_leave_the_generator_as_on_a_rank_without_tiles():
    generator = default_generator(torch.device(DEVICE))
    mlp, x = nn.Linear(16, 16, device=DEVICE), torch.ones(2, 40, 16, device=DEVICE)
    before = generator.get_state()
    tiled(mlp, x, tokens=16).sum().backward()
    assert torch.equal(generator.get_state(), before)


def test_a_weights_hooks_see_its_whole_gradient_once():
    mlp, seen = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)).to(DEVICE), []
    x = torch.randn(3, 21, 8, device=DEVICE)
    mlp[0].weight.register_hook(lambda grad: grad * 2)
    mlp[0].weight.register_post_accumulate_grad_hook(seen.append)
    expected = gradients(mlp(x).sin().sum(), *mlp.parameters())
    (loss := tiled(mlp, x, tokens=10).sin().sum()).backward()
    torch.testing.assert_close((loss.detach(), *(p.grad for p in mlp.parameters())), expected)
    assert len(seen) == 1


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_tensor_that_tiles_would_leave_without_a_gradient_raises(is_trained):
    layer, x = nn.Linear(8, 8).requires_grad_(is_trained), torch.randn(1, 20, 8)
    scale = torch.ones(8, requires_grad=True)
    layer.register_forward_hook(lambda _, __, out: out * scale)
    with pytest.raises(RuntimeError, match=r"shape \[8\] would get no gradient"):
        tiled(layer, x, tokens=5).sum().backward()


def test_token_losses():
    head, rows = nn.Sequential(nn.Linear(8, 50), nn.Tanh()).to(DEVICE), []
    hidden = torch.randn(2, 33, 8, device=DEVICE, requires_grad=True)
    targets, weights = torch.randint(50, (2, 33), device=DEVICE), torch.rand(2, 33, device=DEVICE)
    targets[0, :9] = -100
    leaves, whole = (hidden, *head.parameters()), F.cross_entropy(head(hidden).mT, targets, reduction="none")
    head.register_forward_hook(lambda _, __, out: rows.append(out.numel()))
    with patch.object(tiles, "TILE_LOGITS", 500):
        losses = token_losses(head, hidden, targets)
        actual = gradients((losses * weights).sum(), *leaves)
    torch.testing.assert_close((losses, *actual), (whole, *gradients((whole * weights).sum(), *leaves)))
    assert max(rows) <= 500


def test_nothing_outlives_its_backward():
    x, kept = torch.randn(1, 2, 30, 8, device=DEVICE, requires_grad=True), []

    def layer(x):
        kept.append(weakref.ref((out := ringattn.attention(x, x, x)).untyped_storage()))
        return out.sin()

    gc.disable()
    try:
        (loss := checkpoint(layer, x).sum()).backward()
        assert [storage() for storage in kept] == [None, None] and loss.grad_fn
    finally:
        gc.enable()
