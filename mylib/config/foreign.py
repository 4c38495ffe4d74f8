"""The keys of DeepSpeed's other products and of its tuning, which mylib knows by name only."""

from collections.abc import Callable
from typing import Any

from mylib.config.fields import Block, harmless, is_auto, leaves, refused

Foreign = dict[str, Any] | None


def _on(value: object) -> bool:
    return bool(value) and not is_auto(value) and str(value).lower() != "false"


def _enabled(block: dict[str, Any]) -> bool:
    return _on(block.get("enabled"))


def _any_enabled(block: dict[str, Any]) -> bool:
    return any(_on(value) for path, value in leaves(block) if path.endswith("enabled"))


def _splits(*paths: str) -> Callable[[dict[str, Any]], bool]:
    """Whether any of these keys of a block asks for more than one part."""
    whole = ("None", "0", "1", "auto")
    return lambda block: any(p in paths and str(value) not in whole for p, value in leaves(block))


_MONITOR = "mylib tracks in MLflow."


class ForeignKeys(Block):
    memory_breakdown: bool = harmless(False, "Log the memory of each phase.")
    dump_state: bool = harmless(False, "Log the engine's settings.")
    log_level: str | None = harmless(None, "Level of DeepSpeed's logger.")
    disable_python_gc: bool = harmless(False, "Turn off Python's garbage collector.")
    disable_allgather: bool = harmless(False, "Broadcast instead of all-gather.")
    allgather_size: int | None = harmless(None, "Bucket size of the first stage 1.")
    vocabulary_size: int | None = harmless(None, "Only checked for alignment.")
    zero_allow_untested_optimizer: bool = harmless(False, "mylib checks each optimizer itself.")
    zero_force_ds_cpu_optimizer: bool = harmless(True, "mylib offloads any optimizer.")
    prescale_gradients: bool = harmless(False, "Divide before summing. mylib sums in fp32.")
    gradient_predivide_factor: float = harmless(1.0, "Divide before summing.", gt=0)
    fp32_allreduce: bool = harmless(False, "Sum in fp32, as mylib does by default.")
    seq_parallel_communication_data_type: str | None = harmless(
        None, "Attention's inputs are sent as they are."
    )
    sparse_gradients: bool = harmless(False, "Compress embeddings' gradients in transit.")
    graph_harvesting: bool = harmless(False, "Capture parts of the update in CUDA graphs.")
    use_data_before_expert_parallelism: bool = harmless(False, "Order of experts' groups.")
    data_parallel_size: int | None = harmless(None, "Every rank is data-parallel.")
    activation_checkpointing: Foreign = harmless(
        None,
        "Tunes `checkpointing.checkpoint`; `activations.recompute` turns checkpointing on.",
        keys="partition_activations cpu_checkpointing contiguous_memory_optimization "
        "number_checkpoints synchronize_checkpoint_boundary profile",
    )
    tensorboard: Foreign = harmless(None, _MONITOR, keys="enabled output_path job_name")
    csv_monitor: Foreign = harmless(None, _MONITOR, keys="enabled output_path job_name")
    wandb: Foreign = harmless(None, _MONITOR, keys="enabled group team project")
    comet: Foreign = harmless(
        None,
        _MONITOR,
        keys="enabled samples_log_interval project workspace api_key experiment_name "
        "experiment_key online mode",
    )
    comms_logger: Foreign = harmless(
        None, "Logs collectives.", keys="enabled verbose prof_all prof_ops debug"
    )
    flops_profiler: Foreign = harmless(
        None,
        "Counts operations. Use `torch.profiler`.",
        keys="enabled recompute_fwd_factor profile_step module_depth top_modules detailed "
        "output_file start_step end_step",
    )
    timers: Foreign = harmless(None, "DeepSpeed's throughput timer.", keys="throughput")
    autotuning: Foreign = harmless(None, "Read by DeepSpeed's launcher. See `mylib plan`.")
    compile: Foreign = harmless(None, "DeepCompile's graph passes.")
    datastates_ckpt: Foreign = harmless(None, "Another writer of checkpoints.")
    nebula: Foreign = harmless(
        None,
        "Another writer of checkpoints.",
        keys="enabled persistent_storage_path persistent_time_interval "
        "num_of_version_in_retention enable_nebula_load load_path",
    )
    sparse_attention: Foreign = harmless(
        None,
        "For the script to read, and to make its sparsity config from.",
        keys="mode block different_layout_per_head num_local_blocks num_global_blocks attention "
        "horizontal_global_attention num_different_global_patterns num_random_blocks "
        "local_window_blocks global_block_indices global_block_end_indices "
        "num_sliding_window_blocks",
    )
    pipeline: Foreign = refused(
        None,
        "mylib lacks pipeline parallelism. Stage 3 shards a model that is too large.",
        when=_splits("stages"),
    )
    tensor_parallel: Foreign = refused(
        None,
        "mylib lacks tensor parallelism in training. Stage 3 shards a model that is too large.",
        keys="autotp_size tp tensor_parallel tp_size tp_grain_size dtype tp_overlap_comm enabled "
        "vocab_parallel_lm_head vocab_parallel_ce_backend vocab_parallel_embedding preset_model "
        "injection_policy_tuple partition_config keep_module_on_host kernel_inject "
        "replace_with_kernel_inject",
        when=_splits("autotp_size", "tp_size", "tp.tp_size", "tensor_parallel.tp_size"),
    )
    expert_parallel: Foreign = refused(
        None, "mylib lacks expert parallelism. Stage 3 shards the experts.", when=_enabled
    )
    amp: Foreign = refused(
        None, "mylib lacks Apex AMP. Use `fp16`, `bf16` or `torch_autocast`.", when=_enabled
    )
    hybrid_engine: Foreign = refused(
        None,
        "mylib lacks the hybrid engine. Generate inside `engine.gathered()`.",
        keys="enabled max_out_tokens inference_tp_size release_inference_cache pin_parameters "
        "tp_gather_partition_size enable_graph_capture enable_cuda_graph",
        when=_enabled,
    )
    elasticity: Foreign = refused(
        None,
        "mylib doesn't choose batch sizes. Give `train_batch_size`.",
        keys="enabled max_train_batch_size micro_batch_sizes min_gpus max_gpus min_time version "
        "prefer_larger_batch ignore_non_elastic_batch_info num_gpus_per_node model_parallel_size",
        when=_enabled,
    )
    progressive_layer_drop: Foreign = refused(
        None, "mylib drops no layers. Remove the block.", keys="enabled theta gamma", when=_enabled
    )
    curriculum_learning: Foreign = refused(
        None,
        "mylib lacks curricula. Order the data in your own loader.",
        keys="enabled curriculum_type min_difficulty max_difficulty schedule_type schedule_config",
        when=_enabled,
    )
    compression_training: Foreign = refused(
        None,
        "mylib doesn't compress models. Remove the block.",
        keys="weight_quantization activation_quantization sparse_pruning row_pruning head_pruning "
        "channel_pruning layer_reduction",
        when=_any_enabled,
    )
    quantize_training: Foreign = refused(
        None, "mylib doesn't quantize. Remove the block.", when=_enabled
    )
    quantization: Foreign = refused(
        None, "mylib doesn't quantize. Remove the block.", keys="subchannel", when=_any_enabled
    )
    weight_quantization: Foreign = refused(
        None, "mylib doesn't quantize. Remove the block.", when=bool
    )
    eigenvalue: Foreign = refused(
        None,
        "mylib doesn't quantize. Remove the block.",
        keys="enabled verbose max_iter tol stability gas_boundary_resolution layer_name layer_num",
        when=_enabled,
    )
