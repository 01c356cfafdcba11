"""`context_parallel` and `ContextParallelAttention`, on models that ringattn has never seen."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ringattn
from ringattn._torch.private import SCRIPT_CALLABLES, open_checkpoints
from ringattn.testing import run_on_ranks
from tests.api.checkpoints import Recompute, hook_checkpoint
from tests.cases import grid, on_ranks

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def _ramp(mesh, strategy):
    mesh = grid(mesh.device_type) if strategy == "hybrid" else mesh
    sharder = ringattn.ZigzagSharder(mesh, 8)
    value = sharder.indices.float()[:, None].expand(1, 2, -1, 8)
    with ringattn.context_parallel(sharder, strategy=strategy):
        out = scaled_dot_product_attention(value * 0, value * 0, value, is_causal=True)
    return sharder.unshard(out, 2)[0, 0, :, 0].tolist()


@pytest.mark.parametrize("strategy", ["ring", "allgather", "ulysses", "hybrid"])
def test_a_name_imported_earlier_is_rerouted(strategy):
    for row in run_on_ranks(_ramp, 4, strategy):
        assert row == pytest.approx([i / 2 for i in range(8)])


class Block(nn.Module):
    def __init__(self, attend=scaled_dot_product_attention):
        super().__init__()
        self.qkv, self.attend = nn.Linear(16, 48), attend

    def forward(self, x, **options):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return x + self.attend(query, key, value, is_causal=True, **options).transpose(1, 2).flatten(2).tanh()


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function = inputs[0]


plain, reentrant = (partial(checkpoint, use_reentrant=flag) for flag in (False, True))
keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


def _offloaded(block, x):
    with torch.autograd.graph.save_on_cpu():
        out = block(x)
    return out.sin()


CHECKPOINTS = {
    "none": lambda block, x: block(x),
    "plain": plain,
    "reentrant": reentrant,
    "selective": partial(plain, context_fn=keep_products),
    "another library's": Recompute.apply,
    "another library's hooks": hook_checkpoint,
    "nested": lambda block, x: plain(lambda x: plain(block, x).sin(), x),
    "nested reentrant": lambda block, x: reentrant(lambda x: reentrant(block, plain(block, x)), x),
    "offloaded": lambda block, x: plain(_offloaded, block, x),
    "compiled inside": lambda block, x: reentrant(torch.compile(block, backend="aot_eager"), x),
    "compiled outside": lambda block, x: torch.compile(lambda x: plain(block, x), backend="aot_eager")(x),
}


def _gradients(module, summed):
    found = [parameter.grad for parameter in module.parameters()]
    module.zero_grad()
    for gradient in found if summed else ():
        torch.distributed.all_reduce(gradient)
    return found


def _checkpointed(mesh, name):
    torch.compiler.reset()
    torch.manual_seed(0)
    block, run = Block().to(mesh.device_type), CHECKPOINTS[name]
    inputs = [torch.randn(2, length, 16, device=mesh.device_type, requires_grad=True) for length in (11, 12)]
    sum(run(block, x).square().sum() for x in inputs).backward()
    expected = _gradients(block, summed=False)
    sharders = [ringattn.ZigzagSharder(mesh, x.shape[1]) for x in inputs]

    losses = []  # Backward after both regions have ended.
    for x, sharder in zip(inputs, sharders, strict=True):
        with ringattn.context_parallel(sharder):
            losses.append(run(block, sharder.shard(x, 1)).square().sum())
    sum(losses).backward()
    close(_gradients(block, summed=True), expected)

    for x, sharder in zip(inputs, sharders, strict=True):
        with ringattn.context_parallel(sharder):
            run(block, sharder.shard(x, 1)).square().sum().backward()
    close(_gradients(block, summed=True), expected)
    assert block(inputs[0]).shape == inputs[0].shape  # Nothing is left switched on.


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_recomputation(name):
    run_on_ranks(_checkpointed, 2, name, timeout=300)


def _region_inside_checkpoint(mesh):
    torch.manual_seed(0)
    block, x = (
        Block().to(mesh.device_type),
        torch.randn(2, 11, 16, device=mesh.device_type, requires_grad=True),
    )
    block(block(x)).square().sum().backward()
    expected, sharder = _gradients(block, summed=False), ringattn.ZigzagSharder(mesh, 11)

    def whole_then_sharded(x):
        local = sharder.shard(block(x), 1)
        with ringattn.context_parallel(sharder):
            return block(local)

    for run in (plain, reentrant):
        run(whole_then_sharded, x).square().sum().backward()
        close(_gradients(block, summed=True), expected)


def test_attention_outside_the_region_stays_local_when_recomputed():
    run_on_ranks(_region_inside_checkpoint, 2)


def _multihead(mesh):
    device = mesh.device_type
    torch.manual_seed(0)
    x, memory = torch.randn(2, 11, 16, device=device), torch.randn(2, 7, 8, device=device)
    sharder, keys = ringattn.ZigzagSharder(mesh, 11), ringattn.EquipartitionSharder(mesh, 7)
    local, causal = (
        sharder.shard(x, 1),
        partial(nn.Transformer.generate_square_subsequent_mask, device=device),
    )

    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, device=device)
    expected = layer(x, causal(11), is_causal=True)
    expected.sin().sum().backward()
    gradients = _gradients(layer, summed=False)
    with ringattn.context_parallel(sharder):
        out = plain(layer, local, causal(sharder.local_len), is_causal=True)
    out.sin().sum().backward()
    close((sharder.unshard(out, 1), _gradients(layer, summed=True)), (expected, gradients))

    encoder = nn.TransformerEncoder(layer, 2).eval()  # Here torch would take a fused path.
    with torch.no_grad():
        with ringattn.context_parallel(sharder):
            out = encoder(local)
        close(sharder.unshard(out, 1), encoder(x))

    cross = nn.MultiheadAttention(16, 2, kdim=8, vdim=8, batch_first=True, device=device)
    hidden, local_memory = torch.rand(4, 11, 7, device=device) > 0.8, keys.shard(memory, 1)
    with ringattn.context_parallel(sharder, kv_sharder=keys):
        out, _ = cross(
            local, local_memory, local_memory, need_weights=False, attn_mask=sharder.shard(hidden, 1)
        )
        unbatched, _ = cross(local[0], local_memory[0], local_memory[0], need_weights=False)
        with pytest.raises(ValueError, match="need_weights=False"):
            cross(local, local_memory, local_memory)
        with pytest.raises(ValueError, match="as padding_mask"):
            cross(local, local_memory, local_memory, local_memory[..., 0] > 0, need_weights=False)
    close(sharder.unshard(out, 1), cross(x, memory, memory, attn_mask=hidden)[0])
    close(sharder.unshard(unbatched, 0), cross(x, memory, memory)[0][0])


def test_multihead_attention():
    run_on_ranks(_multihead, 2)


def _refusals(mesh):
    sharder = ringattn.ZigzagSharder(mesh, 12)
    block, x = (
        Block().to(mesh.device_type),
        torch.randn(2, 6, 16, device=mesh.device_type, requires_grad=True),
    )
    with pytest.raises(RuntimeError, match="Nothing inside"), ringattn.context_parallel(sharder):
        (x @ x.mT).softmax(-1) @ x
    with (
        pytest.raises(RuntimeError, match="inside the function that it recomputes"),
        ringattn.context_parallel(sharder),
    ):
        Opaque.apply(block, x)
    with pytest.raises(ValueError, match="attn_mask"), ringattn.context_parallel(sharder):
        scaled_dot_product_attention(x, x, x, attn_mask=x[0, :, :6] > 0)
    with pytest.raises(ValueError, match="strategy"), ringattn.context_parallel(sharder, strategy="rings"):
        block(x)
    with pytest.raises(TypeError, match="takes a sharder"), ringattn.context_parallel(mesh):
        block(x)


def test_never_runs_local_attention_silently():
    run_on_ranks(_refusals, 2)


class Video(nn.Module):
    """Attention over each frame's tokens, then over each token's frames, in `[batch, frames, tokens, 16]`."""

    def __init__(self):
        super().__init__()
        self.spatial, self.temporal = Block(), nn.MultiheadAttention(16, 2, batch_first=True)
        self.more_temporal = Block()

    def forward(self, x, around_temporal=nullcontext, run=lambda block, x: block(x)):
        x = self.spatial(x.flatten(0, 1)).view_as(x).transpose(1, 2)
        y = x.flatten(0, 1)
        with around_temporal():
            y = run(self.more_temporal, y + self.temporal(y, y, y, need_weights=False)[0])
        return y.unflatten(0, x.shape[:2]).transpose(1, 2)


keep_local = partial(ringattn.context_parallel, None)


def _temporal(mesh):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = Video().to(mesh.device_type).double(), torch.randn(2, 4, 8, 16).to(mesh.device_type).double()
    expected = model(x)
    expected.sin().sum().backward()
    gradients, sharder = _gradients(model, summed=False), ringattn.ZigzagSharder(mesh, 8)
    local = sharder.shard(x, 2).requires_grad_()  # As many frames as tokens.
    for run in (
        lambda x: model(x, keep_local),
        lambda x: model(x, keep_local, plain),
        lambda x: model(x, keep_local, reentrant),
        lambda x: plain(model, x, keep_local, plain),
        lambda x: reentrant(model, x, keep_local, reentrant),
        lambda x: torch.compile(model, backend="eager")(x, keep_local),
    ):
        with ringattn.context_parallel(sharder):
            out = run(local)
        out.sin().sum().backward()
        close((sharder.unshard(out, 2), _gradients(model, summed=True)), (expected, gradients))
    for run in (model, torch.compile(model, backend="eager")):
        with pytest.raises(ValueError, match=r"context_parallel\(None\)"), ringattn.context_parallel(sharder):
            run(local)
    with ringattn.context_parallel(sharder):  # The same shapes, but nothing was swapped.
        out = model.spatial(local.flatten(0, 1))
    close(sharder.unshard(out, 1), model.spatial(x.flatten(0, 1)))
    with pytest.raises(ValueError, match="no other argument"), keep_local(kv_sharder=sharder):
        model(x)


def test_temporal_attention_is_refused_unless_it_is_kept_local():
    run_on_ranks(_temporal, 2, timeout=300)


@on_ranks(2)
def test_text_that_is_whole_and_as_long_as_a_shard(mesh):
    torch.manual_seed(0)
    image, text = (torch.randn(2, 2, tokens, 8, device=mesh.device_type) for tokens in (8, 4))
    sharder, attend = ringattn.EquipartitionSharder(mesh, 8), scaled_dot_product_attention
    padded = ringattn.EquipartitionSharder(mesh, 8, padding_mask=(torch.arange(8) < 6).expand(2, 8))
    local, text = sharder.shard(image, 2), text.requires_grad_()

    with ringattn.context_parallel(sharder):  # Copies of the keys change no softmax.
        outs = attend(local, text, text), attend(text, text, text)
    close(outs, (attend(local, text, text), attend(text, text, text)))
    with (
        pytest.raises(ValueError, match="keys and values of attention call 0"),
        ringattn.context_parallel(padded),
    ):
        attend(local, text, text)
    with ringattn.context_parallel(sharder):
        out = attend(local, local, local) + attend(text, text, text, is_causal=True)
        with pytest.raises(ValueError, match=r"queries of attention call 1.*context_parallel\(None\)"):
            out.sum().backward()
    assert text.grad is None
    with ringattn.context_parallel(sharder):
        attend(local, local, local, is_causal=True)
        with keep_local():
            out = attend(text, text, text, is_causal=True)
    close(out, attend(text, text, text, is_causal=True))


@on_ranks(2)
def test_attention_by_hand_beside_a_rerouted_call(mesh):
    def by_hand(x):
        return (x @ x.mT / 4).softmax(-1) @ x

    sharder = ringattn.ZigzagSharder(mesh, 9)
    x = sharder.shard(torch.randn(2, 9, 16, device=mesh.device_type), 1)
    block, router = Block().to(x.device), torch.randn(16, sharder.local_len, device=x.device)
    for run in (by_hand, torch.compile(by_hand, backend="eager")):
        with (
            pytest.raises(RuntimeError, match="softmax of its own scores"),
            ringattn.context_parallel(sharder),
        ):
            run(block(x))
    with ringattn.context_parallel(sharder):
        (block(x) @ router).softmax(-1)  # As many experts as tokens.
        with keep_local():
            out = by_hand(x)
    close(out, by_hand(x))


def _decoder(mesh):
    device = mesh.device_type
    torch.manual_seed(0)
    layer = nn.TransformerDecoderLayer(16, 2, 32, dropout=0.0, batch_first=True, device=device).double()
    x, memory = torch.randn(2, 2, 8, 16, device=device).double()
    valid = torch.arange(8, device=device) < torch.tensor([[8], [5]], device=device)
    sharder, padded = (ringattn.ZigzagSharder(mesh, 8, padding_mask=mask) for mask in (None, valid))
    shards = sharder.shard(x, 1), sharder.shard(memory, 1)
    with pytest.raises(ValueError, match="both self"), ringattn.context_parallel(sharder, kv_sharder=padded):
        layer(*shards)
    with pytest.raises(ValueError, match="attends to a memory"), ringattn.context_parallel(padded):
        layer(*shards)
    with ringattn.context_parallel(sharder):
        out = layer(*shards)
    close(sharder.unshard(out, 1), layer(x, memory))

    expected, cross = layer(x, memory, memory_key_padding_mask=~valid), layer.multihead_attn
    cross.forward = ringattn.context_parallel(sharder, kv_sharder=padded)(cross.forward)
    with ringattn.context_parallel(sharder):
        out = layer(*shards)
    close(sharder.unshard(out, 1), expected)


def test_a_padded_memory_as_long_as_its_target():
    run_on_ranks(_decoder, 2)


def _one_rank_refuses(mesh):
    attend = nn.MultiheadAttention(16, 2, batch_first=True, device=mesh.device_type)
    x = torch.randn(2, 4, 16, device=mesh.device_type)
    padding = x[..., 0] > 0 if mesh.get_local_rank() else None
    with (
        pytest.raises(ValueError, match=r"On rank 1: .* key_padding_mask"),
        ringattn.context_parallel(ringattn.ZigzagSharder(mesh, 8)),
    ):
        attend(x, x, x, key_padding_mask=padding, need_weights=False)


def test_a_refusal_on_one_rank_reaches_all():
    run_on_ranks(_one_rank_refuses, 2)


def _self_attention(x):
    return scaled_dot_product_attention(x, x, x)


def _scripted(mesh):
    sharder, x = ringattn.ZigzagSharder(mesh, 8), torch.randn(2, 4, 16, device=mesh.device_type)
    block, calls = Block().to(x.device), [vars(kind)["__call__"] for kind in SCRIPT_CALLABLES]
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, device=x.device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        scripts = (
            torch.jit.script(_self_attention),
            torch.jit.script(layer),
            torch.jit.trace(block, x, check_trace=False),
        )
        harmless = torch.jit.script(nn.Tanh())
    for script, original in zip(scripts, (_self_attention, layer, block), strict=True):
        expected = original(x)
        with ringattn.context_parallel(sharder):
            block(harmless(x))
            with pytest.raises(ValueError, match="TorchScript"):
                script(x)
            with keep_local():
                close(script(x), expected)
    assert [vars(kind)["__call__"] for kind in SCRIPT_CALLABLES] == calls


def test_torchscript_attention_is_refused_unless_it_is_kept_local():
    run_on_ranks(_scripted, 2)


class Local(nn.Module):
    def forward(self, query, key, value, *, is_causal, scale=None):
        return scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scale)


def _wrapped(mesh):
    torch.manual_seed(0)
    block, x = Block(Local()).to(mesh.device_type), torch.randn(2, 11, 16, device=mesh.device_type)
    expected = block(x, scale=0.9)
    expected.square().sum().backward()
    gradients, sharder = _gradients(block, summed=False), ringattn.ZigzagSharder(mesh, 11)
    for local in (Local(), scaled_dot_product_attention, "math"):
        block.attend = ringattn.ContextParallelAttention(local, scale=0.9)
        wrapped = copy.deepcopy(block)
        out = plain(wrapped, sharder.shard(x, 1), sharder=sharder)
        out.square().sum().backward()
        close((sharder.unshard(out, 1), _gradients(wrapped, summed=True)), (expected, gradients))
    block.attend = ringattn.ContextParallelAttention(Local(), scale=0.9)
    with ringattn.context_parallel(sharder):  # A kernel's own call must stay local.
        out = block(sharder.shard(x, 1), sharder=sharder)
        Block().to(x.device)(out)
    close(sharder.unshard(out, 1), expected)
    with pytest.raises(TypeError, match="causal"):
        ringattn.ContextParallelAttention(causal=True)


def test_a_wrapped_attention_module():
    run_on_ranks(_wrapped, 4)


def test_torch_still_shows_its_open_checkpoints():
    seen = []

    def look(x):
        with torch.autograd.graph.save_on_cpu():
            seen.append(open_checkpoints())
        return x.sin()

    plain(lambda x: plain(look, x), torch.ones(1, requires_grad=True))
    assert [callable(frame.recompute_fn) for frame in seen[0]] == [True, True]
    assert open_checkpoints() == []
