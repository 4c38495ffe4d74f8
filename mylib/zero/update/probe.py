"""Finding out, by trials on small tensors, how a torch optimizer can be run on sharded parameters.

It can run on flat pieces if each element's update depends on nothing but that element, so it is
tried on a matrix, whole and in two pieces. No trial reaches every threshold, so one that isn't
torch's own is also watched for any reduction. Failing that, it can run on one whole parameter at a
time if each update depends on nothing but that parameter, so it is tried beside different others.
"""

import copy
import inspect
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mylib.errors import ConfigError
from mylib.torch_versions import (
    TorchDispatchMode,
    forget_step_hooks,
    ignoring_subclasses,
    tree_leaves,
)

ParamGroup = dict[str, Any]
State = dict[str, Any]
Labels = tuple[tuple[str, Any], ...]

_REDUCTIONS = frozenset(
    """
    amax amin aminmax argmax argmin count_nonzero cumsum dot kthvalue linalg_vector_norm logsumexp
    max mean median min mm nansum norm prod sort std std_mean sum topk var var_mean vdot
    """.split()  # noqa: SIM905
)
_STEPS = 3
# Some optimizers factor their state only for matrices with at least 128 rows and columns.
_MATRIX = (128, 144)


@dataclass(frozen=True)
class StateShape:
    """What an element-wise optimizer keeps for a parameter of one group."""

    arrays: tuple[str, ...]
    scalars: State  # Examples, which say whether each is a tensor or a number.

    def scalars_like(self, numbers: Mapping[str, Any]) -> State:
        def like(example: Any, number: Any) -> Any:
            if isinstance(number, Tensor):
                return number.clone()
            return example.new_tensor(number) if isinstance(example, Tensor) else number

        return {
            key: like(example, numbers[key])
            for key, example in self.scalars.items()
            if key in numbers
        }


class NotElementwise(Exception):
    """The optimizer can't run on flat pieces. It may still run on whole parameters."""


