"""torchtitan's models train at any CP size as they do at CP = 1. Run by `scripts/test_hosts.sh`."""

import runpy
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("torchtitan")
pytest.importorskip("tests.hosts.nightly_names")

from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.config.transform import ContextParallelTransform
from torchtitan.config.validation import validate_context_parallel
from torchtitan.distributed import parallelism_context
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer, PTRRFlexAttentionCPLoadBalancer
from torchtitan.models import deepseek_v3, llama3
from torchtitan.models.common.attention import attention as plain

from ringattn.integrations import torchtitan as ours
from ringattn.testing import reference
from scripts.benchmark.__main__ import main as benchmark
from tests.cases import DEVICE, assert_equal, on_ranks, random_qkv

LENGTH, BLOCK, MICRO_BATCHES = 64, 8, 4
convert = ContextParallelTransform(inner_attention_map=ours.INNER_ATTENTION).transform


def dense(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, out_transform=None, **_):
    """What torchtitan's own kernels compute. They have no backward on the CPU, nor in float32."""
    q, k, v = q_THK, k_THK, v_THV
    if isinstance(attention_metadata, plain.VarlenAttentionMetadata):
        mask = {"cu_seqlens": attention_metadata.cu_seq_q, "window_size": self.window_size}
    else:
        mask = {"attn_mask": create_mask(attention_metadata.mask_mod, 1, 1, len(q), len(q), q.device)}
    out, lse = reference(*(x.transpose(0, 1)[None] for x in (q, k, v)), scale=scale, return_lse=True, **mask)
    out, lse = (x[0].transpose(0, 1).to(q.dtype) for x in (out, lse))
    return out_transform(out, lse) if out_transform else out


@contextmanager
def on_this_device():
    def uncompiled(*args, **options):
        options.pop("separate_full_blocks", None)
        return create_block_mask(*args, **options | {"BLOCK_SIZE": BLOCK})

    def only_sums(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)  # gloo has no other reduction.

    with (
        patch.object(FSDPModule, "set_gradient_divide_factor", only_sums),
        patch.object(parallelism_context, "device_type", DEVICE),
        patch.object(plain, "create_attention_mask", uncompiled),
        patch.object(plain.FlexInnerAttention, "forward", dense),
        patch.object(plain.VarlenInnerAttention, "forward", dense),
    ):
        yield


@cache
def context_of(cp, tp, pp):
    """FSDP refuses a second mesh that equals an earlier one."""
    return parallelism_context.ParallelismContext(1, -1, cp, tp, pp, 1, dist.get_world_size(), tp > 1)


def build(family, backend, cp, tp=1, pp=1, balancer=None, change=None, schedule="1F1B"):
    """The whole model, its layout over the ranks, and the other arguments that parallelize it."""
    parallelism = ParallelismConfig(
        context_parallel_degree=cp,
        tensor_parallel_degree=tp,
        pipeline_parallel_degree=pp,
        pipeline_parallel_schedule=schedule,
        num_pp_microbatches=MICRO_BATCHES if pp > 1 else 1,
        enable_sequence_parallel=tp > 1,
        context_parallel_load_balancer=balancer and balancer.Config(),
    )
    config = family.build_model_config("debugmodel", parallelism=parallelism, attn_backend=backend)
    config.layers = config.layers[: 1 if family is deepseek_v3 else 2 * pp]  # Its first has no experts.
    config = convert(config) if cp > 1 else config
    for layer in config.layers if change else ():
        layer.attention.inner_attention = change(layer.attention.inner_attention)
    validate_context_parallel(config, parallelism)
    torch.manual_seed(0)
    with torch.device(DEVICE), torch.no_grad():
        (model := config.build()).init_weights()
        for name, parameter in model.named_parameters():  # Attention must be far from uniform.
            parameter.mul_(5 if "attention." in name and parameter.dim() > 1 else 1)
    layout = {"parallelism_context": context_of(cp, tp, pp), "parallelism": parallelism}
    options = {"local_compile_regions": [], "activation_remat": None, "dump_folder": ""}
    return model, layout, options | {"training": TrainingConfig(mixed_precision_param="float32")}


def batch_for(number):
    """Each has a pack of its own."""
    ids = torch.randint(2000, (LENGTH + 1,), generator=torch.Generator().manual_seed(number)).to(DEVICE)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in (5 + 7 * number, 3, 56 - 7 * number)])
    return {"input": ids[:-1], "labels": ids[1:], "positions": positions}


def train(family, backend, cp, tp=1, typechecking=False, **settings):
    """Three steps' losses, and then the weights. Every data-parallel rank takes the same batch."""
    model, layout, options = build(family, backend, cp, tp, **settings)
    model.parallelize(**layout, **options)
    ranks, context = dist.get_world_size(), layout["parallelism_context"]
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    for step in range(3):
        with context.activate_spmd():
            ids, labels, keywords, _ = model.preprocess_inputs(batch_for(step), **layout)
            with context.activate_spmd(typechecking=True) if typechecking else nullcontext():
                logits = model(ids, **keywords)
            loss = cross_entropy_loss(logits, labels, global_vocab_size=2048) * cp * tp / (ranks * LENGTH)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        losses.append(loss.item() / tp)
    return losses, [parameter.full_tensor() for parameter in model.parameters()]


