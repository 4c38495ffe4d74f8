"""The panel and the dashboard as a user meets them: JupyterLab, a real kernel, real workers.

With MYLIB_SCREENSHOTS naming a folder, the tests leave their screenshots there.
"""

import os
import re
from pathlib import Path

import pytest

from tests.widgets import lab
from tests.widgets.support import HOSTILE, Page, wait_for, write_chats, write_tiny_llama

pytestmark = pytest.mark.slow

TRAIN = f"""
import time, mylib

def train(config):
    import torch  # Each kernel is spared its import.

    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)]
    teacher = torch.randn(64, 8)
    engine, *_ = mylib.initialize(model=torch.nn.Sequential(*layers), config=config)
    print(f"Rank {{engine.global_rank}} begins at step {{engine.global_steps}}")
    if not config["mlflow"]["enabled"]:
        print({HOSTILE!r}, "costs $5 or $6")
    while engine.global_steps < config["total_steps"]:
        inputs = torch.randn(32, 64)
        labels = (inputs @ teacher).argmax(1)
        engine.backward(torch.nn.functional.cross_entropy(engine(inputs), labels))
        engine.step()
        time.sleep(0.1)

config = {{
    "train_micro_batch_size_per_gpu": 32,
    "total_steps": 10_000,
    "zero_optimization": {{"stage": 1}},
    "optimizer": {{"type": "AdamW", "params": {{"lr": 1e-3}}}},
    "scheduler": {{"type": "WarmupCosineLR", "params": {{"warmup_num_steps": 100}}}},
    "checkpoint": {{"dir": "saves"}},
    "mlflow": {{"enabled": True}},
}}
"""


@pytest.fixture(scope="module")
def jupyterlab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with lab.serve(folder) as address, lab.chromium() as page:
        yield page, address, folder


@pytest.fixture
def open_notebook(jupyterlab):
    opened = []

    def open_notebook(name, *cells):
        (jupyterlab[-1] / name).mkdir()
        opened.append(notebook := lab.Notebook(*jupyterlab, f"{name}/{name}.ipynb", cells))
        notebook.command("notebook:run-all-cells")
        return notebook

    yield open_notebook
    for notebook in opened:
        notebook.close()


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    return expect


def photograph(element, name):
    if folder := os.environ.get("MYLIB_SCREENSHOTS"):
        element.screenshot(path=Path(folder) / f"{name}.png")


def field(panel, label):
    return panel.locator(".ml-field").filter(has=panel.page.get_by_text(label, exact=True))


def step_of(root):
    return int(re.match(r"[\d,]+", root.locator("dd").first.inner_text())[0].replace(",", ""))


def contrast(element):
    """WCAG's ratio between an element's text and its own background."""

    def luminance(name):
        colour = element.evaluate(f"node => getComputedStyle(node).{name}")
        red, green, blue = ((int(n) / 255) ** 2.2 for n in re.findall(r"\d+", colour)[:3])
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    return luminance("color") / luminance("backgroundColor")


def test_change_the_stage_start_watch_stop_and_resume(open_notebook, expect):
    notebook = open_notebook("panel", TRAIN, 'mylib.panel(train, config, model="1B", nproc=2)')
    panel = notebook.page.locator(".ml-root").first
    status = panel.locator(".ml-header .ml-pill")

    def click(name):
        panel.get_by_role("button", name=name, exact=True).click()

    expect(panel.locator(".ml-key").first).to_have_text("weights 3.7 GiB")
    field(panel, "ZeRO stage").get_by_role("button", name="3").click()
    expect(panel.locator(".ml-key").first).to_have_text("weights 1.9 GiB")
    expect(panel.locator(".ml-code")).to_contain_text('"stage": 3')
    photograph(panel, "memory")

    rate = field(panel, "Learning rate")
    rate.locator("input").fill("-1")
    rate.locator("input").press("Enter")
    expect(rate.locator(".ml-problem")).to_contain_text("greater than or equal to 0")
    photograph(panel, "configure")
    # No Enter: a click straight from the field must take the new value with it.
    rate.locator("input").fill("2e-3")
    click("Start")

    expect(status).to_have_text("Running")
    expect(panel.get_by_text("ZeRO stage 3 ·")).to_be_visible()
    loss = panel.get_by_role("img", name="Loss by step").locator("polyline").last
    expect(loss).not_to_have_attribute("points", loss.get_attribute("points"))
    wait_for(lambda: step_of(panel) > 20)

    click("Stop")
    expect(status).to_have_text("Stopped")
    expect(panel.get_by_role("button", name="Resume")).to_be_enabled()
    stopped_at = step_of(panel)
    expect(panel.locator("dd").last).to_have_text(f"step {stopped_at:,}")

    click("Resume")
    panel.get_by_text("Rank 1 log").click()
    expect(panel.get_by_text(f"Rank 1 begins at step {stopped_at}")).to_be_visible()
    wait_for(
        lambda: step_of(panel) > stopped_at + (400 if "MYLIB_SCREENSHOTS" in os.environ else 5)
    )
    expect(panel.get_by_text("MLflow run").first).to_be_visible()
    photograph(panel, "run-light")
    assert contrast(panel) < 1 / 7
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    wait_for(lambda: contrast(panel) > 7)
    expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)
    photograph(panel, "run-dark")

    click("Stop")
    expect(notebook.page.get_by_text(re.compile("Last run: Stopped"))).to_be_visible()
    expect(status).to_have_text("Stopped")
    assert len(list(notebook.path.parent.glob("saves/global_step*"))) == 2

    expect(panel.get_by_role("button", name="Start over")).to_be_hidden()
    panel.get_by_role("button", name="Start", exact=True).dblclick(delay=100)
    expect(panel.get_by_role("button", name="Start over")).to_be_visible()
    photograph(panel, "start-over")
    expect(status).to_have_text("Stopped")
    click("Cancel")
    expect(panel.get_by_role("button", name="Start over")).to_be_hidden()

    panel.get_by_text("Configure", exact=True).click()
    photograph(panel, "configure-dark")
    panel.get_by_text("Environment", exact=True).click()
    expect(panel.get_by_text("Fits", exact=True).first).to_be_visible()
    photograph(panel, "environment-dark")


