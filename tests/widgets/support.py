"""What the widgets' tests share."""

import json
import math
import time
from html.parser import HTMLParser
from pathlib import Path

from mylib.display import RankView, Snapshot, parts
from mylib.events import Started

SAVES = Path(__file__).parents[1] / "storage" / "version_1"
HOSTILE = '<img src=x onerror="alert(1)"></pre><script>alert(2)</script>'


class Page(HTMLParser):
    """HTML as a browser would read it: its elements, and the text that shows."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem != "style":
            self.text += data

    def all(self, name):
        return [attributes for each, attributes in self.elements if each == name]

    @property
    def is_inert(self):
        handlers = [key for _, found in self.elements for key in found if key.startswith("on")]
        return not (handlers or self.all("script") or self.all("img"))


def html_in(*widgets):
    return "".join(w.value for w in parts.walk(widgets) if type(w).__name__ == "HTML")


def text_in(*widgets):
    return Page(html_in(*widgets)).text


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)


def snapshot(steps=range(1, 101), ranks=2, **changes):
    names = ("train/loss", "train/lr", "train/grad_norm", "perf/samples_per_second")
    series = {name: tuple((n, 2 + math.sin(n)) for n in steps) for name in names}
    config = {"zero_optimization": {"stage": 2}, "checkpoint": {"dir": "saves"}}
    fields = {
        "status": "running",
        "step": steps[-1],
        "total_steps": 2 * steps[-1],
        "seconds": 10.0,
        "seconds_left": 3725.0,
        "series": series,
        "latest": {name: points[-1][1] for name, points in series.items()},
        "ranks": tuple(RankView(n, "training", peak_bytes=3 << 30) for n in range(ranks)),
        "started": Started(0, ranks, config, 124_439_808, "cpu", "shared", "avx2", None),
    }
    return Snapshot(**fields | changes)


def write_chats(path, count=24):
    rows = (
        {"prompt": f"{HOSTILE} {n}?" if n % 2 else f"<b>{n}</b>?", "completion": "<i>Paris</i>."}
        for n in range(count)
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_tiny_llama(folder):
    import torch
    import transformers

    from tests.finetuning.tiny import VOCABULARY_SIZE, tiny_tokenizer

    sizes = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 160}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY_SIZE,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,  # An adapter leaves the head as it is, so that must be decisive.
        **sizes,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
