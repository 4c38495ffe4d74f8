"""The report, and its three forms: text, HTML and JSON. Each gives the verdict first."""

import html
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mylib.environment.install.planning import Plan
from mylib.environment.reporting.verification import KEPT
from mylib.redaction import redact_text

_FORMAT = 1
_OP_STATUSES = {
    "ready": "ready",
    "buildable": "builds on first use",
    "unavailable": "not built, and optional",
    "failed": "failed to build, and optional",
}


@dataclass(frozen=True, repr=False)
class Report:
    """Whether an environment is ready to train, and what is in it."""

    problems: tuple[str, ...] = ()
    fix: str | None = None
    notes: tuple[str, ...] = ()
    facts: dict[str, Any] = field(default_factory=dict)
    plan: Plan | None = None  # what a dry run would install
    cautions: tuple[str, ...] = ()  # the notes that bootstrap prints unasked

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        if not self.ok:
            return redact_text(" ".join(filter(None, ["Not ready:", self.problems[0], self.fix])))
        torch, devices = self.facts["torch"], self.facts["devices"]
        usable = torch["cuda"] or torch["hip"]
        count = len(devices) if usable else 0
        where = f"{count} GPU{'s' * (count > 1)}" if count else "the CPU"
        return f"Ready: torch {torch['version']} on {where}."

    def to_dict(self) -> dict[str, Any]:
        changes = self.plan.changes if self.plan else ()
        return {
            "format": _FORMAT,
            "ok": self.ok,
            "verdict": self.verdict,
            "problems": list(map(redact_text, self.problems)),
            "fix": self.fix,
            "notes": list(map(redact_text, self.notes)),
            "plan": [{"name": each.name, "old": each.old, "new": each.new} for each in changes],
            **json.loads(json.dumps(self.facts), object_hook=_without_secrets),
        }

    def __str__(self) -> str:
        rows = [(label, redact_text(text)) for label, text in self._rows()]
        width = max(len(label) for label, _ in rows)
        indent = "\n" + " " * (width + 4)
        lines = [f"  {label:<{width}}  {indent.join(text.splitlines())}" for label, text in rows]
        return "\n".join([self.verdict, "", *lines])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        cell = "text-align:left;vertical-align:top;white-space:pre-wrap;padding:2px 12px 2px 0"
        rows = "".join(
            f'<tr><th scope="row" style="{cell}">{html.escape(label)}</th>'
            f'<td style="{cell}">{html.escape(redact_text(text))}</td></tr>'
            for label, text in self._rows()
        )
        bar = f"border-left:4px solid {'#2e8540' if self.ok else '#d04437'};padding:4px 8px"
        verdict = f'<p style="{bar}"><strong>{html.escape(self.verdict)}</strong></p>'
        return f"<div>{verdict}<table>{rows}</table></div>"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield from (("problem", problem) for problem in self.problems[1:])
        yield from (("note", note) for note in self.notes)
        python, platform = self.facts["interpreter"], self.facts["platform"]
        yield (
            "interpreter",
            f"Python {python['version']} ({python['kind']}), {python['executable']}",
        )
        yield "installs into", python["site"]
        name = _join(" ", platform["name"], platform["runtime"])
        glibc = platform["glibc"] and f"glibc {platform['glibc']}"
        yield "platform", _join(", ", name, f"{platform['system']} {platform['machine']}", glibc)
        yield from self._profile_rows()
        yield from self._torch_rows()
        if self.facts["torch"]["location"]:
            yield "add packages", self.facts["pip"]
        ours = self.facts["mylib"]
        commit = ours["commit"] and f"(commit {ours['commit'][:10]})"
        yield "mylib", _join(" ", ours["version"], commit, f"in {ours['location']}")
        tools = [
            f"{tool['name']}: {tool['version']}, {tool['path']}" for tool in self.facts["tools"]
        ]
        yield "compilers", "\n".join(tools) or "none found"
        yield "devices", "\n".join(self._device_lines())
        if memory := self.facts["shared_memory"]:
            yield "shared memory", f"{_size(memory['free'])} free of {_size(memory['total'])}"
        for op in self.facts["ops"]:
            status = _OP_STATUSES.get(op["status"], op["status"])
            yield f"op {op['name']}", _join(": ", status, op["reason"])
        yield "op quantizer", "ready: it uses those kernels, or else torch's operators"
        for op in self.facts["torch_ops"]:
            yield f"op {op['name']}", _join(": ", op["status"], op["reason"])

    def _profile_rows(self) -> Iterator[tuple[str, str]]:
        profile = self.facts["profile"]
        if profile is None:
            yield "profile", "none; the installed torch is used as it is"
            return
        name = (
            "the torch that was already installed" if profile["name"] == KEPT else profile["name"]
        )
        yield "profile", f"{name} ({profile['torch']})"
        yield "drift", "\n".join(profile["drift"]) or "none"

    def _torch_rows(self) -> Iterator[tuple[str, str]]:
        torch = self.facts["torch"]
        if torch["location"] is None:
            yield "torch", "not installed"
            return
        failure = torch["error"] and "(fails to load)"
        yield "torch", _join(" ", torch["version"], f"in {torch['location']}", failure)
        if torch["cuda"] or torch["hip"]:
            toolkit = f"HIP {torch['hip']}" if torch["hip"] else f"CUDA {torch['cuda']}"
            yield "built for", _join(": ", toolkit, " ".join(torch["archs"]))
        for copy in torch["shadows"]:
            yield "shadows", f"{copy['version']} in {copy['location']}"

    def _device_lines(self) -> Iterator[str]:
        platform = self.facts["platform"]
        yield _join(
            ", ", f"{platform['cpus']} CPUs", platform["processor"], _size(platform["memory"])
        )
        for index, gpu in enumerate(self.facts["devices"]):
            memory = gpu["memory"] and _size(gpu["memory"])
            yield _join(", ", f"GPU {index}: {gpu['name']}", gpu["arch"], memory)
        if platform["driver"]:
            yield f"NVIDIA driver {platform['driver']}"


def _join(separator: str, *parts: str | None) -> str:
    return separator.join(part for part in parts if part)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _without_secrets(facts: dict[str, Any]) -> dict[str, Any]:
    return {
        key: redact_text(fact) if isinstance(fact, str) else fact for key, fact in facts.items()
    }
