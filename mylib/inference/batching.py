"""Continuous batching: a prompt joins the batch when there is room, and leaves it when it ends.

transformers has a loop for this too, but it drops options such as `repetition_penalty`, and logs
errors in a thread of its own. This one gives each prompt what `generate` would give it alone.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mylib.errors import MylibError
from mylib.inference.ragged import InferenceEngineV2, blocks_for

_DEFAULT_NEW_TOKENS = 20  # As in `generate`.
# Options of `generate` that this loop can't follow, with the value that turns each off.
_UNSUPPORTED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "prompt_lookup_num_tokens": None,
    "stop_strings": None,
    "max_time": None,
    "token_healing": False,
    "return_dict_in_generate": False,
}


@dataclass(eq=False)
class _Request:
    uid: int
    prompt: list[int]
    max_new_tokens: int
    pending: list[int]  # The tokens that the model hasn't seen yet.
    output: list[int] = field(default_factory=list)
    processors: Any = None

    @property
    def blocks(self) -> int:
        """The most that it can take. Its last token is never fed back."""
        return blocks_for(len(self.prompt) + self.max_new_tokens - 1)


def generate(
    engine: InferenceEngineV2,
    prompts: Sequence[Any],
    max_new_tokens: Any,
    options: Mapping[str, Any],
    keep_in_step: Callable[[bool], bool] = bool,
) -> list[list[int]]:
    """The new tokens for each prompt.

    `keep_in_step` is told before each forward pass whether this rank has work left, and says
    whether to go on. In stage 3, a rank that has finished must stay with the others.
    """
    sampler = _Sampler(engine.module, options, has_length=max_new_tokens is not None)
    if max_new_tokens is None:
        max_new_tokens = sampler.config.max_new_tokens or _DEFAULT_NEW_TOKENS
    elif hasattr(max_new_tokens, "tolist"):
        max_new_tokens = max_new_tokens.tolist()
    requests = _checked_requests(engine, prompts, max_new_tokens)
    limits = engine.limits
    width = min(limits.max_ragged_sequence_count, limits.max_tracked_sequences)
    engine.max_blocks = min(engine.max_blocks, sum(request.blocks for request in requests))
    waiting, spare_blocks = deque(requests), engine.max_blocks
    running: list[_Request] = []
    while keep_in_step(bool(waiting or running)):
        # A prompt starts only if its longest answer would fit, so none ever has to be evicted.
        while waiting and len(running) < width and waiting[0].blocks <= spare_blocks:
            spare_blocks -= waiting[0].blocks
            running.append(sampler.start(waiting.popleft()))
        if not running:
            engine.module(
                input_ids=torch.zeros(1, 1, dtype=torch.long, device=engine.module.device)
            )
            continue
        for request in _step(engine, sampler, running):
            running.remove(request)
            engine.flush(request.uid)
            spare_blocks += request.blocks
    return [request.output for request in requests]


def _step(
    engine: InferenceEngineV2, sampler: "_Sampler", running: list[_Request]
) -> list[_Request]:
    """One forward pass, for the oldest requests first. Returns those that have ended."""
    batch, budget = {}, engine.limits.max_ragged_batch_size
    for request in running:
        if budget:
            batch[request.uid], request.pending = request.pending[:budget], request.pending[budget:]
            budget -= len(batch[request.uid])
    logits = engine.forward(batch)
    # Only the last one in the batch can have more of its prompt left.
    ready = [request for request in running[: len(batch)] if not request.pending]
    for request, token in zip(ready, sampler.choose(ready, logits[: len(ready)]), strict=True):
        request.output.append(token)
        request.pending = [token]
    return [request for request in ready if sampler.has_ended(request)]


class _Sampler:
    """Chooses tokens with transformers' own processors, by the model's generation config."""

    def __init__(self, model: Any, options: Mapping[str, Any], has_length: bool) -> None:
        options = dict(options)
        given = options.pop("generation_config", None)
        self._model = model
        self.config, unknown = model._prepare_generation_config(given, **options)
        refused = [*unknown]
        has_length = has_length or bool(self.config.max_new_tokens)
        if "max_length" in options or (given and given.max_length and not has_length):
            refused.append("max_length")
        refused += [
            n for n, off in _UNSUPPORTED.items() if getattr(self.config, n, None) not in (None, off)
        ]
        if refused:
            raise MylibError(
                f"generate_batch has no option {' or '.join(refused)}. It takes max_new_tokens, "
                "and the options of greedy search and of sampling. For others, use `generate`."
            )
        model._prepare_special_tokens(self.config, True, model.device)
        ends = self.config.eos_token_id
        self._ends = set() if ends is None else set(torch.as_tensor(ends).flatten().tolist())

    def start(self, request: _Request) -> _Request:
        self.config.max_length = len(request.prompt) + request.max_new_tokens
        device = self._model.device
        request.processors = self._model._get_logits_processor(
            self.config,
            input_ids_seq_length=len(request.prompt),
            encoder_input_ids=torch.tensor([request.prompt], device=device),
            device=device,
        )
        return request

    def choose(self, requests: list[_Request], logits: Tensor) -> list[int]:
        if not requests:
            return []
        scores, processors = logits.float(), requests[0].processors
        # Temperature, top-k and top-p don't look at a sequence's tokens, so they take all at once.
        if all(each.supports_continuous_batching for each in processors):
            scores = processors(None, scores)
        else:
            for request, row in zip(requests, scores.split(1), strict=True):
                tokens = torch.tensor([request.prompt + request.output], device=scores.device)
                row.copy_(request.processors(tokens, row))
        if self.config.do_sample:
            return torch.multinomial(scores.softmax(-1), 1).flatten().tolist()
        return scores.argmax(-1).tolist()

    def has_ended(self, request: _Request) -> bool:
        return request.output[-1] in self._ends or len(request.output) == request.max_new_tokens


def _checked_requests(
    engine: InferenceEngineV2, prompts: Sequence[Any], max_new_tokens: int | Sequence[int]
) -> list[_Request]:
    is_list = isinstance(max_new_tokens, Sequence)
    counts: Any = max_new_tokens if is_list else [max_new_tokens] * len(prompts)
    if len(counts) != len(prompts) or any(type(count) is not int or count < 1 for count in counts):
        raise MylibError(
            f"max_new_tokens should be a positive integer, or one for each of the {len(prompts)} "
            f"prompts, and is {repr(max_new_tokens)[:80]}."
        )
    requests = []
    for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        tokens = engine.checked_tokens(prompt, f"Prompt {index}")
        requests.append(_Request(index, tokens, count, pending=tokens))
        asked = f"Prompt {index} has {len(tokens)} tokens and may get {count} more"
        if len(tokens) + count - 1 > engine.max_context:
            raise MylibError(
                f"{asked}, but the model or state_manager.max_context allows {engine.max_context} "
                "in a batch of mixed lengths. Shorten it, or lower max_new_tokens."
            )
        if requests[-1].blocks > engine.max_blocks:
            raise MylibError(
                f"{asked}, which take {requests[-1].blocks} blocks of cache, but there is room for "
                f"{engine.max_blocks}. Lower max_new_tokens, or see state_manager.memory_config."
            )
    return requests