class _Watching(TorchDispatchMode):
    def __init__(self, name: str, *, on_pieces: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._name, self._on_pieces = name, on_pieces

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise ConfigError(
                f"{self._name} calls torch.distributed in its step, and mylib divides the work "
                "between the ranks itself. Use that optimizer's version for a single device."
            )
        operation = func.overloadpacket.__name__.removeprefix("_foreach_")
        is_reduction = operation in _REDUCTIONS and torch.Tag.pointwise not in func.tags
        if (
            self._on_pieces
            and is_reduction
            and any(getattr(t, "ndim", 0) for t in tree_leaves(args))
        ):
            raise ConfigError(
                f"{self._name} treated each element on its own in a trial, so it was given flat "
                f"pieces of the parameters, and now it takes the {operation} of a tensor. Set "
                "optimizer.needs_whole_parameters = True before initialize."
            )
        return func(*args, **kwargs or {})


def watching(optimizer: Optimizer, *, on_pieces: bool) -> AbstractContextManager[Any]:
    """Inside, a step that does what it mustn't raises an error."""
    is_known = inspect.unwrap(type(optimizer).step).__module__.startswith(
        ("torch.optim.", "mylib.")
    )
    return nullcontext() if is_known else _Watching(type(optimizer).__name__, on_pieces=on_pieces)


def step_pieces(
    optimizer: Optimizer, pieces: Sequence[tuple[ParamGroup, Tensor, State]]
) -> list[State]:
    """Step tensors that carry their `.grad`, on a twin, so that `optimizer` itself is unchanged."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    forget_step_hooks(twin)
    groups: dict[int, ParamGroup] = {}
    for group, tensor, _ in pieces:
        groups.setdefault(id(group), {**group, "params": []})["params"].append(tensor)
    twin.param_groups = list(groups.values())
    twin.state = defaultdict(dict, {tensor: state for _, tensor, state in pieces})
    tables: list[dict[Any, Any]] = [vars(twin), twin.state, *twin.param_groups]
    copies = [dict(table) for table in tables]
    # torch wraps `step` to run the user's hooks, which must run once a step and not once a tile.
    step = inspect.unwrap(type(optimizer).step, stop=lambda f: not getattr(f, "hooked", False))
    with torch.no_grad():
        step(twin)
    for table, before in zip(tables, copies, strict=True):
        for key, new in table.items():
            old = before.get(key)
            is_stray = table is twin.state and old is None
            if is_stray or (new is not old and _is_number(new) and new != old):
                raise _coupling(optimizer, f"keeps {key!r} for all of them together")
    return [twin.state[tensor] for _, tensor, _ in pieces]


def probe(optimizer: Optimizer, group: ParamGroup, device: torch.device) -> StateShape:
    """`device` is where the update will run."""
    _check_kind(optimizer)
    if getattr(optimizer, "needs_whole_parameters", False):
        raise NotElementwise
    attempt = partial(_try_pieces, optimizer, _trial_group(group), device)
    labels = set(map(labels_of, group["params"])) - {()}
    try:
        with _keeping_random_state(device), watching(optimizer, on_pieces=True):
            whole, state = attempt(lambda matrix: [matrix])
            pieces, _ = attempt(lambda matrix: matrix.flatten().split([7, 17]))
            labelled = [attempt(lambda matrix: [matrix], each)[0] for each in labels]
    except Exception as error:
        raise NotElementwise from error
    arrays = tuple(
        key for key, value in state.items() if getattr(value, "shape", ()) == whole.shape
    )
    scalars = {
        key: value for key, value in state.items() if key not in arrays and value is not None
    }
    if not (
        torch.allclose(whole, pieces, rtol=1e-5, atol=1e-6)
        and all(torch.equal(whole, each) for each in labelled)
        and all(map(_is_number, scalars.values()))
    ):
        raise NotElementwise
    return StateShape(arrays, scalars)


def probe_whole(
    optimizer: Optimizer, group: ParamGroup, device: torch.device
) -> dict[str, torch.dtype]:
    """The state of a matrix that has the matrix's shape, and so can be sharded."""
    name = type(optimizer).__name__
    arrays: dict[str, torch.dtype] = {}
    for example in _examples_in(optimizer, group):
        attempt = partial(_try_whole, optimizer, _trial_group(group), device, example)
        try:
            alone, state = attempt(None)
            beside_small, beside_large = attempt(1e-3)[0], attempt(1e3)[0]
            pickle.dumps(state)  # As it will be, on its way to the other ranks.
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{name} fails on a small matrix on {device} ({error}). It must be able to step "
                "tensors other than the model's, one at a time and with no closure. In fp32 you "
                "may leave it out of initialize, and it then works on gathered tensors."
            ) from error
        # Beside another it may take a batched product, which rounds differently in 16 bits.
        if _differ(beside_small, beside_large, 1e-5) or _differ(alone, beside_small, 0.1):
            raise _coupling(optimizer, "updates one differently when the others change")
        arrays |= {
            key: value.dtype
            for key, value in state.items()
            if type(value) is Tensor and value.is_floating_point() and value.element_size() <= 4
            if value.shape == alone.shape and alone.ndim > 1
        }
    return arrays


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that it wraps, as SAM and Lookahead do."""
    return [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]


def labels_of(parameter: Tensor) -> Labels:
    """What scripts hang on a parameter, such as a factor for its rate."""
    return tuple(
        (key, value)
        for key, value in vars(parameter).items()
        if isinstance(value, int | float | str) and not key.startswith("ds_")
    )


def _check_kind(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if inner := inner_optimizers(optimizer):
        raise ConfigError(
            f"{name} hands the parameters to its own {type(inner[0]).__name__}. Give initialize "
            f"that one, and go on calling the {name} in your loop."
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ConfigError("SparseAdam needs sparse gradients, and shards are dense. Use Adam.")


def _trial_group(group: ParamGroup) -> ParamGroup:
    trial = {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
    # A warm-up may start at 0, and a step this large stands out from rounding.
    return trial | ({"lr": 0.1} if group.get("lr") is not None else {})


@dataclass(frozen=True)
class _Example:
    """What an optimizer can tell of a parameter before its first step, apart from its size."""

    ndim: int
    labels: Labels
    state: State  # Some leave a flag there when they are made.


def _examples_in(optimizer: Optimizer, group: ParamGroup) -> list[_Example]:
    """One for each kind of parameter, by its dimensions and its flags."""
    examples = {}
    for parameter in group["params"]:
        entry = optimizer.state.get(parameter, {})
        has_stepped = any(isinstance(each, Tensor) for each in tree_leaves(entry))
        state = {k: v for k, v in entry.items() if not has_stepped or isinstance(v, bool | str)}
        with ignoring_subclasses():
            example = _Example(parameter.ndim, labels_of(parameter), state)
        flags = [pair for pair in (*example.labels, *state.items()) if isinstance(pair[1], bool)]
        examples[example.ndim, tuple(flags)] = example
    return list(examples.values())


def _try_pieces(
    optimizer: Optimizer, group: ParamGroup, device: torch.device, cut: Any, labels: Labels = ()
) -> tuple[Tensor, State]:
    random_matrix = _random_tensors((4, 6), device, seed=0)
    matrix = random_matrix()
    vars(matrix).update(labels)
    tensors = list(cut(matrix))
    states: list[State] = [{} for _ in tensors]
    for _ in range(_STEPS):
        for tensor, grad in zip(tensors, cut(random_matrix()), strict=True):
            tensor.grad = grad
        states = step_pieces(optimizer, [(group, *p) for p in zip(tensors, states, strict=True)])
    return matrix, states[0]


def _try_whole(
    optimizer: Optimizer,
    group: ParamGroup,
    device: torch.device,
    example: _Example,
    neighbour: float | None,
) -> tuple[Tensor, State]:
    """How far a parameter moves, and its state. `neighbour` is the size of another's values."""
    shape = (2,) * (example.ndim - 2) + _MATRIX[: example.ndim]
    sources = [_random_tensors(shape, device, seed=1, scale=neighbour)] if neighbour else []
    sources.append(_random_tensors(shape, device, seed=0))
    tensors = [source() for source in sources]
    states = [copy.deepcopy(example.state) for _ in sources]
    start = tensors[-1].clone()
    for _ in range(_STEPS):
        for tensor, source in zip(tensors, sources, strict=True):
            tensor.grad = source()
            vars(tensor).update(example.labels)
        pieces = [(group, *piece) for piece in zip(tensors, states, strict=True)]
        with _keeping_random_state(device), watching(optimizer, on_pieces=False):
            states = step_pieces(optimizer, pieces)
    return tensors[-1] - start, states[-1]


def _random_tensors(
    shape: tuple[int, ...], device: torch.device, seed: int, scale: float = 1.0
) -> Callable[[], Tensor]:
    generator = torch.Generator().manual_seed(seed)
    draw = partial(torch.randn, shape, generator=generator, dtype=torch.float32, device="cpu")
    return lambda: (draw() * scale).to(device)


def _keeping_random_state(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng(devices=[] if device.type == "cpu" else [device])


def _differ(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return bool((one - other).norm() > tolerance * one.norm())


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _coupling(optimizer: Optimizer, reason: str) -> ConfigError:
    return ConfigError(
        f"{type(optimizer).__name__} ties the parameters to each other: it {reason}. Each rank "
        "updates only some of them, so choose an optimizer that treats each parameter on its own. "
        "In fp32 you may leave it out of initialize, and it then works on gathered tensors."
    )
