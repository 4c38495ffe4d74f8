"""Giving a model bitsandbytes' 4-bit layers, whose weights stay in their files until they are used.

A file that is quantized already is read a range at a time, like any other. An ordinary matrix is
quantized whole, by the ranks that keep a part of it, so the codes are those that transformers gets.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from mylib.environment import pip_command
from mylib.errors import CheckpointError, MylibError
from mylib.hf.lazy_parameters import make_lazy
from mylib.hf.weight_files import Stored
from mylib.hf.weight_mapping import Source
from mylib.zero import packed
from mylib.zero.params.placeholder import nan_like

_CPU = torch.device("cpu")


def quantizer_for(name: object, model_config: Any, asked: Any) -> Any:
    """transformers' quantizer, or None for an ordinary model. The files' settings come first."""
    saved = getattr(model_config, "quantization_config", None)
    if not (chosen := saved or asked):
        return None
    settings = chosen if isinstance(chosen, dict) else chosen.to_dict()
    if not settings.get("load_in_4bit"):
        method = "8-bit" if settings.get("load_in_8bit") else settings.get("quant_method")
        raise MylibError(
            f"{name} {'is' if saved else 'would be'} quantized as "
            f"{getattr(method, 'value', method)}, and mylib shards only bitsandbytes' 4-bit "
            "weights. Use unquantized weights with BitsAndBytesConfig(load_in_4bit=True), or for "
            "8 bits, with zero_optimization.zero_quantized_nontrainable_weights."
        )
    if find_spec("bitsandbytes") is None:
        raise MylibError(
            "4-bit weights need bitsandbytes, which isn't installed. "
            f"Run `{pip_command('bitsandbytes')}`."
        )
    return AutoHfQuantizer.from_config(chosen, pre_quantized=bool(saved))


class Packer:
    """Puts 4-bit layers into one model. It keeps the last matrix, as shards are read in pieces."""

    def __init__(self, model: Any, quantizer: Any, files: Mapping[str, Stored]) -> None:
        self._model, self._quantizer, self._files = model, quantizer, files
        self._bnb = import_module("bitsandbytes")
        self._states: dict[str, Any] = {}  # Of the matrices that are quantized in the files.
        self._codes_of = lru_cache(maxsize=1)(lambda quantize: quantize())

    def read_scales(self, sources: dict[str, Source]) -> dict[str, Source]:
        """The same sources, with a packed matrix under the shape that it stands for."""
        tensors, unpacked = self._model.state_dict(keep_vars=True), dict(sources)
        for name, source in sources.items():
            keys = filter(self._files.__contains__, packed.scale_names(source.key or ""))
            if entries := {key: self._files[key].whole() for key in keys}:
                state = self._bnb.functional.QuantState.from_dict(entries, _CPU)
                fits = sorted(state.shape) == sorted(tensors[name].shape)
                unpacked[name] = source._replace(shape=(tensors[name] if fits else state).shape)
                self._states[name] = state
        return unpacked

    def pack(self, sources: dict[str, Source]) -> dict[str, Source]:
        """Replace the layers that transformers would, and return the sources that are left."""
        model, left = self._model, dict(sources)
        ordinary = dict(model.named_modules())
        users = [id(each) for _, each in model.named_parameters(remove_duplicate=False)]
        self._quantizer.preprocess_model(model=model, device_map=None)
        for name, layer in list(packed.layers_of(model)):
            path = name.removesuffix(".weight")
            old = ordinary[path]
            # A new head has yet to be trained, and a tied matrix has users that can't unpack it.
            if name not in sources or users.count(id(old.weight)) > 1:
                parent, _, attribute = path.rpartition(".")
                setattr(ordinary[parent], attribute, old)
            else:
                self._fill(layer, old, name, left.pop(name))
        if stranded := [name for name in self._states if name in left]:
            raise CheckpointError(
                f"{stranded[0]} is in 4 bits in the files, but isn't the weight of a 4-bit layer "
                f"of a {type(model).__name__}. Pass the model_class that it was saved from."
            )
        model.hf_quantizer = self._quantizer
        model.config.quantization_config = self._quantizer.quantization_config
        self._quantizer.postprocess_model(model)
        return left

    def _fill(self, layer: Any, old: Any, name: str, source: Source) -> None:
        if name in self._states:
            stored = self._files[source.key or ""]
            state, storage, read = self._states[name], stored.dtype, source.read
        else:
            state, storage = self._blank_state(layer, old.weight.dtype), layer.quant_storage
            quantize = partial(self._quantize, source, isinstance(old, Conv1D), state, storage)
            read = partial(self._read_codes, quantize)
        shape = torch.Size([(state.shape.numel() + 1) // (2 * storage.itemsize), 1])
        layer.weight = self._bnb.nn.Params4bit(
            nan_like(shape, storage, _CPU),
            requires_grad=False,
            quant_state=state,
            blocksize=state.blocksize,
            compress_statistics=state.nested,
            quant_type=state.quant_type,
            quant_storage=storage,
            module=layer,
            bnb_quantized=True,
        )
        layer.quant_state, layer.bias = state, old.bias
        make_lazy(layer.weight, read)
        packed.keep_format(layer)

    def _blank_state(self, layer: Any, dtype: torch.dtype) -> Any:
        """It is filled in place, as a layer takes its `quant_state` before it uses its weight."""
        weight = layer.weight
        _, state = self._bnb.functional.quantize_4bit(
            torch.linspace(-1, 1, 4 * weight.blocksize, dtype=dtype, device=_CPU),
            blocksize=weight.blocksize,
            compress_statistics=weight.compress_statistics,
            quant_type=weight.quant_type,
        )
        state.shape = torch.Size([layer.out_features, layer.in_features])
        blocks = -(-state.shape.numel() // state.blocksize)
        state.absmax = state.absmax.new_zeros(blocks)
        if state.nested:
            state.state2.absmax = state.state2.absmax.new_zeros(
                -(-blocks // state.state2.blocksize)
            )
        return state

    def _quantize(
        self, source: Source, is_transposed: bool, state: Any, storage: torch.dtype
    ) -> Tensor:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        matrix = source.read(0, state.shape.numel()).view(source.shape).to(device, state.dtype)
        codes, found = self._bnb.functional.quantize_4bit(
            (matrix.T if is_transposed else matrix).contiguous(),
            blocksize=state.blocksize,
            compress_statistics=state.nested,
            quant_type=state.quant_type,
            quant_storage=storage,
        )
        for blank, scales in zip(packed.scales_of(state), packed.scales_of(found), strict=True):
            blank.copy_(scales)
        flat: Tensor = codes.reshape(-1).cpu()
        return flat

    def _read_codes(self, quantize: Callable[[], Tensor], start: int, stop: int) -> Tensor:
        codes: Tensor = self._codes_of(quantize)
        return codes[start:stop]
