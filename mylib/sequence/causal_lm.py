"""A transformers causal model's call: it takes the whole batch, and returns the whole's results."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mylib.activations.wrapping import ForwardWrapper, warn_once
from mylib.comm import Group
from mylib.errors import ConfigError, MylibError
from mylib.sequence import trial, ulysses
from mylib.sequence.interception import Misfit, intercepting, whole_length_noise
from mylib.sequence.lazy_logits import LazyLogits
from mylib.sequence.splitting import Split
from mylib.torch_versions import autocast_dtype, never_compiled

_IGNORED = -100
_BY_TOKEN = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "labels",
    "shift_labels",
)
# Collators add these for FlashAttention, and position_ids say the same.
_ABOUT_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# The trial overstates its count by this, so that a small term that isn't divided by it stands out.
_MAGNIFICATION = 1024

Inputs = dict[str, Any]


def refusal(model: nn.Module, reason: object) -> ConfigError:
    return ConfigError(
        f"sequence_parallel_size doesn't fit {type(model).__name__}: {reason}. Remove the key. The "
        "`activations` switches also make room for longer sequences."
    )


class SplitCall(ForwardWrapper):
    """`is_checked` leaves out the trial, which needs values."""

    def __init__(self, model: nn.Module, group: Group, *, is_checked: bool) -> None:
        super().__init__(model)
        self._largest_position: Tensor | None = None
        self._group, self._is_checked = group, is_checked
        self._positions_skip_padding = self._needs_count = False
        self._run = never_compiled(self._call, "mylib splits this call's tokens between ranks")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.argument_names, args, strict=False)) | kwargs
        inputs = {name: value for name, value in given.items() if value is not None}
        return self._run(inputs) if _is_to_be_split(inputs) else self.forward(*args, **kwargs)

    def largest_position(self) -> Tensor | None:
        """Of the whole batch, during a split call."""
        return self._largest_position

    def _call(self, inputs: Inputs) -> Any:
        inputs = {name: value for name, value in inputs.items() if name not in _ABOUT_PACKING}
        self._check_inputs(inputs)
        wants_tuple = not inputs.pop(
            "return_dict", getattr(self.module.config, "return_dict", True)
        )
        split = self._split_of(inputs)
        try:
            if not self._is_checked:
                self._check_model(_tokens_of(inputs).device)
            output = self._call_on_part(inputs, split)
        except Misfit as reason:
            raise refusal(self.module, reason) from reason.__cause__
        return output.to_tuple() if wants_tuple else output

    def _split_of(self, inputs: Inputs) -> Split:
        model: Any = self.module
        tokens, mask = _tokens_of(inputs), inputs.get("attention_mask")
        labels = [inputs.get("labels"), inputs.get("shift_labels")]
        if tokens.is_floating_point() and any(each is not None for each in labels):
            tokens = tokens[..., :0]  # Embeddings may have noise or dropout of each rank's own.
        if "flash" in model.config._attn_implementation and mask is not None and mask.all():
            mask = None  # FlashAttention then separates packed documents.
        return Split.of(self._group, tokens, mask, inputs.get("position_ids"), labels)

    def _call_on_part(self, inputs: Inputs, split: Split) -> Any:
        tokens, positions = _tokens_of(inputs), self._positions(inputs)
        part = {name: split.take(inputs[name]) for name in _BY_TOKEN[:2] if name in inputs}
        part["position_ids"] = split.take(positions)
        if "cache_position" in self.argument_names:  # Some models scale their queries by it.
            places = torch.arange(split.length, device=tokens.device)
            part["cache_position"] = split.take(places[None])[0]
        # With none, transformers would look for packed documents in the part.
        part["attention_mask"] = positions.new_ones(len(tokens), split.part_length)
        labels, count = _shifted_labels(inputs), inputs.get("num_items_in_batch")
        if labels is not None and count is None and self._needs_count:
            raise MylibError(
                "sequence_parallel_size can't split a class-weighted mean, as a part doesn't know "
                "the others' weights. Pass the sum of the labels' weights as num_items_in_batch."
            )
        if labels is not None:
            # Each part's loss is then its sum over the whole's count, even if it has no label.
            labelled = (labels != _ignore_index(inputs)).sum()
            part["labels"] = part["shift_labels"] = split.take(labels, _ignore_index(inputs))
            part["num_items_in_batch"] = labelled.clamp(min=1) if count is None else count
        self._largest_position = positions.max()
        attention = partial(ulysses.attention, split=split)
        try:
            with intercepting(self.module, attention), whole_length_noise(self.module, split):
                output = self.forward(**inputs | part | {"use_cache": False, "return_dict": True})
        finally:
            self._largest_position = None
        joined = {name: _join(name, value, inputs, split) for name, value in output.items()}
        if labels is not None and count is None and not inputs.get("fused_lm_head"):
            # As in torch, the mean of no labels is NaN.
            joined["loss"] = joined["loss"] + torch.where(labelled > 0, 0, torch.nan)
        return replace(output, **joined)

    def _positions(self, inputs: Inputs) -> Tensor:
        tokens, mask = _tokens_of(inputs), inputs.get("attention_mask")
        positions: Tensor | None = inputs.get("position_ids")
        if positions is None and mask is not None and self._positions_skip_padding:
            positions = mask.long().cumsum(1) * mask.long() - 1
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return positions

    def _check_inputs(self, inputs: Inputs) -> None:
        for name, value in inputs.items():
            is_known = name in (*_BY_TOKEN, "num_items_in_batch")
            if not is_known and isinstance(value, Tensor) and value.dim():
                raise MylibError(
                    f"sequence_parallel_size can't split `{name}`. Leave it out of the call, which "
                    f"may have {', '.join(_BY_TOKEN)}."
                )
        for name, reason in (
            ("output_router_logits", "its router's balancing loss needs all the tokens at once"),
            ("output_attentions", "no rank has the weights of every head"),
        ):
            if inputs.get(name, getattr(self.module.config, name, False)):
                raise refusal(self.module, f"{name} is on, and {reason}")

    def _check_model(self, device: torch.device) -> None:
        """Against the model's own forward. Every rank of the group reaches the same verdict."""
        with trial.trial(self.module, self._group.size, device) as batch:
            tokens = batch["input_ids"]
            trial.as_misfit(
                lambda: trial.check_only_attention_mixes(self.module, self.forward, tokens)
            )
            trial.as_misfit(lambda: self._compare(batch))
        self._is_checked = True

    def _compare(self, batch: Inputs) -> None:
        own = {"use_cache": False, "return_dict": True}
        text = {name: value for name, value in batch.items() if name != "labels"}
        split, is_real = self._split_of(batch), batch["attention_mask"].bool()
        dtype = autocast_dtype(is_real.device) or self.module.dtype

        def differs(found: Tensor, expected: Tensor) -> bool:
            verdict = trial.differs(
                found, expected, is_16_bit=dtype in (torch.half, torch.bfloat16)
            )
            return b"\1" in self._group.exchange("the trial of a split", bytes([verdict]))

        logits = self.forward(**text, **own).logits[is_real]
        # Most models number the padding too. Some, such as OPT, don't.
        for skips_padding in (False, True):
            self._positions_skip_padding = skips_padding
            if not differs(self._call_on_part(text, split).logits[is_real], logits):
                break
        else:
            raise Misfit("a trial gave other logits when its tokens were split")
        count = (batch["labels"][:, 1:] != _IGNORED).sum() * _MAGNIFICATION
        found = self._call_on_part(batch | {"num_items_in_batch": count}, split).loss
        with trial.WeightedMeans() as weighted_means:
            expected = self.forward(**batch, **own).loss
        self._needs_count = weighted_means.are_taken
        if self._needs_count:
            expected = self.forward(**batch, **own, num_items_in_batch=count).loss * _MAGNIFICATION
        if differs(found * _MAGNIFICATION, expected):
            raise Misfit(
                "a trial gave another loss when its tokens were split. All of the loss, with any "
                "z-loss, must be a sum over `shift_labels` that is divided by `num_items_in_batch`"
            )


