import argparse
import logging
import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import mylib as deepspeed
from mylib import MylibError
from mylib.compat.aliases import MODULES


def test_the_import_stays_light():
    code = (
        "import sys, mylib.utils, mylib.runtime.zero\n"
        "from mylib.moe.layer import MoE\n"
        "assert not hasattr(mylib, 'nothing')\n"
        "print(sorted({'torch', 'pydantic', 'numpy', 'mlflow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("module", MODULES)
def test_every_name_is_there_by_import_and_by_attribute(module):
    found = deepspeed
    for part in module.split(".")[1:]:
        found = getattr(found, part)
    assert found is import_module(module)
    for name in " ".join(MODULES[module].values()).split():
        assert getattr(found, name) is not None


def test_other_names_are_missing_in_the_usual_way():
    with pytest.raises(ModuleNotFoundError):
        import_module("mylib.runtime.nothing")
    with pytest.raises(ImportError):
        from mylib.utils import nothing  # noqa: F401


def test_what_mylib_lacks_imports_and_says_so_when_used():
    from mylib.moe.utils import split_params_into_different_moe_groups_for_optimizer as split
    from mylib.pipe import PipelineModule

    class Stages(PipelineModule):
        pass

    assert not isinstance(torch.nn.ReLU(), deepspeed.moe.layer.MoE)
    for use, lack in [
        (split, "expert parallelism"),
        (Stages, "pipeline parallelism"),
        (deepspeed.DeepSpeedHybridEngine, "hybrid engine"),
        (deepspeed.tp_model_init, "tensor parallelism"),
        (deepspeed.sequence.layer.DistributedAttention, "sequence .* Set sequence_parallel_size"),
        (lambda: deepspeed.initialize(model=torch.nn.ReLU(), mpu=object()), "tensor or sequence"),
    ]:
        with pytest.raises(MylibError, match=f"mylib has no {lack}"):
            use()


def test_optimizers_take_deepspeeds_arguments_in_its_order():
    from mylib.ops.adam import DeepSpeedCPUAdam, FusedAdam

    weights = [torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(3)]
    optimizers = [
        torch.optim.Adam(weights[:1], 0.1, (0.5, 0.6), 1e-3, 0.3),
        FusedAdam(weights[1:2], 0.1, True, (0.5, 0.6), 1e-3, False, 0.3),
        DeepSpeedCPUAdam(weights[2:], 0.1, True, (0.5, 0.6), 1e-3, 0.3, adamw_mode=False),
    ]
    for weight, optimizer in zip(weights, optimizers, strict=True):
        for _ in range(3):
            weight.grad = weight.detach().sin()
            optimizer.step()
        torch.testing.assert_close(weight, weights[0])


def test_a_config_may_be_spelled_with_deepspeeds_constants():
    from mylib.runtime import lr_schedules as names
    from mylib.runtime.zero.offload_config import DeepSpeedZeroOffloadParamConfig, OffloadDeviceEnum

    params = {names.WARMUP_NUM_STEPS: 3, names.WARMUP_TYPE: names.WARMUP_LINEAR_RATE}
    zero = {
        "offload_optimizer": {"device": OffloadDeviceEnum.cpu},
        "offload_param": DeepSpeedZeroOffloadParamConfig(device=OffloadDeviceEnum.none),
    }
    given = {"scheduler": {"type": names.WARMUP_LR, "params": params}, "zero_optimization": zero}
    assert deepspeed.Config.load(given).to_dict() == {
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_num_steps": 3, "warmup_type": "linear"},
        },
        "zero_optimization": {
            "offload_optimizer": {"device": "cpu"},
            "offload_param": {"device": "none"},
        },
    }


def test_compatible_ops_are_looked_up_by_a_builders_name():
    from mylib.ops.op_builder import CPUAdamBuilder, GDSBuilder, QuantizerBuilder

    assert deepspeed.ops.__compatible_ops__[CPUAdamBuilder.NAME] is True
    assert deepspeed.ops.__compatible_ops__[QuantizerBuilder.NAME] is True
    assert deepspeed.ops.__compatible_ops__[GDSBuilder.NAME] is False


def test_setting_a_log_level_by_name():
    logger = logging.Logger("of the script")
    logger.addHandler(logging.NullHandler())
    deepspeed.utils.set_log_level_from_string("Error", logger)
    assert logger.level == logger.handlers[0].level == logging.ERROR
    with pytest.raises(MylibError, match=r"'loud'\. Give one of debug, "):
        deepspeed.utils.set_log_level_from_string("loud")


def test_config_flags():
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", "a.json"])
    assert (args.deepspeed, args.deepspeed_config) == (True, "a.json")


@pytest.mark.skipif(torch.cuda.is_available(), reason="describes the CPU")
def test_the_accelerator():
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(0)
    accelerator.synchronize()
    accelerator.empty_cache()
    assert accelerator.on_accelerator(torch.ones(1).to(accelerator.current_device()))
    assert (accelerator.device_name(1), accelerator.communication_backend_name()) == ("cpu", "gloo")
    assert 0 < accelerator.memory_allocated() <= accelerator.max_memory_allocated()


def test_checkpointing_gives_the_same_gradients():
    layer, inputs = torch.nn.Linear(2, 2), torch.ones(2)
    deepspeed.checkpointing.configure(None, partition_activations=True)
    deepspeed.checkpointing.checkpoint(layer, inputs).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1], [1, 1]]


def test_comm(ranks):
    def work():
        import mylib.comm as dist

        deepspeed.init_distributed()
        mean = torch.tensor([float(dist.get_rank())])
        dist.all_reduce(mean, op=dist.ReduceOp.AVG)
        dist.barrier()
        assert dist.get_local_rank() == int(os.environ["LOCAL_RANK"])
        return dist.get_rank(), dist.get_world_size(), mean.item()

    assert ranks(2, work) == [(0, 2, 0.5), (1, 2, 0.5)]
