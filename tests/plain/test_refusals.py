"""Where torch's result can't be had, the error comes before any wrong update, and has the fix."""

import pytest
import torch
from torch import nn

from tests.devices import DEVICE
from tests.engine.harness import STAGES, Stack, error_of
from tests.engine.test_whole_matrices import Prodigal
from tests.plain.habits import Lookahead, RowWise, train
from tests.plain.script import Script, Setup, check, refusal_of


def rank():
    return torch.distributed.get_rank()


def refused_with_weights_intact(ranks, setup, mistake, folder=None):
    def run():
        s = Script(2, setup, folder)
        model = s.model()
        optimizer = s.optimizer(model.parameters())
        engine = s.shard(model, optimizer)
        train(s, model, optimizer, range(3))
        before = engine.full_state_dict()
        error = error_of(lambda: (mistake(s, model, optimizer), optimizer.step()))
        torch.testing.assert_close(engine.full_state_dict(), before, atol=0, rtol=0)
        return error

    return ranks(2, run)


@pytest.mark.parametrize("stage", STAGES)
def test_a_graph_from_before_the_step_is_torchs_own_error(ranks, stage):
    def run(s):
        model, optimizer = s.start()
        first, second = s.loss(model, 0), s.loss(model, 1)
        first.backward()
        optimizer.step()
        second.backward()

    for error in ranks(2, lambda: error_of(lambda: run(Script(2, Setup(stage, "bf16"))))):
        assert "modified by an inplace operation" in error


def drops_on_one_rank(s, model, optimizer):
    s.loss(model, 0).backward()
    if rank() == 1:
        optimizer.zero_grad()


def scales_by_rank(s, model, optimizer):
    s.loss(model, 0).backward()
    for each in model.parameters():
        each.grad /= 1 + rank()


def adds_a_gradient_of_its_own_in_place(s, model, optimizer):
    s.loss(model, 0).backward()
    [own] = torch.autograd.grad(s.loss(model, 1), model.head.weight)
    model.head.weight.grad += own


def steps_inside_backward(s, model, optimizer):
    model.head.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    s.loss(model, 0).backward()


def differentiates_a_sharded_gradient(s, model, optimizer):
    s.loss(model, 0).backward(create_graph=True)
    model.head.weight.grad.square().sum().backward()


def reshapes_a_gradient_in_place(s, model, optimizer):
    s.loss(model, 0).backward()
    model.head.weight.grad.t_()


def makes_a_gradient_the_data_of_another_tensor(s, model, optimizer):
    s.loss(model, 0).backward()
    model.to(DEVICE)  # It asks the same of the gradients, which fit.
    torch.empty(0, device=DEVICE).data = model.head.bias.grad.data


def steps_on_an_incomplete_pass(s, model, optimizer):
    with model.stem.weight.register_hook(lambda _: 1 / 0):
        error_of(s.loss(model, 0).backward)


def ties_a_new_layer_by_memory(s, model, optimizer):
    model.stem.twin = nn.Parameter(model.stem.weight.t())
    s.loss(model, 0).backward()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (drops_on_one_rank, "call zero_grad() on all of them"),
        (scales_by_rank, "scaled by 1 on rank 0, and by 0.5 on rank 1"),
        (adds_a_gradient_of_its_own_in_place, "p.grad = p.grad + other"),
        (steps_inside_backward, "Call optimizer.step() after backward"),
        (differentiates_a_sharded_gradient, "'head.weight' is sharded and has no graph"),
        (reshapes_a_gradient_in_place, "would reshape the gradient of 'head.weight' in place"),
        (makes_a_gradient_the_data_of_another_tensor, "be the gradient of 'head.bias'"),
        (steps_on_an_incomplete_pass, "its gradients are incomplete"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_mistakes_with_gradients(ranks, stage, mistake, text):
    assert all(text in error for error in refused_with_weights_intact(ranks, Setup(stage), mistake))


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (lambda model: model.head.weight.grad.sum(), "the use of the gradient of 'head.weight'"),
        (lambda model: model.blocks[1].state_dict(), "parameter 'blocks.1.norm.weight' outside"),
    ],
    ids=["a gradient", "a weight"],
)
def test_one_rank_alone_cannot_read_what_is_sharded(ranks, read, text):
    def run(s):
        model, optimizer = s.start()
        train(s, model, optimizer, after_backward=lambda _: rank() or read(model))

    for error in refusal_of(ranks, run, Setup(3)):
        assert text in error and "even if only one prints or saves the result" in error


