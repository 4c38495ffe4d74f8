"""In stages 1 and 2 the weights are still arriving after a step, and no script can tell."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn

from mylib.zero import overlap
from tests.engine.harness import Job, Stack, assert_same, inputs

pytestmark = pytest.mark.gpu

# A bucket for each parameter, so that no block shares one with the rest of the model.
JOB = Job(Stack, zero={"reduce_bucket_size": 1})
NAME = "blocks.1.up.weight"


def is_arriving(model):
    return type(model.get_parameter(NAME)) is not nn.Parameter


def on_another_stream(model):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return model.get_parameter(NAME).cpu()


READS = {
    "state_dict": lambda model: model.state_dict()[NAME],
    "data": lambda model: model.get_parameter(NAME).data,
    "foreach": lambda model: torch._foreach_mul([model.get_parameter(NAME)], 1)[0],
    "deepcopy": lambda model: copy.deepcopy(model).get_parameter(NAME),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)).get_parameter(NAME),
    "another stream": on_another_stream,
}


@pytest.mark.parametrize("stage", [1, 2])
def test_every_read_after_a_step_sees_the_new_weights(ranks, stage):
    def run():
        found = {}
        for name, read in READS.items():
            model = JOB.advance(JOB.start(stage)).module
            gc.collect()  # The model may outlive its engine.
            assert is_arriving(model), name
            found[name] = read(model).detach().clone()
        return found

    for found in ranks(2, run):
        assert_same(found, dict.fromkeys(READS, JOB.reference(2)[NAME]))


@pytest.mark.simulated
def test_without_its_wait_the_overlap_reads_weights_that_have_not_come(ranks):
    def run():
        overlap._Arrival.finish = lambda _: None
        return JOB.advance(JOB.start(2), steps=1)(inputs(0, 0)).isnan().all()

    assert all(ranks(2, run, fresh=True))


def test_a_view_that_the_script_keeps_is_up_to_date_after_each_step(ranks):
    def run():
        engine = JOB.advance(JOB.start(2), steps=1)
        kept = engine.module.state_dict()
        JOB.advance(engine, steps=2, first=1)
        return {name: each.clone() for name, each in kept.items()}

    for found in ranks(2, run):
        assert_same(found, JOB.reference(2))


def test_a_block_that_is_used_without_its_hooks_is_waited_for_at_once(ranks):
    class Direct(Stack):
        def forward(self, x):
            return self.blocks[2](self.blocks[1].forward(self.blocks[0](self.stem(x))))

    def run():
        return is_arriving(JOB.but(model=Direct).advance(JOB.but(model=Direct).start(2)).module)

    assert ranks(2, run) == [False, False]


def test_an_edit_after_a_step_lands_on_the_new_weights(ranks):
    def run():
        engine = JOB.advance(JOB.start(2))
        with torch.no_grad():
            engine.module.get_parameter(NAME).mul_(2)
        return engine.full_state_dict()

    expected = JOB.reference(2)
    assert_same(ranks(2, run)[0], expected | {NAME: 2 * expected[NAME]}, 4e-6)


@pytest.mark.parametrize("what", ["engine", "model", "blocks"])
@pytest.mark.parametrize("after", [0, 2], ids=["at once", "later"])
def test_a_whole_graph_compiles_at_any_time_and_not_again_and_again(ranks, what, after):
    def run():
        torch.compiler.reset()
        graphs = []

        def counting(graph, _inputs):
            graphs.append(graph)
            return graph

        engine = job.advance(job.start(2), steps=after)
        for module in {"engine": [engine], "model": [engine.module]}.get(what, engine.blocks):
            module.compile(backend=counting, fullgraph=True)
        job.advance(engine, steps=job.steps - after, first=after)
        return engine.full_state_dict(), len(graphs)

    job = JOB.but(steps=6)
    weights, graphs = ranks(2, run)[0]
    assert_same(weights, job.reference(2))
    assert graphs <= 2


def test_torchs_encoder_keeps_its_shortcut_for_inference(ranks):
    def model():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 2)

    def run():
        job = JOB.but(model=model, loss=lambda m, rank, i: m(inputs(rank, i)[None]).sum())
        first, second = job.advance(job.start(2)).module.layers
        return [
            torch.overrides.has_torch_function([*each.parameters()]) for each in (first, second)
        ]

    assert ranks(2, run)[0] == [False, True]