def test_choose_a_model_and_upload_a_file(open_notebook, expect, tmp_path):
    write_chats(tmp_path / "chats.jsonl")
    notebook = open_notebook("choosing", "import mylib\nmylib.panel()")
    panel = notebook.page.locator(".ml-root").first

    panel.get_by_role("button", name="Start", exact=True).click()
    expect(field(panel, "Model").locator(".ml-problem")).to_have_text("Choose a model.")
    panel.get_by_role("button", name="SmolLM2").click()
    with notebook.page.expect_file_chooser() as chooser:
        panel.get_by_role("button", name="Upload").click()
    chooser.value.set_files(tmp_path / "chats.jsonl")
    expect(field(panel, "Data").locator("input")).to_have_value("uploads/chats.jsonl")
    uploaded = notebook.path.parent / "uploads" / "chats.jsonl"
    assert uploaded.read_bytes() == (tmp_path / "chats.jsonl").read_bytes()

    panel.get_by_role("button", name="More options").click()
    field(panel, "Merge").get_by_role("button", name="true").click()
    expect(panel.locator(".ml-code")).to_contain_text(re.compile(r"SmolLM2.*merge=True", re.S))
    photograph(panel, "tuning-options")


def test_preview_tune_and_try_a_prompt(open_notebook, expect, tmp_path):
    write_chats(tmp_path / "chats.jsonl")
    write_tiny_llama(tmp_path / "llama")
    given = {"model": str(tmp_path / "llama"), "data": str(tmp_path / "chats.jsonl")}
    given |= {"steps": 40, "batch_size": 2, "learning_rate": 0.01}
    given["config"] = {"kernels": "torch", "mlflow": {"enabled": False}}
    notebook = open_notebook("tuning", f"import mylib\nmylib.panel(**{given})")
    panel = notebook.page.locator(".ml-root").first

    def click(name):
        panel.get_by_role("button", name=name, exact=True).click()

    click("Preview")
    expect(panel.locator(".ml-example mark")).to_have_text("<i>Paris</i>.<|im_end|>")
    expect(panel.get_by_text("as it fits")).to_be_visible()
    photograph(panel, "tuning-preview")

    click("Start")
    expect(panel.get_by_text("Whole model", exact=True)).to_be_visible()
    panel.get_by_placeholder("Write a prompt").fill(f"{HOSTILE} 3?")
    click("Ask")
    answers = panel.locator(".ml-section .ml-card:visible")
    expect(answers).to_have_text(f"Prompt{HOSTILE} 3?Answer<i>Paris</i>.")
    expect(panel.locator("img")).to_have_count(0)
    photograph(panel, "tuning-result")


