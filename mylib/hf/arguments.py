"""TrainingArguments whose `deepspeed=` goes to mylib."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from accelerate import PartialState

from mylib import comm
from mylib.config import Config
from mylib.errors import ConfigError
from mylib.hf.accelerator import refuse_other_engines
from mylib.hf.auto_values import DEFAULT_CONFIG, overridden_arguments

_REFUSED = {
    "fsdp": "ZeRO shards the model already",
    "parallelism_config": "to split sequences, set sequence_parallel_size in the config",
    "auto_find_batch_size": "ranks can't recover from running out of memory; see mylib.plan",
}


class ArgumentsMixin:
    """List it before any subclass of TrainingArguments: `class Mine(ArgumentsMixin, SFTConfig)`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.TrainingArguments in cls.__mro__[: cls.__mro__.index(ArgumentsMixin)]:
            raise TypeError(
                f"In the bases of {cls.__name__}, ArgumentsMixin must come before the arguments."
            )

    def __post_init__(self: Any) -> None:
        _check(self)
        config = training_config(self)
        with _setting_up_devices(self):
            if config.overrides_trainer is True:
                vars(self).update(overridden_arguments(config, self, comm.get_world_size()))
            super().__post_init__()  # type: ignore[misc]

    @property
    def deepspeed_plugin(self) -> Any:
        """Every Trainer reads this to learn whether it is to use ZeRO."""
        _refuse_a_stock_trainer()
        return vars(self).get("deepspeed_plugin")

    @deepspeed_plugin.setter
    def deepspeed_plugin(self, plugin: Any) -> None:
        vars(self)["deepspeed_plugin"] = plugin

    def to_dict(self) -> Any:
        """TRL's trainers read this first, to turn other arguments into their own."""
        _refuse_a_stock_trainer()
        return super().to_dict()  # type: ignore[misc]


class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):
    """transformers' arguments. `deepspeed=` takes a config as a path or a dict."""


class Seq2SeqTrainingArguments(ArgumentsMixin, transformers.Seq2SeqTrainingArguments):
    """transformers' arguments. `deepspeed=` takes a config as a path or a dict."""


def training_config(args: Any) -> Config:
    return Config.load(args.deepspeed or DEFAULT_CONFIG)


def set_up_for_these_ranks(args: Any) -> None:
    """Make a Trainer's arguments describe these ranks.

    transformers' own arguments know nothing of them, and those that a notebook sent to its ranks
    still describe the notebook's process.
    """
    is_ours = isinstance(args, ArgumentsMixin)
    if not is_ours and args.deepspeed:
        name = type(args).__name__
        raise ConfigError(
            f"This {name} has handed its config to DeepSpeed. Import TrainingArguments from "
            f"mylib.hf, or use `class Arguments(mylib.hf.ArgumentsMixin, {name}): pass`."
        )
    _check(args)
    if not is_ours or vars(args.distributed_state) is not PartialState._shared_state:
        for cached in ("_setup_devices", "__cached__setup_devices"):
            vars(args).pop(cached, None)
        with _setting_up_devices(args):
            _ = args.device


def _refuse_a_stock_trainer() -> None:
    """Arguments aren't told which Trainer has them, so this looks at who is reading them."""
    reader = sys._getframe(2).f_locals.get("self")
    if isinstance(reader, transformers.Trainer) and not getattr(reader, "trains_with_mylib", False):
        name = type(reader).__name__
        raise ConfigError(
            f"{name} was given mylib's training arguments, but it isn't mylib's and would train "
            "with plain DDP, ignoring the ZeRO config. Import Trainer from mylib.hf, or use "
            f"`class Mine(mylib.hf.TrainerMixin, {name}): pass`."
        )


def _check(args: Any) -> None:
    if refused := [f"{key} ({why})" for key, why in _REFUSED.items() if getattr(args, key, None)]:
        raise ConfigError(f"Remove from the training arguments: {'; '.join(refused)}.")
    refuse_other_engines()
    training_config(args)  # A mistake in the file shows before the model is loaded.
    if args.use_cpu and comm.local_device().type != "cpu":
        raise ConfigError(
            "use_cpu is set, but mylib trains on the GPU that it sees. To train on the CPU, "
            "set CUDA_VISIBLE_DEVICES to an empty string."
        )


@contextmanager
def _setting_up_devices(args: Any) -> Iterator[None]:
    comm.join(args.ddp_backend, args.ddp_timeout_delta)
    # Without use_cpu, accelerate would let each CPU rank train on all the data.
    args.use_cpu = comm.local_device().type == "cpu"
    given, args.deepspeed = args.deepspeed, None  # Or transformers would look for DeepSpeed.
    yield
    args.deepspeed = given.to_dict() if isinstance(given, Config) else given
    args._n_gpu = min(args._n_gpu, 1)  # A rank has one device: never nn.DataParallel.
    if args.save_on_each_node and comm.current_topology().machines.count > 1:
        raise ConfigError(
            "save_on_each_node is set, and the ranks are on several machines. Checkpoints need a "
            "folder that every rank sees, so remove the argument and use one."
        )
