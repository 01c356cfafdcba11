"""Subclasses of `Trainer`, TRL's above all, take one process's steps and log one process's values."""

import copy
from functools import cache
from random import Random

import pytest
import torch
import torch.distributed as dist

import ringattn
from ringattn.integrations.transformers.context import TokensAlone, find_context
from ringattn.testing import run_on_ranks
from scripts.census.tiny import tiny_model
from tests.cases import grid
from tests.integrations import zoo
from tests.integrations.trainer import stacks
from tests.project.test_examples import _as_torchrun

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))

pytestmark = pytest.mark.slow

BATCH = 4  # Of all groups together.
TIMES = ("runtime", "per_second", "_time", "mfu")


@cache
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, zoo.VOCAB))]
    plain = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return zoo.transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", eos_token="</s>"
    )


def rows(*columns, count=24):
    random = Random(0)

    def text():
        return "".join(f"w{random.randrange(3, zoo.VOCAB)} " for _ in range(random.randint(3, 12)))

    return [{name: i % 3 > 0 if name == "label" else text() for name in columns} for i in range(count)]


def token_rows(count=24):
    ids = torch.randint(3, zoo.VOCAB, (count, 13), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row.tolist(), "labels": [-100] * (i % 7) + row[i % 7 :].tolist()}
        for i, row in enumerate(ids)
    ]


def short_is_good(completion_ids, **_):
    return [sum(ids) / 100 - len(ids) / 10 for ids in completion_ids]


def accuracy(prediction):
    return {
        "accuracy": float((prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]).mean()),
        "samples": len(prediction.label_ids),
    }


def squared_loss(outputs, labels, num_items_in_batch):
    return (outputs.logits.square().mean(2) * (labels != -100)).sum() / num_items_in_batch


LORA = {"peft_config": peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)}
PAIRS, COMPLETIONS = ("prompt", "chosen", "rejected"), ("prompt", "completion")
ROLLOUTS = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
ONE_WIDTH = {"pad_to_multiple_of": 26}  # FLOPs count padding, which would depend on how batches are cut.
REWARD = {"reward_funcs": short_is_good}
# Each is a kind of trainer, a model, the dataset's columns, its config's settings and its own keywords.
RUNS = {
    "plain": ("", "mixtral", None, {"include_num_input_tokens_seen": "all"}, {}),
    "metrics": ("", "llama", None, {"label_smoothing_factor": 0.1}, {"compute_metrics": accuracy}),
    "metrics, model's loss": ("", "llama", None, {}, {"compute_metrics": accuracy}),
    "loss function": ("", "llama", None, {}, {"compute_loss_func": squared_loss}),
    "subclass": ("", "llama", None, {}, {}),
    "streamed": ("", "llama", None, {}, {}),
    "SFT": ("SFT", "mixtral", COMPLETIONS, ONE_WIDTH, {}),
    "SFT, DFT, LoRA": (
        "SFT",
        "llama",
        COMPLETIONS,
        {"loss_type": "dft", "gradient_checkpointing": False},
        LORA,
    ),
    "SFT, packing": ("SFT", "llama", ("text",), {"packing": True, "max_length": 14}, {}),
    "SFT, padding-free": ("SFT", "llama", COMPLETIONS, {"padding_free": True, "max_length": None}, {}),
    "SFT, hybrid": ("SFT", "Qwen3NextForCausalLM", COMPLETIONS, {}, {}),
    "DPO": ("DPO", "llama", PAIRS, ONE_WIDTH, {}),
    "DPO, LoRA": ("DPO", "llama", PAIRS, {"precompute_ref_log_probs": True}, LORA),
    "KTO": ("KTO", "llama", (*COMPLETIONS, "label"), {}, {}),
    "Reward": ("Reward", "llama", PAIRS, ONE_WIDTH, {}),
    "GRPO": ("GRPO", "llama", ("prompt",), ROLLOUTS, REWARD),
    "RLOO": ("RLOO", "llama", ("prompt",), ROLLOUTS, REWARD),
}


