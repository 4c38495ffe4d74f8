"""The keys that say where training state lives: ZeRO, offload and disk I/O."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from pydantic import PositiveInt, field_validator

from mylib.config.fields import Block, harmless, key, refused

Device = Literal["none", "cpu", "nvme"]


class Offload(Block):
    device: Device = key("none", "Where the state lives. With `none`, the other keys do nothing.")
    nvme_path: str | None = key(None, "A folder on a fast local disk. Needed for `nvme`.")
    pin_memory: bool = key(True, "Page-lock host buffers, so that copies overlap with compute.")


class OffloadOptimizer(Offload):
    buffer_count: int = harmless(4, "Number of swap buffers.", ge=0)
    ratio: float = harmless(1.0, "Share of the state to offload. mylib offloads all.", ge=0, le=1)
    pipeline: bool = harmless(False, "Overlap swapping with the update.")
    pipeline_read: bool = harmless(False, "Overlap reads with the update.")
    pipeline_write: bool = harmless(False, "Overlap writes with the update.")
    fast_init: bool = harmless(False, "A quicker start of NVMe offload.")
    super_offload: bool = harmless(False, "Offload tuned for superchips.")
    cpuadam_cores_perc: float = harmless(0.8, "Share of cores for the update.", ge=0, le=1)


class OffloadParam(Offload):
    buffer_count: int = harmless(5, "Number of swap buffers.", ge=0)
    buffer_size: int = harmless(100_000_000, "Elements in a swap buffer.", ge=0)
    max_in_cpu: int = harmless(1_000_000_000, "Elements kept in host memory under NVMe.", ge=0)


class LeafModule(Block):
    classes: list[str] = key([], "Classes, by plain or qualified name.")
    names: list[str] = key([], "Modules, by their full names.")
    name_suffixes: list[str] = key([], "Modules, by the ends of their names.")


class Zero(Block):
    stage: int = key(
        0,
        "What is sharded: nothing (0), optimizer state (1), gradients too (2), parameters too (3). "
        'With `"auto"`, `initialize` picks the fastest that fits.',
        ge=0,
        le=3,
    )
    offload_optimizer: OffloadOptimizer = key(
        OffloadOptimizer(), "Keeps master weights and optimizer state off the device."
    )
    offload_param: OffloadParam = key(OffloadParam(), "Keeps stage 3's shards off the device.")
    shard_ranks: PositiveInt | Literal["machine"] | None = key(
        None,
        "Shards within groups of this many ranks, each of which holds a whole copy of the state. "
        '`"machine"` is each machine\'s ranks, and `"auto"` picks the groups that send least and '
        "fit. By default all ranks share one copy.",
    )
    optimizer_state_bits: Literal[32, 8] = key(
        32, "With 8, the moments of AdamW, Lion or Muon take a quarter of the memory. It is lossy."
    )
    master_weight_bits: Literal[32, 24, 16] = key(
        32,
        "Under `bf16`, 24 keeps one byte beside each weight in place of four, and 16 keeps none. "
        "Both round stochastically, and are lossy.",
    )
    zero_quantized_nontrainable_weights: bool = key(
        False, "Stage 3 stores and gathers frozen matrices in 8 bits. It is lossy."
    )
    zero_hpz_partition_size: int = key(
        1,
        "Stage 3 keeps a second copy of the weights, divided between this many neighbouring ranks, "
        "so that they cross between machines once a step. It is exact.",
        ge=0,
    )
    zero_quantized_weights: bool = key(
        False, "Stage 3 gathers the weights for a unit's call in 8 bits. It is lossy."
    )
    zero_quantized_gradients: bool = key(
        False, "Stage 3 sends gradients between machines in 4 bits. It is lossy."
    )
    units: list[str] = key(
        [],
        "The modules that stage 3 gathers whole, as class names or globs of module names, where "
        "`*` matches one level. By default, the model's repeated blocks.",
    )
    leaf_module: LeafModule = key(
        LeafModule(), "Modules that stage 3 never splits, so that ranks may branch inside them."
    )
    reduce_bucket_size: int = key(500_000_000, "Most elements reduced at a time.", gt=0)
    stage3_prefetch_bucket_size: int = key(50_000_000, "Elements gathered ahead of use.", ge=0)
    stage3_param_persistence_threshold: int = key(
        100_000, "A repeated leaf module of at most this size stays with the root unit.", ge=0
    )
    stage3_max_live_parameters: int = key(1_000_000_000, "A further limit on that prefetch.", ge=0)
    stage3_gather_16bit_weights_on_model_save: bool = harmless(
        False, "Lets stage 3 save whole weights. mylib always can."
    )

    overlap_comm: bool | None = harmless(None, "Overlap reduction with backward.")
    contiguous_gradients: bool = harmless(True, "Keep gradients in flat buffers.")
    reduce_scatter: bool = harmless(True, "Reduce-scatter instead of all-reduce.")
    allgather_partitions: bool = harmless(True, "All-gather instead of broadcast.")
    allgather_bucket_size: int = harmless(500_000_000, "Most elements gathered at a time.", ge=0)
    sub_group_size: int = harmless(1_000_000_000, "Elements updated at a time.", ge=0)
    round_robin_gradients: bool = harmless(False, "Deal gradients to ranks in turn.")
    ignore_unused_parameters: bool = harmless(True, "Allow parameters that get no gradient.")
    use_multi_rank_bucket_allreduce: bool = harmless(True, "Merge the buckets of several ranks.")
    compute_grad_norm: bool = harmless(True, "Compute the gradient norm. mylib always does.")
    retain_gpu_grad_partition_until_step: bool = harmless(False, "Offload gradients late.")
    parameter_alignment: bool = harmless(False, "Pad parameters to aligned addresses.")
    legacy_stage1: bool = harmless(False, "DeepSpeed's first stage 1.")
    max_elements_per_comm: int | None = harmless(None, "Bucket size of the first stage 1.", ge=0)
    load_from_fp32_weights: bool = harmless(True, "Restore from the master weights.")
    elastic_checkpoint: bool = harmless(False, "Load on other rank counts. mylib always can.")
    pipeline_loading_checkpoint: bool = harmless(False, "Load one rank after another.")
    memory_efficient_linear: bool = harmless(True, "Use DeepSpeed's own linear layer.")
    override_module_apply: bool = harmless(True, "Gather parameters in `Module.apply`.")
    log_trace_cache_warnings: bool = harmless(False, "Warn when the order of modules changes.")
    enable_sanity_checks: bool = harmless(False, "Check that ranks agree. mylib always does.")
    save_muon_momentum_buffer_in_memory: bool = harmless(False, "Keep Muon's momentum off disk.")
    stage3_max_reuse_distance: int = harmless(1_000_000_000, "Keep what is reused soon.", ge=0)
    stage3_model_persistence_threshold: int | None = harmless(
        None, "Most elements that stay gathered.", ge=0
    )
    stage3_module_granularity_threshold: int = harmless(0, "Gather small modules whole.")
    stage3_use_all_reduce_for_fetch_params: bool = harmless(False, "Gather by all-reduce.")
    stage3_allgather_sequential: bool = harmless(False, "Gather one parameter at a time.")
    zeropp_loco_param: dict[str, Any] | None = harmless(
        None, "Tunes error feedback. Quantized gradients always have it.", keys="err_beta reset_T"
    )
    mics_hierarchical_params_gather: bool = harmless(False, "Gather in two levels.")
    reflow: dict[str, Any] | None = harmless(
        None,
        "Another schedule for the offloaded update.",
        keys="h2d_chunk_size_mib "
        "num_threads enable_cpu_affinity main_thread_cores main_thread_core_type "
        "pin_main_thread worker_core_type bucketwise_worker_affinity bucketwise_cores_per_worker "
        "state_update_cores state_update_backward_cores",
    )
    zenflow: dict[str, Any] | None = refused(
        None,
        "mylib lacks ZenFlow's selective updates. Remove the block to update every weight.",
        keys="topk_ratio select_strategy select_interval update_interval overlap_step offload "
        "auto_ratio full_warm_up_rounds pt_reserved_cores_perc steps_per_epoch",
    )

    @field_validator("shard_ranks", mode="wrap")
    @classmethod
    def _read_shard_ranks(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        # pydantic would take true for 1, and would name only the first member of the union.
        with suppress(ValueError):
            if not isinstance(value, bool):
                return validate(value)
        raise ValueError('should be a number of ranks above 0, "machine" or "auto"')


class Aio(Block):
    block_size: int = key(4 << 20, "Bytes in one read or write.", gt=0)
    queue_depth: int = key(8, "Reads and writes in flight.", gt=0)
    intra_op_parallelism: int = key(1, "Threads that share one transfer.", gt=0)
    single_submit: bool = harmless(False, "Submit requests one at a time.")
    overlap_events: bool = harmless(True, "Submit without waiting for earlier requests.")
    use_gds: bool = harmless(False, "GPUDirect Storage. mylib goes through host memory.")
