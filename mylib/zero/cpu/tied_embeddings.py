"""The gradient of an embedding that is tied to the output layer, in one tensor instead of three.

Autograd holds the output layer's gradient, makes a second of zeros and a few rows for the lookup,
and adds them into a third. That is the peak of a step's memory, and on a CPU most of its page
faults. Here the rows go straight into the first, which gives the same sum.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mylib.torch_versions import consumers_behind, saved_lookup

# Below this, glibc reuses freed memory, and walking the graph would cost more than it saves.
_SMALLEST_BYTES = 16 << 20


def find_tied(model: nn.Module) -> set[int]:
    """The ids of those worth the trouble. On a GPU, finding the distinct rows would be a wait."""
    heads = {id(each.weight) for each in model.modules() if type(each) is nn.Linear}
    return {
        id(each.weight)
        for each in model.modules()
        if type(each) is nn.Embedding
        and id(each.weight) in heads
        and each.weight.device.type == "cpu"
        and each.weight.nbytes >= _SMALLEST_BYTES
    }


@contextmanager
def adding_rows_in_place(roots: Sequence[Any], tied: Collection[int]) -> Iterator[None]:
    """For the backward pass from `roots`. A weight that has any other use is left to autograd."""
    consumers = consumers_behind(roots) if tied else {}
    with ExitStack() as hooks:
        for node, uses in consumers.items():
            if id(getattr(node, "variable", None)) not in tied:
                continue
            lookups = [use for use in uses if saved_lookup(use)]
            others = [use for use in uses if use not in lookups]
            if lookups and len(others) == 1 and _is_output_layer(others[0], consumers):
                total = _SharedGradient(len(lookups))
                hooks.enter_context(others[0].register_hook(total.begin))
                for lookup in lookups:
                    add = partial(total.add, *saved_lookup(lookup) or ())
                    hooks.enter_context(lookup.register_prehook(add))
        consumers.clear()
        yield


def _is_output_layer(node: Any, consumers: dict[Any, list[Any]]) -> bool:
    """Its gradient is a product's fresh result, which nothing else refers to."""
    if node.name() == "LinearCrossEntropyBackward":  # The chunked loss, whose first input it is.
        return True
    products = {use.name() for use in consumers[node]}
    return node.name() == "TBackward0" and products <= {"MmBackward0", "AddmmBackward0"}


class _SharedGradient:
    """In one backward pass, it holds the output layer's gradient until the last lookup."""

    def __init__(self, lookups: int) -> None:
        self._lookups = self._left = lookups
        self._gradient: Tensor | None = None

    def begin(self, made: tuple[Tensor | None, ...], _received: Any) -> None:
        # If a lookup came first, autograd adds this gradient to that one and drops it.
        self._gradient = made[0] if self._left == self._lookups else None

    def add(
        self, indices: Tensor, padding: int, received: tuple[Tensor | None, ...]
    ) -> tuple[None] | None:
        gradient, self._left = self._gradient, self._left - 1
        if not self._left:
            self._gradient = None  # Or autograd would copy it into `.grad`.
        if gradient is None or received[0] is None:
            return None
        rows, places = indices.unique(return_inverse=True)
        sums = torch.ops.aten.embedding_dense_backward(received[0], places, len(rows), -1, False)
        gradient.index_add_(0, rows, sums.masked_fill_((rows == padding).unsqueeze(1), 0))
        return (None,)
