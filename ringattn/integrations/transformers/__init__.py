"""Context parallelism for transformers' models. It copies no model's code, and steps in where all are alike.

- `refusals.py`, `known_models.py`, `trial.py`: whether a model can be exact.
- `install.py`, `anatomy.py`: one installer puts every hook on, and takes it off.
- `batch.py`, `parallelism.py`, `context.py`: a batch is spelled out as a `Shard`, which every layer finds.
- `forward.py`, `shards.py`: losses are weighted so that their mean is one process's. `guard.py` stops a shard
  at any other model.
- `masks.py`, `attention.py`, `latent.py`, `indexed/`: what transformers' two registries call.
- `recurrent.py`: the convolutions and scans go through `ringattn.layers`.
- `multimodal.py`, `vision_encoder.py`: the ranks split the images.
- `rotary.py`, `experts.py`: frequencies and the balancing loss follow the whole batch.
- `memory/`, `embeddings.py`: for one forward, the layers and the head are wrapped in the batch's recipe.
- `whole_batches.py`, `outputs.py`: a whole batch is sharded on the way in, and gathered on the way out.
- `own_batches/`, `padding.py`: all ranks' tokens are pooled at the decoder.
- `generation/`: `generate`, with a sharded cache.
"""

from ringattn.integrations.transformers import migration  # noqa: F401 (Old pickles name modules that it provides.)
