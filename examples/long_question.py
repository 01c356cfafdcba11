"""Answer a question about a long text with SmolLM2. The prompt and the KV cache are sharded.

torchrun --standalone --nproc-per-node 2 examples/long_question.py --words 1000
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import ringattn

FACT, QUESTION = "The secret password is marmalade.", "What is the secret password?"


def main(argv: list[str] | None = None) -> str:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--words", type=int, default=1000, help="of Python's reference, around the fact")
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = ringattn.init_mesh(device)["cp"]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    cp = ringattn.parallelize(model, mesh)

    words = " ".join(topics.values()).split()[: args.words]
    text = " ".join([*words[: args.words // 2], f"\n\n{FACT}\n\n", *words[args.words // 2 :]])
    chat = [
        {"role": "user", "content": f"{text}\n\n{QUESTION}"},
        {"role": "assistant", "content": "The secret password is"},
    ]
    prompt = tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt").to(device)
    length, streamer = prompt.input_ids.shape[1], None
    if dist.get_rank() == 0:
        print(f"Reading {length:,} tokens on {mesh.size()} ranks. {QUESTION}")
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        show_progress(model.model.layers)
    tokens = cp.generate(**prompt, max_new_tokens=8, do_sample=False, streamer=streamer)
    return tokenizer.decode(tokens[0, length:], skip_special_tokens=True)


def show_progress(layers: torch.nn.ModuleList) -> None:
    """Count the layers as the prompt passes through them. A decoding step has only one token."""
    for number, layer in enumerate(layers, 1):

        def report(_, inputs, __, number=number):
            if inputs[0].shape[1] > 1:
                print(f"\rLayer {number} of {len(layers)}", end="\n" * (number == len(layers)), flush=True)

        layer.register_forward_hook(report)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    main()
    dist.destroy_process_group()
