"""On every stack, the Trainer sees each sample once, takes one process's steps, and loses no checkpoint."""

import math
import os
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import ringattn
from ringattn.memory.stages import Stages
from ringattn.testing import run_on_ranks
from scripts.census.compare import EVERYTHING, small_pieces
from tests.cases import grid
from tests.integrations.trainer import stacks

transformers, ParallelismConfig = stacks.transformers, stacks.accelerate.ParallelismConfig

pytestmark = pytest.mark.slow

STACKS = ["ddp", "fsdp", "fsdp-sharded", "fsdp-meta", "hsdp", "zero2", "zero3", "tp"]
# The highest loss counts as the best, so that the best checkpoint is not the last.
KEEP_THE_BEST = {
    "eval_strategy": "steps",
    "eval_steps": 1,
    "load_best_model_at_end": True,
    "greater_is_better": True,
}


def build_trainer(mesh, stack, groups, folder, **changes):
    """With `groups` of None it is the stock Trainer, for one process."""
    from ringattn.integrations.trainer import ContextParallelTrainer

    device, data = mesh.device_type, stacks.samples()
    keywords = {"train_dataset": data, "eval_dataset": data[:4]}
    cp_size = groups and mesh.size() // (groups * (2 if stack == "tp" else 1))
    # On four ranks accelerate cannot describe HSDP with a cp_size, so there the mesh is ours.
    has_own_mesh = stack == "hsdp" and mesh.size() == 4
    if stack == "hsdp":
        changes["parallelism_config"] = ParallelismConfig(2, 2, cp_size=1 if has_own_mesh else cp_size)
    elif groups:
        changes.setdefault("parallelism_config", ParallelismConfig(cp_size=cp_size))
    if stack == "tp":  # transformers saves no optimizer for a model that it has sharded, and resumes none.
        changes["save_only_model"] = True
    args = stacks.arguments(stack, f"{folder}/run", groups or 1, device, **changes)
    model = stacks.load(stack, f"{folder}/start")
    if has_own_mesh:
        axes = grid(device, groups, cp_size, names=("dp", "cp"))
        keywords["cp"] = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"])
    trainer = (ContextParallelTrainer if groups else transformers.Trainer)(model, args, **keywords)
    stacks.scale_loss_as_on_a_gpu(trainer)
    return trainer


def logged(trainer):
    names = "loss", "grad_norm", "eval_loss", "epoch"
    entries = [entry for entry in trainer.state.log_history if "train_loss" not in entry]
    return {f"{name} {e['step']}": float(e[name]) for e in entries for name in names if name in e}


@contextmanager
def recording_writes(written):
    def recording(save):
        def wrapper(content, path, *args, **kwargs):
            if isinstance(path, str | os.PathLike):
                written.append(os.fspath(path))
            return save(content, path, *args, **kwargs)

        return wrapper

    weights = transformers.modeling_utils
    with (
        mock.patch("torch.save", recording(torch.save)),
        mock.patch.object(weights, "safe_save_file", recording(weights.safe_save_file)),
    ):
        yield


def _an_epoch(mesh, stack, groups, folder, changes):
    with stacks.launched(mesh, stack):
        trainer, seen, written = (
            build_trainer(mesh, stack, groups, folder, **KEEP_THE_BEST, **changes),
            [],
            [],
        )
        step = trainer.training_step

        def recording_step(model, inputs, *args):
            seen.extend(inputs["input_ids"][:, 0].tolist())
            return step(model, inputs, *args)

        trainer.training_step = recording_step
        with recording_writes(written):
            trainer.train()
        result = {"logs": logged(trainer), "seen": seen, "written": written, "resumed": []}
        result["best"] = Path(trainer.state.best_model_checkpoint).name
        result["loss of the best"] = trainer.evaluate()["eval_loss"]
        for done in (1, 2) if groups and stack != "tp" else ():
            dist.barrier()
            trainer = build_trainer(mesh, stack, groups, folder, save_strategy="no", **changes)
            trainer.train(resume_from_checkpoint=f"{folder}/run/checkpoint-{done}")
            result["resumed"].append(logged(trainer))
    return result


@pytest.fixture
def folder(tmp_path):
    stacks.save_model(tmp_path / "start")
    return str(tmp_path)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    stacks.save_model((folder := tmp_path_factory.mktemp("one")) / "start")
    return run_on_ranks(_an_epoch, 1, "ddp", None, str(folder), {})[0]


