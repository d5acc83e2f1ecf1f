"""Metrics for layers: measured on data, or guessed from the weights when there is none."""

from .prior import prior_metric
from .samples import Samples
from .statistics import measure_metrics, measured_errors

__all__ = ["Samples", "measure_metrics", "measured_errors", "prior_metric"]
