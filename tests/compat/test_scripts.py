"""What scripts do with DeepSpeed's API, checked against plain torch."""

import argparse
import copy
import json
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mylib as deepspeed
from mylib import ConfigError, MylibError, utils
from mylib.runtime.zero.partition_parameters import ZeroParamStatus
from tests.engine.harness import Block
from tests.ranks import pretend_machines

ADAM = {"lr": 0.05, "eps": 1e-4, "weight_decay": 0.0}
STAGES = [0, 1, 2, 3]


def net():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)))


def config(stage=0, **more):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": stage},
        **more,
    }


def start(stage=0, **more):
    return deepspeed.initialize(model=net(), config=config(stage, **more))[0]


def loss_of(model, *seeds):
    dtype = next(model.parameters()).dtype
    inputs = [torch.randn(2, 5, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    return model(torch.cat(inputs).to(dtype)).float().square().mean()


def plain():
    model = net()
    return model, torch.optim.AdamW(model.parameters(), **ADAM)


def assert_same_weights(engine, model, **tolerances):
    for ours, theirs in zip(engine.module.parameters(), model.parameters(), strict=True):
        assert_close(utils.safe_get_full_fp32_param(ours), theirs.detach(), **tolerances)


@pytest.mark.parametrize("stage", STAGES)
def test_reading_and_writing_sharded_state(ranks, transport, stage):
    def work():
        engine, (model, optimizer) = start(stage), plain()
        ours, theirs = engine.module[1][0].weight, model[1][0].weight
        assert utils.safe_get_full_grad(ours) is None
        for step in range(3):
            engine.backward(loss_of(engine, 2 * step + engine.global_rank))
            loss_of(model, 2 * step, 2 * step + 1).backward()
            assert_close(utils.safe_get_full_grad(ours), theirs.grad)
            utils.safe_set_full_grad(ours, theirs.grad.mul_(-3))
            engine.step()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
            assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-4)
            optimizer.step()
            optimizer.zero_grad()

            moment = optimizer.state[theirs]["exp_avg"]
            assert_close(utils.safe_get_full_optimizer_state(ours, "exp_avg"), moment)
            utils.safe_set_full_optimizer_state(ours, moment.mul_(0.5), "exp_avg")
            utils.safe_set_full_fp32_param(ours, theirs.data.add_(0.25))
            share = utils.safe_get_local_fp32_param(ours)
            assert share.shape == (13,)
            utils.safe_set_local_fp32_param(ours, share * 2)
            theirs.data.mul_(2)
        assert_same_weights(engine, model)
        with pytest.raises(MylibError, match="It has: exp_avg, exp_avg_sq"):
            utils.safe_get_full_optimizer_state(ours, "momentum")

    ranks(2, work)


def test_fp16_casts_inputs_and_shows_unscaled_gradients(ranks):
    def work():
        engine = start(2, fp16={"enabled": True, "auto_cast": True, "initial_scale_power": 8})
        model, inputs = net(), torch.ones(2, 5)
        engine.backward(engine(inputs).float().sum())
        model(inputs).sum().backward()
        grad = utils.safe_get_full_grad(engine.module[0][0].bias)
        assert_close(grad, model[0][0].bias.grad, rtol=0.02, atol=0.01)
        engine.step()
        seen = [(engine.was_step_applied(), engine.optimizer.cur_scale)]
        for _ in range(2):
            engine.backward(engine(inputs).float().sum() * (1e9 if engine.global_rank else 1))
            engine.step()
            seen.append((engine.was_step_applied(), engine.optimizer.cur_scale))
        return seen, engine.optimizer.overflow, engine.global_steps, engine.skipped_steps

    assert ranks(2, work) == [([(True, 256), (False, 256), (False, 128)], True, 3, 2)] * 2


@pytest.mark.parametrize("stage", STAGES)
def test_one_ranks_edits_to_gathered_parameters_reach_all(ranks, transport, stage):
    def work():
        engine, (model, optimizer) = start(stage), plain()
        layer = engine.module[0][0]
        with deepspeed.zero.GatheredParameters(layer.parameters(), modifier_rank=1):
            if engine.global_rank == 1:
                layer.weight.data.fill_(0.1)
        model[0][0].weight.data.fill_(0.1)
        engine.backward(loss_of(engine, engine.global_rank))
        engine.step()
        loss_of(model, 0, 1).backward()
        optimizer.step()
        assert_same_weights(engine, model)
        with deepspeed.zero.GatheredParameters([layer.bias, None]):
            assert_close(layer.bias.detach(), model[0][0].bias.detach())
        with deepspeed.zero.GatheredParameters([]):
            pass

    ranks(2, work)


def test_ds_attributes(ranks):
    def work():
        with deepspeed.zero.Init(config_dict_or_path=config(3)):
            model = net()
        weight = model[0][0].weight
        assert (weight.ds_numel, weight.ds_status) == (25, ZeroParamStatus.NOT_AVAILABLE)
        engine = deepspeed.initialize(model=model, config=config(3))[0]
        assert (weight.ds_shape, weight.ds_status) == ((5, 5), ZeroParamStatus.NOT_AVAILABLE)
        assert len({parameter.ds_id for parameter in model.parameters()}) == 4
        part = weight.ds_tensor.clone()
        with deepspeed.zero.GatheredParameters(weight):
            assert weight.ds_status is ZeroParamStatus.AVAILABLE
        whole = engine._zero3_consolidated_16bit_state_dict()
        engine = deepspeed.initialize(model=model, config=config(2))[0]
        assert not hasattr(weight, "ds_id")
        return part, whole

    (first, whole), (second, nothing) = ranks(2, work)
    assert nothing is None
    assert_close(whole, net().state_dict())
    assert_close(torch.cat([first, second]), whole["0.0.weight"].flatten())


def test_ranks_may_branch_inside_a_leaf_module(ranks):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.paths = net()

        def forward(self, inputs, path):
            return self.paths[path](inputs).sum()

    def work():
        model = nn.ModuleDict({"routed": Routed()})
        assert utils.set_z3_leaf_modules(model, [Routed]) == [model.routed]
        engine = deepspeed.initialize(model=model, config=config(3))[0]
        engine.backward(model.routed(torch.ones(5), engine.global_rank))
        engine.step()
        theirs, optimizer = plain()
        (sum(path(torch.ones(5)).sum() for path in theirs) / 2).backward()
        optimizer.step()
        assert_same_weights(engine, theirs)

    ranks(2, work)


@pytest.mark.parametrize(
    ("stage", "way"),
    [
        (1, "no_sync"),
        (1, "coalesce_grad_reduction"),
        (3, "coalesce_grad_reduction"),
        (0, "unmanaged"),
        (3, "unmanaged"),
        (2, "resized"),
    ],
)
def test_other_ways_to_accumulate(ranks, stage, way):
    def work():
        engine = start(stage, managed_gradient_accumulation=way != "unmanaged")
        model, optimizer = plain()
        if way == "resized":
            engine.set_train_batch_size(8)
            assert engine.get_batch_info() == (8, 2, 2)
        for _ in range(2):
            first = loss_of(engine, engine.global_rank)
            if way in ("no_sync", "coalesce_grad_reduction"):
                with getattr(engine, way)():
                    engine.backward(first, scale_wrt_gas=False)
                    with pytest.raises(MylibError, match=rf"engine\.{way}\(\)"):
                        engine.step()
            else:
                engine.backward(first, scale_wrt_gas=False)
            if way == "resized":
                engine.step()
            engine.backward(loss_of(engine, 2 + engine.global_rank), scale_wrt_gas=False)
            engine.step()
            (2 * loss_of(model, 0, 1, 2, 3)).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(engine, model)
        assert engine.managed_gradient_accumulation() is (way != "unmanaged")
        assert engine.global_samples == (16 if way in ("unmanaged", "resized") else 8)

    ranks(2, work)


def test_backward_returns_the_loss_that_it_differentiated(ranks):
    def work():
        engine = start(gradient_accumulation_steps=4)
        loss = loss_of(engine, 0)
        assert engine.backward(loss, retain_graph=True) == loss / 4
        assert engine.backward(loss, scale_wrt_gas=False) == loss

    ranks(1, work)


@pytest.mark.parametrize("stage", STAGES)
def test_gradients_may_be_summed_over_the_ranks(ranks, stage):
    def work():
        engine = start(stage, gradient_allreduce_op="sum", gradient_accumulation_steps=2)
        model, optimizer = plain()
        for seed in (0, 2):
            engine.backward(loss_of(engine, seed + engine.global_rank))
            if seed:
                bias = engine.module[0][0].bias
                bias.grad = bias.grad.clone()  # It must not be summed again.
            engine.step()
        (2 * loss_of(model, 0, 1, 2, 3)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-5)
        assert_same_weights(engine, model)

    ranks(2, work)


def test_allreduce_gradients_reduces_what_is_due(ranks):
    def work():
        engine, (model, _) = start(1), plain()
        loss_of(model, 0, 1).backward()
        with engine.no_sync():
            engine.backward(loss_of(engine, engine.global_rank))
            engine.allreduce_gradients()
            assert not engine.state.reducer.is_fully_reduced
        engine.allreduce_gradients()
        assert engine.state.reducer.is_fully_reduced
        assert_close(engine.module[0][0].bias.grad.clone(), model[0][0].bias.grad)

    ranks(2, work)


@pytest.mark.parametrize("stage", [1, 3])
def test_updating_all_gradients_passes_over_a_frozen_parameter(ranks, stage):
    def work():
        ours, (model, _) = net(), plain()
        frozen = ours[0][0].bias.requires_grad_(False)
        engine = deepspeed.initialize(model=ours, config=config(stage))[0]
        engine.backward(loss_of(engine, engine.global_rank))
        loss_of(model, 0, 1).backward()
        utils.safe_update_full_grad_vectorized(ours.parameters(), lambda grad, p: grad + p.ndim)
        for mine, theirs in zip(ours.parameters(), model.parameters(), strict=True):
            if mine is not frozen:
                assert_close(utils.safe_get_full_grad(mine), theirs.grad + theirs.ndim)
        assert utils.safe_get_local_fp32_param(frozen) is None
        assert utils.safe_get_full_fp32_param(frozen) is None
        assert utils.safe_get_local_grad(frozen) is None

    ranks(2, work)


def test_emptying_the_partition_cache_releases_the_root_and_training_goes_on(ranks):
    def work():
        torch.manual_seed(0)
        ours = nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 5), net())
        model = copy.deepcopy(ours)
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        engine = deepspeed.initialize(model=ours, config=config(3))[0]
        for backward in (engine.backward, torch.Tensor.backward):
            losses = []
            for empty in (engine.empty_partition_cache, engine.optimizer.offload_states):
                losses.append(loss_of(engine, engine.global_rank))
                assert ours[1].weight.ds_status is ZeroParamStatus.AVAILABLE
                empty()
                assert {p.ds_status for p in ours.parameters()} == {ZeroParamStatus.NOT_AVAILABLE}
            for loss in losses:
                backward(loss)
            engine.step()
            (2 * loss_of(model, 0, 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(engine, model)

    ranks(2, work)


def test_marking_leaf_modules(ranks):
    def work():
        model = nn.ModuleDict({"first": net(), "second": net(), "head": nn.Linear(5, 5)})
        by_suffix = utils.set_z3_leaf_modules_by_suffix(model, ["ond", "none"], True, False)
        assert by_suffix == ([model.second], ["none"])
        assert utils.set_z3_leaf_modules_by_name(model, ["first.0"]) == ([model.first[0]], [])
        with pytest.raises(MylibError, match=r"matches \['ond'\]"):
            utils.set_z3_leaf_modules_by_name(model, ["head", "ond"])
        assert utils.get_z3_leaf_modules(model) == [model.first[0], model.second]
        assert len(utils.unset_z3_leaf_modules(model, [nn.Sequential])) == 6
        utils.set_z3_leaf_module(model.first, True)
        assert [utils.z3_leaf_module(each) for each in model.values()] == [True, False, False]
        engine = deepspeed.initialize(model=model, config=config(3))[0]
        units = [unit.module for unit in engine.state.inventory.units]
        assert units == [model, model.first, *model.second]
        return [utils.z3_leaf_parameter(each) for each in model.parameters()]

    assert ranks(1, work) == [[True] * 4 + [False] * 6]


def test_node_local_storage_is_accepted_on_one_machine_only(ranks, tmp_path):
    def work():
        local = {"use_node_local_storage": True}
        engine = start(2, checkpoint=local)
        engine.save_checkpoint(tmp_path, client_state={"note": 1})
        assert engine.load_checkpoint(tmp_path)[1]["note"] == 1
        pretend_machines(1, 1)
        with pytest.raises(ConfigError, match="use_node_local_storage: is true, and the ranks"):
            start(2, checkpoint=local)

    ranks(2, work)


def test_fp16s_keys_under_bf16_get_one_note_and_have_no_effect(ranks):
    copied = {"loss_scale": 128, "initial_scale_power": 16, "loss_scale_window": 1000}
    copied |= {"hysteresis": 2, "min_loss_scale": 1, "consecutive_hysteresis": False}

    def work():
        with mock.patch("logging.Logger.handle") as handle:
            engine = start(bf16={"enabled": True, **copied})
        engine.backward(loss_of(engine, 0))
        engine.step()
        assert engine.was_step_applied() and engine.optimizer.cur_scale == 1
        return [call.args[0].getMessage() for call in handle.call_args_list]

    [note] = [message for message in ranks(1, work)[0] if "bf16" in message]
    assert "no effect" in note and all(f"bf16.{name}" in note for name in copied)


@pytest.mark.parametrize("as_factories", [False, True])
def test_the_users_optimizer_and_scheduler_replace_the_configs(ranks, as_factories):
    def groups(model):
        return [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[1].parameters()}]

    def work():
        make = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
        schedule = partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)
        ours, model = net(), net()
        given = make if as_factories else make(groups(ours))
        engine, made, loader, scheduler = deepspeed.initialize(
            model=ours,
            optimizer=given,
            model_parameters=groups(ours),
            lr_scheduler=schedule if as_factories else schedule(given),
            config_params=config(2, optimizer={"type": "Adam", "params": {"lr": "auto"}}),
        )
        assert (made, scheduler, loader) == (engine.optimizer, engine.lr_scheduler, None)
        optimizer = make(groups(model))
        theirs = schedule(optimizer)
        for _ in range(3):
            engine.backward(loss_of(engine, engine.global_rank))
            engine.step()
            optimizer.zero_grad()
            loss_of(model, 0, 1).backward()
            optimizer.step()
            theirs.step()
        assert engine.get_lr() == theirs.get_last_lr()
        assert_same_weights(engine, model)

    ranks(2, work)


