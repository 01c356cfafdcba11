"""After backward every rank has one process's gradients, whatever else is there, or the step raises."""

import copy
import gc
import pickle
import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import ringattn
from ringattn.comm import Group
from ringattn.integrations.replicas import collectives as replicas
from tests.cases import grid, on_ranks, summed
from tests.integrations import zoo


def build(mesh, count=2, **changes):
    return [zoo.build("llama", mesh.device_type, num_hidden_layers=1, **changes) for _ in range(count)]


def weights(module):
    return {name: p.detach().clone() for name, p in module.named_parameters()}


def clipped_step(module):
    nn.utils.clip_grad_norm_(module.parameters(), 0.1)
    torch.optim.SGD(module.parameters(), 1.0).step()


@contextmanager
def counting_all_reduces():
    """Of gradients. The ranks' stamps are integers."""
    original, counted = dist.all_reduce, mock.Mock(wraps=dist.all_reduce)

    def all_reduce(tensor, *args, **kwargs):
        return (counted if tensor.is_floating_point() else original)(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", all_reduce):
        yield counted


@pytest.mark.parametrize("calls_average_gradients", [False, True])
@on_ranks(4)
def test_a_plain_loop_takes_one_process_step(mesh, calls_average_gradients):
    axes, (reference, model) = grid(mesh.device_type, names=("dp", "cp")), build(mesh)
    cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"])
    batches = [zoo.make_batch("padded", mesh.device_type, seed=seed) for seed in range(4)]
    reference(**{name: torch.cat([b[name] for b in batches]) for name in batches[0]}).loss.backward()
    clipped_step(reference)

    own = batches[axes["dp"].get_local_rank() :: 2]
    labels = cp.count_labels(own)
    for batch in own:
        model(**cp.shard_batch(batch, num_items_in_batch=labels)).loss.backward()
    with counting_all_reduces() as all_reduce:
        if calls_average_gradients:
            cp.average_gradients()
    assert not all_reduce.called
    clipped_step(model)
    torch.testing.assert_close(weights(model), weights(reference))


@pytest.mark.parametrize("wrapper", ["none", "ddp", "fsdp", "fsdp around a wrapper"])
@on_ranks(2)
def test_accumulating_sends_nothing_more(mesh, wrapper):
    reference, model = build(mesh)
    cp, batch = ringattn.parallelize(model, mesh), zoo.make_batch("plain", mesh.device_type)
    run, no_sync = model, cp.no_sync
    if wrapper == "ddp":
        run = DistributedDataParallel(model)
        no_sync = run.no_sync
    elif wrapper != "none":
        run, no_sync = fully_shard(model if wrapper == "fsdp" else Around(model), mesh=mesh), nullcontext
    with counting_all_reduces() as all_reduce:
        with no_sync():
            run(**cp.shard_batch(batch)).loss.backward()
        assert not all_reduce.called
        run(**cp.shard_batch(batch)).loss.backward()
    assert all_reduce.call_count == (1 if wrapper == "none" else 0)
    torch.optim.SGD(model.parameters(), 0.0).step()
    (2 * reference(**batch).loss).backward()
    actual = {n: g.full_tensor() if "fsdp" in wrapper else g for n, g in zoo.gradients(model).items()}
    assert zoo.worst_error(actual, zoo.gradients(reference))[0] < zoo.TOLERANCE


@on_ranks(4)
def test_small_gradients_travel_together_and_large_ones_in_place(mesh):
    axes = grid(mesh.device_type, names=("dp", "cp"))
    lines = [line for name in ("cp", "dp") for line in replicas.lines_of(Group.of(axes[name]))]
    single, double = torch.float32, torch.float64
    kinds = [
        ((3,), single),
        ((2, 2), double),
        ((), single),
        ((8, 5), single),
        ((0,), single),
        ((2, 3), single),
    ]
    torch.manual_seed(0)
    values = [torch.randn(shape, dtype=dtype).to(mesh.device_type) for shape, dtype in kinds]
    parameters = [nn.Parameter(torch.zeros_like(value)) for value in values]
    for parameter, value in zip(parameters, values, strict=True):
        parameter.grad = value * mesh.get_rank() if mesh.get_rank() or value.dim() else None
    large = parameters[3].grad.data_ptr()
    with mock.patch.object(replicas, "BUCKET_BYTES", 64), counting_all_reduces() as all_reduce:
        replicas.average_gradients(parameters, lines)
    torch.testing.assert_close([p.grad for p in parameters], [1.5 * value for value in values])
    messages = [call.args[0] for call in all_reduce.call_args_list[::2]]
    assert [(m.numel(), m.dtype) for m in messages] == [(4, single), (40, single), (6, single), (4, double)]
    assert messages[1].data_ptr() == large


@on_ranks(2)
def test_a_gradient_that_is_wider_than_its_weight_and_missing_on_one_rank(mesh):
    parameter = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16, device=mesh.device_type))
    parameter.grad_dtype = torch.float32
    if mesh.get_rank():
        parameter.grad = torch.full((3,), 2.002, device=mesh.device_type)
    replicas.average_gradients([parameter], replicas.lines_of(Group.of(mesh)))
    assert parameter.grad.tolist() == pytest.approx([1.001] * 3)


