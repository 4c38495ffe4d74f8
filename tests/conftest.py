import os

import pytest

from tests import devices
from tests.ranks import Ranks

devices.switch_on()
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
)
# A test must never write to the developer's own tracking server.
os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(scope="session")
def ranks():
    pools = Ranks()
    yield pools
    pools.close()


@pytest.fixture(params=["torch"] if devices.ON_GPU else ["shared", "torch"])
def transport(request, monkeypatch):
    """Runs a test on each of the device's transports."""
    monkeypatch.setenv("MYLIB_TRANSPORT", request.param)
    return request.param


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that are for another device."""
    absent = {"cpu": devices.ON_GPU, "gpu": not devices.ON_GPU}
    absent["simulated"] = devices.CHOSEN != "simulated"
    others = {item for item in items if any(absent.get(m.name) for m in item.iter_markers())}
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]