def test_a_script_with_args_data_and_checkpoints(ranks, tmp_path):
    from mylib.utils import zero_to_fp32

    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 4}}
    settings = config(3, bf16={"enabled": True}, scheduler=schedule, train_batch_size=8)
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    args = argparse.Namespace(deepspeed_config=str(tmp_path / "ds.json"), local_rank=-1)
    data = torch.randn(20, 5).bfloat16()

    def work(resume):
        engine, _, loader, _ = deepspeed.initialize(args, net(), training_data=data)
        if resume:
            assert engine.load_checkpoint(tmp_path / "saves")[1]["note"] == "halfway"
        for batch in utils.RepeatingLoader(loader):
            engine.backward(engine(batch).float().square().mean())
            engine.step()
            if engine.was_step_applied() and engine.global_steps == 3:
                engine.save_checkpoint(tmp_path / "saves", client_state={"note": "halfway"})
            if engine.global_steps == 6:
                break
        engine.save_checkpoint(tmp_path / f"end{resume}")
        assert engine.config["zero_optimization"]["stage"] == engine.zero_optimization_stage() == 3
        return engine.full_state_dict()

    straight, resumed = ranks(2, work, False)[0], ranks(2, work, True)[0]
    assert_close(resumed, straight, rtol=0, atol=0)

    end = tmp_path / "endTrue"
    assert_close(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(end), straight)
    assert_close(
        zero_to_fp32.load_state_dict_from_zero_checkpoint(net(), end).state_dict(), straight
    )
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(end, tmp_path / "out")
    assert_close(torch.load(tmp_path / "out/pytorch_model.bin", weights_only=True), straight)
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(end, tmp_path / "safe", "1GB", True)
    assert (tmp_path / "safe/model.safetensors").exists()


