"""What runs around a diffusers model and its layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ringattn._torch.private import never_compiled
from ringattn._torch.recomputation import Scope
from ringattn.comm import Group, Mesh
from ringattn.integrations.diffusers.attention import BlockAttention
from ringattn.integrations.diffusers.hooks import Caches, wrap_inside_hooks
from ringattn.integrations.diffusers.plans import Plan, Rule, modules_of, parameter_names
from ringattn.integrations.diffusers.shards import Shards, sharders
from ringattn.integrations.same_inputs import require_same_inputs
from ringattn.sharders import Sharder


class ForwardWrappers:
    """One model's wrappers. Its layers take no extra keywords, so a scope gives them the forward's shards."""

    def __init__(
        self, plan: Plan, mesh: Mesh, options: dict[str, Any], build: Callable[..., Sharder]
    ) -> None:
        self.plan, self.group, self.enabled = plan, Group.of(mesh), True
        self._shards: Scope[Shards] = Scope()
        self._sharders = sharders(mesh, build)
        self._attention = BlockAttention(plan, self.group, options)
        self._caches = Caches(self.group, self._shards.get)

    def __deepcopy__(self, memo: object) -> "ForwardWrappers":
        return self

    def install(self, model: nn.Module) -> None:
        modules = modules_of(model)
        for name, kind in self.plan.attention.items():
            if kind != "local" or self.plan.is_guessed:
                wrap_inside_hooks(modules[name], self.attention, name, modules[name])
        wrap_inside_hooks(model, self.model, model)

    def model(self, model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._shards.set(self._begin(model, args, kwargs) if self.enabled else None):
            args, kwargs = self.before(model, args, kwargs)
            return self.after(model, args, forward(*args, **kwargs))

    @never_compiled
    def before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if (shards := self._shards.get()) and (rule := shards.rules.get(id(module))) and rule.inputs:
            return shards.shard_arguments(rule, args, kwargs)
        return args, kwargs

    @never_compiled
    def after(self, module: nn.Module, args: tuple, results: Any) -> Any:
        shards = self._shards.get()
        if shards and (rule := shards.rules.get(id(module))) and (rule.outputs or rule.gathered):
            return shards.shard_or_gather_results(rule, results)
        return results

    @never_compiled
    def attention(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (shards := self._shards.get()) is None or shards.sharder() is None:
            return forward(*args, **kwargs)
        return self._attention.run(shards, name, module, forward, args, kwargs)

    @never_compiled
    def _begin(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Shards:
        """Check a call, on all ranks together."""
        inputs = dict(zip(parameter_names(model), args, strict=False)) | kwargs
        device = next((value.device for value in inputs.values() if isinstance(value, Tensor)), None)
        error, facts = None, {}
        try:
            self._check(inputs)
            facts["the model's caches"] = self._caches.adopt(model)
        except (TypeError, ValueError) as caught:
            error = caught
        require_same_inputs(self.group, inputs, error, facts, device)
        return Shards(self._sharders, self.plan.amendment, self._hook_modules(model), device)

    def _check(self, inputs: dict[str, Any]) -> None:
        if "hidden_states" in inputs and not isinstance(inputs["hidden_states"], Tensor):
            raise TypeError("The model needs hidden_states, whole, as a tensor.")
        for name in self.plan.amendment.refused:
            if inputs.get(name) is not None:
                raise ValueError(
                    f"{name} does not work on a sharded sequence. Drop it, or use cp.disabled()."
                )

    def _hook_modules(self, model: nn.Module) -> dict[int, Rule]:
        """On each call, since loading a LoRA, or wrapping a block, puts another module in its place."""
        rules = {}
        for name, rule in self.plan.rules.items():
            module = model.get_submodule(name)
            rules[id(module)] = rule
            if module is not model and "_ringattn_hooked" not in vars(module):
                vars(module)["_ringattn_hooked"] = True
                if rule.inputs:
                    module.register_forward_pre_hook(self.before, with_kwargs=True)
                if rule.outputs or rule.gathered:
                    module.register_forward_hook(self.after)
        return rules
