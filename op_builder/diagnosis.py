"""Runs compilers, and turns what they print into a first error and a likely cure."""

import os
import re
import shlex
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

# Far beyond any build here; a compiler that hangs must not hold up training for ever.
TIME_LIMIT_SECONDS = 600.0

_ERROR = re.compile(
    r"\berror\b ?(:|#)|\bfatal\b|undefined reference|cannot find|not found|No space left", re.I
)
_CURES = {
    r"Python\.h": "install this Python's headers (apt-get install python3-dev)",
    r"No space left|Disk quota": "free some disk space, or set MYLIB_CACHE to another disk",
    r"Killed signal|out of memory|Cannot allocate|SIGKILL": "free some memory and build again",
    r"unsupported GNU version|unsupported clang version": (
        "set CXX to an older compiler that this nvcc accepts, or use NVRTC, which needs none"
    ),
    r"execute 'cc1plus|find (-lstdc\+\+|crt.\.o)|(cstddef|features\.h)(: No such|' file not)": (
        "install a whole C++ toolchain (apt-get install g++)"
    ),
    r"unrecognized (command.line )?option|unknown argument|invalid value .*-std": (
        "set CXX to g++ 8, clang++ 7 or a later one, and check CXXFLAGS"
    ),
    r"nvrtc-builtins": "reinstall the nvidia-cuda-nvrtc package, whose builtins library is missing",
    r"invalid target ID|unsupported (HIP )?gpu architecture|invalid value for --gpu-arch": (
        "remove that arch from the arch list, or use a compiler that knows it"
    ),
    r"(?s)rtc\.py'? hiprtc .* --offload-arch=.*SIGSEGV": (
        "hipRTC crashes on an arch that it doesn't know, so check the arch list or use a newer ROCm"
    ),
    r"ROCm device library|hip_runtime\.h": "set ROCM_PATH to a whole ROCm installation",
}
_LAST_RESORT = (
    "try another compiler (CXX, CUDA_HOME or ROCM_PATH), "
    "or set MYLIB_CACHE to a folder made by `mylib build --output`"
)


class CompileFailure(Exception):
    def __init__(self, output: str) -> None:
        super().__init__(output)
        self.output = output


def run_tool(command: Sequence[str], folder: Path | None = None) -> str:
    """What the command printed. Raises CompileFailure, with that, if it fails in any way."""
    heading = f"$ {shlex.join(command)}\n"
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "LC_ALL": "C"},  # The patterns above are in English.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIME_LIMIT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileFailure(f"{heading}error: {error}\n") from error
    output = done.stdout.decode(errors="replace")
    if done.returncode < 0:
        output += f"\nerror: the compiler was ended by {signal.Signals(-done.returncode).name}\n"
    if done.returncode != 0:
        raise CompileFailure(heading + output)
    return output


def first_error(output: str) -> str:
    # Commands are echoed too, and may have any word in their paths.
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    said = [line for line in lines if not re.match(r"\$ |\[\d+/\d+\]|FAILED:|ninja: build", line)]
    errors = [line for line in said if _ERROR.search(line) and " -o " not in line]
    return (errors or said[::-1] or ["it failed and printed nothing"])[0][:400]


def likely_cure(output: str) -> str:
    for text in (first_error(output), output):
        for pattern, cure in _CURES.items():
            if re.search(pattern, text):
                return cure
    return _LAST_RESORT


def explain(op: str, compiler: str, output: str, log: Path) -> str:
    return (
        f"{op} failed to build with {compiler}.\n"
        f"  First error: {first_error(output)}\n"
        f"  Full log: {log}\n"
        f"  Likely cure: {likely_cure(output)}"
    )
