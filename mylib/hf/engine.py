"""The engine as transformers and accelerate use it, through mylib.hf or the drop-in."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from mylib.config import ResolvedConfig
from mylib.engine.deepspeed import DeepSpeedEngine
from mylib.events import Request
from mylib.hf import mixed_dtypes, precision
from mylib.hf.full_weights import gather_to_save
from mylib.torch_versions import is_compiling


class HfEngine(DeepSpeedEngine):
    """Adds the casts of a 16-bit model's inputs, and lets a Trainer choose when to save or stop.

    It owns the hooks that cast at the model's layers, from their first need until `destroy`.
    """

    # The drop-in changes the class of an engine that exists, so these need no __init__.
    postponed: Request | None = None
    """Unless it is None, requests to save or stop wait here for the Trainer to handle."""
    call_cast: precision.CallCast | None = None
    """Set by the Trainer once a batch has held floats that it didn't round."""
    _casts: Sequence[RemovableHandle] = ()

    def __init__(
        self, model: nn.Module, config: ResolvedConfig, optimizer: Optimizer | None
    ) -> None:
        super().__init__(model, config, optimizer)
        if self.zero_optimization_partition_weights():
            gather_to_save(model)

    @property
    def skipped_last_step(self) -> bool:
        return self.train_state.skipped_in_a_row > 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (cast := self.call_cast) is not None:
            args = tuple(map(cast, args))
            kwargs = {name: cast(value, name) for name, value in kwargs.items()}
        if is_compiling() or not mixed_dtypes.is_allowed():
            return super().forward(*args, **kwargs)
        with mixed_dtypes.paused():
            output = super().forward(*args, **kwargs)
        # Unnamed outputs may be logits or hidden states. Both can be widened, as the user's
        # loss may mix types.
        if isinstance(output, Tensor | tuple):
            self.cast_at_layers()
            return precision.widened(output)
        return output

    def backward(self, *args: Any, **options: Any) -> Tensor:
        with mixed_dtypes.paused():
            return super().backward(*args, **options)

    def step(self, *args: Any, **options: Any) -> None:
        with mixed_dtypes.paused():
            super().step(*args, **options)

    def cast_at_layers(self) -> None:
        self._casts = self._casts or precision.cast_at_layers(self.module)

    def destroy(self) -> None:
        for hook in self._casts:
            hook.remove()
        self._casts = ()
        super().destroy()

    def to(self, *args: Any, **kwargs: Any) -> "HfEngine":
        """Does nothing: the Trainer would cast and move a model that the engine has placed."""
        return self

    def _handle_requests(self, requests: Request) -> None:
        if self.postponed is None:
            super()._handle_requests(requests)
        else:
            self.postponed |= requests