def train_in_a_pipeline(schedule, backend, cp, balancer=None):
    """Two steps' losses, and then this rank's weights. The split and the schedule are torchtitan's."""
    model, layout, options = build(llama3, backend, cp, pp=2, balancer=balancer, schedule=schedule)

    def loss_fn(logits, labels):
        return cross_entropy_loss(logits, labels, global_vocab_size=2048) * cp / (2 * LENGTH), {}

    pipeline, stages, is_first, is_last = model.pipeline(
        **layout, **options, device=torch.device(DEVICE), model_config=model.config, loss_fn=loss_fn
    )
    parameters = [parameter for stage in stages for parameter in stage.parameters()]
    optimizer, losses = torch.optim.SGD(parameters, lr=0.02), []
    for step in range(2):
        batches, own = [batch_for(step * MICRO_BATCHES + i) for i in range(MICRO_BATCHES)], []
        with layout["parallelism_context"].activate_spmd():
            ids, labels, keywords, _ = zip(
                *(stages[0].preprocess_inputs(b, **layout) for b in batches), strict=True
            )
            pipeline.step(
                arg_mbs=[(x,) for x in ids] if is_first else None,
                kwarg_mbs=list(keywords),
                target_mbs=list(labels) if is_last else None,
                losses=own,
                return_outputs=False,
            )
        optimizer.step()
        optimizer.zero_grad()
        losses.append(torch.stack(own).detach() if is_last else torch.zeros(MICRO_BATCHES, device=DEVICE))
        dist.all_reduce(losses[-1])
    return losses, [parameter.full_tensor() for parameter in parameters]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@on_ranks(4)
@pytest.mark.parametrize("name", ["llama3", "deepseek_v3"])
def test_training_equals_cp_1(mesh, name):
    family = globals()[name]
    with on_this_device():
        expected = train(family, "flex", 1)
        assert_close(train(family, "flex", 4, balancer=PTRRFlexAttentionCPLoadBalancer), expected)
        assert_close(train(family, "varlen", 2, balancer=HeadTailCPLoadBalancer, typechecking=True), expected)
        assert_close(train(family, "flex", 2, tp=2), expected)


@on_ranks(4)
@pytest.mark.parametrize("schedule", ["1F1B", "Interleaved1F1B"])
def test_a_pipeline_whose_micro_batches_have_different_packs_equals_cp_1(mesh, schedule):
    with on_this_device():
        expected = train_in_a_pipeline(schedule, "flex", 1)
        assert_close(train_in_a_pipeline(schedule, "flex", 2, PTRRFlexAttentionCPLoadBalancer), expected)
        assert_close(train_in_a_pipeline(schedule, "varlen", 2, HeadTailCPLoadBalancer), expected)


@on_ranks(2)
def test_a_window_and_a_transform_of_the_output_as_gpt_oss_has(mesh):
    whole = [x[0].transpose(0, 1) for x in random_qkv(LENGTH, batch=1)]
    positions = torch.arange(LENGTH, device=DEVICE) % 40
    options = {"scale": 0.2, "out_transform": lambda out, lse: out * lse.sigmoid()[..., None]}
    layer, config = (
        kind.Config(window_size=(7, 0)) for kind in (ours.VarlenAttention, plain.VarlenInnerAttention)
    )
    with on_this_device(), context_of(2, 1, 1).activate_spmd():
        metadata = layer.build_attention_metadata(positions)
        shards = ours.VarlenAttention.prepare_cp_metadata(metadata, permutation=None)
        out = layer.build()(
            *(shards.sharder.shard(x, 0) for x in whole), attention_metadata=shards, **options
        )
        expected = config.build()(*whole, attention_metadata=metadata, **options)
        with pytest.raises(ValueError, match="cannot honour score_mod"):
            layer.build()(*whole, attention_metadata=shards, score_mod=max)
    assert_equal(shards.sharder.unshard(out, 0), expected)


def striped(config, positions, **_):
    return create_block_mask(
        lambda b, h, i, j: (j <= i) & (j % 3 == i % 3), 1, None, LENGTH, LENGTH, DEVICE, 8
    )


class Striped(plain.FlexInnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(plain.FlexInnerAttention.Config):
        build_attention_metadata = striped


class OurStriped(ours.FlexAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(ours.FlexAttention.Config):
        build_attention_metadata = striped


@on_ranks(2)
def test_a_sliding_window_and_a_mask_of_ones_own(mesh):
    with on_this_device():
        for pair, options in [
            ((ours.SlidingWindowFlexAttention, plain.SlidingWindowFlexInnerAttention), {"window_size": 6}),
            ((OurStriped, Striped), {}),
        ]:
            results = [
                train(llama3, "flex", cp, change=lambda _, kind=kind, options=options: kind.Config(**options))
                for cp, kind in zip((2, 1), pair, strict=True)
            ]
            assert_close(*results)
    config = llama3.build_model_config("debugmodel", parallelism=ParallelismConfig())
    config.layers[1].attention.inner_attention = Striped.Config()
    with pytest.raises(ValueError, match="No CP inner attention configured for Striped"):
        convert(config)


@on_ranks(3)  # A pool of its own: FSDP refuses a second mesh that equals an earlier one.
def test_the_example(mesh):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torchtitan_llama.py"))["main"]
    with on_this_device():
        losses = main(["--tokens", "36", "--steps", "4"])
    assert losses[-1] < 0.9 * losses[0]


def test_the_benchmark_runs():
    quick = (
        "--shrink 32 --head-dim 8 --repeats 1 --burst 0 --ranks 1 --links 40 --packs 1 --only ringattn|direct"
    )
    with torch.compiler.set_stance("force_eager"):
        assert benchmark(["torchtitan", *quick.split()]) == 0
