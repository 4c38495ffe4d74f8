"""`initialize` and its engine, with what libraries expect of DeepSpeed's own."""

import inspect
import logging
import sys
from collections.abc import Mapping
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mylib.compat.stand_in import lightning, stage_3
from mylib.compat.stand_in.config import as_deepspeed_reads, from_library
from mylib.compat.stand_in.trainer import adopt_trainer, drop_empty_groups, release_from_trainer
from mylib.engine import initialize as core
from mylib.hf.engine import HfEngine
from mylib.hf.full_weights import adapter_parameters, gather_to_save
from mylib.zero.export import gather_state_dict
from mylib.zero.storage.shard import COMPUTE

_log = logging.getLogger("mylib")

_TRAINING_LIBRARIES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "trl")
_LIGHTNINGS_TRAINER = ("lightning.pytorch.", "pytorch_lightning.")


class DeepSpeedEngine(HfEngine):
    """It adds no state to its base."""

    to = nn.Module.to  # Here any script may call it, and mean it.

    def load_checkpoint(
        self, load_dir: str | Path | None = None, tag: str | None = None, *args: Any, **options: Any
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Scripts call this on an empty folder, to resume if there is something to resume."""
        stage_3.forget_prompts(self.module)
        loaded = super().load_checkpoint(load_dir, tag, *args, **{"missing_ok": not tag} | options)
        if loaded[0] is None and self.global_rank == 0:
            _log.warning("%s holds no checkpoint, so nothing was loaded.", load_dir)
        return loaded

    def plain_backward_weight(self) -> float:
        """DeepSpeed averages a `loss.backward()` over the micro-batches, as it does its own."""
        return 1 / self.gradient_accumulation_steps()

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float()

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        stage_3.forget_prompts(self.module)
        super().step(lr_kwargs)

    def destroy(self) -> None:
        release_from_trainer(self)
        super().destroy()

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        stage_3.compute_prompts(self.module)
        if not exclude_frozen_parameters:
            return super()._zero3_consolidated_16bit_state_dict()
        self.train_state.check_can_read()
        trained = [each for each in self.state.parameters if each.requires_grad]
        chosen = adapter_parameters(self.state) or trained
        return gather_state_dict(self.state, COMPUTE, "the consolidating of the state dict", chosen)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict


@wraps(core.initialize)
def initialize(*args: Any, **options: Any) -> Any:
    given = inspect.signature(core.initialize).bind(*args, **options).arguments
    caller = sys._getframe(1).f_globals.get("__name__", "")
    library = caller.partition(".")[0]
    for name in {"config", "config_params"} & given.keys():
        given[name] = as_deepspeed_reads(given[name])
        if isinstance(given[name], dict) and library in _TRAINING_LIBRARIES:
            given[name] = from_library(given[name], library, given.get("optimizer"))
    if library == "accelerate" and isinstance(given.get("optimizer"), Optimizer):
        drop_empty_groups(given["optimizer"])
    engine: Any
    engine, optimizer, *others = core.initialize(**given)
    engine.__class__ = DeepSpeedEngine
    if engine.zero_optimization_partition_weights():
        gather_to_save(engine.module)
        stage_3.prepare_for_peft(engine.module)
        stage_3.prepare_for_trl(engine.module, optimizer)
    if library == "accelerate":
        adopt_trainer(engine)
    if caller.startswith(_LIGHTNINGS_TRAINER):
        optimizer = optimizer and lightning.ZeroOptimizer(optimizer)
        if engine.zero_optimization_partition_weights():
            lightning.keep_sharded(engine.module)
    return engine, optimizer, *others
