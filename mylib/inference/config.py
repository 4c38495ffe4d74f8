"""The keys of `init_inference` and of the ragged engine, in DeepSpeed's vocabulary."""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, ValidationError, field_validator, model_validator

from mylib.config import InvalidConfig, Problem, Source
from mylib.config.checking import check_keys, explain
from mylib.config.fields import Block, Support, harmless, is_auto, key, policy_of, refused
from mylib.config.reading import plain, read
from mylib.config.resolving import is_refused
from mylib.config.spellings import modernize
from mylib.config.zero import Zero

_OWN_GROUPS = "mylib makes the groups itself. Remove the key, and set tensor_parallel.tp_size."
_NO_EXPERT_PARALLELISM = (
    "mylib has no expert parallelism. Remove the key: tensor_parallel.tp_size splits each expert."
)
_NO_SAVING = "mylib saves no split copy, as each rank reads just its own part. Remove the key."
_DTYPE_SPELLINGS = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "bfloat": "bfloat16",
}


class _Strict(Block):
    """Scripts make these blocks as objects too, where pydantic would drop a mistyped keyword."""

    model_config = ConfigDict(extra="forbid")


class DeepSpeedTPConfig(_Strict):
    enabled: bool = key(True, "With false, `tp_size` has no effect.")
    tp_size: int = key(1, "Ranks that split each layer between them.", gt=0)
    tp_grain_size: int = harmless(64, "Granularity of a split. mylib splits evenly.")
    mpu: Any = refused(None, _OWN_GROUPS)
    tp_group: Any = refused(None, _OWN_GROUPS)


class AllocationMode(str, Enum):
    RESERVE = "reserve"
    ALLOCATE = "allocate"


class MemoryConfig(_Strict):
    mode: AllocationMode = key(AllocationMode.RESERVE, "What `size` means.")
    size: int = key(
        1_000_000_000, "Bytes of a GPU to leave free, or with `allocate`, blocks of cache.", gt=0
    )


class DSStateManagerConfig(_Strict):
    max_tracked_sequences: int = key(2048, "Most sequences in the cache.", gt=0)
    max_ragged_batch_size: int = key(768, "Most tokens in one forward pass.", gt=0)
    max_ragged_sequence_count: int = key(512, "Most sequences in one forward pass.", gt=0)
    max_context: int | None = key(None, "Most tokens in a sequence. By default, the model's.", gt=0)
    memory_config: MemoryConfig = key(MemoryConfig(), "The limit on the cache's size.")
    offload: bool = refused(False, "mylib keeps the cache on the device. Remove the key.")


class _Quantizer(Block):
    enabled: bool = harmless(True, "DeepSpeed's switch for this kind of tensor.")
    num_bits: int = refused(8, "mylib quantizes to 8 bits. For 4, load a bitsandbytes model.")
    q_type: str = refused("symmetric", "mylib's codes are symmetric. Remove the key.")
    q_groups: int = harmless(1, "Scales in a matrix. mylib has one for every 32 elements.")


class _WeightQuantizer(_Quantizer):
    enabled: bool = key(True, "With false, `quant.enabled` has no effect.")
    quantized_initialization: dict[str, Any] = refused({}, "Remove the key, and set dtype to int8.")
    post_init_quant: dict[str, Any] = refused({}, "Remove the key, and set dtype to int8.")


class _Quantization(Block):
    enabled: bool = key(False, "Keep the matrices in int8, and compute in `dtype`. It is lossy.")
    weight: _WeightQuantizer = key(_WeightQuantizer(), "How the weights are quantized.")
    activation: _Quantizer = key(_Quantizer(), "mylib never quantizes activations.")
    qkv: dict[str, Any] | None = harmless(None, "Quantize attention's matrices.", keys="enabled")


class _Experts(Block):
    enabled: bool = harmless(True, "The model has experts. mylib finds them itself.")
    ep_size: int = refused(1, _NO_EXPERT_PARALLELISM)
    moe_experts: list[int] | int = harmless([1], "Experts in each layer.")
    type: str = harmless("standard", "The kind of DeepSpeed's own expert layer.")
    ep_group: Any = refused(None, _NO_EXPERT_PARALLELISM)
    ep_mp_group: Any = refused(None, _NO_EXPERT_PARALLELISM)


