"""What one rank will hold, against what this machine gives it."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets

from mylib.config import Config, fitting, memory
from mylib.config.fields import is_auto
from mylib.config.memory import Estimate, Machine, ModelShape, Part, Place, Strategy
from mylib.display import parts, units
from mylib.display.markup import Markup, pill, tag
from mylib.errors import ConfigError, MylibError
from mylib.widgets.draft import STAGE, Review

_COLOURS = {"weights": "series-0", "gradients": "series-3", "optimizer": "series-1"}
_SIZE_HELP = (
    "Give a number of parameters, such as 124M or 7B, or a Hugging Face model's name or folder."
)
_DISK_IS_FULL = (
    "The disk is too small for what is offloaded to it. Free some space, choose a folder on a "
    "larger disk, or offload less."
)


def shape_of(model: Any) -> ModelShape:
    """From a module, a number of parameters, or text such as "7B"."""
    if callable(getattr(model, "parameters", None)) and not isinstance(model, type):
        return ModelShape.of_module(model)
    count = memory.parse_count(str(model)) if isinstance(model, str | int | float) else None
    if count is None or not 1 <= count < 1e15:
        raise ConfigError(f"{str(model)[:60]!r} is neither a model nor its size. {_SIZE_HELP}")
    return ModelShape.of_count(round(count))


def is_name(model: Any) -> bool:
    """Whether it names a Hugging Face model or its folder, and isn't a size that was mistyped."""
    if not isinstance(model, str):
        return isinstance(model, os.PathLike)
    return memory.parse_count(model) is None and ("/" in model or model[:1].isalpha())


def shape_of_named(name: "str | os.PathLike[str]") -> ModelShape:
    """Reads only the model's config, as `plan` does. That loads torch and transformers."""
    from mylib.planner.subjects import Workload, describe

    return describe(name, Config.load({}), Workload(None, 1, None, False), gpu=False).shape


def gauges(estimate: Estimate, machine: Machine) -> list[Markup]:
    """A bar for each kind of memory in use."""
    pools: dict[str, tuple[tuple[Place, ...], int]] = {
        "GPU": (("device",) if machine.gpu else (), machine.device),
        "RAM": (("host",) if machine.gpu else ("device", "host"), machine.host),
        "Disk": (("disk",), machine.disk),
    }
    return [
        _gauge(name, held, capacity)
        for name, (places, capacity) in pools.items()
        if (held := [part for part in estimate.parts if part.place in places])
    ]


def _gauge(name: str, held: Sequence[Part], capacity: int) -> Markup:
    sizes = Counter[str]()
    for part in held:
        sizes["buffers" if part.extra else part.name] += part.bytes
    used = sizes.total()
    scale = max(used, capacity)
    segments, keys = [], []
    for kind, nbytes in sizes.items():
        colour = _COLOURS.get(kind, "series-2")
        segments.append(tag(f"i.{colour}", style=f"width:{nbytes / scale:.2%}"))
        keys.append(tag(f"span.key.{colour}", f"{kind} ", tag("b", units.size(nbytes))))
    if used > capacity:
        segments.append(tag("span.limit", style=f"left:{capacity / scale:.2%}"))
    total = tag("span.end", tag("b", units.size(used)), f" of {units.size(capacity)} {name}")
    return tag("div.gauge", tag("div.meter.thick", *segments), tag("div.line", *keys, total))


