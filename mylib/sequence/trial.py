"""The trial that shows whether a model gives its own result when it is split or packed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mylib.activations.replay import Autocast, RandomState, flipping_modes
from mylib.errors import MylibError
from mylib.sequence.interception import Mask, Misfit, intercepting

_PADDING = 2

Call = Callable[..., Any]


@contextmanager
def trial(model: Any, ranks: int, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Gives a short batch that the ranks don't divide. Its second row has padding on the left."""
    shape, vocabulary = (2, 3 * ranks + 5), model.get_input_embeddings().weight.shape[0]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocabulary, shape, generator=generator, device="cpu").to(device)
    mask, labels = torch.ones_like(tokens), tokens.clone()
    mask[1, :_PADDING], labels[1, : _PADDING + 1] = 0, -100
    evaluating = flipping_modes([module for module in model.modules() if module.training])
    with evaluating, torch.no_grad(), Autocast(device).restored(), RandomState(device).restored():
        yield {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def check_only_attention_mixes(model: Any, forward: Call, tokens: Tensor) -> None:
    """With attention cut off, a NaN must stay at its position, however little a layer mixes."""
    culprits: list[nn.Module] = []

    def poison(_layer: nn.Module, _args: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, tokens.new_ones(1), torch.nan)

    def note(layer: nn.Module, _args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor) and output.dim() == 3 and output.shape[:2] == tokens.shape:
            culprits.extend([layer] * bool(output.isnan().any(-1).sum(1).max() > 1))

    watched = [each for each in model.modules() if next(each.children(), None) is not None]
    hooks = [each.register_forward_hook(note) for each in watched]
    hooks.append(model.get_input_embeddings().register_forward_hook(poison))
    try:
        with intercepting(model, None):
            output = forward(
                input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False
            )
        note(model, (), output[0])
    finally:
        for hook in hooks:
            hook.remove()
    if culprits:
        raise Misfit(
            f"{type(culprits[0]).__name__} mixes tokens outside attention, as convolutions and "
            "state-space or linear-attention layers do"
        )


class WeightedMeans(TorchFunctionMode):
    """Notices a class-weighted mean, whose rare classes a trial's few labels would miss."""

    are_taken = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss):
            self.are_taken |= kwargs["weight"] is not None and kwargs["reduction"] == "mean"
        return func(*args, **kwargs or {})


def differs(found: Tensor, expected: Tensor, is_16_bit: bool) -> bool:
    """Beyond the rounding of a deep model, whose kernels depend on the number of rows."""
    found, expected = found.float(), expected.float()
    error, size = map(torch.linalg.vector_norm, (found - expected, expected))
    return bool(error > (0.1 if is_16_bit else 0.01) * size or error.isnan() != size.isnan())


def as_misfit(action: Callable[[], None]) -> None:
    try:
        action()
    except (Misfit, MylibError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:  # The model's own code can raise anything.
        if isinstance(error, AttributeError) and isinstance(error.obj, Mask):
            raise Misfit("it computes with its attention mask, as ALiBi does") from error
        raise Misfit(f"a trial failed ({type(error).__name__}: {error})") from error
