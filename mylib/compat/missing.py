"""The parts of DeepSpeed that mylib lacks.

Scripts import them at the top and use them only behind a flag, so importing one works, and
calling it raises an error that says what to do instead.
"""

from functools import cache
from typing import Any, NoReturn

from mylib.compat.op_names import BUILDERS
from mylib.errors import Unsupported

_SHARD = "ZeRO stage 3 shards a model that is too large for one device."

_LACKS = {
    f"pipeline parallelism. {_SHARD}": "pipe runtime.pipe PipelineModule PipelineEngine",
    f"tensor parallelism in training, though `init_inference` has it. {_SHARD}": (
        "tp_model_init runtime.tensor_parallel"
    ),
    "sequence parallelism of DeepSpeed's kind. Set sequence_parallel_size in the config.": (
        "sequence.layer sequence.cross_entropy sequence.fpdt_layer runtime.sequence_parallel"
    ),
    "expert parallelism. A mixture of experts made of plain torch modules trains in any stage.": (
        "moe"
    ),
    "hybrid engine. Generate inside `engine.gathered()`.": "DeepSpeedHybridEngine",
    "inference layers or files of DeepSpeed's kind. `init_inference` runs the model's own.": (
        "module_inject model_implementations ops.transformer.inference inference.quantization "
        "ops.transformer.DeepSpeedInferenceConfig ops.transformer.DeepSpeedTransformerInference "
        "inference.build_engine_from_ds_checkpoint inference.v2.build_engine_from_ds_checkpoint"
    ),
    "Triton kernels for sparse matrices. SparseSelfAttention needs none.": (
        "ops.sparse_attention.matmul ops.sparse_attention.softmax "
        "ops.sparse_attention.MatMul ops.sparse_attention.Softmax"
    ),
    "floating-point quantizer or compression. Use torchao or bitsandbytes.": (
        "ops.fp_quantizer compression linear"
    ),
    "tiled layers. Split the layer in the model.": "zero.TiledLinear runtime.zero.tiling",
    "FLOPs profiler. Use torch.utils.flop_counter.": "profiling",
    "op builders of DeepSpeed's kind. `mylib build` builds the kernels.": "ops.op_builder ops.aio",
    "estimators of DeepSpeed's kind. `mylib.plan(model)` gives the memory of each stage.": (
        "runtime.zero.stage3 runtime.zero.stage_1_and_2"
    ),
}
_REASONS = {f"mylib.{path}": why for why, paths in _LACKS.items() for path in paths.split()}


def reason(path: str) -> str | None:
    """What mylib lacks, if `path` is in a part that it lacks."""
    while path and path not in _REASONS:
        path = path.rpartition(".")[0]
    return _REASONS.get(path)


class _StandIn(type):
    """A class, so that it can be subclassed and given to `isinstance`, that stands for anything."""

    _path: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported.feature(cls._path, str(reason(cls._path)))

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return stand_in(f"{cls._path}.{name}")


@cache
def stand_in(path: str) -> type:
    name = path.rpartition(".")[2]
    known = {"NAME": BUILDERS[name]} if name in BUILDERS else {}
    return _StandIn(name, (), {"_path": path, **known})
