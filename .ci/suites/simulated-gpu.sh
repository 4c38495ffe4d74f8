#!/usr/bin/env bash
# The CUDA path on the simulated GPU: the engine's tests, and those that only a GPU has.
set -euo pipefail

export MYLIB_TEST_DEVICE=simulated
# Of these, the cases whose path differs on a GPU. The CPU runs the others.
some=(
    tests/inference/test_memory.py
    tests/inference/test_batching.py::test_put_gives_each_sequences_next_logits_from_a_cache_that_grows_with_them
    tests/inference/test_ranks.py::test_split_ranks_sample_alike_take_int8_and_refuse_different_inputs
    'tests/engine/test_bit_widths.py::test_every_layout_gives_the_same_bits[adamw-8-24]'
    tests/engine/test_whole_matrices.py::test_in_16_bits
    tests/engine/test_frozen_weights.py::test_a_matrix_that_thaws_trains_from_its_rounded_values_and_resumes
    tests/engine/test_replicas.py::test_{every_stage_and_placement_gives_torchs_weights_on_every_replica,an_overflow_on_one_replica_skips_the_step_on_all}
    'tests/engine/test_zeropp.py::test_the_model_never_computes_with_stale_weights[all-cpu]'
    'tests/engine/test_zeropp.py::test_a_resume_is_exact_and_the_save_opens_on_another_layout[none]'
    tests/finetuning/test_parity.py::test_each_generation_of_gpu_gets_its_16_bits
    'tests/finetuning/test_parity.py::test_offload[lora]'
    tests/activations/test_memory.py
    tests/runner/test_stragglers.py::test_a_real_slow_rank_reaches_the_log_and_the_dashboard
    tests/runner/test_lost_machines.py::test_every_other_rank_names_the_lost_machine
    tests/activations/test_parity.py::test_{dropout,16_bits,autocast}
    tests/sequence/test_parity.py::test_{every_stage,with_every_switch}
    tests/sequence/test_use.py::test_{memory_falls_with_the_size_and_has_no_square_term,the_planner_predicts_the_peak_within_a_tenth}
    tests/layers/test_{evoformer,sparse_attention}.py::test_{16_bits,memory_grows_as_the_inputs_do}
    tests/layers/test_sparse_attention.py::test_masks_and_relative_positions
    tests/layers/test_random_ltd.py::test_stage_3_follows_the_schedule_across_a_resume
)
.venv/bin/pytest -q tests/gpu tests/engine/test_{parity,precision,placement,construction}.py \
    tests/engine/test_{large_parameters,lifecycle,random_graphs}.py tests/storage/test_resume.py \
    tests/plain "${some[@]}"
