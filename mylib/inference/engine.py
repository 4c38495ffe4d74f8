"""`init_inference` and its engine, and `build_hf_engine`, with DeepSpeed's arguments."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from mylib.collector import collector_paused
from mylib.comm import current_topology, get_rank, local_device
from mylib.config import Source
from mylib.errors import ConfigError, MylibError
from mylib.inference import placing, sources
from mylib.inference.config import InferenceConfig, RaggedInferenceEngineConfig
from mylib.inference.tensor_parallel import TensorParallel
from mylib.nested import map_tensors
from mylib.wrapper import Wrapper

if TYPE_CHECKING:
    from mylib.inference.ragged import InferenceEngineV2

_log = logging.getLogger("mylib")
_IS_REWRITTEN = "_mylib_is_split_or_int8"


def init_inference(
    model: nn.Module | str | os.PathLike[str],
    config: Source | InferenceConfig | None = None,
    **kwargs: Any,
) -> "InferenceEngine":
    """Gets a model ready to run. Keywords are more keys of the config.

    `model` is a module, which is changed in place, or a transformers model's name or folder, or a
    folder that `save_checkpoint` wrote. With tensor parallelism or stage 3, every rank calls it.
    """
    return InferenceEngine(model, InferenceConfig.load(config, kwargs))


def build_hf_engine(
    path: nn.Module | str | os.PathLike[str],
    engine_config: RaggedInferenceEngineConfig | Mapping[str, Any] | None = None,
    debug_level: int = logging.INFO,
) -> "InferenceEngineV2":
    """An engine for a scheduler of your own. `path` is anything that `init_inference` takes."""
    from mylib.inference.ragged import InferenceEngineV2, check_versions

    config = RaggedInferenceEngineConfig.model_validate(engine_config or {})
    check_versions()
    engine = init_inference(path, tensor_parallel=config.tensor_parallel)
    return InferenceEngineV2(engine.module, config.state_manager, engine.tensor_parallel)


class InferenceEngine(Wrapper):
    """Call it as you would the model, or use `generate` or `generate_batch`.

    Each moves its tensors to `device`, and records no gradients. Other attributes are the model's.
    """

    def __init__(self, model: nn.Module | str | os.PathLike[str], config: InferenceConfig) -> None:
        super().__init__()
        self.inference_config = config
        self.is_compiled = False
        self._times: list[float] | None = None
        if (keys := config.harmless_keys()) and get_rank() == 0:
            _log.warning("These keys have no effect (see docs/inference.md): %s", ", ".join(keys))
        self.device = _device_for(model, config)
        size = config.tp_size
        self.tensor_parallel = TensorParallel(size, self.device) if size > 1 else None
        with ExitStack() as files:
            self.module: Any = _opened(model, config, files)
            compiles = config.compile or (config.enable_cuda_graph and self.device.type == "cuda")
            if config.static_cache or (compiles and _can_generate(self.module)):
                self._use_static_cache()
            if config.zero.stage == 3:
                placing.shard(self.module, config)
            else:
                placing.place(self.module, self.device, self.tensor_parallel, config.is_int8)
                vars(self.module)[_IS_REWRITTEN] = size > 1 or config.is_int8
        self._call = self.module.__call__
        self.eval()
        if compiles:
            self.compile()

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._on_device((args, kwargs))
        with self._in_agreement(args, kwargs):
            return self._call(*args, **kwargs)

    @torch.no_grad()
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own `generate`."""
        if not hasattr(self.module, "generate"):
            raise MylibError(f"{type(self.module).__name__} has no generate. Call the engine.")
        args, kwargs = self._on_device((args, kwargs))
        return self.module.generate(*args, **kwargs)

    @torch.no_grad()
    def generate_batch(
        self,
        prompts: Sequence[Any],
        max_new_tokens: int | Sequence[int] | None = None,
        *,
        tokenizer: Any = None,
        **options: Any,
    ) -> list[Any]:
        """What follows each prompt, in the prompts' order: text for text, and token ids for ids.

        The prompts may have any lengths, and need no padding. `options` are those of `generate`
        for greedy search and sampling. `tokenizer` is by default the one beside the weights.
        """
        from mylib.inference import batching, ragged

        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__len__"):
            raise MylibError(
                "generate_batch takes a list of prompts, each a text or a list of token ids, and "
                f"was given a {type(prompts).__name__}."
            )
        config, texts = self.inference_config, [isinstance(each, str) for each in prompts]
        engine = ragged.InferenceEngineV2(self.module, config.state_manager, self.tensor_parallel)
        if tokenizer is None and any(texts):
            tokenizer = self._own_tokenizer
        tokens = [tokenizer.encode(each) if isinstance(each, str) else each for each in prompts]
        keep_in_step = _any_rank if config.zero.stage == 3 else bool
        with self._in_agreement((tokens, max_new_tokens), options):
            outputs = batching.generate(engine, tokens, max_new_tokens, options, keep_in_step)
        return [
            tokenizer.decode(output, skip_special_tokens=True) if is_text else output
            for output, is_text in zip(outputs, texts, strict=True)
        ]

    def compile(
        self, backend: Any = "inductor", compile_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Compiles the engine's call, and the steps of `generate` that follow the prompt."""
        if self.inference_config.zero.stage == 3:
            raise ConfigError("compile needs weights that stay in place, so not stage 3.")
        options = {"backend": backend, **(compile_kwargs or {})}
        self._call = torch.compile(self.module.__call__, **options)
        if _can_generate(self.module):
            from transformers import CompileConfig

            self._use_static_cache()
            # Its default mode replays CUDA graphs, which only inductor has, and only on a GPU.
            has_graphs = self.device.type == "cuda" and backend == "inductor"
            decoding = CompileConfig(**({} if has_graphs else {"mode": None}) | options)
            decoding._compile_all_devices = True
            self.module.generation_config.compile_config = decoding
            self.module.generation_config.disable_compile = False
        self.is_compiled = True

    def profile_model_time(self, use_cuda_events: bool = True) -> None:
        """From now on, times each forward pass, in `generate` too. That waits for the GPU."""
        if self._times is None:
            times = self._times = []
            starts: list[float] = []
            self.module.register_forward_pre_hook(lambda *_: starts.append(self._now()))
            self.module.register_forward_hook(lambda *_: times.append(self._now() - starts.pop()))

    def model_times(self) -> list[float]:
        """The milliseconds of each forward pass since the last call of this."""
        if self._times is None:
            raise MylibError("No times were taken. Call engine.profile_model_time() first.")
        times = self._times.copy()
        self._times.clear()
        return times

    def destroy(self) -> None:
        """DeepSpeed frees a workspace here. mylib keeps none between calls."""

    @cached_property
    def _own_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        name = self.module.config.name_or_path
        advice = f"The model {name!r} came with no tokenizer. Pass tokenizer=..., or token ids."
        if not name:
            raise MylibError(advice)
        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError, TypeError) as error:
            raise MylibError(advice) from error
        # For a folder with no such files, transformers may make one that knows no words.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise MylibError(advice)
        return tokenizer

    def _use_static_cache(self) -> None:
        if not _can_generate(self.module):
            raise ConfigError(
                "static_cache is for the `generate` of a transformers model, which "
                f"{type(self.module).__name__} doesn't have. Remove the key."
            )
        options = self.module.generation_config
        if self.tensor_parallel and not hasattr(options, "max_cache_len"):
            raise ConfigError(
                "With tensor parallelism, static_cache and compile need a newer transformers, "
                "such as 5.27. Upgrade it, or remove the key."
            )
        options.cache_implementation = "static"
        options.disable_compile = True  # On a GPU, transformers would compile unasked.
        if self.inference_config.max_out_tokens and hasattr(options, "max_cache_len"):
            options.max_cache_len = self.inference_config.max_out_tokens

    def _on_device(self, inputs: Any) -> Any:
        return map_tensors(inputs, lambda tensor: tensor.to(self.device))

    def _in_agreement(self, args: Any, options: Any) -> AbstractContextManager[None]:
        parallel = self.tensor_parallel
        return parallel.in_agreement(args, options) if parallel else nullcontext()

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() * 1000


