import random

import pytest
import torch

from mylib.layers import tiled_attention


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def small_tiles(monkeypatch):
    """So that tiny inputs take many tiles."""
    monkeypatch.setattr(tiled_attention, "_SMALLEST_TILE", 1)
