"""With own batches, the stock trainers log what they do under plain DDP, and resume."""

from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ringattn
from ringattn.integrations.transformers.own_batches.forward import PooledForward
from ringattn.testing import run_on_ranks
from scripts.census.compare import eager_splits
from tests.cases import ON_GPU
from tests.integrations import zoo
from tests.integrations.trainer import stacks
from tests.integrations.trainer.test_trainers import TIMES, build_trainer
from tests.project.test_examples import _as_torchrun

pytestmark = pytest.mark.slow

RESUMED = ("plain", "SFT", "DPO", "GRPO")
RUNS = (
    *RESUMED,
    "metrics",
    "metrics, model's loss",
    "loss function",
    "SFT, DFT, LoRA",
    "SFT, padding-free",
    "KTO",
    "Reward",
)
ON_STACKS = ("SFT, packing", "DPO", "GRPO")
HAVE_OWN_LOSSES = ("metrics", "loss function", "Reward")


def logged(trainer):
    entries = (entry for entry in trainer.state.log_history if "train_loss" not in entry)
    return [{k: float(v) for k, v in entry.items() if not any(t in k for t in TIMES)} for entry in entries]


def _train(mesh, runs, folder, own_batches, stack=None):
    logs = {}
    watch = patch.object(
        PooledForward, "with_pooled_head", autospec=True, side_effect=PooledForward.with_pooled_head
    )
    for run in runs:
        with stacks.launched(mesh, stack or "ddp"), eager_splits(), watch as pooled_head:
            saving = {"save_strategy": "steps", "save_steps": 2} if run in RESUMED and not stack else {}
            trainer = build_trainer(mesh, run, None, f"{folder}/{run}", stack, own_batches, **saving)
            trainer.train()
            trainer.evaluate()
            logs[run] = logged(trainer)
            assert pooled_head.called == (own_batches and run not in HAVE_OWN_LOSSES), run
            if saving:
                trainer = build_trainer(mesh, run, None, f"{folder}/{run}", stack, own_batches)
                trainer.train(resume_from_checkpoint=f"{folder}/{run}/checkpoint-2")
                logs[f"{run}, resumed"] = logged(trainer)
    return logs


def assert_same_logs(results, expected):
    for own, theirs in zip(results, expected, strict=True):
        for run, entries in theirs.items():
            for entry, truth in zip(own[run], entries, strict=True):
                if "rewards/accuracies" in truth and truth["step"] == 1:
                    # The policy starts as its reference, so rounding decides which answer "wins".
                    truth = truth | {"rewards/accuracies": entry["rewards/accuracies"]}
                assert entry == pytest.approx(truth, rel=1e-3, abs=1e-5, nan_ok=True), run


@pytest.mark.parametrize(("ranks", "runs"), [(2, RUNS), (4, ("SFT",))])
def test_under_ddp(ranks, runs, tmp_path):
    assert_same_logs(
        *(run_on_ranks(_train, ranks, runs, f"{tmp_path}/{own}", own, timeout=600) for own in (True, False))
    )


@pytest.fixture(scope="module")
def plain_ddp(tmp_path_factory):
    return run_on_ranks(_train, 2, ON_STACKS, str(tmp_path_factory.mktemp("ddp")), False, "ddp", timeout=600)


@pytest.mark.parametrize("stack", ["fsdp", "zero2", "zero3"])
def test_on_each_stack(stack, plain_ddp, tmp_path):
    stacks.needs(stack)
    assert_same_logs(run_on_ranks(_train, 2, ON_STACKS, str(tmp_path), True, stack, timeout=600), plain_ddp)


def _losses_in(mesh, precision, folder, own_batches):
    with stacks.launched(mesh), eager_splits():
        trainer = build_trainer(mesh, "SFT, packing", None, folder, None, own_batches, **{precision: True})
        stacks.scale_loss_as_on_a_gpu(trainer)
        trainer.train()
    return [entry[name] for entry in logged(trainer) for name in ("loss", "grad_norm") if name in entry]


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 3e-2), ("fp16", 4e-3)])
def test_in_mixed_precision(precision, tolerance, tmp_path):
    own, plain = (run_on_ranks(_losses_in, 2, precision, str(tmp_path), own) for own in (True, False))
    assert len(plain[0]) > 2
    assert own == [pytest.approx(logs, rel=tolerance) for logs in plain]


def _repeat_the_prompts(prompts, n, max_tokens, **sampling):
    completions = [(prompt * max_tokens)[i:max_tokens] for prompt in prompts for i in range(n)]
    logprobs = [[[-4.0]] * len(completion) for completion in completions]
    return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": logprobs}


def _with_vllm(mesh, folder, own_batches):
    client, sent = Mock(generate=_repeat_the_prompts), {}
    client.update_named_params = lambda _, weights: sent.update((n, w.cpu().clone()) for n, w in weights)
    client.get_server_info.return_value = {
        "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
    }
    server = patch.multiple(
        "trl.generation.vllm_generation",
        VLLMClient=Mock(return_value=client),
        # With a recent vLLM, TRL would send the weights through vLLM's own classes.
        is_vllm_available=lambda min_version=None: min_version is None,
    )
    with stacks.launched(mesh), eager_splits(), server:
        trainer = build_trainer(
            mesh, "GRPO", None, folder, None, own_batches, use_vllm=True, vllm_mode="server"
        )
        trainer.train()
    return {"GRPO": logged(trainer)}, sent


