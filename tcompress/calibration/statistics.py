"""Streaming the covariance of layers' inputs, and of the gradient at their outputs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import Batch
from ..errors import TCompressError
from ..layers import Geometry
from ..metric import Metric, Moments, Weighting
from ..runtime import hooked
from ..surgery import Site
from ..surgery.trace import first_input

_INPUT_DAMPING, _OUTPUT_DAMPING, _SPATIAL_DAMPING = 0.01, 0.05, 0.02
_ROWS_PER_CALL = 512
_SPATIAL_CALLS = 4


class LayerStatistics:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.inputs, self.gradients = Moments(), Moments()
        self.tokens: Tensor | None = None
        self.lags: dict[int, Tensor] = {}
        self.calls = self.gradient_rows = 0

    def _rows(self, tensor: Tensor) -> Tensor:
        """Some positions' channel vectors, as (groups, count, channels)."""
        rows = tensor.detach().movedim(self.geometry.channel_dim, -1)
        rows = rows.reshape(-1, rows.shape[-1])
        most = max(_ROWS_PER_CALL, rows.shape[1] // self.geometry.groups // 2)
        if len(rows) > most:
            rows = rows[torch.randint(len(rows), (most,), device=rows.device)]
        return rows.unflatten(1, (self.geometry.groups, -1)).transpose(0, 1)

    def see_input(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        self.calls += 1
        if self.geometry.kind == "embedding":
            counts = torch.bincount(tensor.flatten(), minlength=self.geometry.inputs)
            self.tokens = counts if self.tokens is None else self.tokens + counts
            return
        self.inputs.add(self._rows(tensor))
        if self.geometry.kind == "conv" and self.geometry.axes and self.calls <= _SPATIAL_CALLS:
            self._see_lags(tensor.detach()[:4] if tensor.ndim > len(self.geometry.kernel) + 1 else tensor.detach())

    def _see_lags(self, tensor: Tensor) -> None:
        centred = tensor - self.geometry.along_channels(self.inputs.mean.flatten())
        for axis in self.geometry.axes:
            line, length = centred.movedim(axis - len(self.geometry.kernel), 0), self.geometry.kernel[axis]
            steps = range(0, length * self.geometry.dilation[axis], self.geometry.dilation[axis])
            sums = torch.stack([(line[step:] * line[: max(len(line) - step, 0)]).sum() for step in steps])
            self.lags[axis] = sums + self.lags.get(axis, 0)

    def see_gradient(self, gradient: Tensor) -> None:
        if gradient.numel():
            self.gradient_rows += gradient.numel() // (self.geometry.groups * self.geometry.outputs)
            self.gradients.add(self._rows(gradient))

    def metric(self, backward_passes: int, centred: bool) -> Metric | None:
        """None if no signal reached the layer."""
        if not self.gradients.count:
            return None
        outputs = self.gradients.weighting(_OUTPUT_DAMPING, False).times(self.gradient_rows / backward_passes)
        if self.tokens is not None:
            # Most of a vocabulary is missing from a small sample, so half the weight is spread evenly.
            shares = (self.tokens / self.tokens.sum() + 1 / len(self.tokens)) / 2
            inputs, centred = Weighting(shares.sqrt()[None].to(outputs.scale)), False
        else:
            inputs = self.inputs.weighting(_INPUT_DAMPING, centred)
        if not (outputs.scale.all() and inputs.scale.all()):
            return None
        if self.geometry.kind == "transposed":
            inputs = inputs.times(1 / math.prod(self.geometry.stride))
        spatial = {3 + axis: toeplitz_weighting(sums / sums[0]) for axis, sums in self.lags.items() if sums[0] > 0}
        return Metric({1: outputs, 2: inputs, **spatial}, self.inputs.mean if centred else None)


def toeplitz_weighting(correlations: Tensor) -> Weighting:
    lags = torch.arange(len(correlations), device=correlations.device)
    return Weighting.of(correlations[(lags[:, None] - lags).abs()][None], _SPATIAL_DAMPING)


class _Watch:
    """Forward hooks that also hand on each output's gradient, with no gradients for weights."""

    def __init__(self, sites: Sequence[Site], see: Callable[[Site, Tensor, Tensor], Callable[[Tensor], None]]) -> None:
        self.see = see
        self.anchor = torch.zeros((), requires_grad=True)
        self.handles = [site.layer.register_forward_hook(partial(self._hook, site), with_kwargs=True) for site in sites]

    def _hook(self, site: Site, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        with torch.no_grad():
            see_gradient = self.see(site, first_input(args, kwargs), output)
        if torch.is_grad_enabled():
            output = output + self.anchor
            output.register_hook(see_gradient)
        return output

    def backward(self, slope: Tensor) -> None:
        if slope.requires_grad:
            torch.autograd.grad(slope, self.anchor, allow_unused=True)


def measure_metrics(
    model: nn.Module,
    sites: Sequence[Site],
    batches: Iterable[Batch],
    slope: Callable[[Any], Tensor],
    backward_batches: int,
    centred: bool = True,
) -> dict[str, Metric | None]:
    """Metrics under which a kernel's squared error estimates E[(change of `slope`)²]."""
    statistics = {site.name: LayerStatistics(site.geometry) for site in sites}

    def see(site: Site, given: Tensor, output: Tensor) -> Callable[[Tensor], None]:
        statistics[site.name].see_input(given)
        return statistics[site.name].see_gradient

    watch, passes = _Watch(sites, see), 0
    with hooked(watch.handles):
        for batch in batches:
            with torch.set_grad_enabled(passes < backward_batches):
                output = batch.run(model)
                if passes < backward_batches:
                    watch.backward(slope(output))
                    passes += 1
    for name, each in statistics.items():
        if each.inputs.count and not each.inputs.mean.isfinite().all():
            raise TCompressError(f"The input of layer {name!r} holds NaN or Inf on the calibration data.")
    return {name: statistics.pop(name).metric(passes, centred) for name in list(statistics)}


def measured_errors(
    model: nn.Module,
    sites: Sequence[Site],
    replacements: Mapping[str, nn.Module],
    batches: Iterable[Batch],
    slope: Callable[[Any], Tensor],
) -> dict[str, float]:
    """To first order, what each replacement alone does to the output: all from one backward pass per batch."""
    totals, passes = dict.fromkeys(replacements, 0.0), 0

    def see(site: Site, given: Tensor, output: Tensor) -> Callable[[Tensor], None]:
        change = replacements[site.name](given) - output

        def add(gradient: Tensor) -> None:
            totals[site.name] += float((change * gradient).reshape(len(change), -1).sum(1).square().sum())

        return add

    watch = _Watch([site for site in sites if site.name in replacements], see)
    with hooked(watch.handles), torch.enable_grad():
        for batch in batches:
            watch.backward(slope(batch.run(model)))
            passes += 1
    return {name: total / passes for name, total in totals.items()}
