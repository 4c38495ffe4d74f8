"""`finetune` as a user calls it, with real launches, MLflow and Spark."""

import json
import subprocess
import sys

import pytest
import transformers

import mylib
from tests.finetuning.jobs import FP32, RATE, plain_run, recipe_for, save_model, write_chats
from tests.finetuning.test_parity import LOAD, assert_same_model
from tests.finetuning.tiny import tiny_tokenizer

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.mark.thorough
def test_the_command_teaches_a_base_model_to_answer_and_stop_and_registers_it(tmp_path):
    import mlflow

    save_model(tmp_path / "base", tokenizer=tiny_tokenizer(eos="</s>"))
    (tmp_path / "faq.csv").write_text(
        "Question;Answer\n" + "Capital?;Paris\nHow are you?;yes\n" * 9
    )
    flags = "--output tuned --steps 40 --learning-rate 0.02 --register-as faq"
    command = [sys.executable, "-m", "mylib", "finetune", "base", "faq.csv", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "<|im_end|>]]" in done.stdout and "Held-out loss:" in done.stdout

    chat = [{"role": "user", "content": "Capital?"}]
    [answer] = transformers.pipeline("text-generation", "tuned")(chat, do_sample=False)
    assert answer["generated_text"][-1]["content"] == "Paris"
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    [run], [version] = client.search_runs(["0"]), client.search_model_versions("name = 'faq'")
    record = json.loads((tmp_path / "tuned" / "finetune.json").read_text())
    assert (run.info.status, version.run_id) == ("FINISHED", run.info.run_id)
    assert run.data.tags["finetune.data_digest"] == record["settings"]["data_digest"]
    assert run.data.metrics["eval/loss"] == record["loss_after"] < record["loss_before"] / 4
    [served] = mlflow.pyfunc.load_model(version.source).predict(
        {"messages": chat, "temperature": 0.01}
    )
    assert served["choices"][0]["message"]["content"] == "Paris"


@pytest.mark.slow
def test_a_spark_table_on_sparks_executors(tmp_path, monkeypatch):
    from pyspark.sql import SparkSession

    monkeypatch.setenv("MYLIB_TRACKING", "off")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    base, chats = save_model(tmp_path / "base"), write_chats(tmp_path / "chats.jsonl")
    options = {"steps": 4, "batch_size": 5, "held_out": 3, "learning_rate": RATE, "config": FP32}
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    with builder.getOrCreate() as spark:
        table = spark.read.json(str(chats))
        run = mylib.finetune(base, table, output="tuned", nproc=2, backend="spark", **options)
    assert_same_model(LOAD(run.result().output), plain_run(recipe_for(base), chats, tmp_path)[0])