def test_a_run_outlives_a_reload_and_its_save_a_restart(open_notebook, expect):
    untracked = 'config["mlflow"] = {"enabled": False, "run_name": "first"}\n'
    notebook = open_notebook("keeping", TRAIN, f"{untracked}mylib.panel(train, config)")
    panel = notebook.page.locator(".ml-root").first
    status = panel.locator(".ml-header .ml-pill")

    def click(name):
        panel.get_by_role("button", name=name, exact=True).click()

    def saved_summary():
        return notebook.saved_outputs()[-1]["text/plain"]

    expect(panel.get_by_role("button", name="Resume")).to_have_attribute(
        "title", re.compile("none")
    )
    field(panel, "ZeRO stage").get_by_role("button", name="3").click()
    click("Start")
    wait_for(lambda: saved_summary().startswith("Running"))
    notebook.reload()
    expect(status).to_have_text("Running")
    reloaded_at = step_of(panel)
    wait_for(lambda: step_of(panel) > reloaded_at + 20)
    assert saved_summary().startswith("Running")
    expect(notebook.page.get_by_text("Last run")).to_be_hidden()

    notebook.restart_and_run_all()
    expect(panel.get_by_text("ZeRO stage 1 → 3")).to_be_visible()
    expect(panel.get_by_text("with the same settings")).to_contain_text("ended with its kernel")
    expect(status).to_have_text("Stopped")
    photograph(panel, "restarted")
    panel.get_by_text("Run", exact=True).click()
    stopped_at = step_of(panel)
    assert stopped_at > reloaded_at + 20
    expect(panel.locator("dd").last).to_have_text(f"step {stopped_at:,}")
    assert saved_summary().startswith(f"Stopped at step {stopped_at:,}")

    panel.get_by_text("History", exact=True).click()
    click("Compare")
    expect(panel.get_by_role("button", name="Hide")).to_be_visible()
    photograph(panel, "history")
    panel.get_by_text("Run", exact=True).click()
    expect(panel.locator(".ml-charts .ml-key")).to_have_text("first")


PRINTER = """
import os, time, mylib

def train(config):
    printed = 0
    for goal in (120, 190, 260):
        print("\\n".join(f"line {n} " + "abcdefgh " * 30 for n in range(printed, goal)))
        printed = goal
        while not os.path.exists(str(goal)):
            time.sleep(0.05)
    while True:
        print("without end " * 10)

mylib.panel(train)
"""
LINES_IN_VIEW = """box => {
    const edges = box.getBoundingClientRect(), range = document.createRange(), seen = [];
    for (const text of [...box.querySelectorAll("pre")].map(pre => pre.firstChild)) {
        for (const match of text.data.matchAll(/line (\\d+)/g)) {
            range.setStart(text, match.index);
            range.setEnd(text, match.index + 1);
            const top = range.getBoundingClientRect().top;
            if (edges.top <= top && top < edges.bottom) seen.push(Number(match[1]));
        }
    }
    return seen.sort((a, b) => a - b);
}"""


def test_the_log_follows_its_end_or_stays_where_it_was_scrolled(open_notebook, expect):
    notebook = open_notebook("log", PRINTER)
    panel = notebook.page.locator(".ml-root").first
    log = panel.locator(".ml-log").first

    def go_on_from(line, until):
        (notebook.path.parent / str(line)).touch()
        expect(log).to_contain_text(until)

    def scroll_to(place):
        log.evaluate(f"box => new Promise(r => {{ box.scrollTop = {place}; setTimeout(r, 200); }})")

    panel.get_by_role("button", name="Start", exact=True).click()
    expect(log).to_contain_text("line 119")
    assert log.evaluate(LINES_IN_VIEW)[-1] == 119
    expect(log.locator("pre").first).to_have_css("word-break", "normal")
    go_on_from(120, "line 189")
    assert log.evaluate(LINES_IN_VIEW)[-1] == 189

    scroll_to(-500)
    read = log.evaluate(LINES_IN_VIEW)
    assert read[-1] < 189
    go_on_from(190, "line 259")
    assert log.evaluate(LINES_IN_VIEW) == read
    scroll_to(0)
    assert log.evaluate(LINES_IN_VIEW)[-1] == 259

    go_on_from(260, "without end")
    panel.get_by_role("button", name="Stop").click()
    panel.get_by_role("button", name="Kill").click()
    expect(panel.locator(".ml-header .ml-pill")).to_have_text("Stopped")


def test_launch_shows_the_dashboard_and_leaves_a_summary(open_notebook, expect):
    cell = 'config["mlflow"]["enabled"] = False\nrun = mylib.launch(train, args=(config,))'
    notebook = open_notebook("launch", TRAIN, cell)
    root = notebook.page.locator(".ml-root")
    expect(root.get_by_role("img", name="Loss by step")).to_be_visible()
    expect(root.get_by_text(HOSTILE)).to_be_visible()
    expect(root.get_by_role("button", name="Stop")).to_be_hidden()
    photograph(root, "launch")

    notebook.command("notebook:interrupt-kernel")
    expect(root.locator(".ml-pill").first).to_have_text("Stopped")
    notebook.wait_for_kernel("idle")
    expect(root.get_by_text(f"{HOSTILE} costs $5 or $6")).to_be_visible()
    expect(root.locator("img")).to_have_count(0)
    photograph(root, "summary")

    [output] = notebook.saved_outputs()
    assert set(output) == {"text/html", "text/plain"}
    assert output["text/plain"].startswith("Stopped at step")
    assert len(Page(output["text/html"]).all("svg")) == 4
