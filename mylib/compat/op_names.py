"""Each of DeepSpeed's op builders, with the name of its op."""

# These need no compiler here, as each falls back on torch's ops or on Python's threads.
WITH_FALLBACK = {
    "AsyncIOBuilder": "async_io",
    "CPUAdagradBuilder": "cpu_adagrad",
    "CPUAdamBuilder": "cpu_adam",
    "CPULionBuilder": "cpu_lion",
    "FusedAdamBuilder": "fused_adam",
    "FusedLambBuilder": "fused_lamb",
    "FusedLionBuilder": "fused_lion",
    "QuantizerBuilder": "quantizer",
}
# `builders.py` has a class for each of these.
ON_TORCH = {
    "EvoformerAttnBuilder": "evoformer_attn",
    "InferenceBuilder": "transformer_inference",
    "InferenceCoreBuilder": "inference_core_ops",
    "InferenceCutlassBuilder": "cutlass_ops",
    "RaggedOpsBuilder": "ragged_device_ops",
    "RaggedUtilsBuilder": "ragged_ops",
    "RandomLTDBuilder": "random_ltd",
    "SparseAttnBuilder": "sparse_attn",
    "SpatialInferenceBuilder": "spatial_inference",
    "StochasticTransformerBuilder": "stochastic_transformer",
    "TransformerBuilder": "transformer",
}
_ABSENT = {
    "CCLCommBuilder": "deepspeed_ccl_comm",
    "CustomCollectiveBuilder": "custom_collective",
    "DeepCompileBuilder": "dc",
    "FPQuantizerBuilder": "fp_quantizer",
    "FusedGLUBuilder": "fused_glu",
    "GDSBuilder": "gds",
    "NotImplementedBuilder": "deepspeed_not_implemented",
    "PinMemoryBuilder": "pin_memory",
    "ReflowCPUAdamBuilder": "reflow_cpu_adam",
    "ReflowCPULionBuilder": "reflow_cpu_lion",
    "ShareMemCommBuilder": "deepspeed_shm_comm",
    "UtilsBuilder": "utils",
}

BUILDERS = WITH_FALLBACK | ON_TORCH | _ABSENT
