"""Running a trained model: `init_inference`, and batches of prompts over a paged cache.

Training never imports this. Names load on first use, so that importing it needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mylib import extra_names
from mylib.collector import collector_paused

if TYPE_CHECKING:
    from mylib.inference.config import InferenceConfig
    from mylib.inference.engine import InferenceEngine, build_hf_engine, init_inference

__all__ = ["InferenceConfig", "InferenceEngine", "build_hf_engine", "init_inference"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        return extra_names.getattr_for(__name__)(name)
    home = "config" if name == "InferenceConfig" else "engine"
    with collector_paused():
        return getattr(import_module(f"{__name__}.{home}"), name)
