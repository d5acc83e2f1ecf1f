"""Measured time: of whole models, and of candidate layers."""

from .clock import Bench, Timing
from .layer_times import LayerTimes

__all__ = ["Bench", "LayerTimes", "Timing"]
