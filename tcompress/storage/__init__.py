"""Saving and loading: tensors in safetensors, everything else in JSON."""

from .folder import check_destination
from .manifest import Architecture, notes_of
from .model import load, save

__all__ = ["Architecture", "check_destination", "load", "notes_of", "save"]
