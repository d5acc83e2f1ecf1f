"""Refining fitted layers on data, so that the model as a whole behaves like the original."""

from .layerwise import repair_in_order

__all__ = ["repair_in_order"]
