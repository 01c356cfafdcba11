"""Run a model that the census does not vouch for, before it is trusted with a shard.

With attention and the scans replaced by functions of each token alone, a model that is exact on a shard
treats every token alone, and its loss is a sum over tokens. Five forwards of a dozen tokens, on one rank,
test that:

- A NaN in one token's embedding must reach no other token. That finds any path, even through zero weights.
- Two interleaved parts of the sequence must give the whole one's outputs, and losses that add up to its loss.
- With a huge `num_items_in_batch` the loss must vanish. That finds a term that is a mean, however small.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ringattn.integrations.transformers.anatomy import Head, balances_experts, language_model_of
from ringattn.integrations.transformers.batch import IGNORE
from ringattn.integrations.transformers.context import RUNNING, TokensAlone, running
from ringattn.integrations.transformers.experts import balancing_loss, replace_auxiliary_loss
from ringattn.integrations.transformers.known_models import fingerprint, is_known, is_library_code
from ringattn.integrations.transformers.masks import LayerMask
from ringattn.integrations.transformers.memory.head import forward_without_logits
from ringattn.integrations.transformers.rotary import frequencies_kept
from ringattn.integrations.transformers.short_batch import LEFT_OUT, plain_ids, short_batch
from ringattn.integrations.verify import observing_precision

_LENGTH, _NAN_TOKEN = 12, 5
_PARTS = [1, 2, 6, 7, 10], [0, 3, 4, 5, 8, 9, 11]
_LABELLED = [1, 0, 8]  # Each part's first token is one, so a loss that shifts its labels again drops it.
_READ_BY_BACKBONE = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
_READ_BY_BACKBONE |= {"token_type_ids", "mm_token_type_ids"}

Forward = Callable[..., Any]


class Objection(NamedTuple):
    reason: str
    cause: Exception | None = None


_verdicts: WeakKeyDictionary[nn.Module, dict[Any, Objection | None]] = WeakKeyDictionary()
_known: WeakKeyDictionary[nn.Module, tuple[Any, bool]] = WeakKeyDictionary()


def needs_trial(module: nn.Module) -> bool:
    code = fingerprint(module)
    if _known.get(module, (None,))[0] != code:
        _known[module] = code, is_known(module)
    return not _known[module][1]


def switches_of(module: nn.Module, keywords: Mapping[str, Any]) -> tuple[Any, ...]:
    """What may send a call down another path of its `forward`, as `fused_lm_head=True` does."""
    names = [name for name, value in keywords.items() if value is True and name not in LEFT_OUT]
    return module.training, keywords.get("labels") is not None, *sorted(names)


def objection_to(module: Any, head: Head, forward: Forward, keywords: Mapping[str, Any]) -> Objection | None:
    """Why this call of a model or a backbone would not be exact on a shard. Each kind is tried once."""
    if not needs_trial(module):
        return None
    verdicts, key = _verdicts.setdefault(module, {}), (_known[module][0], switches_of(module, keywords))
    if key not in verdicts:
        try:
            with _quietly(module):
                reason = _Trial(module, head, forward, keywords).run()
            verdicts[key] = Objection(reason) if reason else None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Objection(reason_for(error), error)
    return verdicts[key]


def reason_for(error: Exception) -> str:
    """Why a model that raised this on a shard is refused."""
    if LayerMask.__name__ in str(error):  # It took the mask for a tensor.
        return "a layer computes attention without transformers' attention registry"
    reason = str(error).partition("cannot be made context-parallel: ")[2].rstrip(".")
    return reason or f"it fails on a shard, with {error!r}"


def has_plain_loss(module: Any, forward: Forward, keywords: Mapping[str, Any]) -> bool:
    """Whether a causal model's loss is what `forward_without_logits` gives.

    A user's own loss never counts as plain, since it might differ only on tokens that a trial lacks.
    """
    if not needs_trial(module):
        return True
    if not (is_library_code(module) and is_library_code(language_model_of(module))):
        return False
    verdicts, key = (
        _verdicts.setdefault(module, {}),
        (_known[module][0], switches_of(module, keywords), "loss"),
    )
    if key not in verdicts:
        with _quietly(module):
            is_plain = _Trial(module, "causal", forward, keywords).has_plain_loss()
        verdicts[key] = None if is_plain else Objection("it has a loss of its own")
    return verdicts[key] is None


@contextmanager
def _quietly(module: nn.Module) -> Iterator[None]:
    """Without dropout, and with no trace left in the generators, the compiler or autocast's cache."""
    layers = [layer for layer in module.modules() if layer.training and layer is not module]
    devices = [device for device in [getattr(module, "device", None)] if device and device.type == "cuda"]
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices),
        torch.compiler.set_stance("force_eager"),
        frequencies_kept(module),
    ):
        for layer in layers:  # `eval()` could also switch the model to its inference kernels.
            layer.training = False
        try:
            yield
        finally:
            for layer in layers:
                layer.training = True
            torch.clear_autocast_cache()