class Around(nn.Module):
    def __init__(self, model, head=None):
        super().__init__()
        self.model, self.head = model, head

    def forward(self, **inputs):
        return self.model(**inputs)


def with_a_head(mesh, backbone):
    torch.manual_seed(1)
    return Around(backbone, nn.Linear(48, 1, device=mesh.device_type))


def head_loss(outer, inputs, tokens):
    return outer.head(outer(**inputs).last_hidden_state).square().sum() / tokens


@pytest.mark.parametrize("is_frozen", [False, True])
@on_ranks(2)
def test_a_head_inside_the_parallelized_module(mesh, is_frozen):
    reference, outer = (with_a_head(mesh, m.model.requires_grad_(not is_frozen)) for m in build(mesh))
    cp, ids = ringattn.parallelize(outer, mesh), zoo.make_batch("plain", mesh.device_type)["input_ids"]
    head_loss(reference, {"input_ids": ids}, 10).backward()
    head_loss(outer, cp.shard_batch({"input_ids": ids}), 5).backward()
    for each in (reference, outer):
        clipped_step(each)
    torch.testing.assert_close(weights(outer), weights(reference))


@on_ranks(2)
def test_a_head_that_nothing_averages_raises_before_the_step(mesh):
    reference, outer = (with_a_head(mesh, model.model) for model in build(mesh))
    cp, ids = ringattn.parallelize(outer.model, mesh), zoo.make_batch("plain", mesh.device_type)["input_ids"]
    start, shard = weights(outer), cp.shard_batch({"input_ids": ids})
    head_loss(outer, shard, 5).backward()
    with pytest.raises(ValueError, match="a parameter outside the model differ"):
        torch.optim.SGD(outer.parameters(), 1.0).step()
    torch.testing.assert_close(weights(outer), start, rtol=0, atol=0)
    nn.utils.clip_grad_norm_(outer.parameters(), 0.1)
    with pytest.raises(ValueError, match="clipped before"):
        cp.average_gradients(outer)

    outer.zero_grad()
    for is_first in (True, False):  # Later backwards average the head by themselves.
        head_loss(reference, {"input_ids": ids}, 10).backward()
        head_loss(outer, shard, 5).backward()
        if is_first:
            cp.average_gradients(outer)
        for each in (reference, outer):
            clipped_step(each)
            each.zero_grad()
    torch.testing.assert_close(weights(outer), weights(reference))


@on_ranks(4)
def test_ranks_that_nothing_averages_over_raise_before_the_step(mesh):
    axes = grid(mesh.device_type, names=("dp", "cp"))
    batch = zoo.make_batch("plain", mesh.device_type, seed=axes["dp"].get_local_rank())
    for dp_mesh, fsdp_mesh, message in [
        (None, None, "Nothing averages the gradients over all 4 ranks"),
        (None, axes["cp"], "Nothing averages the gradients over all 4 ranks"),
        (axes["dp"], axes["dp"], "gradients of model.embed_tokens.weight differ"),
    ]:
        (model,) = build(mesh, 1)
        cp = ringattn.parallelize(model, axes["cp"], dp_mesh=dp_mesh)
        if fsdp_mesh is not None:
            fully_shard(model, mesh=fsdp_mesh)
        model(**cp.shard_batch(batch)).loss.backward()
        with pytest.raises(ValueError, match=message):
            torch.optim.SGD(model.parameters(), 1.0).step()

    (model,) = build(mesh, 1)  # Each group says that it trains a model of its own.
    alone = dist.new_subgroups(1)[0]
    model(**ringattn.parallelize(model, axes["cp"], dp_mesh=alone).shard_batch(batch)).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()


def assert_equal_on_all_ranks(mesh, module):
    flat = torch.cat([p.detach().flatten() for p in module.parameters()])
    everyones = [torch.empty_like(flat) for _ in range(mesh.size())]
    dist.all_gather(everyones, flat)
    assert all(torch.equal(flat, other) for other in everyones)


@on_ranks(4)
def test_an_unseeded_adapter_starts_equal(mesh):
    peft = pytest.importorskip("peft")
    axes, (model,) = grid(mesh.device_type, names=("dp", "cp")), build(mesh, 1)
    cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"])
    torch.manual_seed(mesh.get_rank())
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model(**cp.shard_batch(zoo.make_batch("plain", mesh.device_type))).loss.backward()
    clipped_step(model)
    assert_equal_on_all_ranks(mesh, model)