class MemoryView:
    """The memory bar. It keeps the model's size and the last review, and follows both."""

    def __init__(self, model: Any, gpu_bytes: Sequence[int | None]) -> None:
        self._shape = None if model is None or is_name(model) else shape_of(model)
        self._gpu_bytes = min(filter(None, gpu_bytes), default=None)
        self._gpu_unknown = bool(gpu_bytes) and self._gpu_bytes is None
        self._review = Review(errors=())
        self._size_error = self._given = ""
        self.size = ipywidgets.Text(
            units.count(self._shape.parameters) if self._shape else "",
            placeholder="7B, or a model's name",
            continuous_update=False,
        )
        self.size.observe(self._on_size, "value")
        self.verdict = parts.html("", "grow")
        self.bars = parts.html()
        label = parts.html(tag("span.label", "Model"))
        top = parts.bar(self.verdict, label, parts.styled(self.size, "narrow"))
        self.widget = parts.styled(ipywidgets.VBox([top, self.bars]), "memory")
        if is_name(model):
            self._given = os.fspath(model)
            self.size.value = self._given

    def show(self, review: Review) -> None:
        self._review = review
        verdict, self.bars.value = self._describe()
        self.verdict.value = tag("div.line", tag("h4", "Memory per rank"), verdict)

    def learn(self, parameters: int) -> None:
        """A run has shown how large the model is."""
        if not self.size.value:
            self.size.value = units.count(parameters)

    def _describe(self) -> tuple[Markup | None, Markup]:
        config, ranks = self._review.config, self._review.ranks or 1
        if self._size_error:
            return None, tag("p.problem.bad", self._size_error)
        if self._shape is None:
            return tag("span.muted", "Give the model's size to see what fits."), Markup()
        if config is None:
            return tag("span.muted", "Correct the config to see what fits."), Markup()
        # Spark's ranks are on other hosts, taken here to be like this one with a rank on each.
        local_ranks = ranks if self._review.local else 1
        machine = Machine.here(local_ranks, self._gpu_bytes)
        if (free := _free_for_offload(config)) is not None:
            machine = replace(machine, disk=free // local_ranks)
        strategy, notes = replace(Strategy.of(config, ranks), gpu=machine.gpu), []
        if is_auto(config.value(STAGE)):
            strategy = fitting.choose(self._shape, strategy, ranks, machine, [STAGE])
            notes.append(f'"auto" would take stage {strategy.stage}.')
        estimate = memory.estimate(self._shape, strategy, ranks)
        if estimate.total("disk") > machine.disk:
            notes.append(_DISK_IS_FULL)
        elif not estimate.fits(machine):
            notes.append(fitting.next_saving(strategy, ranks, machine.gpu))
            notes += filter(None, [fitting.lossy_offer(self._shape, strategy, ranks, machine)])
        if self._gpu_unknown:
            notes.append("The GPU's size is unknown, so the bar shows RAM in its place.")
        notes.append("Activations come on top.")
        bars = tag("div.stack", *gauges(estimate, machine), tag("p.muted", " ".join(notes)))
        return None if self._gpu_unknown else _verdict(estimate, machine), bars

    def _on_size(self, change: dict[str, Any]) -> None:
        self._shape, self._size_error = None, ""
        text = change["new"].strip()
        # A word that was typed is more likely a slip than a model to look up on the hub.
        is_meant = text == self._given or "/" in text or os.path.isdir(text)  # noqa: PTH112
        try:
            if text:
                self._shape = shape_of_named(text) if is_name(text) and is_meant else shape_of(text)
        except MylibError as error:
            self._size_error = str(error) if _SIZE_HELP in str(error) else f"{error}\n{_SIZE_HELP}"
        self.show(self._review)


def _free_for_offload(config: Config) -> int | None:
    """The free bytes on the disk of the offload folder, which needn't exist yet."""
    for block in ("offload_optimizer", "offload_param"):
        if folder := config.value(f"zero_optimization.{block}.nvme_path"):
            with suppress(OSError, RuntimeError, ValueError):
                path = Path(folder).expanduser().absolute()
                return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
    return None


def _verdict(estimate: Estimate, machine: Machine) -> Markup:
    if estimate.fits(machine):
        return pill("Fits", "good")
    if Estimate((*estimate.parts, Part("activations", "device", 0))).fits(machine):
        return pill("Little room for activations", "warning")
    return pill("Doesn't fit", "bad")
