"""DeepSpeed's ragged engine: the caller chooses which tokens of which sequences form each batch."""

import os
from collections.abc import Iterable, Sequence
from enum import Enum
from importlib import metadata
from typing import Any

import psutil
import torch
from torch import Tensor

from mylib.config.memory import Machine
from mylib.environment.reporting.torch_ops import TORCH_OPS
from mylib.errors import MylibError
from mylib.hf.versions import require
from mylib.inference.config import DSStateManagerConfig
from mylib.inference.tensor_parallel import TensorParallel

BLOCK_TOKENS = 32


class SchedulingResult(Enum):
    Success = 0
    EngineSequenceLimitExceeded = 1
    BatchSequenceLimitExceeded = 2
    BatchTokenLimitExceeded = 3
    KVCacheLimitExceeded = 4
    SequenceTokenLimitExceeded = 5


_LIMITING_KEYS = {
    SchedulingResult.EngineSequenceLimitExceeded: "max_tracked_sequences",
    SchedulingResult.BatchSequenceLimitExceeded: "max_ragged_sequence_count",
    SchedulingResult.BatchTokenLimitExceeded: "max_ragged_batch_size",
    SchedulingResult.KVCacheLimitExceeded: "memory_config",
    SchedulingResult.SequenceTokenLimitExceeded: "max_context",
}


