"""Choosing the method, the micro-batch, the stage, the offload and the `activations` switches.

Each choice is the fastest that fits, and anything that the user's config sets is left as it is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import chain
from typing import Any

from mylib.config import Config
from mylib.config.memory import ModelShape, Strategy
from mylib.errors import ConfigError
from mylib.finetuning import models
from mylib.finetuning.recipe import Method, Recipe
from mylib.planner.options import Cluster
from mylib.planner.result import Option
from mylib.planner.sequences import in_words, more_switches
from mylib.planner.subjects import Describer, Workload

# Beyond this many tokens, a pass is no faster for each of them and only takes more memory.
_ENOUGH_TOKENS = {"cpu": 1024, "gpu": 8192}
# Below this many, reading the weights takes longer than recomputing would.
_FEWEST_TOKENS = {"cpu": 256, "gpu": 1024}
# Tracing takes seconds, so it is skipped if a typical model's activations fit this many times over.
_MARGIN = 4
_LONGEST_UNTRACED = 4096
_SCALE_BITS = 0.13  # For each 4-bit weight, with double quantization.
_NAMES = {"full": "full fine-tuning", "lora": "LoRA", "qlora": "QLoRA"}


@dataclass(frozen=True)
class Demand:
    """In tokens."""

    longest: int
    """Of one example, which a pass must hold whole."""
    per_rank: int
    """What one rank usually gets in a step."""


@dataclass(frozen=True)
class Fit:
    method: Method
    tokens: int
    """The most in one rank's forward pass."""
    config: Config
    option: Option
    is_traced: bool
    shape: ModelShape
    reasons: tuple[str, ...] = ()
    """Sentences that say what was chosen and why."""

    @property
    def is_offloaded(self) -> bool:
        return _is_offloaded(self.option.strategy)


def choose(recipe: Recipe, config: Config, demand: Demand, cluster: Cluster, is_4_bit: bool) -> Fit:
    """Offload is slow, so every method is tried without it first, and then only the adapters."""
    methods = _methods(recipe, is_4_bit)
    searches = [_Search(recipe, each, config, demand, cluster) for each in methods]
    ladder = [(each, False) for each in searches]
    ladder += [(each, True) for each in searches if each.method != "full" or len(searches) == 1]
    for search, may_offload in ladder:
        if fit := search.fastest(may_offload):
            passed_over = [] if may_offload else methods[: methods.index(fit.method)]
            return replace(fit, reasons=tuple(search.explain(fit, passed_over)))
    lighter = {"full": 'method="lora", ', "lora": 'method="qlora", '}.get(methods[-1], "")
    raise ConfigError(
        f"{recipe.model} doesn't fit for {_NAMES[methods[-1]]} on {cluster.ranks} rank(s) of "
        f"{cluster.machine.device / 1e9:.1f} GB, with examples of up to {demand.longest:,} "
        f"tokens. Use {lighter}more ranks, a smaller model or a lower max_length, or let finetune "
        "choose the stage and offload."
    )


def _methods(recipe: Recipe, is_4_bit: bool) -> list[Method]:
    if is_4_bit and "qlora" not in recipe.methods:
        raise ConfigError(
            f'{recipe.model} is quantized, so it can only take method="qlora". For '
            f"{_NAMES[recipe.method]}, use the model's unquantized weights."
        )
    if is_4_bit or recipe.method == "qlora":
        return ["qlora"]
    return [each for each in recipe.methods if each != "qlora" or find_spec("bitsandbytes")]


def _is_offloaded(strategy: Strategy) -> bool:
    return (strategy.optimizer_place, strategy.parameter_place) != ("device", "device")


