"""Fused optimizers, learning-rate schedules and the loss scaler."""

from mylib.optim.fused import FusedAdagrad, FusedAdam, FusedLamb, FusedLion
from mylib.optim.muon import Muon

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLamb", "FusedLion", "Muon"]