class SchedulingError(MylibError, RuntimeError):
    """A batch exceeds one of the engine's limits. `result` says which."""

    def __init__(self, result: SchedulingResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return (
            f"The batch can't be scheduled: {self.result.name}. Send less, flush the sequences "
            f"that have ended, or see state_manager.{_LIMITING_KEYS[self.result]}."
        )


class InferenceEngineV2:
    """Keeps a cache for each sequence that `put` has been given, until `flush`.

    The cache starts empty, and doubles whenever the sequences need more, up to `max_blocks`.
    """

    n_kv_cache_groups = 1

    def __init__(
        self, model: Any, limits: DSStateManagerConfig, parallel: TensorParallel | None = None
    ) -> None:
        check_versions()
        from mylib.inference.paged import PagedModel

        self.module, self.limits, self._parallel = model, limits, parallel
        self._paged = PagedModel(model, BLOCK_TOKENS)
        self.max_context = _longest_sequence(model.config.get_text_config(), limits.max_context)
        self.max_blocks = self._affordable_blocks()

    @property
    def free_blocks(self) -> Tensor:
        """The blocks of 32 tokens that sequences may yet take, for the one group of caches."""
        return torch.tensor([self.max_blocks - self._used_blocks()], dtype=torch.int32)

    @property
    def cache_bytes(self) -> int:
        return self._paged.capacity * self._paged.block_bytes

    def put(
        self, batch_uids: Iterable[int], batch_tokens: Iterable[Any], do_checks: bool = True
    ) -> Tensor:
        """Adds tokens to these sequences, and gives each one's next logits: [sequences, vocab].

        The checks cost little beside a forward pass, so they are made whatever `do_checks` says.
        """
        uids, given = [int(uid) for uid in batch_uids], list(batch_tokens)
        if not uids or not len(uids) == len(set(uids)) == len(given):
            raise MylibError(
                "put needs one or more different uids and a tensor of tokens for each, and was "
                f"given the uids {uids} and {len(given)} tensors."
            )
        batch = {
            uid: self.checked_tokens(tokens, f"Sequence {uid}")
            for uid, tokens in zip(uids, given, strict=True)
        }
        if self._parallel:
            self._parallel.check_same(batch)
        return self.forward(batch)

    def forward(self, batch: dict[int, list[int]]) -> Tensor:
        """`put`, for tokens that have been checked."""
        lengths = [len(tokens) for tokens in batch.values()]
        if (result := self.can_schedule(batch, lengths)) is not SchedulingResult.Success:
            raise SchedulingError(result)
        needed = self._used_blocks() + sum(map(self._new_blocks, batch, lengths))
        if needed > self._paged.capacity:
            is_fixed = self.limits.memory_config.mode == "allocate"
            doubled = min(max(needed, 2 * self._paged.capacity), self.max_blocks)
            self._paged.grow(self.max_blocks if is_fixed else doubled)
        return self._paged.forward(batch)

    def can_schedule(self, uids: Iterable[int], lengths: Iterable[int]) -> SchedulingResult:
        """Whether `put` would take that many more tokens for each of these sequences."""
        batch = {int(uid): int(length) for uid, length in zip(uids, lengths, strict=True)}
        limits, known = self.limits, self._paged.lengths
        if len(batch) > limits.max_ragged_sequence_count:
            return SchedulingResult.BatchSequenceLimitExceeded
        if any(known.get(uid, 0) + length > self.max_context for uid, length in batch.items()):
            return SchedulingResult.SequenceTokenLimitExceeded
        if (
            self._used_blocks() + sum(map(self._new_blocks, batch, batch.values()))
            > self.max_blocks
        ):
            return SchedulingResult.KVCacheLimitExceeded
        if len(known.keys() | batch.keys()) > limits.max_tracked_sequences:
            return SchedulingResult.EngineSequenceLimitExceeded
        if sum(batch.values()) > limits.max_ragged_batch_size:
            return SchedulingResult.BatchTokenLimitExceeded
        return SchedulingResult.Success

    def query(self, uid: int, max_request_tokens: int, max_request_blocks: Any) -> tuple[int, int]:
        """How many of these tokens fit in that many new blocks, and how many blocks they take."""
        uid, known = int(uid), self._paged.lengths
        if uid not in known and len(known) >= self.limits.max_tracked_sequences:
            return 0, 0
        room = self.get_remaining_block_capacity(uid) + int(max_request_blocks) * BLOCK_TOKENS
        tokens = min(max_request_tokens, room)
        return tokens, self._new_blocks(uid, tokens)

    def get_remaining_block_capacity(self, uid: int) -> int:
        """The tokens that still fit in the sequence's last block."""
        return -self._paged.lengths.get(int(uid), 0) % BLOCK_TOKENS

    def flush(self, uid: int) -> None:
        """Forgets a sequence, whose blocks others may then take."""
        self._paged.free(int(uid))

    def checked_tokens(self, tokens: Any, label: str) -> list[int]:
        """On a GPU, a token outside the vocabulary would end the process with an assertion."""
        found = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if isinstance(found, list | tuple):  # `list(array)` holds numpy's or torch's scalars.
            found = [each.tolist() if hasattr(each, "tolist") else each for each in found]
        if not isinstance(found, Sequence) or not found or any(type(t) is not int for t in found):
            is_array = hasattr(tokens, "shape")
            shown = f"{tokens.dtype} of shape {tuple(tokens.shape)}" if is_array else repr(tokens)
            raise MylibError(
                f"{label} should be a flat list or tensor of one or more token ids, and is "
                f"{shown[:80]}."
            )
        size = self.module.get_input_embeddings().num_embeddings
        if outside := [token for token in found if not 0 <= token < size]:
            raise MylibError(
                f"{label} has the token {outside[0]}, but the model's ids are 0 to {size - 1}. "
                "Use the model's own tokenizer."
            )
        return list(found)

    def _used_blocks(self) -> int:
        return sum(map(blocks_for, self._paged.lengths.values()))

    def _new_blocks(self, uid: int, tokens: int) -> int:
        length = self._paged.lengths.get(uid, 0)
        return blocks_for(length + tokens) - blocks_for(length)

    def _affordable_blocks(self) -> int:
        memory, device = self.limits.memory_config, self.module.device
        if memory.mode == "allocate":
            return memory.size
        if device.type == "cuda":
            unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + unused
            # The default is too much for a GPU that is nearly full, and might yet do the work.
            free -= memory.size if "size" in memory else min(memory.size, free // 2)
        else:
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            in_container = Machine.here(ranks).host - psutil.Process().memory_info().rss
            free = min(psutil.virtual_memory().available // ranks, in_container)
        # Half, since the old cache and the new one are both there while it grows.
        blocks: int = max(free, 0) // 2 // self._paged.block_bytes
        return min(self._parallel.gather_number(blocks)) if self._parallel else blocks


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def check_versions() -> None:
    user, op = "Batching prompts of mixed lengths", TORCH_OPS["ragged_device_ops"]
    require(user, "transformers")
    if unmet := op.unmet_needs({package: metadata.version(package) for package in op.needs}):
        raise MylibError(f"{user} {unmet}. Upgrade, or pad the prompts and use `generate`.")


def _longest_sequence(config: Any, asked: int | None) -> float:
    """Past their trained length, some rotary embeddings change for all sequences of a batch."""
    longest = getattr(config, "max_position_embeddings", None) or float("inf")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        longest = rope.get("original_max_position_embeddings", longest)
    return min(longest, asked or longest)