class WithZLoss:
    """A user's subclass, which reads the logits and leaves accumulation to the Trainer."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + 0.1 * outputs.logits.logsumexp(2).square().mean()
        return (loss, outputs) if return_outputs else loss


def build_trainer(mesh, run, groups, folder, stack=None, own_batches=False, **changes):
    """With `groups` of None it is plain data parallelism, and on one rank one process."""
    from ringattn.integrations.trainer import ContextParallelTrainer

    kind, name, columns, settings, keywords = RUNS[run]
    device, head = (
        mesh.device_type,
        ("LlamaForSequenceClassification", {"num_labels": 1}) if kind == "Reward" else (None, {}),
    )
    if stack:  # Sizes that tensor parallelism can split.
        head[1].update(num_key_value_heads=2, vocab_size=zoo.VOCAB + 1, num_hidden_layers=1)
        name, changes = "llama", stacks.settings_of(stack) | changes
    model = (
        zoo.build(name, device, head[0], **head[1])
        if name in zoo.MODELS
        else tiny_model(name, device, vocab_size=zoo.VOCAB)
    )
    model.config._attn_implementation = "sdpa"
    if mesh.get_rank() == 0:  # TRL loads its reference model from disk, and shares a dataset's cache there.
        model.save_pretrained(f"{folder}/start")
        datasets.Dataset.from_list(rows(*columns) if columns else token_rows()).save_to_disk(f"{folder}/data")
    dist.barrier()
    model.config._name_or_path, data = f"{folder}/start", datasets.load_from_disk(f"{folder}/data")
    settings = {
        "per_device_train_batch_size": BATCH // (groups or mesh.size()),
        "per_device_eval_batch_size": BATCH // (groups or mesh.size()),
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": device == "cpu",
        "disable_tqdm": True,
        # Left to itself, TRL pads to 128 for SDPA on some GPUs, and so counts more FLOPs in one process.
        **({"pad_to_multiple_of": None} if kind else {}),
        **settings,
        **changes,
    }
    keywords = copy.deepcopy(keywords) | {"train_dataset": data, "eval_dataset": data.select(range(8))}
    if run == "metrics":
        keywords["eval_dataset"] = data.select(range(7))  # The last batch is ragged.
    if run == "streamed":
        keywords["train_dataset"] = data.to_iterable_dataset(num_shards=2)
    if kind:
        keywords["processing_class"] = tokenizer()
    base = getattr(trl, f"{kind}Trainer") if kind else zoo.transformers.Trainer
    args = (getattr(trl, f"{kind}Config") if kind else zoo.transformers.TrainingArguments)(folder, **settings)
    own = (WithZLoss,) * (run == "subclass")
    if stack:
        model = stacks.load(stack, f"{folder}/start")
    if own_batches:
        ringattn.parallelize(model, mesh, own_batches=True, memory="auto" if stack else None)
    if groups is None:
        return type("T", (*own, base), {})(model, args=args, **keywords)
    if stack:  # GRPO's config would refuse it as an argument.
        cp_size = mesh.size() // (groups * (2 if stack == "tp" else 1))
        args.parallelism_config = stacks.accelerate.ParallelismConfig(cp_size=cp_size)
        return type("T", (ContextParallelTrainer, base), {})(model, args=args, **keywords)
    axes = grid(device, groups, mesh.size() // groups, names=("dp", "cp"))
    cp = ringattn.parallelize(model, axes["cp"], dp_mesh=axes["dp"], whole_batches=kind == "Reward")
    return type("T", (*own, ContextParallelTrainer, base), {})(model, args=args, cp=cp, **keywords)


def _train(mesh, runs, groups, folder, resume=False):
    results = {}
    with _as_torchrun(mesh):
        for run in runs:
            trainer = build_trainer(
                mesh,
                run,
                groups,
                f"{folder}/{run}",
                **{"save_strategy": "steps", "save_steps": 2} if resume else {},
            )
            start = {
                name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad
            }
            widths = set()
            for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
                model.get_input_embeddings().register_forward_hook(
                    lambda _, args, __, w=widths: None if is_short_run() else w.add(args[0].numel())
                )
            evaluated = trainer.evaluate()
            if groups is None:  # After an early evaluation, accelerate would leave out DDP.
                trainer.model._is_accelerate_prepared = False
            trainer.train()
            if resume:
                trainer = build_trainer(mesh, run, groups, f"{folder}/{run}")
                trainer.train(resume_from_checkpoint=f"{folder}/{run}/checkpoint-2")
            update = {
                name: (trainer.model.get_parameter(name).detach() - p).cpu() for name, p in start.items()
            }
            logs = [
                {k: v for k, v in entry.items() if not any(word in k for word in TIMES)}
                for entry in (evaluated, *trainer.state.log_history)
            ]
            results[run] = update, logs, max(widths)
    return results


def is_short_run():
    """Whether ringattn is trying the model out, or measuring it, on a few tokens of its own."""
    context = find_context({})
    return isinstance(context, TokensAlone) or getattr(context, "mesh", True) is None


def assert_same_training(results, expected):
    for run, (update, history, widest) in expected.items():
        for own in results:
            error, name = zoo.worst_error(own[run][0], update)
            assert error < 1e-3, (run, name)
            for entry, truth in zip(own[run][1], history, strict=True):
                assert entry == pytest.approx(truth, rel=1e-3, abs=1e-5, nan_ok=True), run
            assert own[run][2] <= widest / 2 + 2 * BATCH, f"{run} was not sharded"
        print(f"{run}: {error:.1e}")


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return run_on_ranks(_train, 1, list(RUNS), None, str(tmp_path_factory.mktemp("one")), timeout=600)[0]


def test_cp2(one_process, tmp_path):
    assert_same_training(run_on_ranks(_train, 2, list(RUNS), 1, str(tmp_path), timeout=600), one_process)


def test_dp2_cp2(one_process, tmp_path):
    """A ragged batch's loss, KTO's KL term and the rollouts' seeds depend on the processes under DDP too."""
    by_process = ["metrics", "SFT, DFT, LoRA", "KTO", "GRPO", "RLOO"]
    runs = ["plain", "streamed", "SFT", "DPO", "Reward"]
    expected = {run: copy.deepcopy(one_process[run]) for run in runs} | run_on_ranks(
        _train, 2, by_process, None, f"{tmp_path}/dp", timeout=600
    )[0]
    results = run_on_ranks(_train, 4, runs + by_process, 2, str(tmp_path), timeout=600)
    # SFT's evaluation averages each process's mean, so its loss is held to DDP's, in the run with LoRA.
    for own in (*results, expected):
        del own["SFT"][1][0]["eval_loss"]
    assert_same_training(results, expected)


