"""A simulated Databricks 14.3: a read-only base layer, a notebook's venv above it, a real kernel.

MYLIB_TEST_PYTHON names a Python 3.10; .ci/suites/platforms.sh provides one.
"""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from tests.environment.machines import HOSTS, write_machine
from tests.environment.real import TORCH_2_2, build_wheel, run, uv

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

# As the runtime ships them, but for torch: 2.1.2 is as wrong as its 2.0.1, and is on PyPI with
# nearly the CUDA libraries of the profile's torch, which a lower layer must not be trusted for.
RUNTIME = """
cloudpickle==2.0.0 databricks-sdk==0.1.6 filelock==3.9.0 fsspec==2023.6.0 ipykernel==6.25.0
ipython==8.14.0 ipywidgets==7.7.2 jinja2==3.1.2 mlflow-skinny==2.9.2 networkx==2.8.4
ninja==1.11.1.1 numpy==1.23.5 packaging==23.2 pip==22.3.1 platformdirs==2.5.2 psutil==5.9.0
pybind11==2.11.1 pydantic==1.10.6 pyyaml==6.0 setuptools==65.6.3 sympy==1.11.1 torch==2.1.2
tqdm==4.64.1 typing-extensions==4.4.0 xxhash==3.4.1
"""
TRAIN = """
import mlflow, torch

def train(config):
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(inputs := torch.randn(160, 8), inputs.sum(1, True))
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))
    engine, _, loader, _ = mylib.initialize(model=model, training_data=data, config=config)
    for x, y in loader:
        engine.backward((engine(x) - y).square().mean())
        engine.step()
    return str(torch.__version__), torch.distributed.get_world_size(), engine.full_state_dict()

config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.03}},
    "zero_optimization": {"stage": 2},
    "kernels": "strict",
}
launched = mylib.launch(train, args=(config,), nproc=2)
build, ranks, weights = launched.result()
assert (build, ranks, weights["0.weight"].shape) == ("2.2.2+cu121", 2, (16, 8))

client = mlflow.MlflowClient()
assert mlflow.__version__ == "2.9.2"
assert client.get_run(launched.mlflow_run_id).info.status == "FINISHED"
history = client.get_metric_history(launched.mlflow_run_id, "train/loss")
losses = [point.value for point in sorted(history, key=lambda point: point.step)]
assert len(losses) == 20 and sum(losses[-5:]) < sum(losses[:5]) / 4, losses
"""


class Notebook:
    def __init__(self, command, folder, variables):
        from jupyter_client import KernelManager
        from jupyter_client.kernelspec import KernelSpec

        self.manager = KernelManager()
        argv = [*map(str, command), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        self.manager.start_kernel(cwd=folder, env=os.environ | variables)
        self._connect()

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=300)

    def restart(self):
        self.client.stop_channels()
        self.manager.restart_kernel(now=True)
        self._connect()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def cell(self, code, raises=None):
        """Run a cell; return what it showed, and the message of the error that it should raise."""
        shown = []

        def keep(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/html", ""))

        reply = self.client.execute_interactive(code, output_hook=keep, timeout=1200)["content"]
        assert reply.get("ename") == raises, "\n".join([*shown, *reply.get("traceback", ())])
        return "".join(shown) + reply.get("evalue", "")


def folders_under(root):
    return [Path(folder) for folder, _, _ in os.walk(root)]


@pytest.fixture
def layers(tmp_path):
    python = os.environ.get("MYLIB_TEST_PYTHON") or pytest.skip("MYLIB_TEST_PYTHON is not set")
    base, top = tmp_path / "databricks/python3", tmp_path / "pythonEnv-notebook"
    for venv in (base, top):
        uv("venv", "--python", python, venv)
    uv("pip", "install", "--python", base, *RUNTIME.split())
    (top / "lib/python3.10/site-packages/sites.pth").write_text(
        f"import site; site.addsitedir({str(base / 'lib/python3.10/site-packages')!r})\n"
    )
    for folder in folders_under(base):
        folder.chmod(stat.S_IRUSR | stat.S_IXUSR)
    yield base, top
    for folder in folders_under(base):
        folder.chmod(stat.S_IRWXU)
    for venv in (base, top):
        shutil.rmtree(venv)


def test_from_pip_install_to_a_run_in_mlflow(layers, tmp_path):
    base, top = layers
    python = top / "bin/python"
    variables = {
        "DATABRICKS_RUNTIME_VERSION": "14.3",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MYLIB_CACHE": str(tmp_path / "kernels"),
    }
    # Root ignores file modes unless it gives up the right to.
    as_user = ["setpriv", "--inh-caps=-all", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    wheel, notebook = build_wheel(tmp_path), Notebook([*as_user, python], tmp_path, variables)
    bootstrap = f"import mylib\nmylib.bootstrap({str(TORCH_2_2)!r})"
    try:
        notebook.cell(f"open({str(base / 'trial')!r}, 'w')", raises="PermissionError")
        assert notebook.cell("import torch; print(torch.__version__)") == "2.1.2+cu121\n"
        notebook.cell(f"%pip install --quiet '{wheel}[databricks]'")
        added = {path.name.split("-")[0] for path in top.glob("lib/*/site-packages/*.dist-info")}
        assert {"mylib", "pydantic"} <= added
        assert not added & {"torch", "numpy", "mlflow", "mlflow_skinny", "ipywidgets"}

        shown = notebook.cell(bootstrap, raises="RestartRequired")
        assert "torch 2.1.2+cu121 -> 2.2.2+cu121" in shown
        assert "dbutils.library.restartPython()" in shown

        notebook.restart()
        shown = notebook.cell(bootstrap)
        assert "To install" not in shown and "Ready: torch 2.2.2+cu121 on the CPU." in shown
        report = json.loads(notebook.cell("import json; print(json.dumps(_.to_dict()))"))
        assert report["torch"]["location"].startswith(str(top))
        assert [copy["version"] for copy in report["torch"]["shadows"]] == ["2.1.2+cu121"]
        assert report["torch"]["archs"] == ["5.0", "6.0", "7.0", "7.5", "8.0", "8.6", "9.0"]
        assert [op["status"] for op in report["ops"]] == ["ready"] * 3, report["ops"]
        assert "nvrtc 12.1" in report["ops"][-1]["reason"]

        notebook.cell(TRAIN)
    finally:
        notebook.close()

    # The shipped profiles themselves, on this Python, as far as they go without PyTorch's index.
    write_machine(HOSTS["K80"], tmp_path)
    k80 = variables | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    k80["CUDA_VISIBLE_DEVICES"] = "0"  # The tests hide the machine's own GPUs.
    plan = run(python, "-m", "mylib", "bootstrap", "--dry-run", **k80)
    assert "no code for Tesla K80" in plan and "databricks-14.3-cu118 is made for this" in plan
    assert "torch 2.2.2+cu121 -> 2.2.1+cu118" in plan
    text = run(python, "-m", "mylib", "report", "--profile", "databricks-14.3-cu118", status=1)
    assert "pins torch 2.2.1+cu118, but what loads is 2.2.2+cu121" in text
