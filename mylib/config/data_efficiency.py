"""The `data_efficiency` block, of which mylib has random layerwise token dropping."""

from collections.abc import Iterator
from typing import Any, Literal

from mylib.config.fields import Block, harmless, key
from mylib.config.problems import Problem

_RANDOM_LTD = "data_efficiency.data_routing.random_ltd"
_FROM_THE_ENGINE = "The engine's batch size is used."


class Pace(Block):
    require_steps: int | None = key(None, "The steps from `min_value` to `max_value`.", gt=0)
    seq_per_step: int = key(1, "The number of tokens kept is a multiple of this.", gt=0)
    saving_layer_tokens: int | None = harmless(None, "DeepSpeed doesn't read it either.")


class TokenSchedule(Block):
    min_value: int | None = key(None, "The tokens kept at the first step.", gt=0)
    max_value: int | None = key(None, "The tokens kept in the end: the full length.", gt=0)
    schedule_type: Literal["fixed_linear"] = key("fixed_linear", "How the number grows.")
    schedule_config: Pace = key(Pace(), "How fast it grows.")


class RandomLtd(Block):
    enabled: bool = key(False, "Let `convert_to_random_ltd` make layers drop tokens in training.")
    random_ltd_layer_id: list[int] = key([], "The layers that drop tokens, counted from 0.")
    random_ltd_layer_num: int | None = key(None, "How many those are, as a check.", gt=0)
    total_layer_num: int | None = key(
        None, "The number of layers, for counting tokens. By default, those of the class.", gt=0
    )
    model_mask_name: str | None = key(
        None, "The layer's argument for its attention mask. By default, `attention_mask`."
    )
    model_type: Literal["encoder", "decoder"] | None = key(
        None, "Either gives each layer the mask between the tokens that it keeps."
    )
    hidden_state_order: Literal["batch_seq_dim", "seq_batch_dim"] = key(
        "batch_seq_dim", "The dimensions of a layer's first argument."
    )
    random_ltd_schedule: TokenSchedule = key(TokenSchedule(), "How many tokens are kept.")
    micro_batch_size: int | None = harmless(None, _FROM_THE_ENGINE)
    global_batch_size: int | None = harmless(None, _FROM_THE_ENGINE)
    layer_token_lr_schedule: dict[str, Any] | None = harmless(
        None,
        "A learning rate that follows the tokens. If it is enabled, `initialize` refuses it, as "
        "DeepSpeed does.",
        keys="enabled total_layer_tokens warmup_type warmup_layer_tokens",
    )

    def problems(self) -> Iterator[tuple[str, str]]:
        """Each key that is missing or doesn't fit the others, with what is wrong."""
        layers, schedule = self.random_ltd_layer_id, self.random_ltd_schedule
        least, most, pace = schedule.min_value, schedule.max_value, schedule.schedule_config
        if not layers or min(layers) < 0 or len(set(layers)) < len(layers):
            yield "random_ltd_layer_id", f"is {layers}; list different layers, such as [1, 2]"
        elif self.random_ltd_layer_num not in (None, len(layers)):
            yield "random_ltd_layer_num", f"should be {len(layers)}, as random_ltd_layer_id lists"
        required = {
            "min_value": least,
            "max_value": most,
            "schedule_config.require_steps": pace.require_steps,
        }
        for name in [name for name, value in required.items() if value is None]:
            yield f"random_ltd_schedule.{name}", "is missing; token dropping needs it"
        if least and most and not pace.seq_per_step <= least <= most:
            limits = f"seq_per_step, {pace.seq_per_step}, and max_value, {most}"
            yield "random_ltd_schedule.min_value", f"is {least}; it should be between {limits}"
        if (self.layer_token_lr_schedule or {}).get("enabled"):
            yield "layer_token_lr_schedule", "is enabled, but mylib lacks it; use `scheduler`"


class DataRouting(Block):
    enabled: bool = key(False, "Whether `random_ltd` applies.")
    random_ltd: RandomLtd = key(RandomLtd(), "Random layerwise token dropping.")


class DataEfficiency(Block):
    enabled: bool = key(False, "Whether the blocks inside this one apply.")
    data_routing: DataRouting = key(DataRouting(), "Which tokens each layer sees.")
    seed: int | None = harmless(None, "Seeds curricula. Tokens are drawn from torch's generator.")
    data_sampling: dict[str, Any] | None = harmless(
        None,
        "Curricula and dynamic batches. If it and `data_efficiency` are enabled, `initialize` "
        "refuses it. Order the data in your own loader.",
    )

    def active_random_ltd(self) -> RandomLtd | None:
        block = self.data_routing.random_ltd
        return block if self.enabled and self.data_routing.enabled and block.enabled else None

    def conflicts(self, sequence_parallel_size: int) -> Iterator[Problem]:
        if self.enabled and (self.data_sampling or {}).get("enabled"):
            message = "is enabled, but mylib lacks curricula; order the data in your own loader"
            yield Problem("data_efficiency.data_sampling", message)
        if (block := self.active_random_ltd()) is None:
            return
        yield from (Problem(f"{_RANDOM_LTD}.{name}", text) for name, text in block.problems())
        if sequence_parallel_size > 1:
            message = "needs whole sequences, which sequence_parallel_size splits; choose one"
            yield Problem(_RANDOM_LTD, message)