def test_grpo_with_a_vllm_server(tmp_path):
    (logs, sent), (expected, their_sent) = (
        zip(*run_on_ranks(_with_vllm, 2, f"{tmp_path}/{own}", own, timeout=600), strict=True)
        for own in (True, False)
    )
    assert_same_logs(logs, expected)
    assert any(entry["grad_norm"] > 0 for entry in logs[0]["GRPO"]) and sent[0]
    torch.testing.assert_close(sent[0], their_sent[0], rtol=1e-4, atol=1e-5)


def samples():
    """Each is known by its length."""
    return [
        {"input_ids": torch.arange(n) % 50 + 3, "labels": torch.arange(n) % 50 + 3}
        for n in (60, *range(2, 15))
    ]


def collate(rows):
    batch = {n: torch.nn.utils.rnn.pad_sequence([r[n] for r in rows], True, -100) for n in rows[0]}
    return batch | {"input_ids": batch["input_ids"].clamp(min=0), "attention_mask": batch["labels"] >= 0}


def _with_a_token_budget(mesh, folder):
    seen = []

    class Trainer(zoo.transformers.Trainer):
        def get_train_dataloader(self):
            lengths = [len(sample["labels"]) for sample in samples()]
            sampler = ringattn.TokenBudgetSampler(lengths, 70, mesh.size(), mesh.get_rank())
            return DataLoader(samples(), batch_sampler=sampler, collate_fn=collate)

        def training_step(self, model, inputs, *args):
            seen[-1].append(inputs["attention_mask"].sum(1).tolist())
            return super().training_step(model, inputs, *args)

    for checkpoint in (None, f"{folder}/checkpoint-4"):
        with stacks.launched(mesh), eager_splits():
            ringattn.parallelize(model := zoo.build("llama", mesh.device_type), mesh, own_batches=True)
            settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 1}
            seen.append([])
            dist.barrier()
            Trainer(model, stacks.arguments("ddp", folder, 1, mesh.device_type, **settings)).train(checkpoint)
    return seen


def test_the_trainer_with_a_token_budget_sees_each_sample_once_and_resumes(tmp_path):
    results = run_on_ranks(_with_a_token_budget, 2, str(tmp_path))
    steps = [first + second for first, second in zip(*(own[0] for own in results), strict=True)]
    assert len(steps) == 6 and max(map(sum, steps)) <= 70 and steps[:3] != steps[3:]
    for epoch in (steps[:3], steps[3:]):
        assert sorted(n for step in epoch for n in step) == sorted(len(s["labels"]) for s in samples())
    assert all(resumed == straight[4:] for straight, resumed in results)


def _with_accelerate(mesh):
    with stacks.launched(mesh), eager_splits():
        accelerator = stacks.accelerate.Accelerator(cpu=mesh.device_type == "cpu")
        reference, model = (zoo.build("llama", mesh.device_type) for _ in range(2))
        ringattn.parallelize(model, mesh, own_batches=True)
        sampler = ringattn.TokenBudgetSampler(
            [len(sample["labels"]) for sample in samples()], 70, mesh.size()
        )
        model, loader = accelerator.prepare(
            model, DataLoader(samples(), batch_sampler=sampler, collate_fn=collate)
        )
        seen = []
        for batch in loader:
            accelerator.backward(loss := model(**batch).loss)
            assert loss.item() == pytest.approx(reference(**batch).loss.item(), rel=1e-4)
            seen += batch["attention_mask"].sum(1).tolist()
    return seen


def test_accelerate_deals_out_a_token_budget():
    first, second = run_on_ranks(_with_accelerate, 2)
    assert sorted(first + second) == sorted(len(sample["labels"]) for sample in samples())


def _with_lightning(mesh, own_batches):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module, quiet = Module(), dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    module.model = zoo.build("llama", "cpu")
    if own_batches:
        ringattn.parallelize(module.model, mesh, own_batches=True)
    with _as_torchrun(mesh), eager_splits():
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
        trainer.fit(module, DataLoader(samples(), batch_size=3, collate_fn=collate))
    return module.state_dict()


@pytest.mark.skipif(ON_GPU, reason="Lightning needs a GPU for each rank")
def test_lightning():
    pytest.importorskip("lightning")
    ours, theirs = (run_on_ranks(_with_lightning, 2, own)[1] for own in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def _with_the_other_trainer(mesh, folder):
    from ringattn.integrations.trainer import ContextParallelTrainer

    cp = ringattn.parallelize(model := zoo.build("llama", mesh.device_type), mesh, own_batches=True)
    with stacks.launched(mesh), pytest.raises(ValueError, match="Use the stock one"):
        ContextParallelTrainer(model, stacks.arguments("ddp", folder, 1, mesh.device_type), cp=cp)


def test_the_context_parallel_trainer_is_refused(tmp_path):
    run_on_ranks(_with_the_other_trainer, 2, str(tmp_path))
