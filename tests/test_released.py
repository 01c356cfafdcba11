"""What programs and pickles made with version 0.1.0 rely on. Add to these tables, and never change them."""

import functools
import inspect
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ringattn
from ringattn import cli
from ringattn.kernels import configure
from ringattn.testing import reference

ROOT = Path(__file__).parents[1]

MASKS = (
    "is_causal=False, scale=None, attn_mask=None, window_size=None, softcap=None, alibi_slopes=None, "
    "sinks=None, mask_mod=None, score_mod=None, align='top_left', return_lse=False"
)
SIGNATURES = {
    "ringattn:attention": f"query, key, value, sharder=None, *, {MASKS}, dropout_p=0.0, kv_sharder=None, "
    "strategy='auto', kernel='auto', layout='bhsd'",
    "ringattn:explain": "query, key, value, sharder=None, **options",
    "ringattn:list_kernels": "*, device=None, dtype=torch.bfloat16, head_size=128, value_size=None, "
    "options=(), ragged=False, backward=True",
    "ringattn:context_parallel": "sharder, *, kv_sharder=None, strategy='auto', kernel='auto'",
    "ringattn:parallelize": "model, mesh, *, dp_mesh=None, strategy='auto', kernel='auto', sharder=None",
    "ringattn:register_kernel": "kernel",
    "ringattn:use_kernel": "kernel",
    "ringattn:ContextParallelAttention": "local_attention='auto', **options",
    "ringattn:ContextParallelAttention.forward": "self, query, key, value, sharder, **options",
    "ringattn:Kernel.forward": "self, *args, **kwargs",
    "ringattn:Kernel.backward": "self, *args, **kwargs",
    "ringattn:Kernel.load": "self",
    "ringattn:Support": "*, devices=('cpu', 'cuda'), capabilities=(0, 99), "
    "dtypes=(torch.float16, torch.bfloat16, torch.float32, torch.float64), head_sizes=None, value_size=True, "
    "grouped_heads=False, masks='causal', options=(), backward=True, lse=True, deterministic=False, "
    "approximate=False, tflops=0.0, call_seconds=1e-4",
    "ringattn:EquipartitionSharder": "mesh, seq_len, **options",
    "ringattn:ZigzagSharder": "mesh, seq_len, *, per_document=False, **options",
    "ringattn:BalancedSharder": "mesh, seq_len, **options",
    "ringattn:BalancedSharder.ranges": "ranks, seq_len, *, cu_seqlens=None, padding_mask=None, "
    "replicated=(0, 0)",
    "ringattn:Sharder.from_ranges": "mesh, ranges, **options",
    "ringattn:Sharder.shard": "self, tensor, dim",
    "ringattn:Sharder.unshard": "self, tensor, dim, *, sum_grad=False",
    "ringattn.kernels:configure": "name, /, **settings",
    "ringattn.testing:check_kernel": "kernel, *, device=None, dtype=None, head_size=128",
    "ringattn.testing:reference": f"query, key, value, *, {MASKS}, cu_seqlens=None, padding_mask=None, "
    "kv_cu_seqlens=None, kv_padding_mask=None, cross=False, dropout_factor=None",
    "ringattn.testing:run_on_ranks": "function, world_size, *args, timeout=180.0",
    "ringattn.testing.ranks:join_launched_world": "**options",
}
METHODS_OF_CP = {
    "shard_batch": "batch, *, num_items_in_batch=None",
    "count_labels": "batches",
    "unshard": "tensor, shard, dim=1",
    "sampler": "dataset, **options",
    "global_loss": "loss",
    "disabled": "",
    "verify": "batch, *, tolerance=None",
}


def assert_takes(function, parameters):
    """It has these parameters, with the same kinds, defaults and positions. Any others are optional."""
    released = inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch})).parameters
    current = inspect.signature(function).parameters
    for position, (name, old) in enumerate(released.items()):
        assert (current[name].kind, current[name].default) == (old.kind, old.default), name
        assert old.kind > old.POSITIONAL_OR_KEYWORD or list(current)[position] == name
    for name in current.keys() - released.keys():
        new = current[name]
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD), name


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(path):
    assert_takes(resolve_name(path), SIGNATURES[path])
    module, name = path.split(":")
    assert module != "ringattn" or name.split(".")[0] in ringattn.__all__


def test_the_trainer():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    assert_takes(resolve_name("ringattn.integrations.trainer:ContextParallelTrainer"), "*args, cp, **kwargs")


@pytest.mark.parametrize("name", ["EquipartitionSharder", "ZigzagSharder", "BalancedSharder", "from_ranges"])
def test_sharders_keywords_and_attributes(name):
    if name == "from_ranges":
        build = functools.partial(ringattn.Sharder.from_ranges, None, [[(0, 3)]])
    else:
        build = functools.partial(getattr(ringattn, name), None, 3)
    plain = build(cu_seqlens=None, padding_mask=None, replicated=(0, 0), link_speed=None)
    packed = build(cu_seqlens=[0, 2, 3], padding_mask=[[1, 1, 0]], link_speed=25, check_every_call=True)
    for sharder, positions in ((build(), [0, 1, 2]), (plain, [0, 1, 2]), (packed, [0, 1, 0])):
        assert isinstance(sharder, ringattn.Sharder)
        assert (sharder.seq_len, sharder.local_len) == (3, 3)
        assert sharder.position_ids.tolist() == [[positions[i] for i in sharder.indices]]


