"""A metric without data, from what the weights and BatchNorm statistics suggest."""

import os

import torch
from torch import nn

from ..layers import kernel_of
from ..metric import Metric, Weighting
from ..surgery import Site
from .statistics import toeplitz_weighting

def K(name, default):
    return float(os.environ.get(name, default))


@torch.no_grad()
def prior_metric(site: Site, model: nn.Module) -> Metric:
    """Scaled so that a kernel's squared error is relative to the whole kernel."""
    geometry, kernel = site.geometry, kernel_of(site.layer)
    scale = kernel.new_ones(kernel.shape[:2])
    if affine := site.tail.affine(model):
        squares = affine[0].square().view_as(scale)
        scale = (squares + 0.05 * squares.mean()).sqrt() if squares.any() else scale
    modes = {1: Weighting(scale)}
    if geometry.kind == "conv":
        for axis in geometry.axes:
            distances = torch.arange(geometry.kernel[axis]).to(kernel) * geometry.dilation[axis]
            modes[3 + axis] = toeplitz_weighting(K("RHO", 0.5) ** distances)
    if geometry.kernel and K("WIN", 0):
        w = Metric(modes).whiten(kernel).transpose(1, 2).flatten(2)
        c = w @ w.mT
        modes[2] = Weighting.of(c / c.diagonal(dim1=1, dim2=2).mean() * K("WIN", 0), 1.0)
    metric = Metric(modes)
    return metric.times(1 / (metric.energy(kernel) or 1))
