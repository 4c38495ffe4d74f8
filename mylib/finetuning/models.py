"""The tokenizer, and the model as a method trains it: with or without its weights."""

import hashlib
import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from mylib import environment
from mylib.collector import collector_paused
from mylib.config import Config
from mylib.errors import MylibError
from mylib.finetuning.lean_layers import use_lean_layers
from mylib.finetuning.recipe import Method, Recipe
from mylib.hf.pretrained import from_pretrained
from mylib.hf.skeleton import build_skeleton
from mylib.hf.weight_files import find_weights

_PIECES, _PIECE_BYTES = 16, 4096


def quieten() -> None:
    """For a process of mylib's own, whose output the user reads."""
    # On a GPU, transformers would download kernels too, which fails behind a mirror of the hub.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@collector_paused()
def read_description(recipe: Recipe) -> tuple[Any, Any]:
    """The model's config and tokenizer."""
    if Path(recipe.model, "adapter_config.json").is_file():
        raise MylibError(
            f"{recipe.model} holds an adapter, and finetune starts from a whole model. Give its "
            "base model, or a model that was saved with merge=True."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(recipe.model, **recipe.hub_options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model, **recipe.hub_options)
    except (OSError, ValueError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise MylibError(
            f"Can't load {recipe.model}. Give a causal language model's name on Hugging Face, or "
            f"a folder with its config, weights and tokenizer. ({reason})"
        ) from None
    saved_from = (config.architectures or [""])[0]
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_known |= "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    # transformers has a causal class for BERT and its kind, in which a token would see its target.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder &= not getattr(config, "is_decoder", False)
    if not is_known or is_encoder or config.is_encoder_decoder:
        raise MylibError(
            f"{recipe.model} is a {saved_from or config.model_type}, and finetune takes only "
            "causal language models, such as Llama or GPT-2. For others, use mylib.hf.Trainer."
        )
    quantization = getattr(config, "quantization_config", None)
    if quantization and not quantization.get("load_in_4bit"):
        kind = "8-bit" if quantization.get("load_in_8bit") else quantization.get("quant_method")
        raise MylibError(
            f"{recipe.model} is quantized as {kind}, which finetune can't train. Give the model's "
            "unquantized weights, or its 4-bit ones for bitsandbytes."
        )
    return config, tokenizer


def weights_digest(recipe: Recipe) -> str | None:
    """A folder has no commit. Training changes weights throughout, so a few pieces tell enough."""
    folder, digest = Path(recipe.model), hashlib.sha256()
    paths = sorted([*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")])
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for piece in range(_PIECES):
                file.seek(size * piece // _PIECES)
                digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()[:32] if paths else None


def skeleton(recipe: Recipe, method: Method, config: Config) -> Any:
    """With no weights, for the planner. It leaves QLoRA's layers unquantized."""
    model = build_skeleton(recipe.model, transformers.AutoModelForCausalLM, **recipe.hub_options)
    return _for_training(model, recipe, method, config)


def load(recipe: Recipe, method: Method, config: Config) -> Any:
    """With weights that stay in their files until the engine takes its shards."""
    dtype, options = compute_dtype(config), recipe.hub_options
    if method == "qlora":
        options["quantization_config"] = qlora_quantization(dtype)
    automatic = transformers.AutoModelForCausalLM
    if find_weights(recipe.model, None, revision=recipe.revision):
        model = from_pretrained(recipe.model, model_class=automatic, dtype=dtype, **options)
    else:  # Older models come as pickles, which can only be read whole.
        try:
            model = automatic.from_pretrained(recipe.model, torch_dtype=dtype, **options)
        except OSError as error:
            raise MylibError(f"Can't load the weights of {recipe.model}. ({error})") from None
    return _for_training(model, recipe, method, config)


def qlora_quantization(dtype: torch.dtype | None = None) -> Any:
    """The 4-bit form that an adapter is trained on. Without a `dtype`, it computes in fp32."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def compute_dtype(config: Config) -> torch.dtype:
    if config.bf16.enabled or config.fp16.enabled:
        return torch.bfloat16 if config.bf16.enabled else torch.float16
    return torch.float32


@collector_paused()
def import_peft() -> Any:
    if find_spec("peft") is None:
        raise MylibError(f"LoRA needs peft. {environment.extra_advice('hf')}")
    return import_module("peft")


def add_adapter(model: Any, recipe: Recipe) -> Any:
    peft = import_peft()
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha or 2 * recipe.lora_rank,
        target_modules=recipe.lora_targets or "all-linear",
    )
    # peft passes over a misspelt name, if another one matches.
    names = [f".{name}" for name, _ in model.named_modules()]
    for target in recipe.lora_targets or ():
        if not any(name.endswith(f".{target}") for name in names):
            layers = (n for n, each in model.named_modules() if hasattr(each, "weight"))
            choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise MylibError(f"lora_targets has {target!r}, but the layers are named {choices}.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it by itself.
        return peft.get_peft_model(model, settings, revision=recipe.revision)


def _for_training(model: Any, recipe: Recipe, method: Method, config: Config) -> Any:
    if method == "qlora" and find_spec("bitsandbytes") is None:
        raise MylibError(
            f"QLoRA needs bitsandbytes. Run `{environment.pip_command('bitsandbytes')}`."
        )
    if method != "full":
        model = add_adapter(model, recipe)
    if not config.torch_autocast.enabled:  # The lean layers take one dtype throughout.
        use_lean_layers(model)
    return model.train()
