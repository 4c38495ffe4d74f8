"""A Trainer whose two ranks split each sequence, against one rank that has all of it."""

import pytest
import torch

from tests.hf import trl_scripts
from tests.hf.scripts import assert_close, llama, logged, on_ranks, samples, trainer_for, zero

SPLIT = zero(3, sequence_parallel_size=2)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(12))


@pytest.mark.parametrize("is_stream", [False, True])
def test_it_trains_and_evaluates_as_one_rank_does(ranks, tmp_path, is_stream):
    def script(config):
        extras = {"train_dataset": Stream() if is_stream else samples(10)}
        options = {"max_steps": 3, "include_num_input_tokens_seen": True}
        trainer = trainer_for(config, llama(), tmp_path, extras=extras, **options)
        trainer.train()
        predicted = trainer.predict(samples(5, seed=1))
        return {
            "weights": trainer.engine.full_state_dict(),
            "losses": [*logged(trainer, "loss"), trainer.evaluate()["eval_loss"]],
            "logits": torch.tensor(predicted.predictions),
            "counts": [trainer.engine.global_samples, trainer.state.num_input_tokens_seen],
        }

    found, expected = on_ranks(ranks, 2, script, SPLIT), on_ranks(ranks, 1, script, zero(0))
    assert_close(found, expected, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl(ranks, tmp_path, kind):
    source = on_ranks(ranks, 1, trl_scripts.save_source, tmp_path / "source")
    found, expected = (
        on_ranks(ranks, size, trl_scripts.train, config, kind, source, tmp_path, mixins=True)
        for size, config in ((2, SPLIT), (1, zero(0)))
    )
    assert_close(found, expected)


@pytest.mark.thorough
def test_two_groups_resume_what_two_lone_ranks_began(ranks, tmp_path):
    def script(config, resume=None):
        options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        trainer = trainer_for(config, llama(), tmp_path / str(bool(resume)), **options)
        trainer.train(resume)
        logits = torch.tensor(trainer.predict(samples(7, seed=1)).predictions)
        return trainer.engine.full_state_dict(), logits, trainer.engine.global_samples

    expected = on_ranks(ranks, 2, script, zero(1))
    found = on_ranks(ranks, 4, script, SPLIT, str(tmp_path / "False" / "checkpoint-2"))
    assert_close(found, expected, atol=1e-4)
