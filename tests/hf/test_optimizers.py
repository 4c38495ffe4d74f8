"""The Trainer with optimizers that need whole matrices."""

import pytest
import torch

from tests.engine.harness import check_parity
from tests.engine.test_whole_matrices import job_with
from tests.hf.scripts import (
    assert_close,
    assert_equal,
    llama,
    on_ranks,
    trainer_for,
    weights_of,
    zero,
)


def test_the_trainers_adafactor_gives_the_stock_trainers_weights(ranks, tmp_path):
    def script(config):
        trainer = trainer_for(config, llama(), tmp_path, optim="adafactor", max_steps=3)
        trainer.train()
        return weights_of(trainer)

    assert_close(on_ranks(ranks, 2, script, zero(3)), on_ranks(ranks, 2, script, None))


@pytest.mark.parametrize("has_schedule", [False, True])
def test_adafactor_with_its_own_rates(ranks, has_schedule):
    from transformers.optimization import Adafactor, AdafactorSchedule

    job = job_with(
        "Preconditioned",
        optimizer=lambda model: Adafactor(model.parameters(), beta1=0.9, weight_decay=0.1),
        scheduler=AdafactorSchedule if has_schedule else None,
    )
    check_parity(ranks, job, stages=[2], tolerance=5e-6)


def test_the_configs_muon_by_heads_trains_and_resumes(ranks, tmp_path):
    muon = {"type": "Muon", "params": {"lr": "auto", "per_head_muon": True}}

    def script(resume):
        saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
        trainer = trainer_for(zero(3, optimizer=muon), model := llama(), tmp_path, **saving)
        trainer.train(resume_from_checkpoint=resume)
        state = trainer.engine.optimizer.state
        query = model.model.layers[0].self_attn.q_proj.weight
        assert query.muon_num_heads == 2 and "momentum_buffer" in state[query]
        assert "exp_avg" in state[model.lm_head.weight]
        return weights_of(trainer)

    straight = on_ranks(ranks, 2, script, None)
    assert_equal(on_ranks(ranks, 2, script, str(tmp_path / "checkpoint-2")), straight)
    assert not torch.equal(straight["lm_head.weight"], llama().lm_head.weight)
