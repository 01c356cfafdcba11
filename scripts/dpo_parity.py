"""Run TRL's DPO on one random Llama with a large vocabulary twice, in one process and context-parallel.

python -m scripts.dpo_parity                                             # on a GPU, which the ranks may share
python -m scripts.dpo_parity --seq-len 256 --width 128 --vocabulary 512  # small enough for a CPU

It prints both loss curves and each rank's peak memory, and fails if the curves part.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer

import ringattn
from ringattn.integrations.trainer import ContextParallelTrainer
from scripts.parity import TEXT, compare, parser


class ContextParallelDPO(ContextParallelTrainer, DPOTrainer):
    pass


def preferences(tokens: int, count: int) -> Dataset:
    """Real text, a token a byte. The rejected ending is the chosen one in capitals."""
    text, ending = TEXT.decode().encode("ascii", "ignore").decode() * count, tokens // 8
    # Padding would cost one process a mask of gigabytes a layer. So each has `tokens` with its end token,
    # and a full stop before that, since the tokenizer would strip a space.
    rows = [text[i * tokens :][: tokens - 2] + "." for i in range(count)]
    return Dataset.from_list(
        [{"prompt": r[:-ending], "chosen": r[-ending:], "rejected": r[-ending:].upper()} for r in rows]
    )


def train(args: argparse.Namespace, device: str, mesh=None) -> tuple[list[float], float]:
    """The loss at each step, and the peak GPU memory in MiB above both models' weights and the optimizer."""
    config = LlamaConfig(
        vocab_size=args.vocabulary,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=args.width // 64,
        num_key_value_heads=max(args.width // 256, 1),
        max_position_embeddings=args.seq_len,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model, reference = LlamaForCausalLM(config), LlamaForCausalLM(config)
    reference.load_state_dict(model.state_dict())
    with tempfile.TemporaryDirectory() as folder:
        settings = DPOConfig(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=1,
            max_length=None,
            learning_rate=3e-6,
            beta=32 / args.seq_len,  # The log-probabilities are sums over thousands of tokens.
            gradient_checkpointing=args.checkpointing,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            train_sampling_strategy="sequential",
            bf16=device == "cuda",
            use_cpu=device == "cpu",
        )
        data = {"train_dataset": preferences(args.seq_len, args.steps), "processing_class": ByT5Tokenizer()}
        if mesh is None:
            trainer = DPOTrainer(model, reference, settings, **data)
        else:
            trainer = ContextParallelDPO(
                model, reference, settings, **data, cp=ringattn.parallelize(model, mesh)
            )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    moments = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *reference.parameters(), *moments))
    return losses, (torch.cuda.max_memory_allocated() - held) / 2**20 if device == "cuda" else float("nan")


if __name__ == "__main__":
    cli = parser(__doc__, seq_len=32768, width=512, layers=16, steps=4)
    cli.add_argument("--vocabulary", type=int, default=128256)
    cli.add_argument("--checkpointing", action="store_true")
    compare(train, cli.parse_args())