def test_an_automatic_stage_and_a_frozen_model_with_no_optimizer(ranks):
    def work():
        teacher = deepspeed.initialize(model=net(), config=config(3, optimizer=None))[0]
        student = start("auto")
        assert teacher.optimizer is None
        assert_close(loss_of(teacher, 0), loss_of(student, 0))
        return student.zero_optimization_stage()

    first, second = ranks(2, work)
    assert first == second < 3


def test_harmless_keys_are_reported_once_by_rank_0(ranks):
    def work():
        with mock.patch("logging.Logger.handle") as handle:
            start(tensorboard={"enabled": True}, dump_state=False)
        messages = [call.args[0].getMessage() for call in handle.call_args_list]
        return [message for message in messages if "tensorboard" in message]

    assert [len(messages) for messages in ranks(2, work)] == [1, 0]


def test_mistakes_in_calling_initialize(ranks):
    def work():
        model = net()
        before = copy.deepcopy(model.state_dict())
        stray = torch.optim.lr_scheduler.StepLR(plain()[1], 1)
        args = argparse.Namespace(deepspeed_config="other.json")
        for arguments, message in [
            ({"config": None}, "needs a config"),
            ({"args": args}, "both config and args.deepspeed_config"),
            ({"optimizer": "Adam"}, "needs a torch.optim.Optimizer"),
            ({"lr_scheduler": stray}, "belongs to another optimizer"),
            ({"model_parameters": iter([])}, "empty parameter list"),
            ({"config": config(amp={"enabled": True})}, "amp: mylib lacks Apex"),
        ]:
            with pytest.raises(ConfigError, match=message):
                deepspeed.initialize(model=model, **{"config": config(3)} | arguments)
        with pytest.raises(MylibError, match="got it as `args`"):
            deepspeed.initialize(model, config=config())
        assert_close(model.state_dict(), before)

    ranks(2, work)


def test_deepspeed_io_shares_out_another_dataset(ranks):
    def work():
        return [batch.tolist() for batch in start().deepspeed_io(torch.arange(8), route="eval")]

    first, second = ranks(2, work)

    assert [len(batch) for batch in first + second] == [2] * 4
    assert sorted(row for batch in first + second for row in batch) == list(range(8))


def test_engine_compile_hands_the_model_to_the_backend(ranks):
    def work():
        engine, graphs = deepspeed.initialize(model=Block(5), config=config(2))[0], []
        engine.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        loss_of(engine, 0)
        return len(graphs)

    assert ranks(1, work) == [1]
