"""A plan: the options that were tried, the one that was chosen, and how they print."""

import json
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from mylib.config.memory import PLACES, Estimate, Machine, ModelShape, Part, Place, Strategy
from mylib.config.traffic import Traffic
from mylib.errors import ConfigError
from mylib.tracking.redact import redact

_COLUMNS = ("state", "extras", "activations", "device", "host", "disk", "sent/step")
_LINK_COLUMNS = ("link/step", "seconds")
_KINDS = {  # A character for the terminal, and a colour that colour-blind readers can tell apart.
    "weights": ("w", "#0072b2"),
    "gradients": ("g", "#56b4e9"),
    "optimizer": ("o", "#009e73"),
    "extras": ("x", "#cc79a7"),
    "activations": ("a", "#e69f00"),
}
_BAR_CHARACTERS = 16


@dataclass(frozen=True)
class Option:
    """One stage and placement."""

    strategy: Strategy
    memory: Estimate
    traffic: Traffic
    """In an optimizer step."""
    fits: bool

    @property
    def bytes_sent(self) -> int:
        return self.traffic.sent

    @property
    def label(self) -> str:
        optimizer, weights = self.strategy.optimizer_place, self.strategy.parameter_place
        offloaded = "all" if weights != "device" else "optimizer"
        suffix = f", {offloaded} on {optimizer}" if optimizer != "device" else ""
        if self.strategy.stage and self.strategy.shard_ranks:
            suffix += f", in groups of {self.strategy.shard_ranks}"
        if self.strategy.stage == 3 and self.strategy.hpz_ranks > 1:
            suffix += f", hpZ {self.strategy.hpz_ranks}"
        return f"stage {self.strategy.stage}{suffix}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "stage": self.strategy.stage,
            "optimizer_place": self.strategy.optimizer_place,
            "parameter_place": self.strategy.parameter_place,
            "model_state": self.memory.model_state,
            **{place: self.memory.total(place) for place in PLACES},
            "parts": [asdict(part) for part in self.memory.parts],
            "shard_ranks": self.strategy.shard_ranks,
            "hpz_ranks": self.strategy.hpz_ranks,
            "bytes_sent": self.bytes_sent,
            "traffic": asdict(self.traffic),
            "fits": self.fits,
        }


@dataclass(frozen=True, repr=False)
class Plan:
    """Prints as a table with bars, and shows as HTML in a notebook. All sizes are one rank's."""

    name: str
    shape: ModelShape
    ranks: int
    machine: Machine
    options: tuple[Option, ...]
    best: Option | None
    """The fastest option that fits."""
    notes: tuple[str, ...]
    settings: dict[str, Any] | None
    sequence_length: int | None = None
    """The one that was given, or the longest that fits if that was asked for."""
    link_speed: float | None = None
    """Between machines, in bytes a second, if the plan is for several."""

    @property
    def config(self) -> dict[str, Any]:
        """The config that was given, with the best option's stage and placement."""
        if self.settings is None:
            raise ConfigError(self.notes[-1])
        return deepcopy(self.settings)

    def to_dict(self) -> dict[str, Any]:
        return {
            "parameters": self.shape.parameters,
            "trainable": self.shape.trainable,
            "ranks": self.ranks,
            "sequence_length": self.sequence_length,
            "machine": asdict(self.machine),
            "link_speed": self.link_speed,
            "options": [option.to_dict() for option in self.options],
            "notes": list(self.notes),
            "config": deepcopy(self.settings),
        }

    def __repr__(self) -> str:
        return _as_text(self)

    def _repr_html_(self) -> str:
        return _as_html(self)


def _as_text(plan: Plan) -> str:
    unit, divisor = _unit(plan)
    columns = _columns(plan)
    left = max(len(option.label) for option in plan.options)

    def row(label: str, cells: list[str] | tuple[str, ...], verdict: str = "") -> str:
        padded = (cell.rjust(max(7, len(head))) for cell, head in zip(cells, columns, strict=True))
        return " ".join([label.ljust(left), *padded, verdict]).rstrip()

    lines = [*_heading(plan), "", row(f"{unit} per rank", columns)]
    lines += [row(o.label, _cells(plan, o, divisor), _verdict(plan, o)) for o in plan.options]
    places = _places(plan)
    lines += ["", " " * left + "".join(f"  {p:<{_BAR_CHARACTERS + 2}}" for p in places).rstrip()]
    for option in plan.options:
        bars = (_text_bar(_shares(plan, option, place)) for place in places)
        lines.append(" ".join([option.label.ljust(left), *bars]).rstrip())
    key = ", ".join(f"{character} {kind}" for kind, (character, _) in _KINDS.items())
    lines += [f"{key}; > is more than there is", "", *_closing(plan, unit, divisor)]
    return "\n".join([*lines, *([json.dumps(redact(plan.settings))] if plan.settings else [])])