def assert_an_epoch(results, groups, expected, tolerance):
    assert expected["best"] != "checkpoint-3"
    copies = len(results) // groups
    assert Counter(i for own in results for i in own["seen"]) == Counter(copies * expected["seen"])
    assert len(set(expected["seen"])) == len(stacks.samples())
    for own in results:
        assert own["logs"] == pytest.approx(expected["logs"], rel=tolerance)
        assert own["best"] == expected["best"]
        assert own["loss of the best"] == pytest.approx(own["logs"][f"eval_loss {own['best'][-1]}"], rel=1e-5)
        for resumed in own["resumed"]:
            assert "loss 3" in resumed
            assert resumed == pytest.approx({name: own["logs"][name] for name in resumed}, rel=1e-5)
    writers = Counter(path for own in results for path in set(own["written"]))
    assert max(writers.values()) == 1, "Several processes wrote one file."
    for path in (path for own in results[1:] for path in own["written"]):
        assert "rng_state" in path or "zero_pp_rank" in path, "Only the first process writes whole files."


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("stack", STACKS)
def test_an_epoch_on_four_ranks(stack, groups, folder, one_process):
    stacks.needs(stack)
    assert_an_epoch(run_on_ranks(_an_epoch, 4, stack, groups, folder, {}), groups, one_process, 1e-4)


