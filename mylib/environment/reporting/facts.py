"""What a report lists below its verdict, in the shape of its JSON."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mylib
from mylib.environment.host.interpreter import Package
from mylib.environment.host.machine import Host, read_processor
from mylib.environment.install.commands import pip_command
from mylib.environment.install.planning import Change
from mylib.environment.profiles.profile import Profile
from mylib.environment.reporting.survey import Survey
from mylib.environment.reporting.torch_ops import TORCH_OPS
from mylib.errors import BuildError
from mylib.op_builder import cxx, gpu_compilers
from mylib.processes import usable_cores


def gather(
    survey: Survey, host: Host, profile: Profile | None, drift: Sequence[Change]
) -> dict[str, Any]:
    import psutil

    interpreter, loaded, copies = survey.interpreter, survey.loaded, survey.copies
    versions: dict[str, str | None] = {name: each.version for name, each in survey.packages.items()}
    versions["torch"] = loaded.version or (copies[0].version if copies else None)
    return {
        "interpreter": {
            "executable": interpreter.executable,
            "version": interpreter.version,
            "kind": interpreter.kind,
            "site": str(interpreter.site),
        },
        "platform": {
            "name": host.platform,
            "runtime": host.runtime,
            "system": host.system,
            "machine": host.machine,
            "glibc": host.glibc,
            "driver": host.driver,
            "processor": read_processor(),
            "cpus": os.cpu_count(),
            "usable_cpus": usable_cores(),
            "memory": psutil.virtual_memory().total,
        },
        "profile": profile
        and {"name": profile.name, "torch": profile.torch, "drift": list(map(_drift, drift))},
        "torch": {
            "version": versions["torch"],
            "location": loaded.location or (str(copies[0].location) if copies else None),
            "cuda": loaded.cuda,
            "hip": loaded.hip,
            "archs": list(loaded.archs),
            "error": loaded.error,
            "shadows": [{"version": b.version, "location": str(b.location)} for b in copies[1:]],
        },
        "mylib": {
            "version": mylib.__version__,
            "location": str(Path(mylib.__file__).parent),
            "commit": _commit(survey.packages.get("mylib")),
        },
        "pip": pip_command("PACKAGE"),
        "tools": _tools(survey),
        "devices": [asdict(gpu) for gpu in host.gpus],
        "shared_memory": _shared_memory(),
        "torch_ops": [op.describe(versions) for op in TORCH_OPS.values()],
    }


def _drift(change: Change) -> str:
    if change.old is None:
        return f"{change.name} {change.new} is missing"
    found = f"{change.name} is {change.old}"
    return f"{found} ({change.why})" if change.why else f"{found}, not {change.new}"


def _commit(package: Package | None) -> str | None:
    with suppress(ValueError, KeyError):
        origin = json.loads((package and package.read("direct_url.json")) or "{}")
        return str(origin["vcs_info"]["commit_id"])
    checkout = Path(mylib.__file__).parents[1] / ".git"
    if checkout.exists() and (checkout.parent / "op_builder").exists():
        return _output_of("git", f"--git-dir={checkout}", "rev-parse", "HEAD").strip() or None
    return None


def _tools(survey: Survey) -> list[dict[str, str]]:
    """The compilers that matter to this torch. A CPU build has no use for a stray nvcc."""
    tools = []
    with suppress(BuildError):  # each op's own reason says what is missing
        found = cxx.find_compiler()
        tools.append(("C++", found.version, " ".join(found.command)))
    if target := survey.gpu_target():
        with suppress(BuildError):
            for each in gpu_compilers.find_compilers(target.vendor, target.version):
                tools.append((each.kind, each.version, str(each.path)))
    for name in ("ninja", "pybind11"):
        if package := survey.packages.get(name):
            tools.append((name, package.version, str(package.location)))
    return [{"name": name, "version": version, "path": path} for name, version, path in tools]


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _shared_memory() -> dict[str, int] | None:
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return {"total": usage.total, "free": usage.free}
