"""Where each parameter's weights and optimizer state lie in DeepSpeed's flat buffers.

Stages 1 and 2 join a group's parameters and cut the result into one partition for each rank. Stage
3 cuts every parameter, and each rank joins its parts. Stage 0 cuts nothing, and names nothing in
the optimizer's state, so that is matched by position with the optimizer that loads it.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from itertools import accumulate
from typing import Any, NamedTuple

from mylib.checkpoint.deepspeed.archive import DamagedFile, Pickled, Record, View
from mylib.checkpoint.deepspeed.shards import Shards
from mylib.checkpoint.manifest import (
    BUFFER,
    OPTIMIZER,
    WEIGHT,
    Contents,
    Manifest,
    Piece,
    StoredTensor,
    Summary,
)

_PIECE_BYTES = 4 << 20
_MOMENTUM = OPTIMIZER + "momentum_buffer"
_COUNTS = {"step", "mu_product", "eta", "mu"}  # The single numbers of torch's optimizers.
_CPU_ADAGRAD_OPTIONS = {"lr", "eps", "weight_decay", "amsgrad"}

Shape = tuple[int, ...]
State = dict[str, Any]  # The optimizer's, for one flat buffer or one parameter.


class Run(NamedTuple):
    """Elements [start, start + length) of a flattened view."""

    view: View
    start: int
    length: int


class ViewPiece(Piece):
    """A piece that has no checksum of its own: the record that it lies in has one."""

    run: Run


class Mismatch(Exception):
    """The optimizer that loads a stage 0 save doesn't have the parameters of the one that saved."""


