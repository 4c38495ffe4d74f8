"""Each example is trained once an epoch, whatever the ranks, and the ranks get equal work."""

from itertools import islice

import numpy as np
import pytest

from mylib.finetuning.batching import IGNORED, Dealer, MicroBatch, batches, split


def example(tokens, first_target):
    return np.array(tokens, np.int32), np.arange(len(tokens)) >= first_target


def random_examples(seed, count):
    generator = np.random.default_rng(seed)
    lengths = np.minimum(generator.lognormal(4, 0.8, count).astype(int), 300) + 8
    return [example([7, 7, 7, 100 + n, *[n] * length], 6) for n, length in enumerate(lengths)]


def test_the_split_keeps_a_chats_examples_together():
    groups = np.repeat(np.arange(20), [1, 3] * 10)
    training, held_out = split(groups, 5, seed=0)
    assert sorted([*training, *held_out]) == list(range(40))
    assert len(set(groups[held_out])) == 5
    assert not set(groups[held_out]) & set(groups[training])


def test_an_epoch_has_each_example_once_and_any_step_can_be_started_from():
    examples = np.arange(10, 21)
    steps = [each.tolist() for each in islice(batches(examples, 4, seed=1), 9)]
    epochs = [np.concatenate(steps[first : first + 3]).tolist() for first in (0, 3, 6)]
    assert all(sorted(epoch) == examples.tolist() for epoch in epochs)
    assert epochs[0] != epochs[1]
    for start in range(9):
        assert next(batches(examples, 4, 1, start)).tolist() == steps[start]


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_a_deal_has_every_target_once_in_passes_that_fit(seed, packs):
    ranks, examples = 1 + seed % 5, random_examples(seed, 1 + 3 * seed)
    hands = Dealer(ranks, 320, packs=packs).deal(examples)
    assert len(hands) == ranks and len(set(map(len, hands))) == 1
    inputs = [b.packed() if packs else b.padded() for hand in hands for b in hand if b.examples]
    assert all(each["input_ids"].size <= 320 for each in inputs)
    labels = np.concatenate([each["labels"].ravel() for each in inputs])
    expected = np.concatenate([tokens[trained] for tokens, trained in examples])
    assert sorted(labels[labels != IGNORED]) == sorted(expected)


@pytest.mark.parametrize("seed", range(5))
def test_ranks_get_nearly_equal_tokens(seed):
    hands = Dealer(4, 512).deal(random_examples(seed, 64))
    tokens = [sum(b.packed()["input_ids"].size for b in hand if b.examples) for hand in hands]
    assert max(tokens) < 1.03 * min(tokens)


def test_a_row_holds_the_shared_prefix_once_and_no_example_begins_with_a_label():
    examples = [example([1, 2, 3, 4, 5], 3), example([1, 2, 3, 4], 3)]
    [[batch]] = Dealer(1, 100).deal(examples)
    assert (batch.prefix, batch.lengths) == (2, [5, 4])
    assert {name: row.tolist() for name, row in batch.packed().items()} == {
        "input_ids": [[1, 2, 3, 4, 5, 3, 4]],
        "labels": [[IGNORED, IGNORED, IGNORED, 4, 5, IGNORED, 4]],
        "position_ids": [[0, 1, 2, 3, 4, 2, 3]],
    }


def test_plain_text_shares_nothing_as_all_of_it_is_trained():
    [[batch]] = Dealer(1, 100).deal([example([1, 2, 3], 1)] * 2)
    assert (batch.prefix, batch.targets, MicroBatch(()).targets) == (0, 4, 0)
