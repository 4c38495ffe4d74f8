"""The step that the fused optimizers share: parameters become spans, and spans one kernel call."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import torch
from torch import Tensor

from mylib import ops
from mylib.torch_versions import add_each, never_compiled, sparing_compiler

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

_NON_NEGATIVE = ("lr", "eps", "weight_decay", "lr_decay", "initial_accumulator_value")


class FusedOptimizer(torch.optim.Optimizer):
    """A torch optimizer whose state has torch's keys, and stays in float32 for 16-bit weights."""

    def rule(self, group: Group) -> ops.Rule:
        """The rule that a group's current options describe."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        self._check_options(self.defaults | param_group)
        sparing_compiler(torch.optim.Optimizer.add_param_group)(self, param_group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            _update_uncompiled(self)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        exact: list[tuple[Tensor, str, Tensor]] = []

        def restore(_: object) -> None:
            # torch has just rounded the state to each parameter's dtype.
            for param, key, saved in exact:
                self.state[param][key] = _new_state(param).copy_(saved)

        # As hooks, so that both come between the user's own.
        with (
            self.register_load_state_dict_pre_hook(lambda _, d: exact.extend(self._checked(d))),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked(self, state_dict: dict[str, Any]) -> Iterator[tuple[Tensor, str, Tensor]]:
        """Each parameter's saved state, by key. Groups of other lengths are torch's to refuse."""
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=False):
            self._check_options(self.defaults | saved_group)
            keys = self.rule(group).state_keys
            for param, index in zip(group["params"], saved_group["params"], strict=False):
                saved = state_dict["state"].get(index)
                for key in keys if saved else ():
                    if key not in saved or saved[key].shape != param.shape:
                        found = f"shape {list(saved[key].shape)}" if key in saved else "none"
                        raise ValueError(
                            f"{type(self).__name__} needs {key} of shape {list(param.shape)} for "
                            f"parameter {index}, and the state dict has {found}; it is from "
                            "another model or another kind of optimizer"
                        )
                    yield param, key, saved[key]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Groups saved by torch's optimizers lack our options, and old ones count steps in an int.
        for group in self.param_groups:
            for option, default in self.defaults.items():
                group.setdefault(option, default)
        for entry in self.state.values():
            if "step" in entry:
                entry["step"] = _new_counter(float(entry["step"]))

    def _check_options(self, group: Group) -> None:
        name = type(self).__name__
        for option in _NON_NEGATIVE:
            value = group.get(option, 0)
            # YAML reads 1e-3 as text.
            if isinstance(value, str | None) or not value >= 0:
                raise ValueError(f"{name}: {option} is {value!r}; expected a number, 0 or more")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{name}: betas is {betas}; expected two numbers in [0, 1)")
        if not 0 <= group.get("min_coeff", 0) <= group.get("max_coeff", 0):
            raise ValueError(f"{name}: expected 0 <= min_coeff <= max_coeff")
        if group.get("amsgrad"):
            raise ValueError(f"{name} has no amsgrad; use torch.optim.Adam or AdamW for that")

    def _update(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__} counts steps on the host, so a CUDA graph would repeat one "
                "step's settings; call step() outside the graph"
            )
        copies: list[tuple[Tensor, Tensor]] = []
        # Everything is checked before anything is updated, so that a refused step changes nothing.
        calls = [call for group in self.param_groups for call in self._calls(group, copies)]
        for rule, batch, step in calls:
            ops.update(rule, batch, step=step)
        for original, copy in copies:
            original.copy_(copy)
        updated = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        if updated:
            add_each([self.state[param]["step"] for param in updated], 1)
        # Kernels write behind autograd's back; a graph that saved the old weights must notice.
        for param in updated:
            torch.autograd.graph.increment_version(param)

    def _calls(
        self, group: Group, copies: list[tuple[Tensor, Tensor]]
    ) -> list[tuple[ops.Rule, ops.Batch, int]]:
        """One for each device and step count in the group."""
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError(
                f"{type(self).__name__} was given a parameter twice; list tied weights only once"
            )
        rule = self.rule(group)
        spans: dict[tuple[torch.device, int], list[ops.Span]] = defaultdict(list)
        for param in group["params"]:
            if param.grad is None:
                continue
            if param.grad.is_sparse:
                raise RuntimeError(
                    f"{type(self).__name__} was given a sparse gradient; build the embedding with "
                    "sparse=False, or give that parameter to torch.optim.SparseAdam"
                )
            state = self._state_of(param, rule)
            span = _span_of(param, [state[key] for key in rule.state_keys], copies)
            spans[param.device, int(state["step"].item()) + 1].append(span)
        return [(rule, ops.Batch(members), step) for (_, step), members in spans.items()]

    def _state_of(self, param: Tensor, rule: ops.Rule) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[param]
        if not state:
            state["step"] = _new_counter(0)
            value = rule.initial_value
            for key in rule.state_keys:
                state[key] = _new_state(param).fill_(
                    value * (1 + 1j) if param.is_complex() else value
                )
        return state


_update_uncompiled = never_compiled(
    lambda optimizer: optimizer._update(),
    "its kernels get bare addresses, whose tensors a compiled step would see no need to keep",
)


def _new_counter(steps: float) -> Tensor:
    return torch.tensor(steps, dtype=torch.float32, device="cpu")


def _new_state(param: Tensor) -> Tensor:
    return torch.empty_like(param, dtype=torch.promote_types(param.dtype, torch.float32))


def _span_of(param: Tensor, state: list[Tensor], copies: list[tuple[Tensor, Tensor]]) -> ops.Span:
    """Lines the tensors up element by element. Any that must be copied for it joins `copies`."""
    assert param.grad is not None
    tensors = [param, param.grad, *state]
    if param.is_complex():
        tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
    if not all(map(Tensor.is_contiguous, tensors)):
        # In the parameter's own memory order, channels_last and transposed weights need no copy.
        order = sorted(range(tensors[0].dim()), key=tensors[0].stride, reverse=True)
        views = [tensor.permute(order) for tensor in tensors]
        tensors = [view.contiguous() for view in views]
        written = [0, *range(2, len(views))]
        copies += [(views[i], tensors[i]) for i in written if tensors[i] is not views[i]]
    return ops.Span(tensors[0], tensors[1], tuple(tensors[2:]))