def test_resuming(one_process, tmp_path):
    results = run_on_ranks(_train, 2, ["DPO"], 1, str(tmp_path), True, timeout=600)
    update, logs, _ = one_process["DPO"]
    for resumed in results:
        assert zoo.worst_error(resumed["DPO"][0], update)[0] < 1e-3
        assert resumed["DPO"][1][-2]["loss"] == pytest.approx(logs[-2]["loss"], rel=1e-3)


def _shapes_of_policy_and_reference(mesh, folder):
    shapes = [], []
    with _as_torchrun(mesh):
        trainer = build_trainer(mesh, "DPO", 1, folder)
        for model, own in zip((trainer.model, trainer.ref_model), shapes, strict=True):
            model.get_input_embeddings().register_forward_hook(
                lambda _, args, __, own=own: None if is_short_run() else own.append(args[0].shape)
            )
        trainer.evaluate()
    return shapes


def test_a_reference_runs_as_its_policy_from_the_first_call(tmp_path):
    """Otherwise they round differently, and an untrained policy has rewards."""
    for policy, reference in run_on_ranks(_shapes_of_policy_and_reference, 2, str(tmp_path)):
        assert policy and reference == policy


def _logs_on_a_stack(mesh, stack, groups, folder):
    logs = {}
    for run in ("SFT, packing", "SFT, DFT, LoRA", "DPO", "GRPO"):
        with stacks.launched(mesh, stack):
            trainer = build_trainer(mesh, run, groups, f"{folder}/{run}", stack, max_steps=2)
            trainer.train()
        entries = trainer.state.log_history[:-1]
        logs[run] = [{k: float(v) for k, v in e.items() if not any(t in k for t in TIMES)} for e in entries]
    return logs


@pytest.fixture(scope="module")
def logs_of_one_process(tmp_path_factory):
    return run_on_ranks(_logs_on_a_stack, 1, "ddp", None, str(tmp_path_factory.mktemp("stacks")))[0]


@pytest.mark.parametrize("stack", ["fsdp", "zero2", "zero3", "tp"])
def test_trl_on_each_stack(stack, logs_of_one_process, tmp_path):
    stacks.needs(stack)
    for logs in run_on_ranks(
        _logs_on_a_stack, 4 if stack == "tp" else 2, stack, 1, str(tmp_path), timeout=600
    ):
        if stack == "tp":  # The policy starts as its reference, so rounding decides which answer "wins".
            logs["DPO"][0]["rewards/accuracies"] = logs_of_one_process["DPO"][0]["rewards/accuracies"]
        for run, expected in logs_of_one_process.items():
            for entry, truth in zip(logs[run], expected, strict=True):
                assert entry == pytest.approx(truth, rel=1e-3, abs=1e-5, nan_ok=True), run


def _refused(mesh, folder):
    with _as_torchrun(mesh):
        for run, changes, message in [
            ("plain", {"neftune_noise_alpha": 5.0}, "neftune_noise_alpha does not work"),
            ("plain", {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
            ("GRPO", {"per_device_train_batch_size": 1}, "has 2 completions"),
        ]:
            with pytest.raises(ValueError, match=message):
                build_trainer(mesh, run, 1, folder, **changes)


def test_what_is_refused(tmp_path):
    run_on_ranks(_refused, 2, str(tmp_path))
