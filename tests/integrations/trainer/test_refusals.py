"""What the stock trainers refuse with own batches."""

from unittest.mock import patch

import pytest

import ringattn
from ringattn.testing import run_on_ranks
from tests.integrations import zoo
from tests.integrations.trainer.test_trainers import datasets, rows, tokenizer, trl
from tests.project.test_examples import _as_torchrun


def _colocated(mesh, folder):
    def build(model):
        config = trl.GRPOConfig(
            folder, use_vllm=True, vllm_mode="colocate", bf16=False, use_cpu=mesh.device_type == "cpu"
        )
        data = datasets.Dataset.from_list(rows("prompt"))
        return trl.GRPOTrainer(model, lambda **_: [], config, data, processing_class=tokenizer())

    def refused():
        return pytest.raises(ValueError, match=r'vllm_mode="colocate".* pass vllm_mode="server"')

    early, late = (zoo.build("llama", mesh.device_type) for _ in range(2))
    ringattn.parallelize(early, mesh, own_batches=True)
    with _as_torchrun(mesh), patch("trl.trainer.grpo_trainer.VLLMGeneration") as vllm:
        with refused():
            build(early)
        assert not vllm.called
        trainer = build(late)
        ringattn.parallelize(late, mesh, own_batches=True)
        for call in (trainer.train, trainer.evaluate):
            with refused():
                call()


def test_colocated_vllm(tmp_path):
    run_on_ranks(_colocated, 2, str(tmp_path))
