"""Natural-gradient descent on factors, with the curvature that calibration measures."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import Batch
from ..calibration import measure_metrics
from ..calibration.prior import K
from ..layers import Factorised
from ..layers.stock import kernel_view
from ..metric import Weighting, along
from ..surgery import Site

_LARGEST_INVERSE = 1536


class NaturalDescent:
    """Steps have a set length in units of the loss, so one rate suits every format and scale."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Factorised],
        batches: Sequence[Batch] | Iterable[Batch],
        slope: Callable[[Any], Tensor],
        count: int,
    ) -> None:
        """`slope` of the model's output has the loss's curvature as its gradient's second moment."""
        pairs = [pair for each in layers for pair in zip(each.parts, each.structure.parts(each.geometry), strict=True)]
        sites = [Site(str(index), part, geometry) for index, (part, geometry) in enumerate(pairs)]
        metrics = measure_metrics(model, sites, batches, slope, count, centred=False)
        self.parameters: list[Tensor] = []
        self._solvers: list[tuple[nn.Module | None, dict[int, Callable[[Tensor], Tensor]]]] = []
        for site in sites:
            if metric := metrics[site.name]:
                solvers = {dim: _solver(weighting) for dim, weighting in metric.modes.items()}
                self.parameters.append(site.layer.weight)
                self._solvers.append((site.layer, solvers))
                if site.has_bias:
                    self.parameters.append(site.layer.bias)
                    self._solvers.append((None, {1: solvers[1], 0: site.geometry.groups}))
        self._momenta = [torch.zeros_like(parameter) for parameter in self.parameters]

    def step(self, loss: Callable[[], Tensor], rate: float) -> None:
        with torch.enable_grad():
            for parameter in self.parameters:
                parameter.requires_grad_(True)
            value = loss()
            gradients = torch.autograd.grad(value, self.parameters, allow_unused=True, materialize_grads=True)
        directions, squared_length = [], 0.0
        for parameter, momentum, gradient, (layer, solvers) in zip(
            self.parameters, self._momenta, gradients, self._solvers, strict=True
        ):
            parameter.requires_grad_(False)
            momentum.lerp_(gradient, 1 - K("MOM", 0.7))
            view = kernel_view(layer, momentum) if layer else momentum.view(solvers[0], -1)
            direction = view
            for dim, solve in solvers.items():
                if dim:
                    direction = along(direction, dim, solve)
            squared_length += float((direction * view).sum())
            directions.append((kernel_view(layer, parameter) if layer else parameter.view_as(view), direction))
        if squared_length > 0:
            for target, direction in directions:
                target.sub_(direction, alpha=rate * (value.item() / squared_length) ** 0.5)


def _solver(weighting: Weighting) -> Callable[[Tensor], Tensor]:
    if weighting.directions is None or weighting.scale.shape[1] > _LARGEST_INVERSE:
        return weighting.solve
    return weighting.matrix(-1).matmul
