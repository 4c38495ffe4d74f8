"""Random layerwise token dropping: in training, each chosen layer sees only some of the tokens.

The others pass it unchanged (Yao et al., 2022). How many are kept depends only on the engine's
count of steps, so a checkpoint needs nothing more, and the engine knows nothing of this file.
"""

import math
import weakref
from collections.abc import Mapping
from contextlib import suppress
from inspect import signature
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn

from mylib.activations.wrapping import ForwardWrapper
from mylib.engine.engine import Engine
from mylib.errors import ConfigError, MylibError
from mylib.layers import token_sampling
from mylib.nested import map_tensors

_BLOCK = "data_efficiency.data_routing.random_ltd"
# The arguments of transformers' layers that have the shape [batch or 1, length, ...].
_PER_TOKEN = ("position_ids", "position_embeddings")


def convert_to_random_ltd(model: Engine, convert_type: type[nn.Module]) -> Engine:
    """Make the layers of this class that the config lists drop tokens. `model` is the engine.

    The model keeps its modules and the names of its weights, and `engine.destroy` undoes this.
    """
    if not isinstance(model, Engine):
        raise MylibError(
            f"convert_to_random_ltd needs the engine, and got {type(model).__name__}. Call it "
            "after initialize."
        )
    if (block := model.config.data_efficiency.active_random_ltd()) is None:
        raise ConfigError(
            f"convert_to_random_ltd needs the config's {_BLOCK}, with `enabled` true in that "
            "block and in the two around it."
        )
    layers = [each for each in model.module.modules() if isinstance(each, convert_type)]
    if (last := max(block.random_ltd_layer_id)) >= len(layers):
        raise ConfigError(
            f"{_BLOCK}.random_ltd_layer_id has {last}, but the model has {len(layers)} layers of "
            f"the class {convert_type.__name__}, which are counted from 0."
        )
    config = block.model_dump() | {
        "global_batch_size": model.config.train_batch_size,
        "total_layer_num": block.total_layer_num or len(layers),
        "random_ltd_layer_num": len(block.random_ltd_layer_id),
    }
    scheduler = vars(model)["random_ltd_scheduler"] = RandomLTDScheduler(config, model)
    for index in block.random_ltd_layer_id:
        model.switches.adopt(_TokenDropper(layers[index], config, scheduler))
    return model


def save_without_random_ltd(model: nn.Module) -> dict[str, Any]:
    """The state dict of a model, or of an engine's model, under the plain model's names."""
    return remove_random_ltd_state_dict(getattr(model, "module", model).state_dict())


def remove_random_ltd_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace("random_ltd_layer.", ""): value for name, value in state_dict.items()}


class RandomLTDScheduler:
    """How many tokens are kept. It follows an engine's steps, or with none, `update_seq`."""

    def __init__(self, config: Mapping[str, Any], engine: Engine | None = None) -> None:
        self._config, self._schedule = config, config["random_ltd_schedule"]
        self._engine = engine and weakref.proxy(engine)  # The model mustn't keep it alive.
        self._step = 0
        self._counted = 0, 0  # A number of steps, and the tokens that one layer kept in them.

    @property
    def step(self) -> int:
        with suppress(ReferenceError):
            self._step = self._engine.global_steps if self._engine else self._step
        return self._step

    def update_seq(self, global_steps: int) -> None:
        self._step = global_steps

    def get_current_seq(self) -> int:
        return self.get_value(self.step)

    def get_value(self, global_steps: int) -> int:
        """It grows in a line from `min_value` to `max_value`, in multiples of `seq_per_step`."""
        least, most = self._schedule["min_value"], self._schedule["max_value"]
        pace = self._schedule["schedule_config"]
        kept = math.floor(global_steps / pace["require_steps"] * (most - least) + least)
        return int(min(kept - kept % pace["seq_per_step"], most))

    def get_random_ltd_layer_num(self) -> int:
        return int(self._config["random_ltd_layer_num"])

    def get_total_layer_tokens(self, train_iters: int) -> int:
        """The tokens that all layers see in so many steps, if every sample has `max_value`."""
        # Scripts ask after every step, so the count goes on from the last answer.
        start, kept = self._counted if self._counted[0] <= train_iters else (0, 0)
        kept += sum(map(self.get_value, range(start, train_iters)))
        self._counted = train_iters, kept
        dropping = self.get_random_ltd_layer_num()
        others = self._config["total_layer_num"] - dropping
        per_sample = dropping * kept + others * self._schedule["max_value"] * train_iters
        return int(self._config["global_batch_size"] * per_sample)

    def state_dict(self) -> dict[str, int]:
        return {
            "current_steps": self.step,
            "current_value": self.get_current_seq(),
            "consumed_layer_tokens": self.get_total_layer_tokens(self.step),
            "min_value": self._schedule["min_value"],
            "max_value": self._schedule["max_value"],
        }

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.update_seq(state_dict["current_steps"])

    state = property(state_dict)


class RandomLayerTokenDrop(nn.Module):
    """For wrapping a layer yourself. It drops no tokens until `init_config` is called."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.random_ltd_layer = layer

    def init_config(
        self, config: Mapping[str, Any], scheduler: RandomLTDScheduler, random_ltd_layer_id: int = 0
    ) -> None:
        _TokenDropper(self.random_ltd_layer, config, scheduler)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.random_ltd_layer(*args, **kwargs)


class _TokenDropper(ForwardWrapper):
    """It samples from torch's generator, which recomputing replays and checkpoints hold."""

    def __init__(
        self, layer: nn.Module, config: Mapping[str, Any], scheduler: RandomLTDScheduler
    ) -> None:
        if isinstance(earlier := vars(layer).get("forward"), _TokenDropper):
            earlier.remove()
        mask_name, arguments = config.get("model_mask_name"), signature(layer.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in arguments.values())
        if mask_name and mask_name not in arguments and not takes_any:
            raise ConfigError(
                f"{_BLOCK}.model_mask_name is {mask_name!r}, but {type(layer).__name__} takes "
                f"only {', '.join(arguments)}. Name its mask, or give null if it has none."
            )
        super().__init__(layer)
        self._scheduler, self._mask_name = scheduler, mask_name or "attention_mask"
        self._batch_first = config["hidden_state_order"] == "batch_seq_dim"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.module.training:
            return self.forward(*args, **kwargs)
        names, batch_first = self.argument_names, self._batch_first
        hidden = args[0] if args else kwargs[names[0]]
        token_sampling.check_activations(hidden, batch_first)
        batch, length = hidden.shape[:2] if batch_first else hidden.shape[1::-1]
        if (kept := self._scheduler.get_current_seq()) >= length:
            return self.forward(*args, **kwargs)
        indices = token_sampling.sample_tokens(kept, length, batch, device=hidden.device)

        def shorten(name: str, value: Any) -> Any:
            if name == names[0]:
                return token_sampling.token_gather(value, indices, batch_first)
            if name == self._mask_name and value is not None:
                return token_sampling.gather_mask(value, indices, length)
            if name in _PER_TOKEN:
                return map_tensors(value, lambda x: token_sampling.gather_along(x, indices, 1))
            return value

        output = self.forward(
            *map(shorten, chain(names, repeat("")), args),
            **{name: shorten(name, value) for name, value in kwargs.items()},
        )
        first, *others = output if isinstance(output, tuple) else (output,)
        whole: Tensor = token_sampling.ScatterTokens.apply(hidden, first, indices, batch_first)
        return (whole, *others) if isinstance(output, tuple) else whole
