"""Makes DeepSpeed's module paths importable under `mylib`, from a table of strings.

Nothing is imported until a name is used.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from mylib import extra_names
from mylib.compat import missing, op_names, schedule_names

_ZERO = {
    "mylib.zero.init.partitioning": "Init",
    "mylib.zero.params.ds_attributes": "ZeroParamStatus",
    ".zero": "GatheredParameters register_external_parameter "
    "unregister_external_parameter unwrap_model_for_generation",
}
_COMM = {
    ".comm": "all_reduce get_world_group",
    "mylib.comm.world": "get_local_rank get_rank get_world_size init_distributed",
    "torch.distributed": "ReduceOp all_gather all_gather_into_tensor all_gather_object all_to_all "
    "all_to_all_single barrier batch_isend_irecv broadcast broadcast_object_list "
    "destroy_process_group gather get_backend get_global_rank irecv is_available is_initialized "
    "isend monitored_barrier new_group recv reduce reduce_scatter reduce_scatter_tensor scatter "
    "send",
}
_FRAGMENTS = {
    ".fragments": " ".join(
        f"safe_{verb}_{extent}_{what}"
        for verb in ("get", "set")
        for extent in ("full", "local")
        for what in ("fp32_param", "grad", "optimizer_state")
    )
    + " safe_update_full_grad_vectorized"
}
_LEAVES = {
    ".leaf_modules": "get_z3_leaf_modules set_z3_leaf_module set_z3_leaf_modules "
    "set_z3_leaf_modules_by_name set_z3_leaf_modules_by_suffix unset_z3_leaf_modules "
    "z3_leaf_module z3_leaf_parameter"
}
_LOGGING = {".utils": "log_dist logger set_log_level_from_string"}
_OFFLOAD = {
    ".offload_config": "DeepSpeedZeroOffloadOptimizerConfig DeepSpeedZeroOffloadParamConfig "
    "OffloadDeviceEnum",
    "mylib.zero.storage.offloader": "OffloadStateTypeEnum",
}
_ADAM = {"mylib.optim.deepspeed": "DeepSpeedCPUAdam FusedAdam"}
_INFERENCE = {"mylib.inference.engine": "InferenceEngine init_inference"}
_INFERENCE_CONFIGS = {
    "mylib.inference.config": "AllocationMode DSStateManagerConfig DeepSpeedInferenceConfig "
    "DeepSpeedTPConfig MemoryConfig RaggedInferenceEngineConfig"
}
_RAGGED = {
    **_INFERENCE_CONFIGS,
    "mylib.inference.engine": "build_hf_engine",
    "mylib.inference.ragged": "InferenceEngineV2 SchedulingError SchedulingResult",
}
_CHECKPOINTING = {".recompute": "checkpoint configure is_configured non_reentrant_checkpoint reset"}
_BUILDERS = {".builders": " ".join(op_names.ON_TORCH)}
_TRANSFORMER = {"mylib.layers.transformer": "DeepSpeedTransformerConfig DeepSpeedTransformerLayer"}
_EVOFORMER = {"mylib.layers.evoformer": "DS4Sci_EvoformerAttention"}
_SPARSITY = {
    "mylib.layers.sparsity": "BSLongformerSparsityConfig BigBirdSparsityConfig DenseSparsityConfig "
    "FixedSparsityConfig LocalSlidingWindowSparsityConfig SparsityConfig VariableSparsityConfig"
}
_SPARSE_ATTENTION = {
    "mylib.layers.sparse_attention": "BertSparseSelfAttention SparseSelfAttention",
    "mylib.layers.sparse_bert": "SparseAttentionUtils",
}
_TOKEN_SAMPLING = {
    "mylib.layers.token_sampling": "GatherTokens ScatterTokens bert_sample_tokens gpt_sample_tokens"
}

# For each of DeepSpeed's modules: its names, under the module that defines them.
MODULES: dict[str, dict[str, str]] = {
    "mylib": {
        "mylib.engine.initialize": "add_config_arguments",
        "mylib.engine.deepspeed": "DeepSpeedEngine",
        "mylib.comm.world": "init_distributed",
        ".accelerator": "get_accelerator",
        ".on_device": "OnDevice",
        "mylib.inference.config": "DeepSpeedInferenceConfig",
        **_INFERENCE,
        **_LOGGING,
        **_TRANSFORMER,
    },
    "mylib.accelerator": {".accelerator": "get_accelerator"},
    "mylib.checkpointing": _CHECKPOINTING,
    "mylib.comm": _COMM,
    "mylib.comm.comm": _COMM,
    "mylib.inference": _RAGGED,
    "mylib.inference.config": _INFERENCE_CONFIGS,
    "mylib.inference.engine": _INFERENCE,
    "mylib.inference.v2": _RAGGED,
    "mylib.inference.v2.config_v2": _INFERENCE_CONFIGS,
    "mylib.inference.v2.engine_factory": _RAGGED,
    "mylib.inference.v2.engine_v2": _RAGGED,
    "mylib.inference.v2.ragged": _INFERENCE_CONFIGS,
    "mylib.inference.v2.ragged.manager_configs": _INFERENCE_CONFIGS,
    "mylib.inference.v2.scheduling_utils": _RAGGED,
    "mylib.ops": {".builders": "__compatible_ops__", **_TRANSFORMER},
    "mylib.ops.adagrad": {"mylib.optim.deepspeed": "DeepSpeedCPUAdagrad"},
    "mylib.ops.adam": _ADAM,
    "mylib.ops.adam.cpu_adam": _ADAM,
    "mylib.ops.adam.fused_adam": _ADAM,
    "mylib.ops.deepspeed4science": _EVOFORMER,
    "mylib.ops.deepspeed4science.evoformer_attn": _EVOFORMER,
    "mylib.ops.lamb": {"mylib.optim.deepspeed": "FusedLamb"},
    "mylib.ops.lion": {"mylib.optim.deepspeed": "DeepSpeedCPULion FusedLion"},
    "mylib.ops.op_builder": {**_BUILDERS, ".quantizer": "QuantizerBuilder"},
    **{f"mylib.ops.op_builder.{op}": _BUILDERS for op in op_names.ON_TORCH.values()},
    "mylib.ops.op_builder.quantizer": {".quantizer": "QuantizerBuilder"},
    "mylib.ops.quantizer": {".quantizer": "ds_quantizer"},
    "mylib.ops.random_ltd": _TOKEN_SAMPLING,
    "mylib.ops.random_ltd.dropping_utils": _TOKEN_SAMPLING,
    "mylib.ops.sparse_attention": _SPARSE_ATTENTION | _SPARSITY,
    "mylib.ops.sparse_attention.bert_sparse_self_attention": _SPARSE_ATTENTION,
    "mylib.ops.sparse_attention.sparse_attention_utils": _SPARSE_ATTENTION,
    "mylib.ops.sparse_attention.sparse_self_attention": _SPARSE_ATTENTION,
    "mylib.ops.sparse_attention.sparsity_config": _SPARSITY,
    "mylib.ops.transformer": _TRANSFORMER,
    "mylib.ops.transformer.inference": {},
    "mylib.ops.transformer.inference.bias_add": {"mylib.layers.spatial": "nhwc_bias_add"},
    "mylib.ops.transformer.transformer": _TRANSFORMER,
    "mylib.runtime": {},
    "mylib.runtime.activation_checkpointing": {},
    "mylib.runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "mylib.runtime.data_pipeline": {},
    "mylib.runtime.data_pipeline.data_routing": {},
    "mylib.runtime.data_pipeline.data_routing.basic_layer": {
        "mylib.layers.random_ltd": "RandomLayerTokenDrop"
    },
    "mylib.runtime.data_pipeline.data_routing.helper": {
        "mylib.layers.random_ltd": "convert_to_random_ltd remove_random_ltd_state_dict "
        "save_without_random_ltd"
    },
    "mylib.runtime.data_pipeline.data_routing.scheduler": {
        "mylib.layers.random_ltd": "RandomLTDScheduler"
    },
    "mylib.runtime.dataloader": {".utils": "RepeatingLoader"},
    "mylib.runtime.engine": {"mylib.engine.deepspeed": "DeepSpeedEngine"},
    "mylib.runtime.lr_schedules": {
        "mylib.optim.schedules": "LRRangeTest OneCycle WarmupCosineLR WarmupDecayLR WarmupLR",
        ".schedule_names": " ".join(schedule_names.CONSTANTS),
    },
    "mylib.runtime.sequence_parallel": {},
    "mylib.runtime.sequence_parallel.ulysses_sp": {
        ".tiling": "TiledFusedLogitsLoss TiledMLP sequence_tiled_compute"
    },
    "mylib.runtime.utils": {".utils": "see_memory_usage set_random_seed"},
    "mylib.runtime.zero": _ZERO,
    "mylib.runtime.zero.config": _OFFLOAD,
    "mylib.runtime.zero.muon": {},
    "mylib.runtime.zero.muon.muon_optimizer": {"mylib.optim.deepspeed": "MuonWithAuxAdam"},
    "mylib.runtime.zero.muon.original_muon": {
        "mylib.optim.deepspeed": "Muon MuonWithAuxAdam SingleDeviceMuon SingleDeviceMuonWithAuxAdam"
    },
    "mylib.runtime.zero.offload_config": _OFFLOAD,
    "mylib.runtime.zero.partition_parameters": _ZERO,
    "mylib.utils": {
        **_FRAGMENTS,
        **_LEAVES,
        ".on_device": "OnDevice",
        ".utils": "RepeatingLoader log_dist logger set_log_level_from_string",
    },
    "mylib.utils.logging": _LOGGING,
    "mylib.utils.tensor_fragment": _FRAGMENTS,
    "mylib.utils.zero_to_fp32": {
        ".zero_to_fp32": "convert_zero_checkpoint_to_fp32_state_dict "
        "get_fp32_state_dict_from_zero_checkpoint load_state_dict_from_zero_checkpoint"
    },
    "mylib.zero": _ZERO,
}


def install() -> None:
    """Give mylib's packages DeepSpeed's names, and make DeepSpeed's other modules importable."""
    extra_names.providers.append(_find)
    sys.meta_path.append(_Importer())


def _find(module: str, name: str) -> object | None:
    path = f"{module}.{name}"
    for home, names in MODULES.get(module, {}).items():
        if name in names.split():
            found: object = getattr(import_module(home, __package__), name)
            return found
    if path in MODULES:
        return import_module(path)
    return missing.stand_in(path) if missing.reason(path) and not name.startswith("_") else None


class _Importer:
    """Last on `sys.meta_path`, so it is asked only about modules that have no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in MODULES or missing.reason(name):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = " ".join(MODULES.get(module.__name__, {}).values()).split()
        vars(module).update(__getattr__=extra_names.getattr_for(module.__name__), __all__=names)
