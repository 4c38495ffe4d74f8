"""Real compilers and real processes. Most tests build async_io, the quickest op to build."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mylib import op_builder
from mylib.errors import BuildError
from mylib.op_builder import catalog, cxx, lifecycle
from mylib.op_builder.diagnosis import first_error, likely_cure
from tests.op_builder.tools import run_python, script, start_python, wait_until

LOAD = "from mylib import op_builder; print(op_builder.load('async_io').__file__)"
# Says when it has got as far as the lock.
LOAD_AND_TELL = (
    "import os, sys\n"
    "def tell(event, _):\n"
    "    if event == 'fcntl.flock': os.makedirs(f'waiting/{os.getpid()}', exist_ok=True)\n"
    f"sys.addaudithook(tell)\n{LOAD}"
)


@pytest.fixture
def only_async_io(monkeypatch):
    monkeypatch.setattr(lifecycle, "CPU_OPS", {"async_io": catalog.ASYNC_IO})


@pytest.fixture
def gated_compiler(tmp_path, monkeypatch):
    """The real compiler, behind a script that counts compilations and holds them until told."""
    here, real = shlex.quote(str(tmp_path)), shlex.join(cxx.compiler_command())
    body = f"""
        case " $* " in *" -c "*)
            echo >> {here}/compilations
            while [ ! -e {here}/go ]; do sleep 0.05; done
        esac
        exec {real} "$@"
    """
    monkeypatch.setenv("CXX", str(script(tmp_path / "gated", body)))
    yield
    (tmp_path / "go").touch()


def build_at_once(count, folder):
    builders = [start_python(LOAD_AND_TELL, cwd=folder) for _ in range(count)]
    wait_until(lambda: len(list(folder.glob("waiting/*"))) == count)
    (folder / "go").touch()
    return [builder.communicate()[0] for builder in builders]


def test_eight_builders_compile_once(tmp_path, gated_compiler):
    (loaded,) = set(build_at_once(8, tmp_path))
    assert Path(loaded.strip()).is_file()
    assert (tmp_path / "compilations").read_text() == "\n"


def test_every_rank_gets_the_first_error_the_log_and_a_cure(
    tmp_path, root, gated_compiler, monkeypatch
):
    monkeypatch.setenv("CXXFLAGS", "-nostdinc++ -include cstddef")
    outputs = build_at_once(4, tmp_path)
    (log,) = root.glob("*.log")
    for output in outputs:
        assert "cstddef" in output.partition("First error:")[2].splitlines()[0]
        assert f"Full log: {log}" in output
        assert "Likely cure: install a whole C++ toolchain" in output
    assert "cstddef" in log.read_text()
    assert (tmp_path / "compilations").read_text() == "\n"


def test_a_build_that_is_killed_does_not_hold_up_the_next(tmp_path, gated_compiler):
    compilations = tmp_path / "compilations"
    with start_python(LOAD) as first:
        wait_until(compilations.exists)
        first.kill()
    # Its ninja and compiler live on, and must not have kept the lock.
    second = start_python(LOAD)
    wait_until(lambda: compilations.read_text() == "\n\n", seconds=100)
    (tmp_path / "go").touch()
    assert Path(second.communicate()[0].strip()).is_file()


def test_odd_characters_in_paths(tmp_path, monkeypatch):
    odd = tmp_path / "a b$c:d'e\"f#g[h]ü"
    real = shlex.join(cxx.compiler_command())
    monkeypatch.setenv("CXX", str(script(odd / "c++", f'exec {real} "$@"')))
    monkeypatch.setenv("MYLIB_CACHE", str(odd / "new\nline"))
    assert run_python(LOAD).startswith(str(odd / "new\nline"))


def test_a_truncated_library_is_built_again_and_not_loaded():
    path = Path(run_python(LOAD).strip())
    size = path.stat().st_size
    os.truncate(path, size // 2)
    assert Path(run_python(LOAD).strip()).stat().st_size == size


def test_states_change_nothing_and_follow_the_flags(root, only_async_io, monkeypatch):
    assert [state.status for state in op_builder.states()] == ["buildable"]
    assert not root.exists()
    assert op_builder.build_all() == op_builder.states()
    assert [state.status for state in op_builder.states()] == ["ready"]
    monkeypatch.setenv("CXXFLAGS", "-march=native")  # which would break an older CPU, so is dropped
    assert [state.status for state in op_builder.states()] == ["ready"]
    monkeypatch.setenv("CXXFLAGS", "-g")
    assert [state.status for state in op_builder.states()] == ["buildable"]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "no C++ compiler was found"),
        ("CXX", "no-such-compiler", "CXX is 'no-such-compiler', which is not a program"),
        ("CXX", "false", "doesn't run"),
        ("CXXFLAGS", "'-g", "CXXFLAGS can't be split"),
    ],
)
def test_a_missing_compiler_is_a_state_with_a_reason(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    for state in [*op_builder.states(), *op_builder.build_all()]:
        assert state.status == "unavailable"
        assert message in state.reason
    with pytest.raises(BuildError):
        op_builder.load.__wrapped__("cpu_kernels")


def test_a_compiler_that_writes_nothing_is_a_failure(monkeypatch, only_async_io):
    monkeypatch.setenv("CXX", "true")
    (state,) = op_builder.build_all()
    assert state.status == "failed"
    assert "wrote no file" in state.reason


def test_builds_side_by_side_survive_a_slow_first_use_of_sysconfig(monkeypatch):
    monkeypatch.setenv("CXX", "true")  # Getting as far as the compiler is enough.
    build = (
        "import sys, time\n"
        "def delay(event, details):\n"
        "    if event == 'import' and details[0].startswith('_sysconfigdata'): time.sleep(1)\n"
        "sys.addaudithook(delay)\n"
        "from mylib import op_builder\n"
        "print(*(state.name for state in op_builder.build_all() if 'wrote no' in state.reason))"
    )
    assert run_python(build).split() == list(catalog.CPU_OPS)


@pytest.mark.thorough
def test_a_prebuilt_folder_works_elsewhere_read_only_with_no_compiler(tmp_path, root):
    command = [sys.executable, "-m", "mylib", "build", "--profile", "cpu", "--output"]
    done = subprocess.run([*command, tmp_path / "out"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "cpu_kernels: prebuilt" in done.stdout
    shutil.rmtree(root)
    moved = (tmp_path / "out").rename(tmp_path / "image")
    before = sorted(moved.rglob("*"))
    for path in [moved, *before]:
        path.chmod(0o555)

    check = (
        "import sys; from mylib import op_builder\n"
        "print(op_builder.load('cpu_kernels').variants[-1], op_builder.load('async_io').__name__,"
        " *{state.status for state in op_builder.states()}, 'torch' in sys.modules)"
    )
    for settings in ({"PATH": ""}, {"CXXFLAGS": "-g"}):
        environment = {**os.environ, "MYLIB_CACHE": str(moved), **settings}
        assert run_python(check, env=environment).split() == [
            "scalar",
            "async_io",
            "ready",
            "False",
        ]
    assert sorted(moved.rglob("*")) == before
    assert list((tmp_path / "tmp").iterdir()) == []


def test_the_command_fails_with_a_message_and_no_traceback(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-fno-such-option")
    command = [sys.executable, "-m", "mylib", "build", "--profile", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "-fno-such-option" in done.stderr
    assert "check CXXFLAGS" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("a.h:9:10: fatal error: Python.h: No such file or directory", "python3-dev"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "free some memory"),
        ("gcc: fatal error: cannot execute 'cc1plus': execvp: No such file", "install g++"),
        ("host_config.h:132:2: error: #error -- unsupported GNU version!", "older compiler"),
        ("error: the compiler was ended by SIGABRT", "try another compiler"),
    ],
)
def test_the_first_error_is_picked_out_and_given_a_cure(line, cure):
    output = (
        "$ /fatal/ninja\n[1/2] compiling a.cpp\nFAILED: a.o\n/fatal/c++ -c a.cpp -o a.o\n"
        f"a.cpp:1: warning: unused\n{line}\nb.cpp:2: error: a later one\nninja: build stopped\n"
    )
    assert first_error(output) == line
    assert cure in likely_cure(output)
