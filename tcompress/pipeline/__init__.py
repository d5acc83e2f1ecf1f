"""Probe, calibrate, allocate, fit, verify."""

from .api import Result, compress
from .compressor import Compressor

__all__ = ["Compressor", "Result", "compress"]
