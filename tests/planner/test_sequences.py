"""Planning for the `activations` switches, and for the longest sequence."""

import json

import pytest
import torch
from torch import nn

import mylib
from mylib.cli import main
from mylib.config.fitting import next_step
from mylib.planner.sequences import longest_length
from tests.activations.models import SWITCHES, build, tiny_tiles
from tests.hf.scripts import on_ranks

HARDWARE = {"ranks": 8, "memory": "80GB"}


def config_with(*switches):
    return {"bf16": {"enabled": True}, "activations": dict.fromkeys(switches, True)}


@pytest.mark.parametrize(
    ("fullness", "exact"),
    [
        (lambda n: 0.4 + n / 1e6, 600_000),
        (lambda n: max(0.9, n / 50_000), 50_000),
        (lambda n: (n / 30_000) ** 2, 30_000),
        (lambda n: n / 10, 10),
        (lambda n: 1.5 + n / 1e6, 0),
    ],
)
def test_the_search_is_close_and_short(fullness, exact):
    tried = []
    found = longest_length(lambda length: tried.append(length) or fullness(length))
    assert exact / 1.02 <= found <= exact and len(tried) <= 14


def test_the_longest_sequence_just_fits(capsys):
    plain = mylib.plan("7B", config_with(), sequence_length="longest", **HARDWARE)
    longest = plain.sequence_length
    assert plain.best.label == "stage 3" and f"has {longest:,} tokens" in repr(plain)
    longer = mylib.plan("7B", config_with(), sequence_length=int(1.03 * longest), **HARDWARE)
    assert "on host" in longer.best.label
    switched = mylib.plan("7B", config_with(*SWITCHES), sequence_length="longest", **HARDWARE)
    assert switched.sequence_length > 10 * longest
    assert f"activations.offload it would have {switched.sequence_length:,}." in repr(plain)
    words = "plan 7B --ranks 8 --memory 80GB --sequence-length longest --json"
    assert main(words.split()) == 0
    assert json.loads(capsys.readouterr().out)["sequence_length"] == longest


@pytest.mark.parametrize(
    ("length", "advice"),
    [
        (2_000, None),
        (11_300, "activations.chunked_loss."),
        (50_000, "activations.recompute."),
        (110_000, "activations.chunked_loss and activations.recompute."),
        (400_000, "activations.tiled_mlp and activations.offload."),
    ],
)
def test_the_cheapest_switches_are_advised(length, advice):
    notes = mylib.plan("7B", sequence_length=length, **HARDWARE).notes
    found = [note for note in notes if "if you turn on" in note]
    assert [note.endswith(advice) for note in found] == [True] * bool(advice), found


def test_a_traced_model_with_dropout_and_a_mask_too_large_to_make(ranks):
    def script():
        dropping = build("GPT2", attn_pdrop=0.1, resid_pdrop=0.1, n_layer=3)
        shapes = [
            mylib.plan(dropping, config_with(*on), sequence_length=64, **HARDWARE).shape
            for on in (["offload"], SWITCHES)
        ]
        sliding = build("Gemma2", sliding_window=4)
        huge = mylib.plan(sliding, config_with("recompute"), sequence_length=10**6, **HARDWARE)
        return *(shape.offloaded_activations for shape in shapes), huge.shape.activations

    def run():
        with tiny_tiles():
            return script()

    everything, inputs, huge = on_ranks(ranks, 1, run)
    assert everything > 5 * inputs and inputs == 2 * 64 * 8 * 2
    assert huge > 10**12


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("1B", {"sequence_length": "long"}, "sequence_length is 'long'"),
        ("1B", {"sequence_length": "longest", "batch": torch.ones(1)}, "a length of its own"),
        ("700B", {"sequence_length": "longest"}, "No sequence fits"),
        (nn.Linear(1, 1), {"config": config_with("recompute"), "batch": torch.ones(1)}, "blocks"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(mylib.ConfigError, match=message):
        mylib.plan(model, **HARDWARE, **options)


def test_out_of_memory_advice_names_the_switches_that_are_off():
    advice = next_step(config_with("recompute"), 1)
    assert "activations.chunked_loss, activations.tiled_mlp, activations.offload;" in advice
    assert "activations.offload" not in next_step({}, 1, gpu=False)
    assert "turn on" not in next_step(config_with(*SWITCHES), 1)


def test_splitting_is_advised_when_no_switch_is_enough():
    hardware = HARDWARE | {"host_memory": "8TB"}
    config = config_with(*SWITCHES)
    whole = mylib.plan("7B", config, sequence_length="longest", **hardware)
    split = config | {"sequence_parallel_size": 8}
    longest = mylib.plan("7B", split, sequence_length="longest", **hardware).sequence_length
    assert longest == pytest.approx(8 * whole.sequence_length, rel=0.05)
    assert f"With a sequence_parallel_size of 8 it would have {longest:,}." in whole.notes
    too_long = mylib.plan("7B", config, sequence_length=3 * whole.sequence_length, **hardware)
    assert "with a sequence_parallel_size of 4." in " ".join(too_long.notes)
    with pytest.raises(mylib.ConfigError, match="doesn't divide the 8 rank"):
        mylib.plan("7B", config | {"sequence_parallel_size": 3}, **hardware)
