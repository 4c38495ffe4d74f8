"""Leading a transformers model's attention to a function of ours, through transformers' registries.

That function travels in the place of the attention mask. So it reaches every layer, and is there
again when a checkpoint repeats one, while any other call of the model runs as it always did.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from mylib.activations.wrapping import ForwardWrapper
from mylib.sequence.splitting import Split
from mylib.torch_versions import never_compiled

_NAME = "mylib_intercepted"
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_OLD_MASK_METHOD = "_update_causal_mask"  # Before transformers 4.53, and in a few models since.
_NOISE = "neftune_noise_alpha"

# Takes the queries, keys and values, and the fields of `local_attention.Scoring`.
Attention = Callable[..., Tensor]


class Misfit(Exception):
    """Why a model can't be split or packed, in words that follow "doesn't fit the model:"."""


class Mask:
    """What the layers get for a mask. With no `attention`, each token sees only itself."""

    def __init__(self, attention: Attention | None, own_implementation: str) -> None:
        self.attention, self.own_implementation = attention, own_implementation
        self.window: int | None = None
        self.knows_window, self.is_causal = False, True

    def with_rule(self, window: int | None, is_causal: bool) -> "Mask":
        mask = Mask(self.attention, self.own_implementation)
        mask.window, mask.knows_window, mask.is_causal = window, True, is_causal
        return mask


_mask: ContextVar[Mask] = ContextVar("mask")


def find_attention(model: nn.Module) -> list[nn.Module]:
    """The layers that look their attention function up in transformers' registry."""
    return [m for m in model.modules() if "config" in vars(m) and _registry(m) is not None]


def check_attention(model: Any) -> None:
    """Refuses what a trial on a few tokens wouldn't show."""
    config = model.config.get_text_config()
    if not find_attention(model):
        raise Misfit(
            "none of its layers uses transformers' attention interface, so it mixes tokens in "
            "some other way"
        )
    if getattr(config, "attention_chunk_size", None):
        raise Misfit("it attends in chunks")
    if getattr(config, "attn_temperature_tuning", False):
        raise Misfit("with attn_temperature_tuning, it counts positions from the input's start")


@contextmanager
def intercepting(model: Any, attention: Attention | None) -> Iterator[None]:
    """Around one call of the model, whose masks then become `Mask`s."""
    mask = Mask(attention, model.config._attn_implementation)
    with ExitStack() as undoing:
        undoing.callback(_mask.reset, _mask.set(mask))
        undoing.enter_context(_switched(m.config for m in model.modules() if "config" in vars(m)))
        for module in model.modules():
            if hasattr(type(module), _OLD_MASK_METHOD):
                vars(module)[_OLD_MASK_METHOD] = lambda *_, **__: mask
                undoing.callback(vars(module).pop, _OLD_MASK_METHOD)
        yield


@contextmanager
def whole_length_noise(model: Any, split: Split) -> Iterator[None]:
    """A Trainer's NEFTune divides its noise by the root of the length that the embedding sees."""
    embedding = model.get_input_embeddings()
    with ExitStack() as undoing:
        if alpha := getattr(embedding, _NOISE, None):
            undoing.callback(setattr, embedding, _NOISE, alpha)
            setattr(embedding, _NOISE, alpha * (split.part_length / split.length) ** 0.5)
        yield


class InterceptedAttention(ForwardWrapper):
    """An attention layer, which in backward is repeated outside of the model's call."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        _registry(layer)[_NAME] = never_compiled(_attend, "mylib attends to each document alone")
        try:
            from transformers import AttentionMaskInterface
        except ImportError:
            return
        AttentionMaskInterface.register(_NAME, _make_mask)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, Mask) for each in (*args, *kwargs.values())):
            return self.forward(*args, **kwargs)
        with _switched([self.module.config]):
            return self.forward(*args, **kwargs)


class WholeLengthRotary(ForwardWrapper):
    """Some rotary embeddings choose their frequencies by the largest position that they see."""

    def __init__(self, rotary: nn.Module, largest_position: Callable[[], Tensor | None]) -> None:
        super().__init__(rotary)
        self._largest_position = largest_position

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (largest := self._largest_position()) is None:
            return self.forward(*args, **kwargs)
        kwargs |= zip(self.argument_names, args, strict=False)
        positions = kwargs["position_ids"]
        kwargs["position_ids"] = torch.cat([positions, largest.expand(len(positions), 1)], 1)
        output = self.forward(**kwargs)
        return output[:, :-1] if isinstance(output, Tensor) else tuple(t[:, :-1] for t in output)


def _registry(module: nn.Module) -> Any:
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    is_user = inspect.isfunction(forward) and _REGISTRY in forward.__code__.co_names
    return forward.__globals__.get(_REGISTRY) if is_user else None


@contextmanager
def _switched(configs: Iterable[Any]) -> Iterator[None]:
    """A config passes the setting on to those inside it, so the outermost must come first."""
    distinct = {id(each): each for each in configs if hasattr(each, "_attn_implementation")}
    before = [(each, each._attn_implementation) for each in distinct.values()]
    try:
        for config, _ in before:
            config._attn_implementation = _NAME
        yield
    finally:
        for config, name in before:
            config._attn_implementation = name


def _make_mask(
    *, mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Mask:
    """Tries the model's rule on a query past its window, which no short trial would reach."""
    keys = torch.arange((local_size or 0) + 4, device="cpu")
    query, first = keys[-2], keys[0]
    expected = (keys <= query) & (keys > query - (local_size or len(keys)))
    # transformers uses vmap for a model's own additions, which may index by the position.
    is_causal = not use_vmap and torch.equal(mask_function(first, first, query, keys), expected)
    return _mask.get().with_rule(local_size, is_causal)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    mask, name = attention_mask, type(layer).__name__
    if not isinstance(mask, Mask):
        raise Misfit(f"{name} isn't given a mask that transformers' own functions made")
    if not mask.is_causal:  # Not when it is made, as Qwen2-MoE makes one that no layer uses.
        raise Misfit("its attention mask is neither causal nor a causal sliding window")
    if options.get("position_bias") is not None or options.get("head_mask") is not None:
        raise Misfit(f"{name} has a bias or a mask of its own for its scores")
    if mask.attention is None:
        output = query.sum(-1, keepdim=True) + value.mean(1, keepdim=True)
    else:
        output = mask.attention(
            query,
            key,
            value,
            scale=scaling,
            dropout=dropout,
            window=mask.window if mask.knows_window else options.get("sliding_window"),
            # transformers' SDPA leaves the cap out.
            softcap=None if mask.own_implementation == "sdpa" else options.get("softcap"),
            sinks=options.get("s_aux"),
        )
    return output.transpose(1, 2).contiguous(), None
