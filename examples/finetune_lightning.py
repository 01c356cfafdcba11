"""Train a small Llama with Lightning, in groups of two ranks that share each batch.

torchrun --standalone --nproc-per-node 2 examples/finetune_lightning.py
"""

import os

import lightning
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ringattn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        config = LlamaConfig(vocab_size=100, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        self.model, self.losses = LlamaForCausalLM(config), []

    def setup(self, stage):  # The process group exists from here on.
        mesh = ringattn.init_mesh(DEVICE, cp_size=2)
        self.cp = ringattn.parallelize(self.model, mesh["cp"], dp_mesh=mesh["dp"])

    def train_dataloader(self):
        data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(37).repeat(16, 1)]
        return torch.utils.data.DataLoader(data, batch_size=2, sampler=self.cp.sampler(data))

    def training_step(self, batch):
        loss = self.model(**self.cp.shard_batch(batch)).loss
        self.losses.append(self.cp.global_loss(loss).item())
        self.log("loss", self.losses[-1], prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    ranks, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=per_node,
        num_nodes=ranks // per_node,
        strategy="ddp",
        use_distributed_sampler=False,  # Or it would give every rank its own batches.
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model := LanguageModel())
    return model.losses


if __name__ == "__main__":
    main()