def _as_html(plan: Plan) -> str:
    unit, divisor = _unit(plan)
    places = _places(plan)
    heads = (f"{unit} per rank", *_columns(plan), "", *places)
    rows = ["".join(f"<th>{head}</th>" for head in heads)]
    for option in plan.options:
        label = f"<b>{option.label}</b>" if option is plan.best else option.label
        bars = (_svg_bar(_shares(plan, option, place), place) for place in places)
        cells = (*_cells(plan, option, divisor), _verdict(plan, option), *bars)
        rows.append(
            f'<td style="text-align:left;white-space:nowrap">{label}</td>'
            + "".join(f'<td style="text-align:right">{cell}</td>' for cell in cells)
        )
    key = " ".join(f'<span style="color:{c}">■</span> {kind}' for kind, (_, c) in _KINDS.items())
    settings = escape(json.dumps(redact(plan.settings), indent=2))
    config = f"<pre>{settings}</pre>" if plan.settings else ""
    return (
        f"<div><p>{'<br>'.join(map(escape, _heading(plan)))}</p>"
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        f"<p>{key} ▶ more than there is</p>"
        f"<p>{'<br>'.join(map(escape, _closing(plan, unit, divisor)))}</p>{config}</div>"
    )


def _unit(plan: Plan) -> tuple[str, int]:
    return ("GB", 10**9) if plan.options[0].memory.total("device") >= 5e9 else ("MB", 10**6)


def _heading(plan: Plan) -> list[str]:
    shape, machine, strategy = plan.shape, plan.machine, plan.options[0].strategy
    trained = f" ({shape.trainable:,} trained)" * (shape.trainable != shape.parameters)
    gpu = f"{machine.device / 1e9:.1f} GB on its GPU, " * machine.gpu
    return [
        f"{plan.name}: {shape.parameters:,} parameters{trained}, in {8 * strategy.width} bits.",
        f"{plan.ranks:,} rank{'s, each' * (plan.ranks > 1)} with {gpu}{machine.host / 1e9:.1f} GB "
        f"of host memory and {machine.disk / 1e9:,.0f} GB of disk.",
    ]


def _closing(plan: Plan, unit: str, divisor: int) -> Iterator[str]:
    shown = plan.best or plan.options[-1]
    extras = [
        f"{p.name} {p.bytes / divisor:,.1f}" for p in shown.memory.parts if _kind(p) == "extras"
    ]
    yield "State is the weights, gradients and optimizer state that the ZeRO paper counts."
    yield f"mylib's extras in {shown.label} ({unit}): {', '.join(extras) or 'none'}."
    if plan.link_speed:
        yield (
            f"link/step leaves each machine of {shown.strategy.machine_ranks} rank(s). Seconds are "
            f"a step's communication at {plan.link_speed * 8 / 1e9:g} Gbit/s, with no overlap."
        )
    yield from plan.notes
    if plan.best:
        yield f"The fastest that fits is {plan.best.label}:"


def _kind(part: Part) -> str:
    return part.name if part.name in _KINDS else "extras"


def _columns(plan: Plan) -> tuple[str, ...]:
    return _COLUMNS + _LINK_COLUMNS * bool(plan.link_speed)


def _cells(plan: Plan, option: Option, divisor: int) -> list[str]:
    memory = option.memory
    by_kind = (sum(p.bytes for p in memory.parts if _kind(p) == kind) for kind in _COLUMNS[1:3])
    sizes = (memory.model_state, *by_kind, *map(memory.total, PLACES), option.bytes_sent)
    cells = [f"{size / divisor:,.1f}" if size else "-" for size in sizes]
    link = [f"{option.traffic.over_link / divisor:,.1f}", f"{option.traffic.seconds:,.2f}"]
    return cells + link * bool(plan.link_speed)


def _verdict(plan: Plan, option: Option) -> str:
    return "best" if option is plan.best else "fits" if option.fits else "no"


def _places(plan: Plan) -> tuple[Place, ...]:
    return PLACES if plan.machine.gpu else ("device", "disk")


def _shares(plan: Plan, option: Option, place: Place) -> dict[str, float]:
    """How much of a place's room each kind of thing takes."""
    sizes: Counter[str] = Counter()
    for part in option.memory.parts:
        if part.place == place or (
            not plan.machine.gpu and (part.place, place) == ("host", "device")
        ):
            sizes[_kind(part)] += part.bytes
    return {kind: sizes[kind] / max(1, getattr(plan.machine, place)) for kind in _KINDS}


def _text_bar(shares: dict[str, float]) -> str:
    bar, filled = "", 0.0
    for kind, share in shares.items():
        filled = min(1.0, filled + share)
        bar = bar.ljust(round(filled * _BAR_CHARACTERS), _KINDS[kind][0])
    return f"[{bar:<{_BAR_CHARACTERS}}{'>' if sum(shares.values()) > 1 else ']'} "


def _svg_bar(shares: dict[str, float], place: Place) -> str:
    shapes, x, total = ['<rect width="100" height="12" fill="#8883"/>'], 0.0, sum(shares.values())
    for kind, share in shares.items():
        if (width := min(100 - x, 100 * share)) > 0:
            shapes.append(
                f'<rect x="{x:.1f}" width="{width:.1f}" height="12" fill="{_KINDS[kind][1]}"/>'
            )
            x += width
    if total > 1:
        shapes.append('<path d="M102 0l8 6l-8 6z" fill="currentColor"/>')
    title = f"<title>{total:.0%} of the {place}</title>"
    return f'<svg role="img" width="110" height="12">{title}{"".join(shapes)}</svg>'
