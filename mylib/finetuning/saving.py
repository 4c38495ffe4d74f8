"""The tuned model as files that stock transformers, peft and MLflow load."""

import tempfile
import warnings
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import transformers

from mylib import tracking
from mylib.engine.engine import Engine
from mylib.finetuning.models import compute_dtype, import_peft
from mylib.finetuning.preparing import Job
from mylib.hf.full_weights import Weights, weights_to_save
from mylib.hf.masking import masking_settings

_REQUIREMENTS = ("accelerate", "torch", "transformers")
# Whether the other generation settings are valid depends on these.
_GENERATION_MODES = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")


def stop_at_end_of_turn(model: Any, job: Job) -> None:
    """A base model stops only at the end of a document, which a chat's answers don't end with."""
    settings, end = model.generation_config, job.examples.end_of_turn
    ends = settings.eos_token_id
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
    if end is not None and end not in ends:
        settings.eos_token_id = [*ends, end]


def drop_invalid_generation_settings(model: Any) -> list[str]:
    """Many models have settings that transformers loads and ignores, but then refuses to save.

    The usual one is a temperature without sampling. Returns the names of those that are dropped.
    """
    if _can_save(model.generation_config):
        return []
    given = model.generation_config.to_diff_dict()
    valid, dropped = transformers.GenerationConfig(), []
    for name in sorted(given, key=lambda name: name not in _GENERATION_MODES):
        default = getattr(valid, name, None)
        setattr(valid, name, getattr(model.generation_config, name))
        if not _can_save(valid):
            setattr(valid, name, default)
            dropped.append(name)
    model.generation_config = valid
    return dropped


def _can_save(settings: Any) -> bool:
    """Each release has its own rules, and its own way to ask for them. Saving applies them all."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("always")  # Older releases judge by the warnings that they catch.
        try:
            settings.save_pretrained(folder)
        except ValueError:
            return False
    return True


def save(engine: Engine, job: Job, folder: Path | None, scratch: Path) -> None:
    """Every rank calls it, and rank 0 gives the folder."""
    with weights_to_save(engine.state) as weights:
        if folder is None or weights is None:
            return
        needs_merging = job.method != "full" and job.recipe.merge
        _write(engine.module, weights, job, scratch / "adapter" if needs_merging else folder)
    if needs_merging:
        _merge(job, scratch / "adapter", folder)
    if job.config.mlflow.log_model or job.recipe.register_as:
        tracking.log_model(partial(_write_for_mlflow, job, folder, scratch))


def _write(model: Any, weights: Weights, job: Job, folder: Path) -> None:
    """The whole model, or its adapter, with the tokenizer."""
    with masking_settings(model, job.tokenizer):
        if job.method == "full":
            model.save_pretrained(folder, state_dict=weights)
        else:
            model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
            model.generation_config.save_pretrained(folder)
            (folder / "README.md").unlink(missing_ok=True)  # It is an empty form.
        job.tokenizer.save_pretrained(folder)


def _merge(job: Job, adapter: Path, folder: Path) -> None:
    """In the host's memory, and into the base model's own weights, even after QLoRA."""
    recipe, peft = job.recipe, import_peft()
    base = transformers.AutoModelForCausalLM.from_pretrained(
        recipe.model, torch_dtype=compute_dtype(job.config), **recipe.hub_options
    )
    if getattr(base, "is_quantized", False):  # Rounding to 4 bits again would undo the tuning.
        base = base.dequantize().to(compute_dtype(job.config))
    model = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
    model.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    with masking_settings(model, job.tokenizer):
        model.save_pretrained(folder)
        job.tokenizer.save_pretrained(folder)


def _write_for_mlflow(job: Job, saved: Path, scratch: Path, folder: Path) -> bool:
    """In the transformers flavour, with the signature that serving and Unity Catalog need."""
    import mlflow.transformers

    if job.saves_adapter:  # MLflow would fetch the base model wherever it is served.
        _merge(job, saved, scratch / "merged")
        saved = scratch / "merged"
    task = "llm/v1/chat" if job.tokenizer.chat_template else "llm/v1/completions"
    pins = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in _REQUIREMENTS]
    mlflow.transformers.save_model(str(saved), str(folder), task=task, pip_requirements=pins)
    return True
