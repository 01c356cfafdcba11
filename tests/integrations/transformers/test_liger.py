"""Liger replaces a model's `forward` by one with a fused loss. On a CPU, set TRITON_INTERPRET=1."""

import copy
import os

import pytest

import ringattn
from ringattn.testing import run_on_ranks
from scripts.census.batches import make_batches, make_images
from scripts.census.tiny import tiny_model
from tests.cases import ON_GPU, on_ranks
from tests.integrations import zoo
from tests.integrations.trainer.test_trainers import build_trainer
from tests.integrations.transformers.test_whole_batches import assert_same, batch_for
from tests.project.test_examples import _as_torchrun

liger = pytest.importorskip("liger_kernel.transformers")
pytestmark = pytest.mark.skipif(
    not (ON_GPU or os.environ.get("TRITON_INTERPRET")), reason="needs a CUDA GPU, or Triton's interpreter"
)

ONLY_THE_LOSS = dict.fromkeys(["rope", "rms_norm", "swiglu"], False)


def fuse_loss(model):
    liger._apply_liger_kernel_to_instance(model=model, **ONLY_THE_LOSS)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@on_ranks(2)
def test_before_or_after_parallelize(mesh, name):
    reference, before, after = (zoo.build(name, mesh.device_type) for _ in range(3))
    fuse_loss(before)
    cps = [ringattn.parallelize(model, mesh, whole_batches=True) for model in (before, after)]
    fuse_loss(after)
    batch = batch_for(mesh)
    for model, cp in zip((before, after), cps, strict=True):
        for _ in range(2):  # The first call may come round the wrapper.
            assert_same(model, reference, lambda m: m(**batch).loss)
        assert model(**cp.shard_batch(batch)).logits is None


@on_ranks(2)
def test_a_head_that_takes_a_mean_in_evaluation(mesh):
    reference = tiny_model("Qwen2_5_VLForConditionalGeneration", mesh.device_type).eval()
    fuse_loss(reference)
    ringattn.parallelize(model := copy.deepcopy(reference), mesh, whole_batches=True)
    batch, _ = make_batches(reference, "plain", make_images(reference))
    assert_same(model, reference, lambda m: m(**batch, skip_logits=True).loss)
    assert_same(model, reference, lambda m: m(**batch).loss)


def _train(mesh, groups, folder):
    with _as_torchrun(mesh):
        settings = {"use_liger_kernel": True, "liger_kernel_config": ONLY_THE_LOSS}
        trainer = build_trainer(mesh, "plain", groups, folder, **settings)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]


def test_the_trainer_applies_it(tmp_path):
    (expected,) = run_on_ranks(_train, 1, None, f"{tmp_path}/one")
    for losses in run_on_ranks(_train, 2, 1, f"{tmp_path}/two"):
        assert losses == pytest.approx(expected, rel=1e-4)
