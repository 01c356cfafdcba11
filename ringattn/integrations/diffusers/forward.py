"""What runs around a diffusers model and its layers."""

from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any, NoReturn

from torch import Tensor, nn

from ringattn._torch.private import before_each_call, never_compiled
from ringattn._torch.recomputation import Scope
from ringattn.comm import Group, Mesh
from ringattn.integrations.diffusers.attention import BlockAttention
from ringattn.integrations.diffusers.comparison import leaves
from ringattn.integrations.diffusers.dropout import ShardedDropout
from ringattn.integrations.diffusers.hooks import Caches, wrap_inside_hooks
from ringattn.integrations.diffusers.memory import applying
from ringattn.integrations.diffusers.plans import ModelPlan, modules_of, parameter_names
from ringattn.integrations.diffusers.shards import Shards, sharders
from ringattn.integrations.diffusers.stock import classes_of
from ringattn.integrations.diffusers.trial import check_placements, dealt_in_turn
from ringattn.integrations.dropout import DROPOUT_LAYERS
from ringattn.integrations.replicas import replicas_of
from ringattn.integrations.same_inputs import same_inputs
from ringattn.memory.recipe import Memory
from ringattn.sharders import Sharder


class ForwardWrappers:
    """One model's wrappers. Its layers take no extra keywords, so a scope gives them the forward's shards.

    Offloading puts an old `forward` back, and an adapter puts another module in a layer's place. So each
    call wraps whatever has no wrapper. If that gives a module two, only the outer one acts.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        dp_group: Group,
        options: dict[str, Any],
        build: Callable[..., Sharder],
        memory: Memory | None,
    ) -> None:
        _check_own_parallelism(model)
        self.plan, self.group, self.enabled = ModelPlan(model), Group.of(mesh), True
        self._dp_group, self._memory = dp_group, memory
        self._shards: Scope[Shards] = Scope()
        self._sharders, self._other_sharders = sharders(mesh, build), sharders(mesh, dealt_in_turn)
        self._attention = BlockAttention(self.group, options)
        self._dropout = ShardedDropout(self.group)
        self._caches = Caches(self.group, self._shards.get)

    def __deepcopy__(self, memo: object) -> "ForwardWrappers":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A context-parallel diffusers model cannot be pickled, since its mesh belongs to this process. "
            "Use save_pretrained or its state dict."
        )

    def install(self, model: nn.Module) -> None:
        self.wrap(model)
        before_each_call(model, partial(self.wrap, model))

    @never_compiled
    def wrap(self, model: nn.Module) -> None:
        wrap_inside_hooks(model, self.model, model)

    def model(self, model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled or self._is_running(model):
            return forward(*args, **kwargs)
        shards = self._begin(model, args, kwargs)
        output = self._run(shards, model, forward, args, kwargs)
        if not shards.plan.is_trusted:
            self._try_out(shards, model, forward, args, kwargs)
        return output

    @never_compiled
    def _try_out(self, shards: Shards, model: nn.Module, *call: Any) -> None:
        """After the call itself, so that a checkpoint around it finds the same operators first."""
        if self.group.size > 1 and (sharder := shards.sharder()) and sharder.seq_len > self.group.size:
            placed = shards, shards.placed_by(self._other_sharders)
            runs = (partial(self._run, each, model, *call) for each in placed)
            shards.plan.is_trusted = check_placements(model, self.group, shards.device, *runs)

    def _run(
        self, shards: Shards, model: nn.Module, forward: Any, args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        with self._shards.set(shards), applying(self._memory, model):
            args, kwargs = self.before(model, args, kwargs)
            return self.after(model, args, forward(*args, **kwargs))

    @never_compiled
    def before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if (shards := self._shards.get()) and (rule := shards.rules.get(module)) and rule.inputs:
            return shards.shard_arguments(rule, args, kwargs)
        return args, kwargs

    @never_compiled
    def after(self, module: nn.Module, args: tuple, results: Any) -> Any:
        shards = self._shards.get()
        if shards and (rule := shards.rules.get(module)) and (rule.outputs or rule.gathered):
            return shards.shard_or_gather_results(rule, results)
        return results

    @never_compiled
    def layer(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Around an attention module or a dropout layer."""
        shards = self._shards.get()
        if shards is None or shards.sharder() is None or module in shards.running:
            return forward(*args, **kwargs)
        shards.running.add(module)
        try:
            if module in shards.attention:
                return self._attention.run(shards, shards.attention[module], module, forward, args, kwargs)
            if self._drops(module):
                return self._dropout.run(shards, module, forward, *args, *kwargs.values())
            return forward(*args, **kwargs)
        finally:
            shards.running.remove(module)

    @never_compiled
    def _is_running(self, model: nn.Module) -> bool:
        return (shards := self._shards.get()) is not None and model in shards.running

    @never_compiled
    def _begin(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Shards:
        """Check a call, on all ranks together."""
        given = dict(zip(parameter_names(model), args, strict=False)) | kwargs
        inputs = {name: leaf for pair in given.items() for name, leaf in leaves(*pair)}
        tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
        numbers = sorted((name, value) for name, value in inputs.items() if isinstance(value, Number))
        modules = modules_of(model)
        dropouts = {name: module for name, module in modules.items() if self._drops(module)}
        with same_inputs(self.group, inputs, tensors[0].device if tensors else None) as fields:
            self._check(model, given)
            if classes_of(modules) != self.plan.classes:
                self.plan = ModelPlan(model, self.plan)
            fields["the model's other arguments"] = str(numbers)
            fields["the model's caches"] = self._caches.adopt(model)
            fields["whether the model has been tried out"] = str(self.plan.is_trusted)
            fields["the number of active dropout layers"] = str(len(dropouts))
        replicas = replicas_of(model, self.group, self._dp_group)
        replicas.before_batch(with_dp_ranks=False)
        replicas.before_forward()

        shards = Shards(self._sharders, self.plan, tensors)
        shards.running.add(model)
        shards.rules = {model.get_submodule(name): rule for name, rule in self.plan.rules.items()}
        shards.attention = {
            modules[name]: name
            for name, kind in self.plan.attention.items()
            if kind != "local" or self.plan.is_guessed
        }
        for module in (*shards.attention, *dropouts.values()):
            wrap_inside_hooks(module, self.layer, module)
        for module, rule in shards.rules.items():
            if module is not model and "_ringattn_hooked" not in vars(module):
                vars(module)["_ringattn_hooked"] = True
                if rule.inputs:
                    module.register_forward_pre_hook(self.before, with_kwargs=True)
                if rule.outputs or rule.gathered:
                    module.register_forward_hook(self.after)
        return shards

    def _drops(self, module: nn.Module) -> bool:
        return isinstance(module, DROPOUT_LAYERS) and module.training and module.p > 0 and self.group.size > 1

    def _check(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        _check_own_parallelism(model)
        if "hidden_states" in inputs and not isinstance(inputs["hidden_states"], Tensor):
            raise TypeError("The model needs hidden_states, whole, as a tensor.")
        for name in self.plan.override.refused:
            if inputs.get(name) is not None:
                raise ValueError(
                    f"{name} does not work on a sharded sequence. Drop it, or use cp.disabled()."
                )


def _check_own_parallelism(model: nn.Module) -> None:
    if getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None) is not None:
        raise ValueError("The model also uses diffusers' own context parallelism. Use one of the two.")
