"""One batch's division among the ranks of a group, and the collectives that join its parts.

Each collective's backward is its exact adjoint, and every rank differentiates the whole loss. So a
rank's gradients are `size` times its part's share, and the engine's usual mean over all ranks is
the mean over the groups. That holds for any loss that a script builds on the joined results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import xxhash
from torch import Tensor

from mylib.comm import Group
from mylib.comm.order import name_ranks
from mylib.errors import MylibError
from mylib.sequence.documents import Document, Row, packed_row, padded_row

groups_in_use: WeakSet[Group] = WeakSet()


@dataclass(frozen=True)
class Split:
    """The ranks' parts are equally long, so the last ones may reach past the batch's `length`."""

    group: Group
    length: int
    rows: tuple[Row, ...]

    @classmethod
    def of(
        cls,
        group: Group,
        tokens: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        also_shared: Sequence[Tensor | None] = (),
    ) -> "Split":
        """A collective, which reads the batch on the host to check that the ranks have the same."""
        given = (tokens, attention_mask, position_ids, *also_shared)
        _, mask, positions, *_ = on_host = [t if t is None else t.detach().cpu() for t in given]
        _require_same(group, on_host)
        groups_in_use.add(group)
        if tokens.dim() < 2 or not tokens.shape[:2].numel():
            raise MylibError(
                "sequence_parallel_size splits tokens of shape (batch, length), and was given "
                f"{tuple(tokens.shape)}."
            )
        batch, length = tokens.shape[:2]
        for name, each in (("attention_mask", mask), ("position_ids", positions)):
            if each is not None and each.shape not in ((batch, length), (1, length)):
                raise MylibError(
                    f"sequence_parallel_size needs {name} of shape {(batch, length)}, and was "
                    f"given {tuple(each.shape)}. For packed documents, give position_ids that "
                    "start again at each document, and no attention_mask."
                )
        if mask is not None:
            return cls(group, length, tuple(map(padded_row, mask.bool().numpy())))
        if positions is not None:
            return cls(group, length, tuple(map(packed_row, positions.numpy())))
        return cls(group, length, ((Document(b"\1" * length),),))

    @property
    def part_length(self) -> int:
        return -(-self.length // self.group.size)

    def take(self, whole: Tensor, fill: float | None = None) -> Tensor:
        """This rank's part of dimension 1. Past the end it has `fill`, or else the last value."""
        start = self.group.rank * self.part_length
        places = torch.arange(start, start + self.part_length, device=whole.device)
        part = whole.index_select(1, places.clamp(max=self.length - 1))
        if fill is not None:
            part[:, max(0, self.length - start) :] = fill
        return part

    def gather(self, part: Tensor) -> Tensor:
        """The ranks' parts, joined along dimension 1."""
        return self._from_all(part).movedim(0, 1).flatten(1, 2)[:, : self.length].contiguous()

    def sum(self, share: Tensor) -> Tensor:
        """The sum over the ranks, as of their parts' losses."""
        return self._from_all(share).sum(0)

    def all_to_all(self, sent: Tensor) -> Tensor:
        """Row `r` goes to rank `r`, and row `r` of the result came from it."""
        if self.group.size == 1:
            return sent
        received: Tensor = _AllToAll.apply(sent, self.group)  # type: ignore[no-untyped-call]
        return received

    def _from_all(self, ours: Tensor) -> Tensor:
        return self.all_to_all(ours.expand(self.group.size, *ours.shape))


def split(
    engine: Any,
    tokens: Tensor,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> Split:
    """How the engine's ranks divide a batch. Each rank of a group calls it with the same one.

    `tokens` has the shape (batch, length, ...). `attention_mask` is 0 at padding. Without one,
    `position_ids` that start again mark packed documents.
    """
    return Split.of(engine.topology.sequence, tokens, attention_mask, position_ids)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, group: Group) -> Tensor:
        ctx.group = group
        sent = sent.contiguous()
        received = torch.empty_like(sent)
        counts = np.full((group.size, group.size), sent.numel() // group.size)
        group.start_all_to_all(received.view(-1), sent.view(-1), counts).wait()
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None  # type: ignore[no-untyped-call]


def _require_same(group: Group, tensors: Sequence[Tensor | None]) -> None:
    hasher = xxhash.xxh3_64()
    for each in tensors:
        hasher.update(repr(each if each is None else tuple(each.shape)).encode())
        if each is not None:
            flat = each.flatten().clone(memory_format=torch.contiguous_format)
            hasher.update(flat.view(torch.uint8).numpy().tobytes())
    answers = group.exchange("the splitting of a batch", hasher.digest())
    if others := [rank for rank, a in zip(group.ranks, answers, strict=True) if a != answers[0]]:
        raise MylibError(
            f"sequence_parallel_size is {group.size}, so {name_ranks(list(group.ranks))} split one "
            f"batch, but it differs between rank {group.ranks[0]} and {name_ranks(others)}. Use "
            "initialize's loader or mylib.hf.Trainer, or shard your data by the rank and size of "
            "engine.topology.batch. Seed any random masking or cropping by that rank too."
        )