class Layout:
    """The manifest that mylib would have written, and the optimizer's state that isn't in it."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.model: dict[str, Any] = shards.models[0].value
        self.module = {_plain(name): value for name, value in self.model["module"].items()}
        self.is_stage_3 = shards.models[0].path.name.startswith("zero_pp_rank_")
        self.tensors: dict[str, dict[str, StoredTensor]] = {WEIGHT: {}, BUFFER: {}}
        self.extra_state: dict[str, Any] = {}
        self.keys: set[str] = set()  # Of the optimizer's arrays.
        self.scalars: dict[str, State] = {}  # By the name of each parameter that was trained.
        self.groups: list[State] = []
        self.optimizer: State | None = self.model.get("optimizer")  # Rank 0's, with its wrapper's.
        if shards.optimizers:
            states = [each.value["optimizer_state_dict"] for each in shards.optimizers]
            self.optimizer = states[0]
            (self._add_stage_3 if self.is_stage_3 else self._add_stages_1_and_2)(states)
        aliases, absent = self._add_module()
        written = shards.models[0].path.stat().st_mtime
        summary = Summary(
            step=self.model["global_steps"],
            ranks=self.model["dp_world_size"],
            created=datetime.fromtimestamp(written, timezone.utc),
            written_by=f"DeepSpeed {self.model.get('ds_version', '')}".strip(),
            aliases=aliases,
            excluded=absent,
        )
        contents = Contents.model_construct(files={}, tensors=self.tensors)
        self.manifest = Manifest.model_construct(summary=summary, contents=contents)

    @property
    def records(self) -> list[Record]:
        archives = (*self.shards.models, *self.shards.optimizers)
        return [record for each in archives for record in each.records]

    @property
    def model_records(self) -> set[Record]:
        """Those that an export reads."""
        tensors = (*self.tensors[WEIGHT].values(), *self.tensors[BUFFER].values())
        pieces = (piece for tensor in tensors for piece in tensor.pieces)
        used = {piece.run.view.record for piece in pieces if isinstance(piece, ViewPiece)}
        return used | set(self.shards.models[0].records)

    @property
    def applied_steps(self) -> int:
        return int(self.model["global_steps"] - self.model["skipped_steps"])

    @property
    def is_unnamed(self) -> bool:
        """Whether the optimizer's state waits for `name_parameters`."""
        return self.optimizer is not None and not self.shards.optimizers

    @property
    def _is_fp16(self) -> bool:
        return any(isinstance(v, View) and v.dtype == "float16" for v in self.module.values())

    def name_parameters(self, candidates: list[list[list[str]]]) -> None:
        """Takes, for each group of a stage 0 optimizer, the lists of names that it may have had."""
        assert self.optimizer is not None
        inner = self.optimizer.get("optimizer_state_dict", self.optimizer)
        self.groups = inner["param_groups"]
        if len(candidates) != len(self.groups):
            raise Mismatch(f"it has {len(self.groups)} parameter groups, not {len(candidates)}")
        for number, group in enumerate(self.groups):
            states = [inner["state"].get(index, {}) for index in group["params"]]
            lists = [self._shapes(names) for names in candidates[number]]
            if flat := self.optimizer.get("fp32_groups_flat"):
                fitting = [each for each in lists if _total(each) == flat[number].numel]
            else:
                fitting = [each for each in lists if len(each) == len(states)]
            if not fitting:
                raise Mismatch(f"its group {number} has other parameters")
            if flat:
                self._add_flat(fitting[0], [], [flat[number]], states, group)
                continue
            masters = self.optimizer.get("fp32_groups")
            for index, (name, shape) in enumerate(fitting[0].items()):
                master = masters[number][index] if masters else self.module[name]
                arrays = [states[index][key] for key in _array_keys(states[index], master)]
                if any(each.shape != shape for each in (master, *arrays)):
                    raise Mismatch(f"its group {number} has state of another shape than {name}")
                self._add_flat({name: shape}, [], [master], [states[index]], group)

    def _shapes(self, names: list[str]) -> dict[str, Shape]:
        return {name: self.module[name].shape for name in names if name in self.module}

    def _add_stages_1_and_2(self, ranks: list[State]) -> None:
        first = ranks[0]
        # With `elastic_checkpoint` there is a list of states, and the groups' options are lost.
        is_elastic = isinstance(first["base_optimizer_state"], list)
        shapes = self.model["param_shapes"]
        if is_elastic:
            self.groups = [{"step": first.get("base_optimizer_state_step")} for _ in shapes]
        else:
            self.groups = first["base_optimizer_state"]["param_groups"]
        gaps = first.get("param_alignment_paddings") or [[]] * len(shapes)
        for number, (group, named) in enumerate(zip(self.groups, shapes, strict=True)):
            masters = [each["single_partition_of_fp32_groups"][number] for each in ranks]
            inner = [each["base_optimizer_state"] for each in ranks]
            states = [
                each[number] if is_elastic else each["state"].get(group["params"][0], {})
                for each in inner
            ]
            padding = sum(each.numel for each in masters) - _total(named) - sum(gaps[number])
            if not 0 <= padding < 2 * len(ranks):
                raise self._misfit(number)
            self._add_flat(named, gaps[number], masters, states, group)

    def _add_flat(
        self,
        shapes: dict[str, Shape],
        gaps: list[int],
        masters: list[View],
        states: list[State],
        group: State,
    ) -> None:
        """The parameters lie end to end, each with a gap after it, across the partitions."""
        arrays, scalars = self._sort_state(masters, states, group)
        bounds = [0, *accumulate(each.numel for each in masters)]
        start, spans = 0, {}
        for index, (name, shape) in enumerate(shapes.items()):
            end = start + math.prod(shape)
            spans[name] = list(_spans(bounds, start, end))
            start = end + (gaps[index] if gaps else 0)
        if group.get("use_muon") and _MOMENTUM in arrays:
            self._add_muons_momentum(shapes, spans, arrays.pop(_MOMENTUM), masters)
        for name, shape in shapes.items():
            self._add_trained(name, shape, arrays, spans[name], scalars)

    def _add_muons_momentum(
        self,
        shapes: dict[str, Shape],
        spans: dict[str, list[tuple[int, int, int]]],
        views: list[View],
        masters: list[View],
    ) -> None:
        """A rank keeps the whole of each matrix that it has a part of, except with offload."""
        wholes, sizes = {}, [0] * len(views)
        for name, shape in shapes.items():
            for rank, _, _ in spans[name]:
                wholes[name] = [(rank, sizes[rank], math.prod(shape))]
                sizes[rank] += math.prod(shape)
        if sizes == [view.numel for view in views]:
            spans = spans | wholes
        elif any(v.numel - m.numel >= 2 * len(views) for v, m in zip(views, masters, strict=True)):
            self.keys.add("momentum_buffer in a form of its own")
        for name, shape in shapes.items():
            self._add(_MOMENTUM, _plain(name), shape, views, spans[name])

    def _add_stage_3(self, ranks: list[State]) -> None:
        self.groups = ranks[0]["optimizer_state_dict"]["param_groups"]
        sub_groups = [(group, index) for group in self.groups for index in group["params"]]
        pairs = zip(sub_groups, self.model["param_shapes"], strict=True)
        for number, ((group, index), shapes) in enumerate(pairs):
            masters = [each["fp32_flat_groups"][number] for each in ranks]
            states = [each["optimizer_state_dict"]["state"].get(index, {}) for each in ranks]
            parts = [-(-math.prod(shape) // len(ranks)) for shape in shapes.values()]
            if any(each.numel != sum(parts) for each in masters):
                raise self._misfit(number)
            arrays, scalars = self._sort_state(masters, states, group)
            for (name, shape), start in zip(shapes.items(), accumulate([0, *parts]), strict=False):
                self._add_trained(name, shape, arrays, _cut(shape, len(ranks), start), scalars)
        for name, shape in (self.model.get("frozen_param_shapes") or {}).items():
            views = [each.value["frozen_param_fragments"][name] for each in self.shards.models]
            self._add(WEIGHT, _plain(name), shape, views, _cut(shape, len(ranks), 0))

    def _sort_state(
        self, masters: list[View], states: list[State], group: State
    ) -> tuple[dict[str, list[View]], State]:
        """Each rank's part of each array, by the manifest's key, and the single numbers."""
        arrays = {WEIGHT: masters}
        for key in {key for state in states for key in _array_keys(state, masters[0])}:
            views: list[Any] = [state.get(key) for state in states]
            fits = all(
                isinstance(view, View) and "float" in view.dtype and view.numel >= master.numel
                for view, master in zip(views, masters, strict=True)
            )
            if not fits:  # No optimizer here has this key, so a load of it is refused.
                self.keys.add(f"{key} in a form of its own")
            elif group.get("use_muon") and self._is_fp16:
                self.keys.add(f"{key} with fp16's loss scale in it")
            elif name := _torch_key(key, group):
                self.keys.add(name)
                arrays[OPTIMIZER + name] = views
        numbers = [_scalars(state, masters[0]) for state in states]
        for each, view in zip(numbers, masters, strict=True):
            if each.get("step") != numbers[0].get("step"):
                problem = "is from another step than rank 0's, so two saves have been mixed"
                raise DamagedFile(view.record.path, problem)
        # Some optimizers count in the group, and some not at all.
        taken = group.get("step") or self.applied_steps
        step: Any = numbers[0].get("step", taken if states[0] else 0)
        return arrays, numbers[0] | {"step": int(step)}

    def _add_trained(
        self,
        name: str,
        shape: Shape,
        arrays: dict[str, list[View]],
        spans: list[tuple[int, int, int]],
        scalars: State,
    ) -> None:
        self.scalars[_plain(name)] = scalars
        for key, views in arrays.items():
            self._add(key, _plain(name), shape, views, spans)

    def _add_module(self) -> tuple[dict[str, str], list[str]]:
        """Adds what the flat buffers lack. Returns the aliases, and the names with no data."""
        weights = self.tensors[WEIGHT]
        buffers = set(map(_plain, self.model.get("buffer_names") or ()))
        shared = {
            _plain(a): _plain(b) for a, b in dict(self.model.get("shared_params") or {}).items()
        }
        # Tied tensors are one view. Stage 3 saves empty ones, which say nothing unless they differ.
        owners: dict[View, list[str]] = {}
        for name in weights.keys() & self.module.keys():
            owners.setdefault(self.module[name], []).append(name)
        aliases, absent = {}, []
        for name, view in self.module.items():
            if name in weights:
                continue
            if not isinstance(view, View) or name.endswith("_extra_state"):
                self.extra_state[name] = view
            elif self.is_stage_3 and shared.get(name) in weights:
                aliases[name] = shared[name]
            elif len(owners.get(view, ())) == 1 and (view.numel or self.is_stage_3):
                aliases[name] = owners[view][0]
            elif self.is_stage_3 and not view.numel and name not in buffers:
                absent.append(name)
            else:
                key = BUFFER if name in buffers else WEIGHT
                self._add(key, name, view.shape, [view], [(0, 0, view.numel)])
                owners |= {view: [name]} if view.numel else {}
        return aliases, absent

    def _add(
        self,
        key: str,
        name: str,
        shape: Shape,
        views: list[View],
        spans: Sequence[tuple[int, int, int]],
    ) -> None:
        """A span is the index of a view, and a start and a length in it."""
        pieces, reached = [], 0
        for index, start, length in spans:
            view = views[index]
            if start + length > view.numel or view.dtype != views[0].dtype:
                raise DamagedFile(view.record.path, f"has too little of {name}, or another dtype")
            most = _PIECE_BYTES // view.itemsize if view.is_contiguous else max(length, 1)
            for skip in range(0, length, most):
                run = Run(view, start + skip, min(most, length - skip))
                offset = view.record.offset + (view.start + run.start) * view.itemsize
                piece = ViewPiece(reached, run.length, view.record.path.name, offset, "")
                piece.run = run
                pieces.append(piece)
                reached += run.length
        stored = StoredTensor.model_construct(dtype=views[0].dtype, shape=(*shape,), pieces=pieces)
        self.tensors.setdefault(key, {})[name] = stored

    def _misfit(self, group: int) -> DamagedFile:
        problem = f"lists parameters for group {group} that don't add up to the ranks' shards"
        return DamagedFile(self.shards.models[0].path, problem)


def loss_scaler_of(optimizer: State) -> dict[str, float]:
    """As mylib's scaler saves itself. Stage 0 keeps the numbers in the optimizer's own dict."""
    scaler = optimizer.get("loss_scaler")
    state = scaler.state if isinstance(scaler, Pickled) else optimizer
    if state.get("last_overflow_iter") is None:
        return {}
    return {
        "scale": state["cur_scale"],
        "overflows_to_halve": state.get("cur_hysteresis", 1),
        "clean_steps": state["cur_iter"] - state["last_overflow_iter"] - 1,
    }


def _spans(bounds: list[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    while start < end:
        index = bisect_right(bounds, start) - 1
        length = min(end, bounds[index + 1]) - start
        yield index, start - bounds[index], length
        start += length


def _cut(shape: Shape, ranks: int, start: int) -> list[tuple[int, int, int]]:
    """Stage 3's equal parts, less the padding at the end."""
    numel = math.prod(shape)
    part = -(-numel // ranks)
    return [(rank, start, max(0, min(part, numel - rank * part))) for rank in range(ranks)]


def _torch_key(key: str, group: State) -> str | None:
    """DeepSpeed's CPU Adagrad and Lion use Adam's names, and Lion never touches the second."""
    if key == "exp_avg_sq" and group.keys() - {"params", "initial_lr"} == _CPU_ADAGRAD_OPTIONS:
        return "sum"
    return None if key == "exp_avg_sq" and "betas" in group and "eps" not in group else key


def _array_keys(state: State, master: View) -> list[str]:
    """A parameter that is one number has moments that look like counts."""
    tensors = {key: value for key, value in state.items() if isinstance(value, View)}
    return [
        key for key, view in tensors.items() if view.shape or not (master.shape or key in _COUNTS)
    ]


def _scalars(state: State, master: View) -> State:
    arrays = _array_keys(state, master)
    return {
        key: value.item() if isinstance(value, View) else value
        for key, value in state.items()
        if isinstance(value, int | float | View) and key not in arrays
    }


def _total(shapes: dict[str, Shape]) -> int:
    return sum(map(math.prod, shapes.values()))


def _plain(name: str) -> str:
    """Less torch.compile's prefix, as in mylib's own saves."""
    return name.replace("_orig_mod.", "")
