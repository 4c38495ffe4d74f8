"""The releases that mylib.hf is tested with. It overrides private methods, so it refuses others."""

from functools import cache
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from mylib.errors import MylibError

SUPPORTED = {"transformers": ">=4.50,<5.28", "accelerate": ">=1.4,<2"}


def require(user: str, *packages: str) -> None:
    """Raise, with the fix, unless `packages` are there in a known release that suits this torch."""
    if (torch := _installed("torch")) is None:
        raise MylibError(f"{user} needs torch. Install it with `mylib.bootstrap(extras=['hf'])`.")
    if problems := [problem for name in packages if (problem := _problem(name, torch))]:
        from mylib.environment import extra_advice

        raise MylibError(f"{user} needs {', and '.join(problems)}. {extra_advice('hf')}")


def is_supported(name: str) -> bool:
    return SpecifierSet(SUPPORTED[name]).contains(_installed(name) or "0", prereleases=True)


def _problem(name: str, torch: str) -> str | None:
    found = _installed(name)
    if found is None:
        return f"{name}, which isn't installed"
    if not is_supported(name):
        return f"{name}{SUPPORTED[name]}, but found {found}"
    if not (needed := _torch_needed_by(name)).contains(torch, prereleases=True):
        return f"a release of {name} that runs on torch {torch}, but {found} needs torch{needed}"
    return None


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@cache
def _torch_needed_by(name: str) -> SpecifierSet:
    """transformers lists torch only under an extra, but switches an older one off all the same."""
    needs = [
        Requirement(line) for line in metadata.requires(name) or () if line.startswith("torch")
    ]
    for need in needs:
        if need.name == "torch" and (not need.marker or need.marker.evaluate({"extra": "torch"})):
            return need.specifier
    return SpecifierSet()
