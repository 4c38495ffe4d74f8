"""`deepspeed.ops.__compatible_ops__`, in which scripts look up a builder's `NAME`."""

# These need no compiler here, as each falls back on torch's ops or on Python's threads.
_PRESENT = {
    "AsyncIOBuilder": "async_io",
    "CPUAdagradBuilder": "cpu_adagrad",
    "CPUAdamBuilder": "cpu_adam",
    "CPULionBuilder": "cpu_lion",
    "FusedAdamBuilder": "fused_adam",
    "FusedLambBuilder": "fused_lamb",
    "FusedLionBuilder": "fused_lion",
    "QuantizerBuilder": "quantizer",
}
_ABSENT = {
    "CCLCommBuilder": "deepspeed_ccl_comm",
    "CustomCollectiveBuilder": "custom_collective",
    "DeepCompileBuilder": "dc",
    "EvoformerAttnBuilder": "evoformer_attn",
    "FPQuantizerBuilder": "fp_quantizer",
    "FusedGLUBuilder": "fused_glu",
    "GDSBuilder": "gds",
    "InferenceBuilder": "transformer_inference",
    "InferenceCoreBuilder": "inference_core_ops",
    "InferenceCutlassBuilder": "cutlass_ops",
    "NotImplementedBuilder": "deepspeed_not_implemented",
    "PinMemoryBuilder": "pin_memory",
    "RaggedOpsBuilder": "ragged_device_ops",
    "RaggedUtilsBuilder": "ragged_ops",
    "RandomLTDBuilder": "random_ltd",
    "ReflowCPUAdamBuilder": "reflow_cpu_adam",
    "ReflowCPULionBuilder": "reflow_cpu_lion",
    "ShareMemCommBuilder": "deepspeed_shm_comm",
    "SpatialInferenceBuilder": "spatial_inference",
    "StochasticTransformerBuilder": "stochastic_transformer",
    "TransformerBuilder": "transformer",
    "UtilsBuilder": "utils",
}

BUILDERS = _PRESENT | _ABSENT

__compatible_ops__ = {op: builder in _PRESENT for builder, op in BUILDERS.items()}
