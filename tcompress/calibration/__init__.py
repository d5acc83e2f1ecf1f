"""Metrics for layers: measured on data, or guessed from the weights when there is none."""

from .passes import gather_statistics, measure_metrics, measured_errors
from .prior import prior_metric
from .samples import Samples

__all__ = ["Samples", "gather_statistics", "measure_metrics", "measured_errors", "prior_metric"]