class _Trial:
    def __init__(self, module: Any, head: Head, forward: Forward, keywords: Mapping[str, Any]) -> None:
        self._module, self._head, self._forward = module, head, forward
        self._has_loss = head != "none" and keywords.get("labels") is not None
        self._tokens, self._rest = short_batch(module, keywords, _LENGTH)
        self._targets = torch.full_like(self._tokens["attention_mask"], IGNORE)
        for label, token in enumerate(_LABELLED):
            self._targets[:, token] = plain_ids(module, _LENGTH)[token] if head == "causal" else label % 2

    def run(self) -> str | None:
        if layer := self._first_layer_to_mix():
            return f"{layer} mixes tokens outside the attention and the scans that ringattn shards"
        with observing_precision(self._module) as tolerances:
            whole = self._run_whole()
        tolerance = max(tolerances)
        parts = [self._run_shard(part, items=1.0) for part in _PARTS]
        vanishing: Any = self._run_shard(_PARTS[0], items=1e30) if self._has_loss else None
        for part, output in zip(_PARTS, parts, strict=True):
            if self._head == "token" and not _per_token(output, len(part)):
                return "its head pools the sequence"
            for name, local in _per_token(output, len(part)).items():
                expected = _per_token(whole, _LENGTH).get(name)
                if expected is not None and not _are_close(local, expected[:, part], tolerance):
                    return f"its {name} depend on the length of its input, or on a token's place in it"
        if not self._has_loss:
            return None
        if self._head == "token":  # It takes a mean, which ringattn weights by each shard's labels.
            counts = [len(set(part) & set(_LABELLED)) / len(_LABELLED) for part in _PARTS]
            is_sum = True
        else:
            counts, is_sum = [1.0, 1.0], abs(float(vanishing.loss)) < 1e-12 + tolerance * vanishing.aux_term
        total = sum(count * float(output.loss) for count, output in zip(counts, parts, strict=True))
        if not (is_sum and math.isclose(total, float(whole.loss), rel_tol=tolerance)):
            return "its loss is not a sum over the targets in shift_labels, divided by num_items_in_batch"
        return None

    def has_plain_loss(self) -> bool:
        """Any further tensor for each token may change the loss, though its stand-in would not."""
        if self._module.get_output_embeddings() is None or self._tokens.keys() - _READ_BY_BACKBONE:
            return False
        everything = list(range(_LENGTH))
        with observing_precision(self._module) as tolerances:
            loss = self._run_shard(everything, items=1.0).loss
        self._forward = partial(forward_without_logits, self._module, self._forward, None)
        try:
            plain = float(self._run_shard(everything, items=1.0).token_losses.sum())
        except Exception:  # Of any kind: as when the forward needs its labels, or never calls its head.
            return False
        return math.isclose(float(loss), plain, rel_tol=1e-5 if len(tolerances) == 1 else 1e-3)

    def _first_layer_to_mix(self) -> str | None:
        found: list[str] = []
        others = torch.arange(_LENGTH) != _NAN_TOKEN

        def poison(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, torch.tensor([_NAN_TOKEN], device=embeddings.device), math.nan)

        def inspect(name: str, _: nn.Module, __: Any, output: Any) -> None:
            if any(tensor[:, others].isnan().any() for tensor in _per_token(output, _LENGTH).values()):
                found.append(name)

        with ExitStack() as hooks:
            tokens = self._tokens
            if "inputs_embeds" in tokens:
                tokens = tokens | {"inputs_embeds": poison(self._module, None, tokens["inputs_embeds"])}
            else:
                hooks.enter_context(self._module.get_input_embeddings().register_forward_hook(poison))
            for name, layer in self._module.named_modules():
                if layer is not self._module:
                    label = f"layer {name} ({type(layer).__name__})"
                    hooks.enter_context(layer.register_forward_hook(partial(inspect, label)))
            output = self._call(tokens, **self._labels(list(range(_LENGTH)), items=1.0))
            inspect("its forward", self._module, None, output)
        return found[0] if found else None

    def _run_whole(self) -> Any:
        """As on one device, where a causal model shifts its labels itself, and so drops the first."""
        if not (self._has_loss and self._head == "causal"):
            return self._run_shard(list(range(_LENGTH)), items=1.0)
        labels = F.pad(self._targets[:, :-1], (1, 0), value=int(plain_ids(self._module, 1)[0]))
        try:
            return self._call(self._tokens, labels=labels, num_items_in_batch=labels.new_ones(()))
        except TypeError:  # The forward was written for shards alone, and needs `shift_labels`.
            return self._run_shard(list(range(_LENGTH)), items=1.0)

    def _run_shard(self, part: list[int], items: float) -> Any:
        tokens = {name: tensor[:, part] for name, tensor in self._tokens.items()}
        return self._call(tokens, **self._labels(part, items))

    def _labels(self, part: list[int], items: float) -> dict[str, Tensor]:
        if not self._has_loss:
            return {}
        targets = self._targets[:, part]
        if self._head == "token":
            return {"labels": targets}
        count = torch.tensor(items, device=targets.device)
        return {"labels": targets, "shift_labels": targets, "num_items_in_batch": count}

    def _call(self, tokens: dict[str, Tensor], **labels: Tensor) -> Any:
        """The output, without the load-balancing loss, which ringattn computes itself."""
        context = TokensAlone(self._tokens["position_ids"].max())
        with running(context):
            output = self._forward(
                **self._rest | tokens | labels | {RUNNING: context}, use_cache=False, return_dict=True
            )
        output.aux_term = 0.0
        router_logits = output.get("router_logits") or context.router_logits
        if balances_experts(self._module) and output.get("aux_loss") is not None and router_logits:
            ours = balancing_loss(self._module, router_logits, tokens["attention_mask"], ())
            if not torch.allclose(ours, output.aux_loss.float(), rtol=0.05, equal_nan=True):
                raise ValueError(
                    "It cannot be made context-parallel: its auxiliary loss has an unknown form."
                )
            before = output.get("loss")
            replace_auxiliary_loss(self._module, output, ours * 0, self._rest)
            output.aux_term = 0.0 if before is None else abs(float(before - output.loss))
        return output


def _per_token(output: Any, length: int) -> dict[str, Tensor]:
    """The outputs that are `[batch, length, ...]`."""
    if not isinstance(output, Mapping):
        output = dict(enumerate(output if isinstance(output, tuple) else [output]))
    tensors = {str(name): value for name, value in output.items() if isinstance(value, Tensor)}
    return {name: t for name, t in tensors.items() if t.is_floating_point() and t.shape[1:2] == (length,)}


def _are_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """For most tokens, since rounding may send one to another expert."""
    actual, expected = (
        t.float().nan_to_num(0, 0, 0).reshape(t.shape[:2].numel(), -1) for t in (actual, expected)
    )
    return bool(((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).float().mean() > 0.5)
