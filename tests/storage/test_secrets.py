"""No token or password reaches a checkpoint, and nothing else is changed on the way."""

import argparse
from pathlib import Path

import pytest

from tests.engine.harness import Job
from tests.storage.jobs import Remembering

HUB_TOKEN = "hf_" + "a" * 34
HARMLESS = {
    "pad_token": "<|endoftext|>",
    "last_token": "the",
    "token_type": "sentencepiece",
    "password_file": "/run/secrets/password",
    "max_tokens": 100,
    "vocabulary": {"password": 7},
    "cache_key": "0123456789",
    "url": "https://example.com/data?page=2",
    "argv": ["train.py", "--tokenizer", "gpt2-medium", "--max_tokens=100000000"],
}


def test_secrets_are_masked_wherever_they_come_from(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_SECRET", "hunter2-variable")
    state = {
        "args": argparse.Namespace(lr=0.1, hub_token="hunter2-args", dbPassword="hunter2"),
        "config": {"wandb": {"api_key": "hunter2"}, "uri": "https://ann:hunter2@example.com/a"},
        "argv": ["--password", "hunter2", "--api-key=hunter2", "--lr", "0.1"],
        "command": "train.py --token hunter2-command --lr 0.1",
        "notes": (f"signed in with {HUB_TOKEN}", Path("/data/hunter2-variable")),
        "harmless": HARMLESS,
    }

    def run():
        engine = Job(Remembering).start(0)
        engine.module.notes = {"source": "https://example.com/data?sig=hunter2"}
        with pytest.warns(UserWarning, match="is saved as") as told:
            engine.save_checkpoint(tmp_path, client_state=state)
        assert "client_state['args'].hub_token and 8 more" in str(told[0].message)
        return engine.load_checkpoint(tmp_path)[1]

    (loaded,) = ranks(1, run)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"hunter2" not in stored and HUB_TOKEN.encode() not in stored
    assert loaded["harmless"] == HARMLESS
    assert loaded["args"] == argparse.Namespace(lr=0.1, hub_token="***", dbPassword="***")
    assert loaded["argv"] == ["--password", "***", "--api-key=***", "--lr", "0.1"]
    assert state["args"].hub_token == "hunter2-args"
