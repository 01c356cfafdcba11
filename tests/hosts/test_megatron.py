"""Megatron-Core's GPTModel trains at any CP size as it does at CP = 1. Run by `scripts/test_hosts.sh`."""

import runpy
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("megatron.core")

from megatron.core import parallel_state as state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed, random
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.utils import get_batch_on_this_cp_rank

from ringattn.integrations.megatron import CoreAttention
from scripts.benchmark.__main__ import main as benchmark
from tests.cases import DEVICE, ON_GPU, on_ranks

# Without TransformerEngine it is None, on which Megatron's MLA layer fails whatever its core attention.
multi_latent_attention.QuantizedTensor = multi_latent_attention.QuantizedTensor or ()

VOCAB, LENGTH = 64, 64
PACKS = [([0, 13, 17, 47], [0, 16, 24, 64]), ([0, 40, 55], [0, 48, 64])]  # Without padding, and with it.
MLA = {"multi_latent_attention": True, "q_lora_rank": 16, "kv_lora_rank": 16, "rope_type": "rope"}
MLA |= {"qk_head_dim": 8, "qk_pos_emb_head_dim": 8, "v_head_dim": 8, "num_query_groups": 4}


class _OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.device:
            return function("cpu")
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function is torch.Tensor.to and type(args[-1]) is int:
            args = args[0], "cpu"
        if kwargs.get("device") in ("cuda", 0):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


@contextmanager
def a_gpu():
    """Megatron asks for one by name. Without one, the CPU and its generator stand in."""

    def empty_on_the_cpu(*args, empty=torch.empty, **options):
        with _OnTheCpu():  # Sequence parallelism allocates in backward, where torch turns the mode off.
            return empty(*args, **options)

    with ExitStack() as stack:
        if not ON_GPU:
            stack.enter_context(_OnTheCpu())
            cuda = {"current_device": lambda: 0, "synchronize": lambda: None}
            cuda["is_current_stream_capturing"] = lambda: False
            stack.enter_context(
                patch.multiple(torch.cuda, **cuda, manual_seed=torch.default_generator.manual_seed)
            )
            stack.enter_context(
                patch.multiple(
                    random,
                    _get_cuda_rng_state=lambda *_, **__: torch.get_rng_state(),
                    _set_cuda_rng_state=lambda own, *_, **__: torch.set_rng_state(own),
                )
            )
            stack.enter_context(patch.object(torch.cuda, "get_rng_state", torch.get_rng_state))
            stack.enter_context(patch.object(torch, "empty", empty_on_the_cpu))
        yield


class SequenceParallelNorm(torch.nn.LayerNorm):
    """Megatron refuses torch's own under sequence parallelism, since nothing sums its gradients."""

    returns_residual = False

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = self.bias.sequence_parallel = True


