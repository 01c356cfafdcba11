"""A KV cache, spread over the ranks. The calls are checked here, and run in `store.py`."""

import math
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn._torch.compiler import uncompiled
from ringattn.api import arguments as check
from ringattn.api.attention import attention, autocast
from ringattn.comm import Group, Mesh, agreement
from ringattn.comm.history import signature
from ringattn.inference.pages import LONGEST_STEP, valid_tokens
from ringattn.inference.store import Store, WholeTurn, all_can_fuse
from ringattn.plan.limits import integer
from ringattn.sharders import Sharder, plan_of
from ringattn.sharders.batch_plan import BatchPlan
from ringattn.sharders.sharder import with_filler, without_filler
from ringattn.tensors import is_capturing

Fields = dict[str, Any]  # What the ranks must agree on in a call.
_prompt_holder: ContextVar["weakref.ref[KVCache] | None"] = ContextVar("prompt_holder", default=None)


class KVCache:
    """One attention layer's keys and values, in pages that are dealt over the ranks, for inference.

    Every rank makes the same calls. The first `append` allocates the pages, and later ones copy only
    their own tokens. A decoding step plans nothing after the first, and never waits for the GPU. To ask one
    prompt several questions, `copy.deepcopy` its cache.

    Args:
        mesh: As for `Sharder`.
        max_length: The most tokens that a sample will have, not counting padding. With None, the cache
            grows by a page on each rank whenever it is full, and so no CUDA graph can capture it.
        page_size: How many successive tokens go to one rank.
        dtype: `torch.float8_e4m3fn` holds keys and values in eight bits, with a scale for each head of each
            token. Results are then approximate.

    Attributes:
        lengths: `[batch]`: each sample's tokens so far. It is empty before the first `append`.
        nbytes: What this rank's pages take.

    Raises:
        TypeError, ValueError: A size is not a positive integer, or `dtype` is another.

    Example:
        cache = ringattn.layers.KVCache(mesh, max_length=200, page_size=16)
        q, k, v = (torch.randn(1, heads, 101, 32, device=device) for heads in (8, 2, 2))
    """

    def __init__(
        self,
        mesh: Mesh,
        max_length: int | None = None,
        *,
        page_size: int = 256,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._group, self._eight_bit = Group.of(mesh), check.eight_bit(dtype, "dtype")
        self._max_length = math.inf if max_length is None else _positive(max_length, "max_length")
        self._page_size = _positive(page_size, "page_size")
        self._store: Store | None = None
        self._forms: tuple[str, str] | None = None  # Of the keys and values that it holds.
        self._longest = 0  # The CPU's bound on `lengths`, which spares waiting for them.
        self._newest: Tensor | BatchPlan | None = None  # Whole tokens' positions, or the shards' plan.
        # Until it is attended to, a first turn's shards: they suit the kernels better than pages do.
        self._prompt: tuple[Tensor, Tensor, Sharder] | None = None
        self._sharder: Sharder | None = None  # Of the newest tokens.
        self._agreed: set[str] = set()
        self._compared_steps: set[int] = set()  # By their numbers of tokens.
        self._checked: dict[str, tuple[Any, str]] = {}  # By kind, the last sound call and its signature.

    @property
    def lengths(self) -> Tensor:
        return self._store.lengths if self._store else torch.zeros(0, dtype=torch.int64)

    @property
    def nbytes(self) -> int:
        return self._store.pages.nbytes if self._store else 0

    @uncompiled
    def append(
        self,
        key: Tensor,
        value: Tensor,
        sharder: Sharder | None = None,
        *,
        padding_mask: Tensor | None = None,
    ) -> None:
        """Add tokens at the end of each sample. Padding is left out.

        Args:
            key, value: `[batch, heads, tokens, head size]`. They are whole and the same on every rank; or
                with a sharder, this rank's shards of a prompt or a long turn, which travel to their pages.
            sharder: It has one document a sample, and may have padding at either end.
            padding_mask: For whole tokens, `[batch, tokens]`: true for those that are valid.

        Raises:
            ValueError: The shapes differ from earlier ones, a tensor requires grad, a sample would pass
                `max_length`, the ranks disagree, or shards come without their sharder. A CUDA graph cannot
                raise, so there a sample that has passed `max_length` gets outputs of NaN.
            TypeError: An argument has the wrong type.

        Example:
            sharder = ringattn.ZigzagSharder(mesh, 100)
            cache.append(sharder.shard(k[:, :, :100], 2), sharder.shard(v[:, :, :100], 2), sharder)
            cache.append(k[:, :, 100:], v[:, :, 100:])
        """
        key, value = (without_filler(sharder, _cast(tensor), 2) for tensor in (key, value))
        if sharder is not None:
            self._agreed.clear()  # The ranks compare every sharder, and the first calls after it.
        is_step = sharder is None and padding_mask is None and _is_plain(key, value) and key.dim() == 4
        is_captured = is_step and self._max_length == math.inf and is_capturing(key.device)
        has_room = is_step and not is_captured and self._longest + key.shape[2] <= self._max_length
        checks = partial(self._check_append, key, value, sharder, padding_mask)
        self._begin("KVCache.append", key, checks, _kinds(key, value) if has_room else None)
        if sharder is None:
            valid = None if padding_mask is None else _valid(key, padding_mask)
            self._require_whole(key, value, valid)
            self._sharder = None
            self._prompt, self._longest = None, self._longest + key.shape[2]
            self._newest = self._store_for(key, value).append_whole(key, value, valid)
            return
        before = self._lengths_on_cpu(len(key))
        self._newest = plan = plan_of(sharder)
        self._sharder = sharder
        self._prompt, self._longest = None, _longest_with(plan, before)
        self._store_for(key, value).append_shards(key, value, plan, before)
        if not before.any():
            # A caller who attends by other means must not be left with every layer's prompt twice.
            if (holder := _prompt_holder.get()) and (other := holder()):
                other._prompt = None
            _prompt_holder.set(weakref.ref(self))
            self._prompt = key.clone(), value.clone(), sharder

    @uncompiled
    def attend(
        self,
        query: Tensor,
        *,
        scale: float | None = None,
        window_size: tuple[int, int] | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention for the tokens that were appended last.

        For up to 64 whole tokens, only outputs and LSEs travel. On a tested GPU, a longer turn after a long
        prompt may run that way too. Otherwise it is `attention` across the ranks.

        Args:
            query: Whole or sharded, as their keys were. For GQA it has a multiple of the keys' heads.
            scale, window_size, softcap, sinks: As for `attention`.

        Returns:
            The output, whole or sharded as `query` is. Padding gets zeros.

        Raises:
            ValueError: The query does not fit the last `append` or requires grad, or the ranks disagree.
            TypeError: An argument has the wrong type.

        Example:
            cache.append(k, v)
            torch.testing.assert_close(cache.attend(q), ringattn.attention(q, k, v, is_causal=True))
        """
        query = without_filler(self._sharder, _cast(query), 2)
        options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks}
        tensors, step = (query, self._newest, *([] if sinks is None else [sinks])), None
        if _is_plain(*tensors):
            step = *_kinds(*tensors), repr((window_size, scale, softcap))
        self._begin("KVCache.attend", query, partial(self._check_attend, query, window_size, **options), step)
        store, newest = self._store, self._newest
        assert store is not None
        assert newest is not None
        if prompt := self._prompt:
            self._prompt = None
            return attention(query, *prompt, is_causal=True, window_size=window_size, **options)
        if isinstance(newest, BatchPlan):
            out = store.attend_shards(
                query, newest, store.lengths_on_cpu(), window_size=window_size, **options
            )
            return with_filler(self._sharder, out, 2)
        if query.shape[2] > LONGEST_STEP and not is_capturing(query.device):
            group, tokens, lengths = self._group, query.shape[2], store.lengths_on_cpu()
            fits = tokens <= store.pages.longest_fused_step
            if not (fits and all_can_fuse(group, tokens, lengths.max(), query.device)):
                turn = WholeTurn.of(group, (newest >= 0).numpy(force=True), lengths.max(), query.device, None)
                return store.attend_whole(query, turn, lengths, window_size=window_size, **options)
        call, left = self._checked["KVCache.attend"][1], check.window(window_size)[0]
        return store.attend_step(query, newest, call, left, None, **options)

    def _store_for(self, key: Tensor, value: Tensor) -> Store:
        if self._store is None:
            max_length = None if self._max_length == math.inf else int(self._max_length)
            self._store = Store(self._group, key, value, self._page_size, self._eight_bit, max_length)
            self._forms = _form(key), _form(value)
        return self._store

    def _require_whole(self, key: Tensor, value: Tensor, valid: Tensor | None) -> None:
        """Raise on every rank if they hold different tokens. Decoding steps are spared the wait."""
        tokens = key.shape[2]
        is_decoding = tokens in self._compared_steps or (tokens == 1 and self._store is not None)
        if is_decoding or self._group.size == 1 or is_capturing(key.device):
            return
        stride = -(-tokens // 16)
        for name, tensor in (("key", key), ("value", value)):
            sample = tensor[:, :, ::stride].float()
            if valid is not None:
                sample = sample.where(valid[:, None, ::stride, None], 0)
            samples = self._group.all_gather(sample.flatten().view(torch.int32)).view(torch.float32)
            # The bound leaves room for kernels that round differently on each rank.
            if ((samples - samples[0]).norm(dim=1) > 0.1 * samples[0].norm()).any():
                raise ValueError(
                    f"{name} differs between the ranks. Pass shards with their sharder, or the same whole "
                    "tokens on every rank."
                )
        if tokens <= LONGEST_STEP:
            self._compared_steps.add(tokens)

    def _lengths_on_cpu(self, batch: int) -> np.ndarray:
        return self._store.lengths_on_cpu() if self._store else np.zeros(batch, dtype=np.int64)

    def _begin(
        self, name: str, tensor: Any, checks: Callable[[], Fields], step: tuple[Any, ...] | None
    ) -> None:
        """The first call of its kind raises on every rank. Later ones join the group's history.

        For a decoding step, `step` is all that the checks read. One that repeats is not checked again.
        """
        if step and name in self._agreed and step == (last := self._checked[name])[0]:
            self._record(last[1], tensor)
            return
        is_first, device = name not in self._agreed, tensor.device if isinstance(tensor, Tensor) else None
        fields = {"the call": name, "the cache": f"{self._max_length} in pages of {self._page_size}"}
        fields["the cache's dtype"] = "float8" if self._eight_bit else "None"
        with agreement(self._group, device, compare=is_first, fields=fields):
            fields.update({field: str(value) for field, value in checks().items()})
        self._agreed.add(name)
        self._checked[name] = step, signature(fields)
        if not is_first:
            self._record(signature(fields), tensor)

    def _record(self, call: str, tensor: Tensor) -> None:
        if self._group.size > 1:
            self._group.history.record(call, is_capturing(tensor.device))

    def _check_append(self, key: Any, value: Any, sharder: Any, padding_mask: Any) -> Fields:
        check.check_inputs(key, key, value, "bhsd")
        check.check_sharders(sharder, None)
        check.check_optional(Tensor, "a tensor", padding_mask=padding_mask)
        self._check_usable(key=key, value=value)
        if self._max_length == math.inf and is_capturing(key.device):
            raise ValueError("A CUDA graph cannot capture a cache that grows. Give the cache a max_length.")
        forms = _form(key), _form(value)
        if (
            key.shape[2] != value.shape[2]
            or _form(key[..., :1]) != _form(value[..., :1])
            or 0 in key.shape[:2]
        ):
            raise ValueError(f"key is {forms[0]} and value {forms[1]}; only their head sizes may differ.")
        if (held := self._forms) and forms != held:
            raise ValueError(
                f"key and value are {' and '.join(forms)}; the cache holds {' and '.join(held)}."
            )
        fields = {"the keys": forms[0], "the values": forms[1], "padding_mask": padding_mask is not None}
        if sharder is None:
            self._check_whole(key, padding_mask)
            return fields | {"the number of tokens": key.shape[2]}
        self._check_shards(key, plan_of(sharder), padding_mask)
        return fields | plan_of(sharder).fields

    def _check_whole(self, key: Tensor, padding_mask: Tensor | None) -> None:
        if not key.shape[2]:
            raise ValueError("key has no tokens; expected at least one.")
        if padding_mask is not None and padding_mask.shape != (len(key), key.shape[2]):
            raise ValueError(f"padding_mask has shape {list(padding_mask.shape)}; expected [batch, tokens].")
        if self._longest + key.shape[2] > self._max_length and not is_capturing(key.device):
            longest = int((_valid(key, padding_mask).sum(1) + (self.lengths if self._store else 0)).max())
            self._check_length(longest)
            self._longest = int(self.lengths.max()) if self._store else 0

    def _check_shards(self, key: Tensor, plan: BatchPlan, padding_mask: Tensor | None) -> None:
        if padding_mask is not None:
            raise ValueError("With a sharder, give padding_mask to the sharder.")
        if not plan.group.same_ranks(self._group):
            raise ValueError("The sharder and the cache are on different meshes.")
        if key.shape[2] != plan.local_len or plan.batch not in (None, len(key)):
            raise ValueError(
                f"key has shape {list(key.shape)}; expected the sharder's samples, and its "
                f"{plan.local_len} tokens on this rank."
            )
        if plan.has_holes or any(len(edges) > 2 for edges in plan.boundaries):
            raise ValueError("A cache takes one document a sample, with padding only at its ends.")
        self._check_length(_longest_with(plan, self._lengths_on_cpu(len(key))))

    def _check_length(self, length: int) -> None:
        if length > self._max_length:
            raise ValueError(f"A sample would have {length} tokens, and max_length is {self._max_length}.")

    def _check_attend(self, query: Any, window_size: Any, scale: Any, softcap: Any, sinks: Any) -> Fields:
        check.check_inputs(query, query, query, "bhsd")
        check.check_optional(Tensor, "a tensor", sinks=sinks)
        self._check_usable(query=query, sinks=sinks)
        if self._store is None or self._forms is None or (newest := self._newest) is None:
            raise ValueError("The cache is empty. Append the queries' own keys and values before attending.")
        key_heads = len(self._store.pages.stored[0].numbers)
        if _form(query[:, :key_heads]) != self._forms[0] or query.shape[1] % key_heads:
            raise ValueError(f"query is {_form(query)}, which does not fit keys that are {self._forms[0]}.")
        tokens = newest.local_len if isinstance(newest, BatchPlan) else newest.shape[1]
        if query.shape[2] != tokens:
            raise ValueError(f"query has {query.shape[2]} tokens; expected the last append's {tokens}.")
        if sinks is not None and sinks.shape != query.shape[1:2]:
            raise ValueError(f"sinks has shape {list(sinks.shape)}; expected [{query.shape[1]}].")
        if sinks is not None and sinks.device != query.device:
            raise ValueError(f"sinks is on {sinks.device}; expected the query's device, {query.device}.")
        return {
            "the queries": _form(query),
            "window_size": check.window(window_size),
            "scale": None if scale is None else check.number(scale, "scale"),
            "softcap": check.softcap(softcap),
            "sinks": sinks is not None,
        }

    def _check_usable(self, **tensors: Tensor | None) -> None:
        check.check_local(**tensors)
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires grad, but a cache has no backward. Use torch.no_grad().")
            if tensor is not None and (reason := self._group.unreachable_reason(name, tensor.device)):
                raise ValueError(reason)


def _longest_with(plan: BatchPlan, before: np.ndarray) -> int:
    return int((before + valid_tokens(plan, len(before)).sum(1)).max())


def _cast(given: Any) -> Any:
    """For autocast, as `attention` does. What is no tensor is left for the checks."""
    return autocast(given) if isinstance(given, Tensor) else given


def _is_plain(*tensors: Any) -> bool:
    """Tensors that need no gradient."""
    trains = torch.is_grad_enabled()
    return all(type(t) in (Tensor, torch.nn.Parameter) and not (trains and t.requires_grad) for t in tensors)


def _kinds(*tensors: Any) -> tuple[Any, ...]:
    return tuple([(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors])


def _positive(size: Any, name: str) -> int:
    if (size := integer(size, name)) < 1:
        raise ValueError(f"{name} is {size}; expected at least 1.")
    return size


def _valid(key: Tensor, padding_mask: Tensor | None) -> Tensor:
    return (
        key.new_ones(len(key), key.shape[2]) if padding_mask is None else padding_mask.to(key.device)
    ).bool()


def _form(tensor: Tensor) -> str:
    batch, heads, _, size = tensor.shape
    return f"[{batch}, {heads}, tokens, {size}] of {tensor.dtype} on {tensor.device.type}"
