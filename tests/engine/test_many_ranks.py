"""What a host does for 4,096 ranks, by counts, on the fake process group of the benchmark."""

from dataclasses import replace

import pytest

from benchmarks import many_ranks

pytestmark = [pytest.mark.cpu, pytest.mark.thorough]

SHAPE = replace(many_ranks.LLAMA_405B, layers=2)


def test_a_rank_joins_few_groups_and_a_step_has_one_exchange(ranks, monkeypatch):
    monkeypatch.setenv("MYLIB_TRANSPORT", "torch")
    zero = many_ranks.ZEROPP
    [report] = ranks(1, many_ranks.time_steps, SHAPE, 4096, zero, fresh=True)
    assert "with 6 process groups" in report and "with 1 exchange(s)" in report


def test_what_a_rank_tells_the_others_of_a_save_doesnt_grow_with_the_model():
    def report_for(layers):
        everything = many_ranks.stored_tensors(replace(SHAPE, layers=layers), 4096)
        _, report = many_ranks.parts.make_index(many_ranks.written_by(7, 4096, everything), 7)
        return report

    small, large = report_for(2), report_for(20)
    assert large.numel > 5 * small.numel
    assert len(large.model_dump_json()) < len(small.model_dump_json()) + 10
