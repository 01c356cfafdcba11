"""With data and tensor parallelism, LoRA and torch.compile, training equals one process's."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ringattn
from ringattn.testing import run_on_ranks
from tests.cases import grid
from tests.integrations import zoo

STEPS, RATE = 3, 0.1


def _weights(model):
    named = model.named_parameters()
    return {name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for name, p in named}


def _micro_batches(step, count, device):
    """They differ in their number of labels, so a mean of means would be wrong."""
    batches = [zoo.make_batch("padded", device, seed=10 * step + i) for i in range(count)]
    for i, batch in enumerate(batches):
        batch["labels"][:, : 4 * i] = -100
    return batches


def _train_both(model, cp, reference, device, dp_rank=0, dp_size=1, accumulate=1):
    """The error of the weights' change, which is stricter than the error of the weights."""
    start = _weights(reference)
    optimizers = [
        torch.optim.SGD(m.parameters(), RATE, momentum=0.9, foreach=False) for m in (model, reference)
    ]
    for step in range(STEPS):
        everything = _micro_batches(step, dp_size * accumulate, device)
        expected = reference(
            **{name: torch.cat([b[name] for b in everything]) for name in everything[0]}
        ).loss
        expected.backward()
        mine, total = everything[dp_rank::dp_size], 0
        labels = cp.count_labels(mine) if accumulate > 1 else None
        for batch in mine:
            loss = model(**cp.shard_batch(batch, num_items_in_batch=labels)).loss
            loss.backward()
            total += loss.detach()
        assert cp.global_loss(total).item() == pytest.approx(expected.item(), rel=zoo.TOLERANCE)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    changes = [
        {n: w - start[n] for n, w in _weights(getattr(m, "module", m)).items()} for m in (model, reference)
    ]
    return zoo.worst_error(*changes)[0]


def _data_parallel(mesh, wrapper, name, accumulate):
    device = mesh.device_type
    axes = grid(device, names=("dp", "cp"))
    reference, model = (zoo.build(name, device) for _ in range(2))
    model.gradient_checkpointing_enable()
    cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"])
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    dp_rank = axes["dp"].get_local_rank()
    batch = zoo.make_batch("padded", device, seed=dp_rank)
    with torch.no_grad():
        model(**cp.shard_batch(batch))
    assert 0 < cp.verify(batch)["gradients"] < zoo.TOLERANCE
    return _train_both(model, cp, reference, device, dp_rank, 2, accumulate)


@pytest.mark.parametrize(
    ("wrapper", "name", "accumulate"), [("fsdp2", "llama", 2), ("fsdp2", "mixtral", 1), ("ddp", "bert", 2)]
)
def test_dp2_cp2(wrapper, name, accumulate):
    error = max(run_on_ranks(_data_parallel, 4, wrapper, name, accumulate))
    print(f"dp 2 x cp 2, {wrapper}, {name}: {error:.1e}")
    assert error < zoo.TOLERANCE


def _tensor_parallel(mesh):
    device = mesh.device_type
    axes = grid(device, names=("cp", "tp"))
    reference, model = (zoo.build("llama", device, num_key_value_heads=2) for _ in range(2))
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")} | {
        "mlp.down_proj": RowwiseParallel()
    }
    for layer in model.model.layers:
        parallelize_module(layer, axes["tp"], plan)
    cp = ringattn.parallelize(model, axes["cp"])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=axes["cp"])
    return _train_both(model, cp, reference, device)


def test_cp2_tp2():
    error = max(run_on_ranks(_tensor_parallel, 4))
    print(f"cp 2 x tp 2: {error:.1e}")
    assert error < zoo.TOLERANCE


def _lora(mesh):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    def base():
        return zoo.build("mixtral" if before else "llama", mesh.device_type)

    for before in (True, False):
        reference, model = adapted(base()), base()
        if before:
            cp = ringattn.parallelize(model, mesh)
        model = adapted(model)
        if not before:
            cp = ringattn.parallelize(model, mesh)
        model.gradient_checkpointing_enable()
        zoo.assert_matches(model, cp, reference, zoo.make_batch("packed", mesh.device_type))

    prompted = peft.get_peft_model(
        base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="Prompt learning"):
        ringattn.parallelize(prompted, mesh)


def test_lora_added_before_or_after():
    pytest.importorskip("peft")
    run_on_ranks(_lora, 2)


def _compiled(mesh, checkpointing):
    torch.compiler.reset()
    reference, model = (zoo.build("llama", mesh.device_type) for _ in range(2))
    if checkpointing:  # transformers' own checkpointing breaks the graph.
        model.gradient_checkpointing_enable()
    cp = ringattn.parallelize(model, mesh)
    model.compile(backend="aot_eager", fullgraph=not checkpointing)
    batch = zoo.make_batch("packed", mesh.device_type, 24)
    zoo.assert_matches(model, cp, reference, batch)
    batch["labels"][0, 5] = -100
    batch["position_ids"][1] = torch.arange(24) % 7
    with torch.compiler.set_stance("fail_on_recompile"):
        zoo.assert_matches(model, cp, reference, batch)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiles_once_for_any_documents(checkpointing):
    run_on_ranks(_compiled, 2, checkpointing, timeout=300)
