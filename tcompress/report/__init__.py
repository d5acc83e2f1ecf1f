"""What was measured, as data, text and HTML."""

from .model import Report
from .rows import Figures, LayerRow

__all__ = ["Figures", "LayerRow", "Report"]
