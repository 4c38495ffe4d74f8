"""`activations.chunked_loss`: in a call with labels, the output layer's logits are deferred."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mylib.activations import probe
from mylib.activations.cross_entropy import Head, cross_entropy
from mylib.activations.deferred_logits import DeferredLogits, Origin, state_of
from mylib.activations.replay import Autocast
from mylib.activations.wrapping import ForwardWrapper, warn_once
from mylib.errors import ConfigError, MylibError
from mylib.torch_versions import never_compiled

ADVICE = "Turn it off, or call mylib.activations.chunked_cross_entropy for the loss."


def chunked_cross_entropy(
    hidden: Tensor,
    head: nn.Module,
    labels: Tensor,
    *,
    transform: Callable[[Tensor], Tensor] = lambda logits: logits,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of `transform(head(hidden))` in fp32, without ever holding those logits.

    `labels` has a label for each position of `hidden`, and isn't shifted here. `transform` may
    scale or cap the logits, with numbers and `tanh`.
    """
    if labels.shape != hidden.shape[:-1] or labels.dtype != torch.long:
        raise MylibError(
            f"chunked_cross_entropy needs int64 labels of shape {tuple(hidden.shape[:-1])}, one "
            f"for each position, and got {labels.dtype} of shape {tuple(labels.shape)}."
        )

    def refuse(reason: str) -> Exception:
        return MylibError(f"chunked_cross_entropy can't be used here: {reason}.")

    with _deferring(head, refuse, is_checked=True):
        logits = transform(head(hidden))
        losses = functional.cross_entropy(
            logits.reshape(-1, logits.shape[-1]),
            labels.flatten(),
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    return losses.view(labels.shape) if reduction == "none" else losses


class ChunkedLoss(ForwardWrapper):
    """Around a transformers model. `is_checked` leaves out the trial, which needs values."""

    def __init__(self, model: nn.Module, *, is_checked: bool) -> None:
        super().__init__(model)
        self._is_checked = is_checked

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.module
        if all(self.argument(name, args, kwargs) is None for name in ("labels", "shift_labels")):
            if model.training and torch.is_grad_enabled():
                _warn_of_no_labels()
            return self.forward(*args, **kwargs)
        with _deferring(model.get_output_embeddings(), self._refuse, self._is_checked) as layer:
            output = self.forward(*args, **kwargs)
        self._is_checked = layer.is_checked
        return output

    def _refuse(self, reason: str) -> Exception:
        name = type(self.module).__name__
        return ConfigError(f"activations.chunked_loss doesn't fit {name}: {reason}. {ADVICE}")


class _DeferringLayer(ForwardWrapper):
    """The output layer, for one call of the model, during which computing logits is refused."""

    def __init__(
        self, layer: nn.Module, refuse: Callable[[str], Exception], is_checked: bool
    ) -> None:
        super().__init__(layer)
        self.is_checked, self.is_in_model = is_checked, True
        self._refuse = refuse
        self._run = never_compiled(self._defer, "mylib computes these logits a chunk at a time")

    def __call__(self, hidden: Tensor) -> Any:
        return self._run(hidden)

    def _defer(self, hidden: Tensor) -> Tensor:
        layer, head = self.module, Head(self.module, self.forward, Autocast(hidden.device))
        like = hidden.new_zeros([1] * (hidden.dim() - 1) + [hidden.shape[-1]])
        if not self.is_checked and (reason := probe.why_not_tileable(layer, self.forward, like)):
            raise self._refuse(f"its output layer, a {type(layer).__name__}, {reason}")
        with torch.no_grad():
            row = head(like[:0] if head.is_linear else like)
        origin = Origin(
            self._before_computing,
            lambda head: self._check_loss(head, like),
            state_of(layer),
            torch.is_grad_enabled(),
        )
        return DeferredLogits.of(head, hidden, origin, row)

    def _before_computing(self, operation: str) -> None:
        if self.is_in_model:
            raise self._refuse(f"its loss needs all the logits at once, for `{operation}`")
        warn_once(
            f"The logits were read, by `{operation}`, so they were computed whole after all. That "
            "takes the memory that activations.chunked_loss saves."
        )

    def _check_loss(self, head: Head, like: Tensor) -> None:
        """Against the layer's own forward and torch's loss. It makes no collective."""
        if self.is_checked:
            return
        with probe.trial(like) as sample:
            logits = head(sample).flatten(0, -2).float()
            labels = logits.argmax(-1)
            expected = functional.cross_entropy(logits, labels)
            found = cross_entropy(head, sample.flatten(0, -2), labels, chunk_size=4)
        if not torch.isclose(found.float(), expected, rtol=0.02, atol=0.02, equal_nan=True):
            raise self._refuse(f"a trial gave a loss of {found:.4g} in place of {expected:.4g}")
        self.is_checked = True


@contextmanager
def _deferring(
    head: nn.Module, refuse: Callable[[str], Exception], is_checked: bool
) -> Iterator[_DeferringLayer]:
    layer = _DeferringLayer(head, refuse, is_checked)
    try:
        yield layer
    finally:
        layer.is_in_model = False
        layer.remove()


def _warn_of_no_labels() -> None:
    warn_once(
        "activations.chunked_loss has no effect on a call without `labels`, which returns the "
        "whole logits. A Trainer makes such calls for label smoothing or a compute_loss_func."
    )