def test_list_kernels_fields():
    fit = next(fit for fit in ringattn.list_kernels(device="cpu") if fit.name == "math")
    assert (fit.name, fit.fits, fit.reason, fit.chosen) == tuple(fit) == ("math", True, None, False)


def test_the_version_has_one_source():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["project"]["dynamic"] == ["version"]
    assert (
        f'__version__ = "{ringattn.__version__}"'
        in (ROOT / project["tool"]["hatch"]["version"]["path"]).read_text()
    )


def test_extras_and_the_command():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {
        "flash-attn",
        "flash-attn-4",
        "transformers",
        "diffusers",
        "plot",
        "test",
        "test-models",
        "lint",
    }
    assert extras <= project["optional-dependencies"].keys()
    assert resolve_name(project["scripts"]["ringattn"]) is cli.main


@pytest.mark.parametrize("name", ["attention", "attention_backward", "refuse", "unshard", "unshard_backward"])
def test_operator(name):
    assert getattr(torch.ops.ringattn, name).default.name() == f"ringattn::{name}"


@pytest.mark.parametrize(("kept", "forwards"), [(True, 1), (False, 2)])
def test_a_selective_checkpoint_can_keep_attention(kept, forwards):
    class Counted(ringattn.Kernel):
        calls = 0

        def forward(self, q, k, v, *, is_causal, scale):
            self.calls += 1
            scores = q @ k.mT * scale
            return scores.softmax(3) @ v, scores.logsumexp(3)

        def backward(self, grad_out, q, k, v, out, lse, *, is_causal, scale):
            return q.clone(), k.clone(), v.clone()

    kernel, x = Counted(), torch.randn(1, 2, 8, 16, requires_grad=True)
    policy = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.ringattn.attention.default] * kept
    )
    out = checkpoint(ringattn.attention, x, x, x, kernel=kernel, use_reentrant=False, context_fn=policy)
    out.sum().backward()
    assert kernel.calls == forwards


TENSOR_FLAGS = {"dtype": "bfloat16", "head_size": 128}
COMMANDS = {
    "kernels": TENSOR_FLAGS | {"device": None, "value_size": None, "ragged": False, "inference": False},
    "kernels --device cpu --dtype float16 --head-size 64 --value-size 32 --options softcap holes --ragged "
    "--inference": {"value_size": 32, "options": ["softcap", "holes"], "ragged": True, "inference": True},
    "check": TENSOR_FLAGS | {"kernels": None, "ranks": None, "timeout": 300},
    "check --kernels math sdpa --strategies ring allgather ulysses hybrid --ranks 2 --dtype float32 "
    "--head-size 32 --timeout 9": {"kernels": ["math", "sdpa"], "ranks": 2, "timeout": 9},
    "plan 8 --ranks 2": TENSOR_FLAGS
    | {"causal": False, "window": (-1, -1), "batch": 1, "heads": 32, "key_heads": 8, "link_speed": 300},
    "plan 8 9 --ranks 2 --causal --window 3 0 --batch 2 --heads 4 --key-heads 2 --dtype float16 "
    "--head-size 8 --link-speed 40 --sharders equipartition zigzag zigzag_per_document balanced "
    "--picture plan.png": {
        "lengths": [8, 9],
        "window": [3, 0],
        "picture": "plan.png",
    },
}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:24])
def test_command_line(command, monkeypatch):
    monkeypatch.setattr(getattr(cli, command.split()[0]), "run", vars)
    parsed = cli.main(command.split())
    assert {name: parsed[name] for name in COMMANDS[command]} == COMMANDS[command]


def load_name(module, name):
    """What a pickle that holds this name gets."""
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def load_object(module, name, state):
    """What a pickle of an instance of this class, with these attributes, gets."""
    instance = object.__new__(load_name(module, name))
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
    else:
        vars(instance).update(state)
    return instance


PICKLED_AS = {
    "ringattn.frontend.function": ["attention"],
    "ringattn.frontend.explain": ["explain", "list_kernels"],
    "ringattn.integrations.module": ["ContextParallelAttention"],
    "ringattn.integrations.parallelize": ["parallelize"],
    "ringattn.integrations.sdpa": ["context_parallel"],
    "ringattn.kernels.contract": ["Kernel", "Support"],
    "ringattn.kernels.registry": ["register_kernel", "use_kernel", "configure"],
    "ringattn.sharders.sharder": ["Sharder", "EquipartitionSharder", "ZigzagSharder", "BalancedSharder"],
    "ringattn.testing.kernels": ["check_kernel"],
    "ringattn.testing.ranks": ["run_on_ranks"],
    "ringattn.testing.reference": ["reference"],
}