class _Document(Block):
    """A whole config. Making one raises an error that lists every key that is wrong or refused."""

    # DeepSpeed's other names for a key, each with its dotted path.
    ALIASES: ClassVar[Mapping[str, str]] = {"tp": "tensor_parallel", "manager": "state_manager"}

    tensor_parallel: DeepSpeedTPConfig = key(DeepSpeedTPConfig(), "Splits each layer.")
    state_manager: DSStateManagerConfig = key(DSStateManagerConfig(), "Limits on ragged batches.")

    @model_validator(mode="wrap")
    @classmethod
    def _check(cls, given: Any, validate: Callable[[Any], "_Document"]) -> "_Document":
        if not isinstance(given, Mapping):
            return validate(given)
        document = _without_autos(plain(given))
        problems = [*cls._respell(document), *check_keys(cls, document)]
        try:
            config = validate(document)
        except ValidationError as error:
            problems += explain(error, document)
        else:
            problems += config._problems()
        if problems:
            raise InvalidConfig(problems, "The inference config")
        return config

    @classmethod
    def _respell(cls, document: dict[str, Any]) -> Iterator[Problem]:
        for alias, path in cls.ALIASES.items():
            if alias not in document:
                continue
            parent, _, name = path.rpartition(".")
            block = document.setdefault(parent, {}) if parent else document
            value = document.pop(alias)
            if isinstance(block, dict) and block.setdefault(name, value) != value:
                yield Problem(alias, f"is another name for {path}, which has another value")

    def _problems(self) -> Iterator[Problem]:
        for path, field, value in self.given():
            if is_refused(field, value):
                yield Problem(path, str(field.description))


class RaggedInferenceEngineConfig(_Document):
    """The config of `build_hf_engine`."""

    quantization: dict[str, Any] | None = refused(
        None,
        "mylib has no FP6 weights. Use init_inference with dtype int8, and its generate_batch.",
        keys="quantization_mode",
        when=lambda block: any(block.values()),
    )


