"""Refining fitted layers on data, so that the model as a whole behaves like the original."""

from .distil import distil
from .layerwise import repair_in_order

__all__ = ["distil", "repair_in_order"]
