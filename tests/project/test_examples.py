"""The examples run, and do what they say."""

import importlib
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ringattn
from ringattn.testing import run_on_ranks
from tests.cases import grid
from tests.integrations import zoo

ROOT = Path(__file__).parents[2]


def _example(mesh, name, *args):
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]), _as_torchrun(mesh):
        return importlib.import_module(name).main(*args)


def _as_torchrun(mesh):
    """What accelerate reads besides the ranks' own variables. They may all share one GPU."""
    local = torch.cuda.current_device() if mesh.device_type == "cuda" else dist.get_rank()
    variables = {"LOCAL_RANK": str(local), "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    return mock.patch.dict(os.environ, variables, HF_HUB_DISABLE_TELEMETRY="1", CI="1")  # TRL would report.


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with SmolLM2's tokenizer and a tiny model, since SmolLM2's own checkpoints are 1.6 GB each."""
    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = zoo.transformers.AutoTokenizer.from_pretrained(zoo.PRETRAINED)
    tokenizer.save_pretrained(folder)
    options = {"vocab_size": len(tokenizer), "hidden_size": 12, "tie_word_embeddings": True}
    zoo.build("llama", "cpu", **options).save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flag"), [("finetune_fsdp", "--checkpoint"), ("finetune_trainer", "--output")]
)
def test_fine_tuning_resumes_where_it_stopped(name, flag, tiny, tmp_path):
    pytest.importorskip("accelerate")

    def run(steps, folder):
        options = ["--model", tiny, "--seq-len", "48", "--steps", str(steps), flag, str(tmp_path / folder)]
        return run_on_ranks(_example, 4, name, options, timeout=300)[0]

    straight = run(3, "straight")
    assert run(1, "resumed") == pytest.approx(straight[:1], rel=1e-5)
    assert run(3, "resumed")[-2:] == pytest.approx(straight[1:], rel=1e-5)
    if name == "finetune_fsdp":
        load = zoo.transformers.AutoModelForCausalLM.from_pretrained
        start, *ends = (load(f).state_dict() for f in (tiny, *tmp_path.glob("*/pretrained")))
        torch.testing.assert_close(*ends)
        assert all(0 < (ends[0][name] - start[name]).abs().max() < 1e-3 for name in start)


def test_a_million_tokens_in_small(tiny):
    first, second = run_on_ranks(_example, 2, "million_tokens", ["--model", tiny, "--tokens", "301"])[0]
    assert second < first


@pytest.mark.slow
def test_fine_tuning_smollm2():
    options = ["--seq-len", "48", "--steps", "1", "--accumulate", "1"]
    (loss,) = run_on_ranks(_example, 2, "finetune_fsdp", options, timeout=600)[0]
    assert 1 < loss < 6  # A model that had lost its weights or its context would be near ln(49152) = 10.8.


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="Lightning needs a GPU for each rank")
def test_lightning():
    losses, same = run_on_ranks(_example, 2, "finetune_lightning")
    assert losses == same and losses[-1] < losses[0] - 0.5


def test_a_hybrid_on_packed_text():
    losses = run_on_ranks(_example, 2, "hybrid_packed", ["--seq-len", "128", "--steps", "6"])[0]
    assert losses[-1] < losses[0] - 0.5


def test_a_long_video():
    losses = run_on_ranks(_example, 2, "long_video", ["--frames", "12", "--steps", "20"])[0]
    assert losses[-1] < 0.35  # Without seeing the video, the best loss is ln(2) = 0.69.


def _trainer(mesh, folder):
    from ringattn.integrations.trainer import ContextParallelTrainer

    device = mesh.device_type
    axes = grid(device, names=("dp", "cp"))
    batch = zoo.make_batch("packed", "cpu")
    rows = [{name: tensor[i % 3].clone() for name, tensor in batch.items()} for i in range(4)]
    for i, row in enumerate(rows):
        row["labels"][: 5 * i] = -100
    reference, model = (zoo.build("llama", device) for _ in range(2))
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    everything = {name: torch.stack([row[name] for row in rows]).to(device) for name in batch}
    expected = zoo.step(reference, zoo.one_process(reference, everything).loss)

    with _as_torchrun(mesh):
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
        options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "save_strategy": "no"}
        options |= {"eval_on_start": True, "logging_steps": 1}
        args = zoo.transformers.TrainingArguments(
            folder, use_cpu=device == "cpu", disable_tqdm=True, **options
        )
        cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"])
        trainer = ContextParallelTrainer(model, args, train_dataset=rows, eval_dataset=rows[:1] * 4, cp=cp)
        result = trainer.train()
        evaluated = trainer.state.log_history[0]["eval_loss"]
    first = zoo.one_process(reference, {name: tensor[:1] for name, tensor in everything.items()})
    assert evaluated == pytest.approx(first.loss.item(), rel=zoo.TOLERANCE)
    assert result.global_step == 1
    actual = {name: start[name] - p.detach() for name, p in model.named_parameters()}
    return zoo.worst_error(actual | {"loss": torch.tensor(result.training_loss, device=device)}, expected)[0]


def test_the_trainer_takes_the_one_process_step(tmp_path):
    pytest.importorskip("accelerate")
    assert max(run_on_ranks(_trainer, 4, str(tmp_path), timeout=300)) < zoo.TOLERANCE


def test_dpo_and_grpo(tiny, tmp_path):
    pytest.importorskip("trl")
    options = ["--model", tiny, "--words", "20", "--steps", "1", "--output", str(tmp_path)]
    for losses in run_on_ranks(_example, 2, "trl_dpo", options, timeout=300):
        assert losses == pytest.approx([math.log(2)])  # The model still equals its reference.
    rewards, others = run_on_ranks(_example, 2, "trl_grpo", options, timeout=300)
    assert len(rewards) == 1
    assert rewards == others


def test_a_skewed_mix(tiny, tmp_path):
    pytest.importorskip("trl")
    options = ["--model", tiny, "--tokens", "150", "--steps", "2", "--output", str(tmp_path)]
    losses, others = run_on_ranks(_example, 2, "skewed_mix", options, timeout=300)
    assert losses == others == pytest.approx([math.log(49152)] * 2, abs=0.5)  # The model knows nothing yet.


def test_a_question_about_a_long_text():
    for answer in run_on_ranks(_example, 2, "long_question", ["--words", "100"], timeout=300):
        assert "marmalade" in answer


def test_a_prefix_tree_scores_each_completion_as_if_it_ran_alone():
    for together, apart in run_on_ranks(_example, 2, "prefix_tree", [], timeout=300):
        assert together == pytest.approx(apart, rel=zoo.TOLERANCE)
        assert max(together) == together[0]


def test_diffusion():
    pytest.importorskip("diffusers")
    (losses, sample), (_, other) = run_on_ranks(_example, 2, "diffusion", timeout=300)
    assert sum(losses[-5:]) < 0.7 * sum(losses[:5])
    torch.testing.assert_close(sample, other)


def test_own_attention():
    errors = run_on_ranks(_example, 2, "own_attention")[0]
    assert len(errors) == 3 and max(errors.values()) < 1e-5


def test_importing_ringattn_loads_no_optional_package():
    optional = {"transformers", "diffusers", "accelerate", "torch._dynamo"}
    code = f"import sys, ringattn; print({optional} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"
