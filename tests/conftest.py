import gc
import os
from collections import defaultdict
from pathlib import Path

import pytest

from tests import devices
from tests.cases import covering_all_pairs
from tests.ranks import Ranks, end_imports

devices.switch_on()
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Or on some CPUs bitsandbytes would fetch this kernel from the hub as it is imported.
    LOCAL_KERNELS=f"kernels-community/quantization-bitsandbytes={os.devnull}",
    TOKENIZERS_PARALLELISM="false",
    # Tests share the cores, so an idle thread that spins holds up another test.
    OMP_WAIT_POLICY="PASSIVE",
    OPENBLAS_NUM_THREADS="1",
)
# A test must never write to the developer's own tracking server.
os.environ.pop("MLFLOW_TRACKING_URI", None)

_RANKS = pytest.StashKey()
HUGGING_FACE = ("transformers.trainer", "transformers.models.llama.modeling_llama", "peft")


@pytest.fixture(scope="session")
def ranks(request):
    users = ("hf", "drop_in", "finetuning", "inference")
    folders = [Path(__file__).with_name(name) for name in users]
    is_needed = any(item.path.parent in folders for item in request.session.items)
    # These libraries look for a GPU as they are imported, which a fork server must not do.
    pools = Ranks(HUGGING_FACE if is_needed and not devices.ON_GPU else ())
    request.config.stash[_RANKS] = pools
    yield pools
    pools.close()


def pytest_runtest_teardown(item):
    if pools := item.config.stash.get(_RANKS, None):
        pools.close_idle()


@pytest.fixture(params=["torch"] if devices.ON_GPU else ["shared", "torch"])
def transport(request, monkeypatch):
    """Runs a test on each of the device's transports."""
    monkeypatch.setenv("MYLIB_TRANSPORT", request.param)
    return request.param


def pytest_addoption(parser):
    parser.addoption(
        "--all-combinations", action="store_true", help="run the cases that CI leaves out"
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_collection():
    """What is imported lasts for the whole run, so the collector would walk it in vain."""
    gc.disable()
    yield
    end_imports()


@pytest.hookimpl(tryfirst=True)  # Before -m and -k, so that they don't change which pairs run.
def pytest_collection_modifyitems(config, items):
    left_out = _for_another_device(items)
    if not config.getoption("--all-combinations"):
        left_out |= {item for item in items if item.get_closest_marker("exhaustive")}
        left_out |= _beyond_pairwise(item for item in items if item not in left_out)
        left_out |= _on_the_other_transport(item for item in items if item not in left_out)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _for_another_device(items):
    absent = {"cpu": devices.ON_GPU, "gpu": not devices.ON_GPU}
    absent["simulated"] = devices.CHOSEN != "simulated"
    return {item for item in items if any(absent.get(m.name) for m in item.iter_markers())}


def _beyond_pairwise(items):
    tests, spare = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("pairwise"):
            tests[item.function].append(item)
    for cases in tests.values():
        # By identity, as a parameter's values needn't be hashable.
        needed = covering_all_pairs([list(map(id, c.callspec.params.values())) for c in cases])
        spare |= {case for index, case in enumerate(cases) if index not in needed}
    return spare


def _on_the_other_transport(items):
    """Of the cases that differ only in their transport, one is left out, in turn."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("alternating"):
            others = [value for name, value in item.callspec.params.items() if name != "transport"]
            cases[(item.function, *map(id, others))].append(item)
    return {twins[number % 2] for number, twins in enumerate(cases.values()) if len(twins) == 2}
