"""Streaming the covariance of layers' inputs, and of the gradient at their outputs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import Batch
from ..errors import TCompressError
from ..layers import kernel_of
from ..metric import Metric, Weighting
from ..runtime import hooked
from ..surgery import Site
from ..surgery.trace import first_input
from .moments import Estimate, Moments
from .prior import output_importance

_INPUT_DAMPING, _OUTPUT_DAMPING = 0.01, 0.05
# An estimate and its prior count equally at this many rows per direction, and G also at this many samples.
_INPUT_EVIDENCE, _OUTPUT_EVIDENCE, _SAMPLE_EVIDENCE = 0.7, 3.0, 10
_ROWS_PER_CALL, _AMPLE_ROWS_PER_CHANNEL = 512, 4
_SPATIAL_CALLS = 4


class LayerStatistics:
    def __init__(self, site: Site) -> None:
        self.site, self.geometry = site, site.geometry
        self.inputs, self.gradients = Moments(), Moments()
        self.tokens: Tensor | None = None
        self.lags: dict[int, Tensor] = {}
        self.calls = self.gradient_rows = self.gradient_samples = self.backward_passes = 0

    def _add(self, moments: Moments, tensor: Tensor) -> None:
        """Some positions' channel vectors, and more of them while a wide layer has seen few."""
        rows = tensor.detach().movedim(self.geometry.channel_dim, -1)
        rows, size = rows.reshape(-1, rows.shape[-1]), rows.shape[-1] // self.geometry.groups
        most = max(_ROWS_PER_CALL, size // 2 if moments.count < _AMPLE_ROWS_PER_CHANNEL * size else 0)
        if len(rows) > most:
            rows = rows[torch.randint(len(rows), (most,), device=rows.device)]
        moments.add(rows.unflatten(1, (self.geometry.groups, -1)).transpose(0, 1))

    def see_input(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        self.calls += 1
        if self.geometry.kind == "embedding":
            counts = torch.bincount(tensor.flatten(), minlength=self.geometry.inputs)
            self.tokens = counts if self.tokens is None else self.tokens + counts
            return
        self._add(self.inputs, tensor)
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
            self.gradient_samples += len(gradient)
            self._add(self.gradients, gradient)

    def _estimates(self, centred: bool) -> tuple[Estimate | None, Estimate | None]:
        """G and A; None where no signal reached the layer."""
        outputs = self.gradients.estimate(False, _OUTPUT_DAMPING) if self.gradients.count else None
        return outputs, self.inputs.estimate(centred, _INPUT_DAMPING) if self.inputs.count else None

    def _metric(self, outputs: Weighting, inputs: Weighting, mean: Tensor | None = None) -> Metric:
        spatial = {3 + axis: Weighting.of_lags(sums / sums[0]) for axis, sums in self.lags.items() if sums[0] > 0}
        spread = math.prod(self.geometry.stride) if self.geometry.kind == "transposed" else 1
        metric = Metric({1: outputs, 2: inputs, **spatial}, mean)
        return metric.times(self.gradient_rows / self.backward_passes / spread)

    def curvature(self, independent_outputs: bool) -> Metric | None:
        """Of the loss on these very samples."""
        outputs, inputs = self._estimates(False)
        if not (outputs and inputs):
            return None
        return self._metric(outputs.weighting(float(not independent_outputs), outputs.variance), inputs.weighting())

    @torch.no_grad()
    def metric(self, model: nn.Module) -> Metric | None:
        """For unseen samples. Where rows are scarce, the weights' own spectrum knows more than they do."""
        outputs, inputs = self._estimates(True)
        if not outputs:
            return None
        equal = output_importance(self.site, model)
        trust = _trust(outputs.rows_per_direction, _OUTPUT_EVIDENCE) * _trust(self.gradient_samples, _SAMPLE_EVIDENCE)
        felt = outputs.weighting(trust, equal * (outputs.variance / equal).mean())
        if self.tokens is not None:
            # Most of a vocabulary is missing from a small sample, so half the weight is spread evenly.
            shares = (self.tokens / self.tokens.sum() + 1 / len(self.tokens)) / 2
            return self._metric(felt, Weighting(shares.sqrt()[None].to(felt.scale)))
        if not inputs:
            return None
        # Training aligns a kernel with its inputs, so uncorrelated ones must be larger to give as large an output.
        columns = kernel_of(self.site.layer).transpose(1, 2).flatten(2)
        uncorrelated = float((torch.linalg.vector_norm(columns, dim=2).square() * inputs.variance).sum())
        prior = inputs.variance * max(1.0, inputs.energy(columns) / (uncorrelated or 1))
        trust = _trust(inputs.rows_per_direction, _INPUT_EVIDENCE)
        return self._metric(felt, inputs.weighting(trust, prior), self.inputs.mean)


def _trust(evidence: float, even: float) -> float:
    return evidence / (evidence + even)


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
) -> dict[str, Metric | None]:
    """Metrics under which a kernel's squared error estimates E[(change of `slope`)²]."""
    statistics = gather_statistics(model, sites, batches, slope, backward_batches)
    return {name: statistics.pop(name).metric(model) for name in list(statistics)}


def gather_statistics(
    model: nn.Module,
    sites: Sequence[Site],
    batches: Iterable[Batch],
    slope: Callable[[Any], Tensor],
    backward_batches: int,
) -> dict[str, LayerStatistics]:
    statistics = {site.name: LayerStatistics(site) for site in sites}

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
        each.backward_passes = passes
        if each.inputs.count and not each.inputs.mean.isfinite().all():
            raise TCompressError(f"The input of layer {name!r} holds NaN or Inf on the calibration data.")
    return statistics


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