def _opened(source: object, config: InferenceConfig, files: ExitStack) -> nn.Module:
    """The model in its dtype. The weights of a name or a checkpoint are still in `files`."""
    dtype = None if config.dtype in (None, "int8") else getattr(torch, str(config.dtype))
    if isinstance(source, str | os.PathLike):
        with collector_paused():
            opened = sources.open_model(os.fspath(source), dtype, files)
        model: nn.Module = opened
        dtype = opened.dtype
    else:
        model = _taken_over(source)
    if config.checkpoint:
        name = str(Path(config.base_dir, config.checkpoint))
        if sources.is_adapter(name):
            model = sources.add_adapter(model, name)
        else:
            sources.load_weights(model, name, files)
    sources.check_has_values(model)
    if dtype:
        placing.cast(model, dtype)
    return model


def _taken_over(model: object) -> nn.Module:
    """The script's own model, with whole weights again if a training engine had sharded them."""
    from mylib.zero.init import handover

    if not isinstance(model, nn.Module):
        raise MylibError(
            "init_inference needs a torch.nn.Module, a model's name or a folder, and got a "
            f"{type(model).__name__}."
        )
    if isinstance(model, InferenceEngine) or hasattr(model, "train_state"):
        raise MylibError("init_inference was given an engine. Give it the model: engine.module.")
    if vars(model).get(_IS_REWRITTEN):
        raise MylibError(
            "An earlier init_inference has split this model, or put it in int8. Go on with that "
            "engine, or load the model again."
        )
    handover.take_over(model, None)
    return model


def _device_for(model: object, config: InferenceConfig) -> torch.device:
    """A model that needs no other rank stays on the GPU where the script has put it."""
    if isinstance(model, nn.Module) and config.tp_size == 1 and config.zero.stage != 3:
        devices = {parameter.device for parameter in model.parameters()}
        if len(devices) == 1 and (device := devices.pop()).type == "cuda":
            return device
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _can_generate(model: Any) -> bool:
    return hasattr(model, "can_generate") and bool(model.can_generate())


def _any_rank(has_work: bool) -> bool:
    return bool(current_topology().world.any("generate_batch", np.array([has_work]))[0])