@on_ranks(2)
def test_a_diffusers_model_starts_equal_and_gets_one_process_gradients(mesh):
    diffusers, device = pytest.importorskip("diffusers"), mesh.device_type

    def wan(seed):
        torch.manual_seed(seed)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 16}
        return diffusers.WanTransformer3DModel(**sizes, num_layers=1).to(device)

    model, reference = wan(mesh.get_rank()), wan(0)
    ringattn.parallelize(model, mesh)
    inputs = torch.randn(1, 16, 3, 6, 6), torch.tensor([500]), torch.randn(1, 7, 8)

    def step(each):
        return zoo.step(each, each(*(t.to(device) for t in inputs)).sample.square().mean())

    expected = step(reference)
    assert zoo.worst_error(step(model), expected)[0] < zoo.TOLERANCE
    assert zoo.worst_error(step(copy.deepcopy(model)), expected)[0] < zoo.TOLERANCE


@on_ranks(2)
def test_copies_are_averaged_and_no_model_is_kept_alive(mesh):
    reference, model = build(mesh)
    cp, batch = ringattn.parallelize(model, mesh), zoo.make_batch("plain", mesh.device_type)
    expected = zoo.step(reference, reference(**batch).loss)
    del expected["loss"]
    model(**cp.shard_batch(batch)).loss.backward()
    model.zero_grad()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(**cp.shard_batch(batch)).loss.backward()
        assert zoo.worst_error(zoo.gradients(twin), expected)[0] < zoo.TOLERANCE
    if mesh.get_rank() == 0:  # Alone, so it must not communicate.
        with cp.disabled():
            model(**batch).loss.backward()
            clipped_step(model)
    weight = weakref.ref(model.lm_head.weight)
    del model, cp
    gc.collect()
    assert weight() is None


@on_ranks(2)
def test_sparse_gradients(mesh):
    (reference, model), batch = build(mesh), zoo.make_batch("plain", mesh.device_type)
    model.model.embed_tokens.sparse = True
    cp = ringattn.parallelize(model, mesh)
    model(**cp.shard_batch(batch)).loss.backward()
    cp.average_gradients()
    reference(**batch).loss.backward()
    gradient = model.model.embed_tokens.weight.grad
    assert gradient.is_sparse
    torch.testing.assert_close(gradient.to_dense(), reference.model.embed_tokens.weight.grad)
    torch.optim.SparseAdam([model.model.embed_tokens.weight]).step()


@on_ranks(2)
def test_fsdp2_in_bfloat16_rounds_no_count_and_passes_verify(mesh):
    (model,), ids = build(mesh, 1), zoo.make_batch("plain", mesh.device_type, 258)["input_ids"][:2]
    cp = ringattn.parallelize(model, mesh)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    shard = cp.shard_batch({"input_ids": ids, "labels": ids})  # 257 labels a rank, which bfloat16 makes 256.
    with torch.no_grad():
        output = model(**shard)
    total = nn.functional.cross_entropy(output.logits.float().mT, shard["labels"], reduction="sum")
    assert cp.global_loss(output.loss).item() == pytest.approx(summed(mesh, total).item() / 514, rel=1e-5)
    assert cp.verify({"input_ids": ids[:, :23], "labels": ids[:, :23]})["gradients"] > 1e-4


@on_ranks(2)
def test_the_link_speed_reaches_every_sharder(mesh):
    (model,), speeds = build(mesh, 1), []

    def sharder(*args, **options):
        speeds.append(options["link_speed"])
        return ringattn.ZigzagSharder(*args, **options)

    with pytest.raises(ValueError, match="link_speed is -1"):
        ringattn.parallelize(model, mesh, link_speed=-1)
    cp = ringattn.parallelize(model, mesh, sharder=sharder, link_speed=12.5)
    model(**cp.shard_batch(zoo.make_batch("padded", mesh.device_type)))
    assert speeds == [12.5]


@on_ranks(4)
def test_init_mesh_gives_context_parallelism_its_own_communicator(mesh):
    assert ringattn.init_mesh(mesh.device_type, 2, tp_size=2).shape == (1, 2, 2)
    group = ringattn.init_mesh(mesh.device_type)["cp"].get_group()
    assert group.size() == 4 and group is not dist.group.WORLD
    if mesh.device_type == "cuda":
        assert group._get_backend(torch.device("cuda")).options.is_high_priority_stream
    with pytest.raises(ValueError, match="divides the 4 ranks"):
        ringattn.init_mesh(mesh.device_type, 3)
