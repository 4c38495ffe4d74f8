"""The trial that shows whether a module gives the same result when its positions are split up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mylib.activations.replay import Autocast, RandomState

_POSITIONS = 6


class _WithoutDropout(TorchFunctionMode):
    """Eval mode would also hide whatever else a module does only in training."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is functional.dropout else func(*args, **kwargs or {})


@contextmanager
def trial(like: Tensor) -> Iterator[Tensor]:
    """Gives a few random positions. A rank's own batch might be too short, or all padding."""
    shape = [*[2] * (like.dim() - 2), _POSITIONS, like.shape[-1]]
    sample = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    autocast, random_state = Autocast(like.device), RandomState(like.device)
    with torch.no_grad(), autocast.restored(), random_state.restored(), _WithoutDropout():
        yield sample.to(like.device, like.dtype)


def why_not_tileable(module: nn.Module, forward: Callable[..., Any], like: Tensor) -> str | None:
    """Compares `forward` on a whole input with `forward` on pieces of it."""
    kept = _tensors_kept(module)
    with trial(like) as sample:
        rows = as_one_sequence(sample)
        poisoned = rows.clone()
        poisoned[..., 1, :] = torch.nan
        try:
            whole = forward(sample)
            if not isinstance(whole, Tensor) or whole.shape[:-1] != sample.shape[:-1]:
                return "doesn't return one tensor with a row for each position"
            pieces = torch.cat([forward(each) for each in rows.split(_POSITIONS - 2, -2)], -2)
            # NaN also spreads through weights that start at zero, which would hide a difference.
            spread = forward(poisoned).isnan().any(-1).sum() > 1
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # The model's own code can raise anything.
            return f"fails on a few positions ({type(error).__name__}: {error})"
    if any(kept.get(name) is not tensor for name, tensor in _tensors_kept(module).items()):
        return "keeps a tensor from each call"
    if spread or not is_close(pieces.reshape(whole.shape), whole):
        return "gives another result when its positions are split up"
    return None


def as_one_sequence(hidden: Tensor) -> Tensor:
    """With as many dimensions as before, as a module may unpack its input's shape."""
    return hidden.reshape(*[1] * (hidden.dim() - 2), -1, hidden.shape[-1])


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Up to the rounding of bf16 or TF32, whose products depend on the number of rows."""
    difference = torch.linalg.vector_norm(found.float() - expected.float())
    return bool(difference <= 0.03 * torch.linalg.vector_norm(expected.float()))


def _tensors_kept(module: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    return {
        (owner, name): value
        for owner in module.modules()
        for name, value in vars(owner).items()
        if isinstance(value, Tensor)
    }
