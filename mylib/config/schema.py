"""Every key of a config, documented where it is declared."""

import math
from typing import Any, Literal

from pydantic import field_validator

from mylib.config.data_efficiency import DataEfficiency
from mylib.config.fields import Block, harmless, key, refused
from mylib.config.optimizers import Optimizer, Scheduler
from mylib.config.zero import Aio, Zero

_FP32_MASTER = "Has no effect. See `master_weight_bits` and `optimizer_state_bits`."
_ONLY_FP16 = "Belongs to `fp16`. It has no effect here, as bf16 needs no loss scale."


class Fp16(Block):
    enabled: bool = key(False, "Compute in fp16, with fp32 master weights and a scaled loss.")
    auto_cast: bool = key(False, "Cast floating-point inputs to fp16.")
    loss_scale: float = key(0.0, "A fixed loss scale, or 0 for a dynamic one.", ge=0)
    initial_scale_power: int = key(16, "The dynamic scale starts at 2 to this power.", ge=0, le=127)
    loss_scale_window: int = key(1000, "Clean steps after which the scale doubles.", gt=0)
    hysteresis: int = key(2, "Overflows that it takes to halve the scale.", ge=0)
    consecutive_hysteresis: bool = key(False, "Count only overflows in a row.")
    min_loss_scale: float = key(1.0, "An overflow at this scale stops the run.", ge=0)
    fp16_master_weights_and_grads: bool = harmless(False, _FP32_MASTER)


class Bf16(Block):
    enabled: bool = key(False, "Compute in bf16, with fp32 master weights.")
    immediate_grad_update: bool = harmless(False, "Accumulate gradients as they arrive.")
    check_grad_overflow: bool = harmless(True, "Skip non-finite steps. mylib always does.")
    bf16_master_weights_and_grads: bool = harmless(False, _FP32_MASTER)
    bf16_optimizer_states: bool = harmless(False, _FP32_MASTER)
    # Many published configs made this block by copying `fp16`.
    auto_cast: bool = harmless(False, "Belongs to `fp16`. It has no effect here.")
    loss_scale: float = harmless(0.0, _ONLY_FP16)
    initial_scale_power: int = harmless(16, _ONLY_FP16)
    loss_scale_window: int = harmless(1000, _ONLY_FP16)
    hysteresis: int = harmless(2, _ONLY_FP16)
    consecutive_hysteresis: bool = harmless(False, _ONLY_FP16)
    min_loss_scale: float = harmless(1.0, _ONLY_FP16)


_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_SHORT_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "bfp16": "bf16", "float16": "fp16"}


class TorchAutocast(Block):
    enabled: bool = key(False, "Run forward under `torch.autocast`, with fp32 weights.")
    dtype: Literal["bfloat16", "float16"] | None = key(
        None, "By default, torch's choice for the device. float16 uses the loss scale in `fp16`."
    )
    lower_precision_safe_modules: list[str] | None = harmless(
        None, "Modules whose gradients may travel in 16 bits."
    )

    @field_validator("dtype", mode="before")
    @classmethod
    def _plain_name(cls, value: Any) -> Any:
        name = str(value).lower().removeprefix("torch.")
        return value and _DTYPE_NAMES.get(name, name)


class DataTypes(Block):
    grad_accum_dtype: str | None = harmless(None, "mylib accumulates in fp32.")
    param_dtype: str | None = refused(None, "`fp16` and `bf16` set the parameters' type.")
    buffer_dtype: str | None = refused(None, "Buffers keep their type. Cast them in the model.")
    keep_in_fp32_modules: list[str] = refused(
        [], "`fp16` and `bf16` cast every module. Use `torch_autocast`, or cast the model yourself."
    )


class Activations(Block):
    recompute: bool = key(
        False, "Keep only each block's input, and run the block again during backward."
    )
    offload: bool = key(
        False,
        "Keep what the blocks save for backward in pinned host memory. It has no effect on a CPU.",
    )
    chunked_loss: bool = key(
        False,
        "Compute a transformers model's loss from the logits of a few labelled tokens at a time.",
    )
    tiled_mlp: bool = key(False, "Run each block's MLP on a tile of tokens at a time.")


class Checkpoint(Block):
    dir: str | None = key(None, "Where automatic and requested saves go.")
    every_steps: int | None = key(None, "Save after this many optimizer steps.", gt=0)
    every_minutes: float | None = key(None, "Save after this many minutes.", gt=0)
    keep: int | None = key(None, "How many saves to keep. By default, all.", gt=0)
    resume: bool = key(True, "Start from the newest save in `dir`, if there is one.")
    background: bool = key(False, "Write while training goes on.")
    exclude_frozen_parameters: bool = key(
        False, "Leave frozen weights out of automatic saves. They then load only into their model."
    )
    max_restarts: int = key(0, "How often `launch` restarts a failed run from its last save.", ge=0)
    tag_validation: str = harmless("Warn", "Check that ranks give one tag. mylib always does.")
    load_universal: bool = harmless(False, "Load on other rank counts. mylib always can.")
    checkpoint_serialization: bool = harmless(True, "Picks DeepSpeed's file format.")
    parallel_write: dict[str, Any] | None = harmless(
        None, "For pipeline stages.", keys="pipeline_stage"
    )
    writer: dict[str, Any] | None = harmless(
        None,
        "Tunes DeepSpeed's writer. See `background`.",
        keys="type io_buffer_size io_buffer_double io_multiplier show_statistics data_parallel "
        "decoupled",
    )
    use_node_local_storage: bool = harmless(
        False,
        "Save to each machine's own disk. On one machine that changes nothing. On several, "
        "`initialize` refuses it, as checkpoints need a folder that every rank sees.",
    )


