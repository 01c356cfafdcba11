"""Measure what each layer saves for backward, by running the model itself on a few hundred tokens.

That needs no knowledge of the model, and sees its adapters, fused kernels and autocast. It runs without
gradients, so FSDP and DeepSpeed take that for an evaluation. Only inside each layer are they switched on.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

from ringattn._torch.data_parallel import full_size
from ringattn._torch.trees import flatten
from ringattn.comm import Group
from ringattn.integrations.transformers.anatomy import active_share, decoder_of, language_model_of
from ringattn.integrations.transformers.attention import Attention
from ringattn.integrations.transformers.batch import WholeBatch
from ringattn.integrations.transformers.context import NAME, RUNNING, Shard, running
from ringattn.integrations.transformers.fused_head import FUSED
from ringattn.integrations.transformers.layer_hooks import LAYER_HOOKS, hooked_methods
from ringattn.integrations.transformers.memory.layers import can_tile
from ringattn.integrations.transformers.refusals import check_model, refusal
from ringattn.integrations.transformers.rotary import frequencies_kept, length_dependent_rotaries
from ringattn.integrations.transformers.short_batch import short_batch
from ringattn.integrations.transformers.trial import reason_for
from ringattn.memory.layers import around, layers_of
from ringattn.memory.prediction import Layer, Model
from ringattn.memory.stages import Operation, mix_at_once
from ringattn.memory.tiles import Tokens
from ringattn.sharders import EquipartitionSharder

_LENGTHS = 256, 512  # The difference between two runs leaves out what does not grow with the tokens.
# Attention by indices is so much slower, and no faster with fewer query heads for each key head than this.
_INDEXED_SLOWDOWN, _INDEXED_GROUP = 3, 32


def measure(module: Any, forward: Callable[..., Any], keywords: Mapping[str, Any], options: dict) -> Model:
    short, long = (_run(module, forward, keywords, options, length) for length in _LENGTHS)
    layers = []
    for few, many in zip(short, long, strict=True):
        growth: dict[str, Any] = {
            name: (many.bytes[name] - few.bytes[name]) / (many.tokens - few.tokens) for name in few.bytes
        }
        constant = max(few.bytes["saved"] - few.tokens * growth["saved"], 0)
        # Autocast's copy of a weight may seem to have tokens, but its shape is the same in both runs.
        grown = [size for shape, size in many.tensors - few.tensors if many.has_tokens(shape)]
        widest = max(grown, default=0) / many.tokens
        layers.append(Layer(**growth, **many.facts, widest=widest, constant=constant))
    head = module.get_output_embeddings()
    weights = [] if head is None else list(head.parameters())
    vocabulary = module.config.get_text_config().vocab_size if weights else 0
    return Model(layers, vocabulary, sum(map(full_size, weights)), any(p.requires_grad for p in weights))


def measure_config(name: str) -> tuple[Model, int]:
    """On the meta device, in bfloat16. It also counts the weights. A vision encoder is left out."""
    try:
        config = AutoConfig.from_pretrained(name).get_text_config()
    except OSError as error:
        raise ValueError(str(error)) from error
    has_head = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING  # Some text models are only ever part of another.
    with torch.device("meta"):
        model: Any = (AutoModelForCausalLM if has_head else AutoModel).from_config(
            config, dtype=torch.bfloat16
        )
    for rotary in length_dependent_rotaries(model):  # It would read the positions, which have no values here.
        rotary.rope_type = (
            "default" if isinstance(rotary.rope_type, str) else dict.fromkeys(rotary.rope_type, "default")
        )
    check_model(model)
    model.train().config._attn_implementation = NAME
    with ExitStack() as stack:
        for layer, method, kind in hooked_methods(model):
            stack.enter_context(around(layer, partial(LAYER_HOOKS[kind], (layer, model.config)), method))
        try:
            measured = measure(model, model.forward, {}, {})
        except TypeError as error:
            raise refusal(model, reason_for(error)) from error
    weights = sum(p.numel() for p in model.parameters())
    if has_head:
        return measured, weights
    head = config.vocab_size * config.hidden_size
    return Model(measured.layers, config.vocab_size, head, True), weights + head


class _Record:
    """One call of a layer."""

    def __init__(self, model: Any, layer: nn.Module, tokens: int, hidden: Tensor, can_tile: bool) -> None:
        self.tokens, self._weights = tokens, _storages(layer.parameters())
        self.saved: list[Tensor] = []
        self.mixing: list[Tensor] = []
        self.bytes = dict.fromkeys(("saved", "mixing", "mixed", "queries", "gathered", "kept"), 0.0)
        self.bytes["hidden"] = hidden.nbytes
        self.facts: dict[str, Any] = {
            "weights": sum(p.numel() for p in layer.parameters()),
            "trained_bytes": sum(p.numel() * p.element_size() for p in layer.parameters() if p.requires_grad),
            "active_weights": int(sum(p.numel() * active_share(model, p) for p in layer.parameters())),
            "key_heads": 1,
            "flops_per_pair": 0.0,
            "window": math.inf,
            "is_indexed": False,
            "can_tile": can_tile,
        }

    def mix(self, operation: Operation, inputs: Sequence[Tokens]) -> list[Tensor]:
        first, tensors = len(self.saved), [tensor for tensor, _ in inputs]
        outputs = mix_at_once(operation, inputs)
        self.bytes["mixed"] += sum(output.nbytes for output in outputs)
        if not isinstance(operation, Attention):
            self.mixing += *tensors, *outputs, *self.saved[first:]
            return outputs
        given, (out,) = dict(zip(operation.names, tensors, strict=True)), outputs
        q, k = given["query"], given["key"]
        lse = 4 * q.shape[:3].numel()
        self.mixing += *tensors, out
        self.bytes["queries"] += q.nbytes
        self.bytes["kept"] += out.nbytes + lse
        self.facts["key_heads"] = k.shape[2]
        heads = q.shape[2]
        if window := operation.options.get("window_size"):
            self.facts["window"] = sum(window) + 1
        else:
            self.bytes["gathered"] += sum(given[name].nbytes for name in ("key", "value") if name in given)
        if "indices" in given:
            self.facts |= {"window": given["indices"].shape[-1], "is_indexed": True}
            self.bytes["kept"] += given["indices"].nbytes
            heads = _INDEXED_SLOWDOWN * max(heads, _INDEXED_GROUP * k.shape[2])
        self.facts["flops_per_pair"] += 7.0 * heads * (q.shape[3] + out.shape[3])
        return outputs

    def finish(self, scoring_flops: float) -> None:
        saved, mixing = (
            [tensor for tensor in own if self._weights.keys().isdisjoint(_storages([tensor]))]
            for own in (self.saved, self.mixing)
        )
        self.tensors = Counter((tensor.shape, tensor.nbytes) for tensor in saved)
        # Experts gather top-k rows for each token, and backward needs the indices of that gather.
        self.expert_rows = {len(t) for t in saved if t.dim() == 1 and t.dtype == torch.int64}
        self.bytes["saved"] = sum(_storages(saved).values())
        self.bytes["mixing"] = sum(_storages(mixing).values())
        self.bytes["routed"] = _routed_bytes(saved, self.expert_rows)
        self.facts["scoring_flops"] = scoring_flops
        self.saved, self.mixing, self._weights = [], [], {}

    def has_tokens(self, shape: torch.Size) -> bool:
        is_flat = shape[:1].numel() in {self.tokens, *self.expert_rows}
        is_batched = shape[:2].numel() == self.tokens
        is_by_expert = len(shape) == 3 and shape[1] == self.tokens  # Llama 4 gives each expert every token.
        return is_flat or is_batched or is_by_expert


def _routed_bytes(saved: Sequence[Tensor], expert_rows: set[int]) -> int:
    """The size of the experts' outputs, `[rows, width]`, times the routing weights, `[rows, 1]`.

    That product is not saved, but its two factors are, one after the other.
    """
    factors = (sorted(pair, key=Tensor.numel) for pair in pairwise(saved))
    sizes = [
        outputs.numel() * weights.element_size()
        for weights, outputs in factors
        if outputs.dim() == 2 and len(outputs) in expert_rows and weights.shape == (len(outputs), 1)
    ]
    return max(sizes, default=0)


def _run(module: Any, forward: Any, keywords: Mapping[str, Any], options: dict, length: int) -> list[_Record]:
    tokens, rest = short_batch(module, keywords, length, samples=1)
    rest.pop(FUSED, None)  # It needs labels, and only the layers are measured.
    # A table of positions may be shorter than this batch.
    tokens["position_ids"] = tokens["position_ids"][:, :1].expand(-1, length)
    device = tokens["attention_mask"].device
    if device.type == "meta":  # transformers reads it.
        tokens["attention_mask"] = torch.ones(1, length, dtype=torch.int64, device="cpu")
    marks = {"input_ids": torch.zeros(1, length, dtype=torch.int64, device="cpu")}
    is_multimodal = language_model_of(module) is not module
    batch = WholeBatch(marks, module, None, False, is_multimodal)
    shard = Shard(batch, EquipartitionSharder(None, length), None, options, (Group(), Group()), device)
    records: list[_Record] = []

    def measured(layer: nn.Module, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = args or (kwargs.pop("hidden_states"),)
        if not (isinstance(args[0], Tensor) and args[0].is_floating_point()):
            return run(*args, **kwargs)
        records.append(
            record := _Record(module, layer, length, args[0], can_tile(layer, shard, args, kwargs))
        )
        shard.mix, shard.scoring_flops = record.mix, 0.0
        with torch.enable_grad(), saved_tensors_hooks(lambda t: record.saved.append(t), lambda _: _):
            output = run(args[0].detach().requires_grad_().clone(), *args[1:], **kwargs)
        record.finish(shard.scoring_flops)
        tensors, rebuild = flatten(output)
        return rebuild([tensor.detach() for tensor in tensors])

    with ExitStack() as stack:
        for layer in layers_of(decoder_of(module)):
            stack.enter_context(around(layer, partial(measured, layer)))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(frequencies_kept(module))
        stack.callback(torch.clear_autocast_cache)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), running(shard):
            forward(**rest | tokens | {RUNNING: shard}, use_cache=False, return_dict=True)
    return records


def _storages(tensors: Iterable[Tensor]) -> dict[Any, int]:
    """The bytes of each storage, which several views may share."""
    local = (t.to_local() if hasattr(t, "to_local") else t for t in tensors)
    return {t.untyped_storage(): t.untyped_storage().nbytes() for t in local if t.layout == torch.strided}