def _is_to_be_split(inputs: Inputs) -> bool:
    """Any other call, such as one of `generate`, runs whole on each rank and needs no other."""
    if inputs.keys().isdisjoint(_BY_TOKEN[:2]):
        return False
    has_labels = "labels" in inputs or "shift_labels" in inputs
    kept = inputs.get("logits_to_keep", 0)
    has_cache = any(hasattr(each, "get_seq_length") for each in inputs.values())
    has_cache |= "past_key_values" in inputs or (inputs.get("use_cache") is True and not has_labels)
    if not has_cache and not isinstance(kept, Tensor) and not kept:
        return has_labels or torch.is_grad_enabled()
    if torch.is_grad_enabled():
        warn_once(
            "sequence_parallel_size doesn't split a call that has a cache or logits_to_keep, so "
            "each rank computes all of it."
        )
    return False


def _tokens_of(inputs: Mapping[str, Tensor]) -> Tensor:
    return inputs["input_ids"] if "input_ids" in inputs else inputs["inputs_embeds"]


def _ignore_index(inputs: Inputs) -> int:
    return int(inputs.get("ignore_index", _IGNORED))


def _shifted_labels(inputs: Inputs) -> Tensor | None:
    """Before the split, as a part's last token predicts the first of the next part."""
    labels = inputs.get("shift_labels")
    if labels is None and "labels" in inputs:
        labels = functional.pad(inputs["labels"][:, 1:], (0, 1), value=_ignore_index(inputs))
    if labels is not None and labels.shape != (shape := _tokens_of(inputs).shape[:2]):
        raise MylibError(f"The labels have the shape {tuple(labels.shape)}, not {tuple(shape)}.")
    return labels


def _join(name: str, part: Any, inputs: Inputs, split: Split) -> Any:
    if name == "loss":
        return split.sum(part)
    if name == "logits":
        is_for_loss = "labels" in inputs or "shift_labels" in inputs
        return LazyLogits.of(part, split) if is_for_loss else split.gather(part)
    if name == "hidden_states":
        return tuple(map(split.gather, part))
    if inputs.get("fused_lm_head") and name != "aux_loss":
        # TRL's head gives numbers for each label, and unshifted labels have none at the end.
        return split.gather(part)[:, : None if "shift_labels" in inputs else -1]
    raise Misfit(f"it returns `{name}`, which can't be put together from parts")