def test_in_stage_0_one_rank_alone_may_read_the_gradients(ranks):
    def run(s):
        model, optimizer = s.start()

        def log():
            if s.setup is None or rank() == 0:
                model.head.weight.grad.norm(), model.stem.bias.grad.tolist()
                return [each.grad.flatten() for each in model.blocks.parameters()]
            return []

        def log_and_clip(_step):
            views = log()
            s.note(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            assert all(each.norm() <= 0.1 for each in views)
            log()

        train(s, model, optimizer, after_backward=log_and_clip)

    check(ranks, run, [Setup(0)])


@pytest.mark.parametrize("stage", STAGES)
def test_one_rank_alone_may_train_another_model(ranks, stage):
    def run(s):
        (model, optimizer), probe = s.start(), nn.Linear(2, 2)

        def train_the_probe(_):
            if rank() == 0:
                probe(torch.ones(2)).sum().backward()
                torch.optim.SGD(probe.parameters(), lr=0.1).step()

        train(s, model, optimizer, after_backward=train_the_probe, after_step=train_the_probe)

    assert ranks(2, lambda: error_of(lambda: run(Script(2, Setup(stage))))) == ["no error"] * 2


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_resized_parameter_is_named_and_a_new_initialize_takes_it(ranks, stage):
    def run():
        s = Script(2, Setup(stage))
        model, optimizer = s.start()
        train(s, model, optimizer, range(1))
        for each in model.head.parameters():
            each.data = torch.cat([each.data, each.data])
        error = error_of(lambda: train(s, model, optimizer, range(1)))
        optimizer = s.optimizer(model.parameters())
        engine = s.shard(model, optimizer)
        train(s, model, optimizer, range(1))
        return error, engine.full_state_dict()

    error, weights = ranks(2, run)[0]
    assert "Parameter 'head.weight' has become torch.float32 (6, 8)" in error
    assert torch.equal(*weights["head.weight"].chunk(2))


def test_parameters_that_share_memory_are_refused_unless_they_share_no_element(ranks):
    def start(first, second):
        def make():
            model, matrix = Stack(), torch.ones(8, 16)
            model.stem.weight, model.head.weight = (
                nn.Parameter(f(matrix)) for f in (first, second)
            )
            return model

        return error_of(lambda: Script(1, Setup(2)).start(make))

    left = lambda matrix: matrix[:, :8]  # noqa: E731
    [error] = ranks(1, start, left, lambda matrix: matrix[:, :3].t())
    assert "'stem.weight' and 'head.weight' share their memory" in error
    assert ranks(1, start, left, lambda matrix: matrix[:3, 8:]) == ["no error"]


def test_tying_by_memory_after_initialize_is_refused(ranks):
    def run(s):
        ties_a_new_layer_by_memory(s, *s.start())

    assert all("share their memory" in error for error in refusal_of(ranks, run, Setup(1)))


def resets_a_layer(model):
    model.head.reset_parameters()


def adds_noise_through_data(model):
    model.head.weight.data.add_(0.01 * torch.randn_like(model.head.weight))


def zeroes_through_data_on_one_rank(model):
    if rank() == 0:
        model.head.bias.data.zero_()


def sets_a_bias_from_its_input(model):
    def as_actnorm_does(up, inputs):
        up.bias.data.copy_(-inputs[0].mean())

    model.blocks[1].up.register_forward_pre_hook(as_actnorm_does)


def makes_a_layer(model):
    model.head = nn.Linear(8, 3, device=DEVICE)


def ties_through_data(model):
    model.stem.bias.data = model.blocks[0].down.bias.data


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (resets_a_layer, "'head.weight' was edited, and now differs between the ranks"),
        (adds_noise_through_data, "'head.weight' was edited, and now differs"),
        (zeroes_through_data_on_one_rank, "'head.bias' was edited, and now differs"),
        (sets_a_bias_from_its_input, "'blocks.1.up.bias' was edited, and now differs"),
        (makes_a_layer, "The new parameter 'head.weight' differs between the ranks"),
        (ties_through_data, "share their memory"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.parametrize("stage", [0, 3])
def test_edits_that_would_set_the_ranks_or_tied_weights_apart(ranks, stage, edit, text):
    if stage == 3 and edit is zeroes_through_data_on_one_rank:
        text = "'head.bias' outside its unit's call"  # Reading it takes every rank.

    def run():
        s = Script(2, Setup(stage))
        model, optimizer = s.start()
        torch.manual_seed(1 + rank())
        return error_of(lambda: (edit(model), train(s, model, optimizer)))

    assert all(text in error for error in ranks(2, run, fresh=stage == 3))


def test_a_line_search_on_each_ranks_own_loss_is_refused(ranks):
    def search(s):
        model, _ = s.start()
        torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe").step(lambda: 0.0)

    assert all("LBFGS" in error for error in refusal_of(ranks, search, Setup(1)))


class ClipsLater(RowWise):
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state["step"] = state.get("step", 0) + 1
            each.data -= 0.1 * each.grad / (each.grad.norm() if state["step"] > 3 else 1)


class AsksForWholeParameters(ClipsLater):
    needs_whole_parameters = True


def test_optimizers_that_cannot_be_sharded(ranks):
    def error(make, precision="fp32", is_second=False):
        def run():
            s = Script(1, Setup(2, precision))
            model = s.model()
            optimizer = make(model.parameters())
            s.shard(model, None if is_second else optimizer)
            train(s, model, optimizer)

        return ranks(1, error_of, run)[0]

    assert "it takes the linalg_vector_norm of a tensor" in error(ClipsLater)
    assert error(AsksForWholeParameters) == "no error"
    assert "Prodigal ties the parameters" in error(Prodigal, "bf16", is_second=True)
    wrapper = error(lambda parameters: Lookahead(torch.optim.SGD(parameters, lr=0.1)))
    assert "Give initialize that one, and go on calling the Lookahead" in wrapper


@pytest.mark.gpu
def test_an_unrecorded_edit_in_a_call_with_offloaded_parameters_is_named(ranks, tmp_path):
    def mistake(s, model, optimizer):
        def erase(layer, _inputs):
            layer.weight.data.zero_()

        with model.blocks[1].up.register_forward_pre_hook(erase):
            s.loss(model, 0).backward()

    setup = Setup(3, offload=("cpu", "cpu"))
    for error in refused_with_weights_intact(ranks, setup, mistake, tmp_path):
        assert "'blocks.1.up.weight'" in error and "Change the parameter itself" in error
