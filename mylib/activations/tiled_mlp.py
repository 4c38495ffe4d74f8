"""`activations.tiled_mlp`: an MLP's wide middle exists for only one tile of positions at a time."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mylib.activations import probe
from mylib.activations.replay import in_present_modes
from mylib.activations.tiling import tiled
from mylib.activations.wrapping import ForwardWrapper, warn_once
from mylib.errors import ConfigError
from mylib.torch_versions import forward_hook_tables, never_compiled

# A tile is as long as the model is wide, so that it takes about as much memory as the MLP's
# weights. But shorter tiles than this wouldn't keep a GPU busy.
_SHORTEST_TILE = 1024

_ADVICE = "Turn it off, or call mylib.activations.tiled in the model's own forward."


class Verdicts:
    """Which of a model's possible MLPs have failed their trial. It is an error if all do."""

    def __init__(self, model: nn.Module, candidates: Sequence[nn.Module]) -> None:
        self._model, self._left = type(model).__name__, set(candidates)
        self._reasons: dict[str, str] = {}
        if not candidates:
            raise ConfigError(
                f"activations.tiled_mlp finds no MLP in the blocks of {self._model}. It looks for "
                "a module that takes one tensor through two or more linear layers, and has no "
                f"experts. {_ADVICE}"
            )

    def reject(self, module: nn.Module, reason: str) -> None:
        self._left.discard(module)
        self._reasons[type(module).__name__] = reason
        if not self._left:
            reasons = "; ".join(f"{name} {why}" for name, why in self._reasons.items())
            raise ConfigError(
                f"activations.tiled_mlp doesn't fit {self._model}: {reasons}. {_ADVICE}"
            )


class TiledMlp(ForwardWrapper):
    """With no `verdicts` there is no trial, which needs values."""

    def __init__(self, mlp: nn.Module, verdicts: Verdicts | None) -> None:
        super().__init__(mlp)
        self._verdicts = verdicts
        self._fits: dict[bool, bool] = {}  # By `training`.
        self._run = never_compiled(self._tile, "mylib runs this MLP a tile at a time")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (hidden,) = (*args, *kwargs.values())
        return self._run(hidden)

    def _tile(self, hidden: Any) -> Any:
        if self._is_watched() or not self._passes_trial(hidden):
            return self.forward(hidden)
        size = max(_SHORTEST_TILE, hidden.shape[-1])
        if hidden.shape[:-1].numel() <= size:
            return self.forward(hidden)
        rows, parameters = probe.as_one_sequence(hidden), self.module.parameters()
        forward = in_present_modes(self.module, self.forward)
        output = tiled(forward, rows, tile_size=size, parameters=parameters)
        return output.view(*hidden.shape[:-1], -1)

    def _passes_trial(self, hidden: Any) -> bool:
        mlp = self.module
        if self._verdicts is not None and mlp.training not in self._fits:
            reason: str | None = "doesn't take a tensor of hidden states"
            if isinstance(hidden, Tensor) and hidden.is_floating_point() and hidden.dim() > 1:
                reason = probe.why_not_tileable(mlp, self.forward, hidden)
            if reason:  # As for an attention layer that takes one argument.
                self._verdicts.reject(mlp, reason)
            self._fits[mlp.training] = reason is None
        return self._fits.get(mlp.training, True)

    def _is_watched(self) -> bool:
        _, *layers = self.module.modules()
        hooks = (hook for layer in layers for hook in forward_hook_tables(layer)[1].values())
        # mylib's own, on quantized layers, don't look at the output.
        homes = (str(getattr(hook, "__module__", None)) for hook in hooks)
        if is_watched := any(not home.startswith("mylib.") for home in homes):
            warn_once(
                f"activations.tiled_mlp skips each {type(self.module).__name__} that has a forward "
                "hook on one of its layers, as the hook would see tiles with no gradients."
            )
        return is_watched