def build(cp, tp=1, pp=1, ours=True, **settings):
    state.destroy_model_parallel()
    state.initialize_model_parallel(tp, pp, context_parallel_size=cp, create_gloo_process_groups=False)
    model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    torch.manual_seed(0)
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    sizes |= {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
    }
    plain = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.3}
    plain |= {
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
        "calculate_per_token_loss": True,
    }
    is_mla = "kv_lora_rank" in settings
    config = (MLATransformerConfig if is_mla else TransformerConfig)(**sizes | plain | settings)
    spec = get_gpt_layer_local_spec(multi_latent_attention=is_mla)
    if ours:
        spec.submodules.self_attention.submodules.core_attention = CoreAttention
    if config.sequence_parallel:
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = SequenceParallelNorm
        spec = TransformerBlockSubmodules([spec] * (config.num_layers // pp), SequenceParallelNorm)
    ends = {"pre_process": state.is_pipeline_first_stage(), "post_process": state.is_pipeline_last_stage()}
    return GPTModel(config, spec, VOCAB, LENGTH, position_embedding_type="rope", **ends).to(DEVICE)


def batch_for(number, group, is_packed):
    """This rank's tokens, labels and weights, and the model's keywords."""
    ids = torch.randint(VOCAB, (2 - is_packed, LENGTH + 1), generator=torch.Generator().manual_seed(number))
    batch = {"tokens": ids[:, :-1], "labels": ids[:, 1:], "loss_mask": torch.ones(len(ids), LENGTH)}
    batch = {name: tensor.contiguous().to(DEVICE) for name, tensor in batch.items()}
    if not is_packed:
        return *get_batch_on_this_cp_rank(batch, False, group).values(), {}
    plain, padded = PACKS[number % 2]
    parts = []
    for (start, stop), (first, last) in zip(pairwise(padded), pairwise(plain), strict=True):
        batch["loss_mask"][:, start + last - first : stop] = 0
        document = {name: tensor[:, start:stop] for name, tensor in batch.items()}
        parts.append(get_batch_on_this_cp_rank(document, False, group).values())
    plain, padded = (torch.tensor(edges, dtype=torch.int32, device=DEVICE) for edges in (plain, padded))
    pack = PackedSeqParams("thd", plain, plain, padded, padded, 48, 48, group.size(), group)
    return *(torch.cat(own, dim=1) for own in zip(*parts, strict=True)), {"packed_seq_params": pack}


def train(model, is_packed=False, groups=None):
    """Three steps' losses, and then the weights. Every data-parallel rank takes the same micro-batches."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    replicas = state.get_data_parallel_group(with_context_parallel=True)

    def forward(numbers, model):
        number = next(numbers)
        group = groups[number % 2] if groups else state.get_context_parallel_group()
        ids, labels, weights, keywords = batch_for(number, group, is_packed)

        def loss(token_losses):
            own = (token_losses * weights).sum() * group.size() / (replicas.size() * 2 * LENGTH)
            return own, torch.ones((), dtype=torch.int32, device=DEVICE), own.detach().clone()

        return model(ids, None, None, labels=labels, **keywords), loss

    for step in range(3):
        shape = {"seq_length": LENGTH, "micro_batch_size": 2 - is_packed, "num_microbatches": 2}
        numbers = iter([2 * step, 2 * step + 1])
        run = get_forward_backward_func()
        total = sum(
            run(forward_step_func=forward, data_iterator=numbers, model=model, **shape),
            torch.zeros((), device=DEVICE),
        )
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=replicas)
            if getattr(parameter, "sequence_parallel", False):
                dist.all_reduce(parameter.grad, group=state.get_tensor_model_parallel_group())
        dist.all_reduce(total, group=replicas)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
    return losses, [parameter.detach() for parameter in model.parameters()]


assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
CASES = {
    "GQA": {},
    "a window, softcap and learned sinks": {
        "window_size": (9, 0),
        "window_attn_skip_freq": 2,
        "attn_logit_softcapping": 3.0,
        "softmax_type": "learnable",
        "cp_comm_type": "a2a",
    },
    "tensor parallelism": {"tp": 2, "softmax_type": "off-by-one", "cp_comm_type": "p2p"},
    "a pipeline": {"pp": 2, "cp_comm_type": "all_gather"},
}


@on_ranks(4)
@pytest.mark.parametrize("name", CASES)
def test_training_equals_megatrons_own_attention(mesh, name):
    with a_gpu():
        expected = train(build(1, ours=False, **CASES[name]))
        for cp in (2, 4) if CASES[name].keys().isdisjoint({"tp", "pp"}) else (2,):
            assert_close(train(build(cp, **CASES[name])), expected)


@on_ranks(4)
@pytest.mark.parametrize(
    ("settings", "is_packed"),
    [({}, True), (MLA, True), (MLA, False), ({"pp": 2}, True), ({"attention_dropout": 0.3}, False)],
    ids=["packed", "packed MLA", "MLA", "packed pipeline", "dropout"],
)
def test_what_megatrons_own_attention_lacks_equals_cp_1(mesh, settings, is_packed):
    with a_gpu():
        expected = train(build(1, **settings), is_packed)
        for cp in (2,) if "pp" in settings else (2, 4):
            assert_close(train(build(cp, **settings), is_packed), expected)


@on_ranks(4)
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_sequence_parallelism_equals_cp_1(mesh, is_packed):
    with a_gpu():
        expected = train(build(1, tp=2, ours=is_packed), is_packed)  # Megatron's own attention has no packs.
        assert_close(train(build(2, tp=2, sequence_parallel=True), is_packed), expected)


@on_ranks(4)
def test_a_group_that_changes_with_each_micro_batch(mesh):
    with a_gpu():
        expected = train(build(1), True)
        model = build(2)
        assert_close(train(model, True, [mesh.get_group(), state.get_context_parallel_group()]), expected)


@on_ranks(2)
def test_a_packs_documents_do_not_see_each_other_even_if_its_object_is_reused(mesh):
    with a_gpu(), torch.no_grad():
        model = build(1, ours=False)
        expected = model(batch_for(0, model.pg_collection.cp, True)[0][:, 24:54], None, None)
        model, group = build(2), state.get_context_parallel_group()
        pack = batch_for(1, group, True)[3]["packed_seq_params"]
        model(batch_for(1, group, True)[0], None, None, packed_seq_params=pack)
        ids, _, _, keywords = batch_for(0, group, True)
        vars(pack).update(vars(keywords["packed_seq_params"]))
        logits = model(ids, None, None, packed_seq_params=pack)[:, 12:22]
        assert_close(logits, expected[:, 10 * mesh.get_rank() :][:, :10])


@on_ranks(2)
def test_a_mask_is_honoured_and_what_cannot_be_is_refused_by_name(mesh):
    with a_gpu():
        ids = torch.randint(VOCAB, (1, LENGTH), generator=torch.Generator().manual_seed(0)).to(DEVICE)
        hidden = (
            ~torch.block_diag(torch.ones(20, 20), torch.ones(44, 44)).tril().bool().to(DEVICE)[None, None]
        )
        expected = build(1, ours=False)(ids, None, hidden)
        model, batch = build(2), {"tokens": ids, "attention_mask": hidden, "logits": expected}
        ids, hidden, expected = get_batch_on_this_cp_rank(batch, False, model.pg_collection.cp).values()
        assert_close(model(ids, None, hidden), expected)

        core, x = model.decoder.layers[0].self_attention.core_attention, torch.ones(4, 1, 4, 8, device=DEVICE)
        for keywords in ({"attention_bias": x}, {"attn_mask_type": AttnMaskType.padding}):
            with pytest.raises(ValueError, match=next(iter(keywords))):
                core(x, x, x, None, **keywords)
        for name, value in {"qk_clip": True, "cp_comm_type": "a2a+p2p"}.items():
            with pytest.raises(ValueError, match=f"cannot honour {name}"):
                build(2, **{name: value})


@on_ranks(2)
def test_checkpoints_have_megatrons_own_keys(mesh):
    with a_gpu():
        models = (build(1, tp=2, ours=ours, softmax_type="learnable") for ours in (True, False))
        ours, theirs = (
            {name: (t.key, getattr(t, "global_shape", None)) for name, t in m.sharded_state_dict().items()}
            for m in models
        )
    assert ours == theirs and any("softmax_offset" in name for name in ours)


@on_ranks(4)
def test_the_example(mesh):
    with a_gpu():
        state.destroy_model_parallel()
        main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "megatron_gpt.py"))["main"]
        losses = main(["--tp", "2", "--steps", "8"])
    assert losses[-1] < 0.9 * losses[0]


def test_the_benchmark_runs():
    quick = (
        "--shrink 32 --head-dim 8 --repeats 1 --burst 0 --ranks 1 --links 40 --packs 1 --only ringattn|direct"
    )
    with torch.compiler.set_stance("force_eager"):
        assert benchmark(["megatron", *quick.split()]) == 0