@pytest.mark.parametrize("module", PICKLED_AS)
def test_pickled_functions_and_classes(module):
    public = vars(ringattn.kernels) | vars(ringattn.testing) | vars(ringattn)
    for name in PICKLED_AS[module]:
        assert load_name(module, name) is public[name]


def test_a_pickled_result_of_list_kernels():
    fit = load_name("ringattn.frontend.explain", "KernelFit")("math", True, None, False)
    assert (fit.name, fit.fits, fit.reason, fit.chosen) == ("math", True, None, False)


FLASH = {"forward_settings": {"sm_margin": 8}, "backward_settings": {"sm_margin": 4}}
FLASH_STATE = {"_forward_settings": {"sm_margin": 8}, "_backward_settings": {"sm_margin": 4}}
# Name: the class, settings for `configure`, and the attributes that a pickle then holds.
KERNELS = {
    "flash_attn_4": ("FlashAttn4", FLASH, FLASH_STATE),
    "flash_attn_3": ("FlashAttn3", FLASH, FLASH_STATE),
    "flash_attn_2": ("FlashAttn2", {}, {}),
    "cudnn": ("Cudnn", {}, {}),
    "triton": ("Triton", {}, {"_tilings": None}),
    "torch_flash": ("TorchFlash", {}, {}),
    "xformers": ("XFormers", {"op": ("f", "b")}, {"_forward_op": "f", "_backward_op": "b"}),
    "efficient": ("Efficient", {}, {}),
    "flex": (
        "Flex",
        {"kernel_options": {"BLOCK_M": 64}},
        {"_kernel_options": {"FORCE_USE_FLEX_ATTENTION": True, "BLOCK_M": 64}},
    ),
    "math": ("Math", {"tile": 4}, {"tile": 4}),
    "sdpa": ("Sdpa", {}, {}),
    "sage": (
        "Sage",
        {"variant": "v", "smooth_k": False},
        {"_variant": "v", "_settings": {"smooth_k": False}},
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_pickled_kernel_equals_a_configured_one(name):
    class_name, settings, state = KERNELS[name]
    loaded, built = (
        load_object(f"ringattn.kernels.adapters.{name}", class_name, state),
        configure(name, **settings),
    )
    assert (type(loaded), loaded.name) == (type(built), name)
    assert {attribute: getattr(loaded, attribute) for attribute in vars(built)} == vars(built)


def test_a_pickled_module_runs():
    kernel = load_object("ringattn.kernels.adapters.math", "Math", {"tile": 4, "_load_fault": None})
    state = vars(torch.nn.Module()) | {"local_attention": kernel, "options": {"is_causal": True}}
    module = load_object("ringattn.integrations.module", "ContextParallelAttention", state)
    q, k, v = torch.randn(3, 1, 2, 9, 8, dtype=torch.float64)
    torch.testing.assert_close(module(q, k, v, None), reference(q, k, v, is_causal=True))


def test_old_paths_load_before_ringattn_is_imported():
    program = "import pickle; print(pickle.loads(b'cringattn.frontend.function\\nattention\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "attention\n"


def run_pickled_model():
    """Put together what a pickle of `(model, parallelize(model, None))` holds, and train a step on it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    sizes = {"vocab_size": 10, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, rope_parameters=rope))
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(7)[None])
    expected = model(**batch).loss

    package = "ringattn.integrations.transformers"
    relay = load_object(f"{package}.rotary", "_Relay", {"last_position": torch.tensor(4)})
    for module, wrapper in (
        (model, (load_name(f"{package}.forward", "sharded_forward"), model, "causal", False)),
        (model.model, (relay.parent,)),
        (model.model.rotary_emb, (relay.rotary,)),
    ):
        module.forward = functools.partial(*wrapper, module.forward)
        module.forward.ringattn = True
    model.config._attn_implementation = "ringattn"
    alone = {"axes": (), "device_type": "cpu", "shape": (), "size": 1, "rank": 0}
    state = {
        "_group": load_object("ringattn.comm.group", "Group", alone),
        "_dp_group": load_object("ringattn.comm.group", "Group", alone),
        "_model": model,
        "_mesh": None,
        "_options": {"strategy": "auto", "kernel": "auto"},
        "_sharder": None,
        "_inner": model,
        "_head": "causal",
        "_is_causal": True,
        "_shifts": True,
        "_ordinary": "sdpa",
    }
    cp = load_object(f"{package}.handle", "TransformersHandle", state)

    loss = model(**cp.shard_batch(batch)).loss
    loss.backward()
    torch.testing.assert_close(loss, expected)
    with cp.disabled():
        torch.testing.assert_close(model(**batch).loss, expected)
    for name, parameters in METHODS_OF_CP.items():
        assert_takes(getattr(cp, name), parameters)


def test_a_pickled_model_runs_where_parallelize_was_never_called():
    pytest.importorskip("transformers")
    program = "from tests.test_released import run_pickled_model; run_pickled_model()"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