@pytest.mark.parametrize("stack", ["hsdp", "tp"])
def test_three_dimensions_on_eight_ranks(stack, folder):
    stacks.needs(stack)
    groups, changes = 4 if stack == "hsdp" else 2, {"gradient_accumulation_steps": 1}

    def losses(ranks, stack, groups):
        sizes = {"per_device_train_batch_size": 4 // (groups or 1)}
        return run_on_ranks(_losses, ranks, stack, groups, folder, changes | sizes, timeout=300)

    assert losses(8, stack, groups) == [pytest.approx(losses(1, "ddp", None)[0], rel=1e-4)] * 8


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("stack", STACKS)
def test_an_epoch_in_bfloat16(stack, groups, folder, one_process):
    stacks.needs(stack)
    results = run_on_ranks(_an_epoch, 4, stack, groups, folder, {"bf16": True})
    assert_an_epoch(results, groups, one_process, 3e-2)


@pytest.mark.parametrize("stack", ["ddp", "fsdp", "hsdp", "zero2", "zero3"])
def test_an_epoch_in_float16(stack, folder, one_process):
    stacks.needs(stack)
    # In float16 the stock trainer's last gradient norm is itself 1.6% from float32's.
    assert_an_epoch(run_on_ranks(_an_epoch, 4, stack, 2, folder, {"fp16": True}), 2, one_process, 3e-2)


def _losses_after_each_step(mesh, stack, folder):
    """One rank's gradients overflow in the second step."""
    with stacks.launched(mesh, stack):
        changes = {"save_strategy": "no", "eval_strategy": "steps", "eval_steps": 1, "fp16": True}
        trainer = build_trainer(mesh, stack, 1, folder, **changes)

        def overflow(_, inputs, output):
            if trainer.state.global_step == 1 and mesh.get_rank() == 1 and output.requires_grad:
                output.register_hook(lambda grad: grad * torch.inf)

        trainer.model.get_input_embeddings().register_forward_hook(overflow)
        trainer.train()
    return [value for name, value in logged(trainer).items() if "eval" in name]


@pytest.mark.parametrize("stack", ["ddp", "fsdp", "zero2", "zero3"])
def test_all_ranks_skip_a_step_in_which_one_overflows(stack, folder):
    stacks.needs(stack)
    results = run_on_ranks(_losses_after_each_step, 2, stack, folder)
    first, second, third = results[0]
    assert first == second != third and math.isfinite(third)
    assert results[1] == results[0]


def _losses_in_pieces(mesh, stack, folder):
    with small_pieces(), mock.patch("ringattn.memory.tiles.TILE_TOKENS", 6), stacks.launched(mesh, stack):
        trainer = build_trainer(mesh, stack, 1, folder, save_strategy="no", gradient_checkpointing=True)
        trainer._memory = EVERYTHING
        with mock.patch.object(Stages, "run", autospec=True, side_effect=Stages.run) as in_tiles:
            trainer.train()
    assert in_tiles.called
    return logged(trainer)


@pytest.mark.parametrize("stack", ["ddp", "fsdp", "zero2", "zero3", "tp"])
def test_with_all_that_saves_memory(stack, folder, one_process):
    stacks.needs(stack)
    for logs in run_on_ranks(_losses_in_pieces, 4 if stack == "tp" else 2, stack, folder):
        assert logs == pytest.approx({name: one_process["logs"][name] for name in logs}, rel=1e-4)


def _losses(mesh, stack, groups, folder, changes, variables=None, checkpoint=None):
    with stacks.launched(mesh, stack), mock.patch.dict(os.environ, variables or {}):
        trainer = build_trainer(mesh, stack, groups, folder, save_strategy="no", **changes)
        trainer.train(resume_from_checkpoint=checkpoint)
        return {name: value for name, value in logged(trainer).items() if "eval" not in name}


def of_training(logs):
    return pytest.approx({name: value for name, value in logs.items() if "eval" not in name}, rel=1e-4)


def test_the_sizes_that_accelerate_launch_passes(folder, one_process):
    from accelerate.commands.launch import launch_command_parser
    from accelerate.utils.launch import prepare_extend_env_parallelism_config

    options = ["--parallelism_config_cp_size", "2", "--parallelism_config_dp_shard_size", "2", "train.py"]
    variables = prepare_extend_env_parallelism_config(launch_command_parser().parse_args(options), {})
    results = run_on_ranks(_losses, 4, "fsdp", 2, folder, {"parallelism_config": None}, variables)
    assert results == [of_training(one_process["logs"])] * 4


def test_a_sampler_that_deals_batches_itself(folder):
    changes = {"train_sampling_strategy": "batch_rebalance"}
    expected = run_on_ranks(_losses, 1, "ddp", None, folder, changes)[0]
    assert run_on_ranks(_losses, 4, "ddp", 2, folder, changes) == [of_training(expected)] * 4


@pytest.mark.parametrize("stack", ["ddp", "fsdp-sharded", "zero2", "zero3"])
def test_checkpoints_of_version_0_1_resume(stack, tmp_path, one_process):
    stacks.needs(stack)
    shutil.unpack_archive(Path(__file__).parents[2] / "stored" / "trainer-checkpoints-0.1.tar.xz", tmp_path)
    checkpoint = str(tmp_path / stack / "checkpoint-1")
    results = run_on_ranks(_losses, 4, stack, 2, str(tmp_path), {}, None, checkpoint)
    assert results == [of_training(one_process["logs"])] * 4


def _refused(mesh, folder):
    from ringattn.integrations.trainer import ContextParallelTrainer

    device = mesh.device_type
    for stack, changes, message in [
        ("ddp", {"parallelism_config": None}, "needs parallelism_config"),
        ("ddp", {"parallelism_config": ParallelismConfig(cp_size=3)}, "but there are 4"),
        ("ddp", {"parallelism_config": ParallelismConfig(cp_size=2, tp_size=2)}, "tp_size of 1"),
        ("ddp", {"parallelism_config": ParallelismConfig(sp_size=2)}, "sp_size"),
        ("fsdp", {"fsdp_config": {"version": 1, "sync_module_states": False}}, "needs FSDP2"),
        ("tp", {"fp16": True}, "Use bf16"),
    ]:
        with stacks.launched(mesh, stack), pytest.raises(ValueError, match=message):
            build_trainer(mesh, stack, 2, folder, **changes)
    # Tensor-parallel ranks are passed as data-parallel ones, and then as context-parallel ones.
    axes = init_device_mesh(device, (2, 2), mesh_dim_names=("cp", "tp"))
    for cp_mesh, dp_mesh, message in [("cp", "tp", "belong in neither"), ("tp", None, "one tensor-parallel")]:
        with stacks.launched(mesh, "tp"):
            args, model = (
                stacks.arguments("tp", folder, 1, device, save_strategy="no"),
                stacks.load("tp", f"{folder}/start"),
            )
            cp = ringattn.parallelize(model, axes[cp_mesh], dp_mesh=dp_mesh and axes[dp_mesh])
            with pytest.raises(ValueError, match=message):
                ContextParallelTrainer(model, args, cp=cp)


def test_what_is_refused(folder):
    stacks.needs("tp")
    run_on_ranks(_refused, 4, folder)