class Mlflow(Block):
    enabled: bool | None = key(
        None,
        "By default, `launch` and `run` track, and a bare `initialize` does when a run is active "
        "or a tracking URI is set.",
    )
    tracking_uri: str | None = key(None, "The tracking server or store. By default, MLflow's.")
    experiment: str | None = key(None, "The experiment's name.")
    run_name: str | None = key(None, "The run's name.")
    tags: dict[str, str] = key({}, "Tags for the run.")
    log_model: bool = key(False, "Log the trained model at the end.")
    register_as: str | None = key(None, "Log the model, and add it to the registry by this name.")

    @field_validator("tags", mode="before")
    @classmethod
    def _as_text(cls, tags: Any) -> Any:
        return {name: str(tag) for name, tag in tags.items()} if isinstance(tags, dict) else tags


class Keys(Block):
    train_batch_size: int | None = key(
        None, "Samples in an optimizer step: micro-batch x accumulation x ranks.", gt=0
    )
    train_micro_batch_size_per_gpu: int | None = key(
        None, "Samples in one forward pass on one rank.", gt=0
    )
    gradient_accumulation_steps: int | None = key(
        None, "Micro-batches in an optimizer step. 1 unless the other two say otherwise.", gt=0
    )
    gradient_clipping: float = key(
        1.0,
        "Limit of the global gradient norm; 0 for none. `optimizer.step()` has no default.",
        ge=0,
    )
    communication_data_type: Literal["fp32", "bf16", "fp16"] | None = key(
        None,
        "What GPUs send and sum gradients in: fp32, or 16 bits for half the bytes and a rounding "
        "at each rank. CPUs always sum in fp32.",
    )
    gradient_allreduce_op: Literal["mean", "sum"] = key(
        "mean", "Whether backward averages the ranks' gradients, or sums them."
    )
    total_steps: int | None = key(
        None, "Optimizer steps that the run will take, for progress and schedules.", gt=0
    )
    overrides_trainer: bool = key(
        False,
        "Values given here replace a Hugging Face Trainer's arguments, and don't conflict with "
        "them. The panel sets it.",
    )
    max_skipped_steps: int = key(
        50, "This many steps in a row with non-finite gradients stop the run.", gt=0
    )
    kernels: Literal["auto", "strict", "torch"] = key(
        "auto",
        "`auto` falls back on torch when a kernel can't be built, `strict` raises instead, and "
        "`torch` builds none.",
    )
    wall_clock_breakdown: bool = key(False, "Print the time of forward, backward and update.")
    steps_per_print: int | None = key(
        None, "Steps between those lines; 0 or infinity for no lines. By default, 1.", ge=0
    )
    dataloader_drop_last: bool = key(False, "Drop an epoch's last batch if it is short.")
    deterministic_mode: bool = key(False, "Make torch use deterministic algorithms.")
    managed_gradient_accumulation: bool = key(
        True, "With false, every `step()` updates, whatever the count of micro-batches."
    )
    optimizer: Optimizer | None = key(None, "Used unless `initialize` is given an optimizer.")
    scheduler: Scheduler | None = key(None, "Used unless `initialize` is given a scheduler.")
    zero_optimization: Zero = key(Zero(), "Sharding and offload. Sizes count elements.")
    activations: Activations = key(Activations(), "Less memory for long sequences.")
    sequence_parallel_size: int = key(
        1,
        "Groups of this many ranks are given the same batch, and split its tokens. A group counts "
        "as one rank in `train_batch_size`.",
        gt=0,
    )
    bf16: Bf16 = key(Bf16(), "Training in bfloat16.")
    fp16: Fp16 = key(Fp16(), "Training in float16.")
    torch_autocast: TorchAutocast = key(TorchAutocast(), "Mixed precision by operation.")
    data_types: DataTypes = key(DataTypes(), "Types of single kinds of tensor.")
    checkpoint: Checkpoint = key(Checkpoint(), "Automatic saving and resuming.")
    mlflow: Mlflow = key(Mlflow(), "Tracking.")
    data_efficiency: DataEfficiency = key(DataEfficiency(), "Dropping tokens in training.")
    aio: Aio = key(Aio(), "Disk I/O for NVMe offload.")

    @field_validator("steps_per_print", mode="before")
    @classmethod
    def _never(cls, value: Any) -> Any:
        # accelerate writes infinity here, which JSON can't hold.
        return 0 if value == math.inf else value

    @field_validator("communication_data_type", mode="before")
    @classmethod
    def _short_name(cls, value: Any) -> Any:
        name = str(value).lower().removeprefix("torch.")
        return value and _SHORT_DTYPE_NAMES.get(name, name)
