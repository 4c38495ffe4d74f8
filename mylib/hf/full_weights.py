"""Whole weights out of an engine, and the methods of a stage 3 model that need them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn

from mylib.errors import MylibError
from mylib.zero import export, registry
from mylib.zero.gathered import gathered
from mylib.zero.params.placeholder import Placeholder
from mylib.zero.plan.units import ROOT
from mylib.zero.state import ZeroState
from mylib.zero.storage.shard import COMPUTE

Weights = dict[str, Any]


def weights_of(state: ZeroState, only: Sequence[nn.Parameter] | None = None) -> Weights | None:
    """A state dict in the dtypes that the model computes in, with ties kept.

    In stage 3 it is a collective, and only rank 0 gets the result.
    """
    if state.settings.stage < 3:
        return export.local_state_dict(state, only)
    label = "the saving of the model, which every rank must ask for in stage 3"
    return export.gather_state_dict(state, COMPUTE, label, only)


@contextmanager
def weights_to_save(state: ZeroState) -> Iterator[Weights | None]:
    """What `save_pretrained` needs: all weights, or an adapter's. In stage 3, a collective."""
    adapter = adapter_parameters(state)
    if state.settings.stage < 3:
        yield weights_of(state, adapter)
        return
    # peft also reads from the model itself.
    with state.gathered(adapter) if adapter else nullcontext():
        yield weights_of(state, adapter)
    state.weights.end_prefetch()
    state.topology.world.exchange("the end of the saving of the model")


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def adapter_parameters(state: ZeroState) -> list[nn.Parameter] | None:
    """What peft may save: all that is trained, idle adapters and the embeddings."""
    if not has_adapter(state.model):
        return None
    names = set(getattr(state.model, "peft_config", ()))
    return [
        parameter
        for parameter, spec, trained in zip(
            state.parameters, state.specs, state.trained(), strict=True
        )
        if trained or spec.trained or spec.unit == ROOT or names & set(spec.name.split("."))
    ]


def gather_to_save(model: nn.Module) -> None:
    """Let a sharded model save itself, when every rank asks it to."""
    _replace(model, "save_pretrained", _SavePretrained)


def gather_to_generate(model: nn.Module) -> None:
    """Gather a sharded model once for each text that it generates, instead of for each token."""
    _replace(model, "generate", _Generate)


def generate_in_shards(model: nn.Module) -> None:
    """Undoes `gather_to_generate`, for a model that is too large to be whole."""
    if isinstance(method := vars(model).get("generate"), _Generate):
        vars(model)["generate"] = method.__wrapped__


def _replace(model: nn.Module, name: str, kind: "type[_Method]") -> None:
    if hasattr(model, name) and not isinstance(vars(model).get(name), kind):
        vars(model)[name] = kind(model, getattr(model, name))


class _Method:
    """Replaces one method of one model. Unlike a closure, it survives deepcopy and pickle."""

    def __init__(self, model: nn.Module, method: Callable[..., Any]) -> None:
        self._model = model
        self.__wrapped__ = method


class _Generate(_Method):
    """Gathers the whole model, so that each rank may loop as long as it likes."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        # With synced_gpus all ranks make the same passes, so one unit at a time is enough.
        with gathered([] if options.get("synced_gpus") else self._model.parameters()):
            return self.__wrapped__(*args, **options)


class _SavePretrained(_Method):
    """Gathers the weights for rank 0 to write, unless they are given or the model is whole."""

    def __call__(self, *args: Any, **options: Any) -> None:
        released = [each for each in self._model.parameters() if isinstance(each, Placeholder)]
        states = [state for state in registry.owners_of(released) if state.model is self._model]
        if not states or options.get("state_dict") is not None:
            self.__wrapped__(*args, **options)
        # A None is what accelerator.get_state_dict gives the ranks that have nothing to write.
        elif "state_dict" not in options:
            with weights_to_save(states[0]) as weights:
                if weights is not None:
                    self.__wrapped__(*args, **options, state_dict=weights)
        elif states[0].topology.world.rank == 0:
            raise MylibError(
                "save_pretrained was given state_dict=None on rank 0, and the model is sharded. "
                "Leave that argument out, or give it engine.full_state_dict(), on every rank."
            )
