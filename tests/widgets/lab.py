"""A real JupyterLab on loopback, and a notebook in it as headless Chromium shows it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata

import nbformat

from tests.widgets.support import wait_for

PATIENCE_MS = 120_000

_QUIET_CHROMIUM = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
_QUIET_LAB = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextmanager
def serve(folder):
    """Yields the address of a file in `folder`, with {} for its name."""
    home, token = folder / ".jupyter", secrets.token_hex()
    for plugin, values in _QUIET_LAB.items():
        path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    variables = {
        "JUPYTER_CONFIG_DIR": home,
        "JUPYTER_DATA_DIR": home,
        "JUPYTER_RUNTIME_DIR": home,
        "JUPYTERLAB_SETTINGS_DIR": home / "settings",
        "JUPYTERLAB_WORKSPACES_DIR": home / "workspaces",
        "JUPYTER_TOKEN": token,
        "IPYTHONDIR": home,
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--port=0"]
    command += ["--ip=127.0.0.1", "--expose-app-in-browser", "--log-level=WARN"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    # JupyterLab 3 drops all its options if it doesn't know one.
    if not metadata.version("jupyterlab").startswith("3."):
        command += ["--LabApp.extension_manager=readonly"]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(command, cwd=folder, env=environment) as server:
        try:
            record = home / f"jpserver-{server.pid}.json"
            wait_for(lambda: record.exists() and record.read_text().rstrip().endswith("}"))
            port = json.loads(record.read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/{{}}?reset&token={token}"
        finally:
            server.terminate()


@contextmanager
def chromium():
    """Yields an empty page."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET_CHROMIUM)
        page = browser.new_page(viewport={"width": 1180, "height": 1500})
        page.set_default_timeout(PATIENCE_MS)
        yield page


class Notebook:
    """Loading JupyterLab costs more than most tests, so notebooks take turns in one page."""

    def __init__(self, page, address, folder, name, cells):
        self.page, self.path = page, folder / name
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        code = [nbformat.v4.new_code_cell(cell.strip()) for cell in cells]
        content = nbformat.v4.new_notebook(cells=code, metadata={"kernelspec": kernel})
        nbformat.write(content, self.path)
        if page.url != "about:blank":
            self.command("docmanager:open", path=name)
            self.wait_for_kernel("idle")
            return
        page.goto(address.format(name))
        self.wait_for_kernel("idle")
        # A file that vanishes while its folder is listed, as SQLite's journal does, opens a dialog.
        self.command("filebrowser:go-to-path", path="/", dontShowBrowser=True)
        page.wait_for_selector(f".jp-DirListing-item :text-is('{self.path.parent.name}')")
        self.command("application:toggle-left-area")

    def close(self):
        self.page.evaluate("""async () => {
            const notebook = window.jupyterapp.shell.currentWidget;
            await notebook.sessionContext.shutdown();
            notebook.dispose();
        }""")

    def reload(self):
        self.saved_outputs()
        self.page.reload()
        self.wait_for_kernel("idle")

    def restart_and_run_all(self):
        self.page.evaluate(
            "() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()"
        )
        self.wait_for_kernel("idle")
        self.command("notebook:run-all-cells")

    def wait_for_kernel(self, status):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === '{status}'")

    def command(self, name, **arguments):
        script = "([name, given]) => { window.jupyterapp.commands.execute(name, given); }"
        self.page.evaluate(script, [name, arguments])

    def saved_outputs(self):
        self.page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")
        cells = nbformat.read(self.path, 4).cells
        return [output.get("data", {}) for cell in cells for output in cell.outputs]