class _Search:
    """For one method. It builds the model's skeleton when first asked, and keeps each trace."""

    def __init__(
        self, recipe: Recipe, method: Method, config: Config, demand: Demand, cluster: Cluster
    ) -> None:
        self.method = method
        self._recipe, self._given, self._demand = recipe, config, demand
        self._cluster, self._machine = cluster, cluster.machine
        self._shapes: dict[tuple[str, int | None], ModelShape] = {}
        kind = "gpu" if cluster.machine.gpu else "cpu"
        self._most = max(demand.longest, min(2 * demand.per_rank, _ENOUGH_TOKENS[kind]))
        self._least = max(demand.longest, min(self._most, _FEWEST_TOKENS[kind]))

    def fastest(self, may_offload: bool) -> Fit | None:
        """Smaller passes come before recomputation, which costs a third more arithmetic."""
        config, state = self._config, self._shape(self._config, None)
        if not self._fit(config, self._most, replace(state, activations=1), may_offload):
            return None
        if not may_offload and (roomy := self._untraced(state)):
            return roomy
        for keys in ((), *more_switches(config, self._may_turn_on)):
            switched = config.updated(dict.fromkeys(keys, True))
            if self._traced(switched, self._least, may_offload):
                fits = (self._traced(switched, size, may_offload) for size in self._sizes())
                return next(filter(None, fits))
        return None

    def explain(self, fit: Fit, passed_over: list[Method]) -> Iterator[str]:
        shape, bits, ranks = fit.shape, 8 * fit.option.strategy.width, self._cluster.ranks
        why = "as it fits" if "full" in self._recipe.methods[:-1] else "as you asked"
        if passed_over:
            why = f"as {in_words(tuple(_NAMES[each] for each in passed_over))} wouldn't fit"
        yield (
            f"Method: {_NAMES[fit.method]}, {why}. It trains {shape.trainable:,} of "
            f"{shape.parameters:,} parameters, in {bits} bits."
        )
        must_offload = fit.is_offloaded and not _is_offloaded(
            self._cluster.strategy_of(self._given)
        )
        why = "the fastest that fits" + ", as it doesn't without offload" * must_offload
        if self._given.value("zero_optimization.stage") is not None:
            why = "as the config says"
        needed = max(fit.option.memory.total("device") / 1e9, 0.1)
        room = self._machine.device / 1e9
        yield (
            f"Placement: ZeRO {fit.option.label} on {ranks} rank{'s' * (ranks > 1)}, "
            f"{why}. A rank needs {'about' if fit.is_traced else 'less than'} {needed:.1f} of its "
            f"{room:.1f} GB."
        )
        why = "more wouldn't fit" if fit.tokens < self._most else "more would be no faster"
        yield f"Micro-batch: up to {fit.tokens:,} tokens, as {why}."
        on, was_on = fit.config.activations, self._config.activations
        if added := tuple(n for n in ("recompute", "tiled_mlp", "offload") if on[n] > was_on[n]):
            yield f"Activations: {in_words(added)}, as the smallest pass wouldn't fit without."
        elif not on.recompute:
            yield "Activations: all are kept, as there is room."

    @cached_property
    def _describe(self) -> Describer:
        model = models.skeleton(self._recipe, self.method, self._given)
        return Describer(model, gpu=self._machine.gpu)

    @cached_property
    def _config(self) -> Config:
        """The chunked loss is always on, as it computes logits only where there is a label."""
        is_on = self._may_turn_on("chunked_loss")
        return self._given.updated({"activations.chunked_loss": True} if is_on else {})

    def _may_turn_on(self, switch: str) -> bool:
        return self._given.value(f"activations.{switch}") is None and self._describe.can_use(switch)

    def _sizes(self) -> Iterator[int]:
        size = self._most
        while size > self._least:
            yield size
            size //= 2
        yield self._least

    def _untraced(self, state: ModelShape) -> Fit | None:
        if self._most > _LONGEST_UNTRACED:
            return None
        describe = Describer(max(state.parameters, 1000), gpu=self._machine.gpu)
        typical = describe(self._config, Workload(None, 1, self._most, False)).shape.activations
        assert typical is not None
        shape = replace(state, activations=_MARGIN * typical)
        fit = self._fit(self._config, self._most, shape, False)
        # With its true activations, a model might fit in a faster stage than with these.
        ideal = self._fit(self._config, self._most, replace(state, activations=1), False)
        is_ideal = fit and ideal and fit.option.strategy == ideal.option.strategy
        return replace(fit, is_traced=False) if fit and is_ideal else None

    def _traced(self, config: Config, tokens: int, may_offload: bool) -> Fit | None:
        return self._fit(config, tokens, self._shape(config, tokens), may_offload)

    def _shape(self, config: Config, tokens: int | None) -> ModelShape:
        key = repr(config.activations), tokens
        if key not in self._shapes:
            rows = -(-tokens // self._demand.longest) if tokens else 1
            workload = Workload(None, rows, tokens and tokens // rows, False)
            shape = self._describe(config, workload).shape
            if self.method == "qlora":
                packed = max(shape.parameters - shape.trainable - shape.root, 0)
                shape = replace(shape, packed=packed, scales=int(packed * _SCALE_BITS / 8))
            self._shapes[key] = shape
        return self._shapes[key]

    def _fit(self, config: Config, tokens: int, shape: ModelShape, may_offload: bool) -> Fit | None:
        passes = -(-self._demand.per_rank // tokens)
        config = config.updated({"gradient_accumulation_steps": passes})
        cluster = self._cluster
        base = cluster.strategy_of(config)
        options = chain(self._as_offloaded(shape, base), cluster.options(shape, base))
        allowed = (each for each in options if self._is_allowed(each.strategy, base, may_offload))
        if (best := cluster.fastest(allowed)) is None:
            return None
        config = Config.load(cluster.config_for(config, best.strategy))
        return Fit(self.method, tokens, config, best, True, shape)

    def _as_offloaded(self, shape: ModelShape, base: Strategy) -> Iterator[Option]:
        """The config's own offload, which may be one that the planner would never choose."""
        stages = (1, 2, 3) if base.parameter_place == "device" else (3,)
        is_given = self._given.value("zero_optimization.stage") is not None
        if _is_offloaded(base):
            for stage in (base.stage,) if is_given else stages:
                yield self._cluster.option(shape, replace(base, stage=stage))

    def _reduces_cheaply(self, strategy: Strategy) -> bool:
        """In shared memory, reducing after each pass beats summing all the gradients locally."""
        shares_memory = not strategy.gpu and strategy.machine_ranks == self._cluster.ranks > 1
        return shares_memory and strategy.accumulation > 1 and self.method == "full"

    def _is_allowed(self, strategy: Strategy, base: Strategy, may_offload: bool) -> bool:
        def is_given(key: str) -> bool:
            return self._given.value(f"zero_optimization.{key}") is not None

        fixed: dict[str, Any] = {
            field: getattr(base, field)
            for field, key in (
                ("stage", "stage"),
                ("optimizer_place", "offload_optimizer.device"),
                ("parameter_place", "offload_param.device"),
            )
            if is_given(key)
        }
        if replace(strategy, **fixed) != strategy or (base.quantizes_frozen and strategy.stage < 3):
            return False
        if strategy.stage < 2 and not is_given("stage") and self._reduces_cheaply(strategy):
            return False
        return may_offload or _is_offloaded(base) or not _is_offloaded(strategy)
