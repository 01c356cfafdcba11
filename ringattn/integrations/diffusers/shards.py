"""How one forward's tokens are sharded. Their number is read from the first tensor that the plan splits."""

from collections.abc import Callable
from copy import copy
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ringattn.comm import Group, Mesh
from ringattn.integrations.diffusers.plans import ModelPlan, Rule, Split
from ringattn.sharders import Sharder, plan_of
from ringattn.sharders.sharder import multiple_in

# From the lengths of the sequence's parts, and the numbers of whole tokens before and after them.
Sharders = Callable[[tuple[int, ...], tuple[int, int]], Sharder]
NO_TEXT = (0, 0)


def _refusing_filler(sharder: Sharder) -> Sharder:
    if multiple_in(sharder) > 1:
        raise ValueError("multiple_of does not work with a diffusers model. Leave it out.")
    return sharder


def sharders(mesh: Mesh, build: Callable[..., Sharder]) -> Sharders:
    """Each part is sharded by itself, so that every shard is a small sequence with the same parts."""

    @lru_cache(32)  # Sampling repeats one size many times.
    def sharder(parts: tuple[int, ...], text: tuple[int, int]) -> Sharder:
        if not parts:
            return Sharder.from_ranges(mesh, [[] for _ in range(Group.of(mesh).size)], replicated=text)
        if len(parts) == 1:
            return _refusing_filler(build(mesh, parts[0] + sum(text), replicated=text))
        plans = [plan_of(sharder((part,), NO_TEXT)) for part in parts]
        offsets = list(accumulate(parts[:-1], initial=text[0]))
        ranges = [
            [(offset + a, offset + b) for offset, own in zip(offsets, by_part, strict=True) for a, b in own]
            for by_part in zip(*(plan.placement for plan in plans), strict=True)
        ]
        first = plans[0]
        return Sharder.from_ranges(
            mesh,
            ranges,
            replicated=text,
            link_speed=first.link_speed,
            check_every_call=first.check_every_call,
        )

    return sharder


class Shards:
    """The state of one forward."""

    def __init__(self, sharders: Sharders, plan: ModelPlan, inputs: list[Tensor]) -> None:
        self.plan, self._sharders, self._override = plan, sharders, plan.override
        self.device = inputs[0].device if inputs else torch.device("cpu")
        # The batch size and the text's length are among these.
        self.input_lengths = {size for x in inputs if x.dim() <= 3 for size in x.shape[:-1] or x.shape}
        self.rules: dict[nn.Module, Rule] = {}
        self.attention: dict[nn.Module, str] = {}  # Each attention module's name.
        self.running: set[nn.Module] = set()  # The modules whose wrappers have been entered.
        self._parts: tuple[int, ...] = ()
        self._is_sharded = False

    def placed_by(self, sharders: Sharders) -> "Shards":
        other = copy(self)
        other._sharders, other._parts, other._is_sharded = sharders, (), False
        return other

    @property
    def local_len(self) -> int:
        """This rank's image or video tokens."""
        return self._sharders(self._parts, NO_TEXT).local_len

    def sharder(self, text: tuple[int, int] = NO_TEXT) -> Sharder | None:
        """None until a tensor has been split, and if a rank would get no token: the model then runs whole."""
        return self._sharders(self._parts, text) if self._is_sharded else None

    def replicated(self, tokens: int) -> Sharder:
        """For a sequence that is whole on every rank."""
        return self._sharders((), (tokens, 0))

    def shard_arguments(
        self, rule: Rule, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict[str, Any]]:
        given = dict(zip(rule.parameters, args, strict=False)) | kwargs
        new = {name: self._shard(given.get(name), split, given) for name, split in rule.inputs.items()}
        for name in (self._override.leading_count, self._override.trailing_count):
            if name and self._is_sharded and given.get(name):
                new[name] = self._sharders((given[name],), NO_TEXT).local_len
        named = [new.get(name, value) for name, value in zip(rule.parameters, args, strict=False)]
        return (*named, *args[len(named) :]), {name: new.get(name, value) for name, value in kwargs.items()}

    def shard_or_gather_results(self, rule: Rule, results: Any) -> Any:
        values = [results] if isinstance(results, Tensor) else list(results)
        for index, split in rule.outputs.items():
            values[index] = self._shard(values[index], split, {})
        for index, dim in rule.gathered.items():
            values[index] = self.gather(values[index], dim)
        return values[0] if isinstance(results, Tensor) else tuple(values)

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        if (sharder := self.sharder()) is None:
            return tensor
        if tensor.shape[dim] < sharder.local_len and self._override.trailing_count:
            sharder = self._sharders(self._parts[-1:], NO_TEXT)  # The model has dropped the leading tokens.
        return sharder.unshard(tensor, dim, sum_grad=True)

    def _shard(self, value: Any, split: Split, arguments: dict[str, Any]) -> Any:
        if isinstance(value, list | tuple):
            items = [self._shard(item, split, arguments) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if not isinstance(value, Tensor) or split.only_with_dims not in (None, value.dim()):
            return value
        if value.dim() <= split.dim or value.shape[split.dim] == 1:  # One value for all tokens.
            return value
        if not self._parts:
            self._parts = self._cut(value.shape[split.dim], arguments)
            counts = (plan_of(self._sharders((part,), NO_TEXT)).counts for part in self._parts)
            self._is_sharded = all(map(min, counts))
        sharder = self.sharder()
        return value if sharder is None else sharder.shard(value, split.dim)

    def _cut(self, tokens: int, arguments: dict[str, Any]) -> tuple[int, ...]:
        leading = arguments.get(self._override.leading_count or "") or 0
        trailing = arguments.get(self._override.trailing_count or "") or 0
        return tuple(filter(None, (leading, tokens - leading - trailing, trailing)))