class InferenceConfig(_Document):
    """The config of `init_inference`."""

    ALIASES: ClassVar[Mapping[str, str]] = {
        **_Document.ALIASES,
        "args": "config",
        "ckpt_config": "checkpoint_config",
        "ep_size": "moe.ep_size",
        "injection_dict": "injection_policy",
        "kernel_inject": "replace_with_kernel_inject",
        "max_tokens": "max_out_tokens",
        "min_tokens": "min_out_tokens",
        "moe_experts": "moe.moe_experts",
        "moe_type": "moe.type",
        "mp_size": "tensor_parallel.tp_size",
        "mpu": "tensor_parallel.mpu",
        "tm": "triangular_masking",
    }

    dtype: Literal["float32", "float16", "bfloat16", "int8"] | None = key(
        None, "The weights' dtype. By default, and for computing under int8, the model's own."
    )
    quant: _Quantization = key(_Quantization(), "Weights in int8.")
    zero: Zero = key(Zero(), "With stage 3, shards or offloads the weights, as in training.")
    checkpoint: str | None = key(None, "A folder or a hub name, whose weights replace the model's.")
    base_dir: str = key("", "The folder that `checkpoint` is relative to.")
    static_cache: bool = key(False, "`generate` allocates its whole cache at the start.")
    max_out_tokens: int | None = key(None, "The least length of a static cache.", gt=0)
    compile: bool = key(False, "Compile the model, and generate with a static cache.")
    enable_cuda_graph: bool = key(False, "On a GPU, the same as `compile`.")

    replace_with_kernel_inject: bool = harmless(False, "Use fused kernels. mylib uses torch's.")
    replace_method: str | None = harmless(None, "How layers are replaced.")
    injection_policy: Any = harmless(None, "Which layers to split. mylib uses the model's plan.")
    injection_policy_tuple: Any = harmless(None, "The same, as a tuple.")
    use_triton: bool = harmless(False, "Use Triton kernels. `compile` does.")
    triton_autotune: bool = harmless(False, "Tune those kernels.")
    triangular_masking: bool = harmless(True, "A causal mask. The model makes its own.")
    return_tuple: bool = harmless(True, "What DeepSpeed's own layers return.")
    transposed_mode: bool = harmless(False, "The layout of DeepSpeed's own weights.")
    keep_module_on_host: bool = harmless(False, "Split weights on the host. mylib always does.")
    set_empty_params: bool = harmless(False, "Make DeepSpeed's own layers without weights.")
    min_out_tokens: int = harmless(1, "Tokens that DeepSpeed's workspace must have room for.")
    config: Any = harmless(None, "The arguments of a Megatron model.")
    moe: _Experts = key(_Experts(), "DeepSpeed's own expert layers.")
    training_mp_size: int = refused(1, "mylib can't join Megatron's split files. Merge them first.")
    save_mp_checkpoint_path: str | None = refused(None, _NO_SAVING)
    checkpoint_config: dict[str, Any] | None = refused(
        None,
        "Give the folder as `checkpoint`, and remove the block.",
        keys="checkpoint_dir save_mp_checkpoint_path base_dir",
        when=lambda block: any(block.values()),
    )

    @classmethod
    def load(
        cls, source: "Source | Block | None", keywords: Mapping[str, Any]
    ) -> "InferenceConfig":
        """From a dict or a file, with more keys that may repeat its own but not contradict them."""
        given = source.to_dict() if isinstance(source, Block) else source
        document, more = read({} if given is None else given)[0], plain(keywords)
        if clashes := [name for name in more if document.get(name, more[name]) != more[name]]:
            message = "is {!r} in the config and {!r} as a keyword; give it once"
            problems = [Problem(n, message.format(document[n], more[n])) for n in clashes]
            raise InvalidConfig(problems, "The inference config")
        return cls.model_validate(document | more)

    @property
    def tp_size(self) -> int:
        return self.tensor_parallel.tp_size if self.tensor_parallel.enabled else 1

    @property
    def is_int8(self) -> bool:
        by_quant = self.quant.enabled and self.quant.weight.enabled
        return self.dtype == "int8" or by_quant or self.zero.zero_quantized_nontrainable_weights

    def harmless_keys(self) -> list[str]:
        """The keys that were given another value than their default, and have no effect.

        Those under `zero` are left to the training config, which reports them itself.
        """
        return [
            path
            for path, field, value in self.given()
            if not path.startswith("zero.")
            if policy_of(field).support is Support.HARMLESS and value != field.default
        ]

    @field_validator("dtype", mode="before")
    @classmethod
    def _respell_dtype(cls, value: Any) -> Any:
        name = value.lower().removeprefix("torch.") if isinstance(value, str) else None
        return _DTYPE_SPELLINGS.get(name, name) if name else value

    @classmethod
    def _respell(cls, document: dict[str, Any]) -> Iterator[Problem]:
        if isinstance(document.get("moe"), bool):
            document["moe"] = {"enabled": document["moe"]}
        if isinstance(document.get("zero"), dict):
            yield from modernize({"zero_optimization": document["zero"]})
        yield from super()._respell(document)

    def _problems(self) -> Iterator[Problem]:
        yield from super()._problems()
        if self.zero.stage != 3:
            if self.zero.offload_param.device != "none":
                yield Problem("zero.offload_param", "needs stage 3; set zero.stage to 3")
            return
        if self.tp_size > 1:
            yield Problem("tensor_parallel.tp_size", "can't be combined with stage 3; choose one")
        for name in ("compile", "enable_cuda_graph"):
            if self[name]:
                yield Problem(name, "needs weights that stay in place, so not stage 3; choose one")


DeepSpeedInferenceConfig = InferenceConfig


def _without_autos(block: dict[str, Any]) -> dict[str, Any]:
    """No key here depends on a Trainer, so "auto" always means the default."""
    return {
        name: _without_autos(value) if isinstance(value, dict) else value
        for name, value in block.items()
        if not is_auto(value)
    }
