"""Fitting all factors of one layer to recorded examples, through its norm, skip connection and activation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..batches import Batch
from ..calibration.prior import K
from ..layers import Geometry
from ..metric import Metric
from ..surgery import Site
from .descent import NaturalDescent
from .lockstep import Stop

_CHECKS = 4


class _Tail:
    def __init__(self, site: Site, original: nn.Module) -> None:
        affine = site.tail.affine(original)
        self.affine = [site.geometry.along_channels(each) for each in affine or ()]
        self.activation = getattr(functional, site.tail.activation) if site.tail.activation else None

    def __call__(self, output: Tensor, skip: Tensor | None) -> Tensor:
        if self.affine:
            output = torch.addcmul(self.affine[1], output, self.affine[0])
        output = output if skip is None else output + skip
        return self.activation(output) if self.activation else output


@dataclass
class Examples:
    """One row per sample; for a Linear layer, per position."""

    inputs: Tensor
    targets: Tensor
    skips: Tensor | None

    @classmethod
    def gather(cls, site: Site, original: nn.Module, stops: Sequence[tuple[Stop, Stop]]) -> "Examples | None":
        tail, dim = _Tail(site, original), site.geometry.channel_dim
        rows: dict[Any, list[list[Tensor]]] = {}
        for theirs, ours in stops:
            lined_up = theirs.tensor.shape[:dim] == ours.tensor.shape[:dim] and (theirs.skip is None) == (ours.skip is None)
            if lined_up and ours.tensor.numel():
                tensors = [ours.tensor, tail(theirs.tensor, theirs.skip), *([] if ours.skip is None else [ours.skip])]
                tensors = [each.flatten(0, dim - 1) if each.ndim > -dim else each[None] for each in tensors]
                rows.setdefault(tuple(each.shape[1:] for each in tensors), []).append(tensors)
        if not rows:
            return None
        inputs, targets, *skips = (torch.cat(each) for each in zip(*max(rows.values(), key=len), strict=True))
        return cls(inputs, targets, skips[0] if skips else None)

    def rows(self, which: Tensor) -> "Examples":
        return Examples(self.inputs[which], self.targets[which], None if self.skips is None else self.skips[which])

    def shuffled(self, size: int) -> list[Tensor]:
        order = torch.randperm(len(self.inputs), device=self.inputs.device)
        return list(order.tensor_split(max(1, len(order) // size)))


class _Fit(nn.Module):
    def __init__(self, layer: nn.Module, site: Site, original: nn.Module, metric: Metric, learn: Examples) -> None:
        super().__init__()
        self.layer, self.tail = layer, _Tail(site, original)
        self.weights = _channel_weights(site.geometry, metric, self.tail, learn)
        self.mix = None
        g = site.geometry
        if K("FULLG", 0) and g.groups == 1 and g.outputs <= g.inputs * g.taps and g.outputs <= 1024:
            w = metric.modes[1]
            root = w.whiten(torch.eye(g.outputs)[None])[0]
            root = root / root.norm(dim=0)
            self.mix = root
            self.g = g

    def mixed(self, x):
        x = x * self.weights
        if self.mix is None:
            return x
        return (x.movedim(1, -1) @ self.mix.T).movedim(-1, 1)

    def forward(self, inputs: Tensor, skips: Tensor | None) -> Tensor:
        return self.mixed(self.tail(self.layer(inputs), skips))

    def loss(self, examples: Examples) -> Tensor:
        return self.mixed(self.tail(self.layer(examples.inputs), examples.skips) - examples.targets).square().mean()


def _channel_weights(geometry: Geometry, metric: Metric, tail: _Tail, learn: Examples) -> Tensor:
    """The root of each channel's importance, moved from the layer's output to the end of its tail."""
    importance = metric.modes[1].diagonal().flatten()
    if tail.affine:
        squares = tail.affine[0].flatten().square()
        importance = importance / (squares + 0.05 * squares.mean())
    if tail.activation:
        active = (learn.targets[:4096] > 0).float().transpose(0, 1).flatten(1).mean(1)
        importance = importance / (active + 0.1)
    return geometry.along_channels((importance / importance.mean()).sqrt())


def refit(
    layer: Any, site: Site, original: nn.Module, metric: Metric, learn: Examples, check: Examples, steps: int
) -> None:
    """In place; the layer ends as the best version on `check`, which may be the one it began as."""
    fit = _Fit(layer, site, original, metric, learn)
    positions = learn.targets[0, 0].numel()
    size = max(2, min(int(K("ROWS", 2048)) // positions, len(learn.inputs) // 2))

    def slope(output: Tensor) -> Tensor:
        return (output * torch.randn_like(output)).sum() / math.sqrt(output.numel())

    pieces = [learn.rows(which) for which in learn.shuffled(size)[:4]]
    descent = NaturalDescent(fit, [layer], [Batch((each.inputs, each.skips), {}) for each in pieces], slope, len(pieces))
    if not descent.parameters:
        return
    least, best = float(fit.loss(check)), [each.clone() for each in descent.parameters]
    log = [least]
    queue: list[Tensor] = []
    for step in range(steps):
        queue = queue or learn.shuffled(size)
        examples = learn.rows(queue.pop())
        descent.step(lambda: fit.loss(examples), K("RATE", 0.1) * (1 - step / steps) ** K("POW", 1))  # noqa: B023
        if (step + 1) % (steps // _CHECKS) == 0:
            loss = float(fit.loss(check))
            log.append(loss)
            if loss < least:
                least, best = loss, [each.clone() for each in descent.parameters]
    if K("LOG", 0):
        print(site.name, layer.format, layer.ranks, len(learn.inputs), size, [round(x / log[0], 3) for x in log[1:]], "train", round(float(fit.loss(pieces[0])) / log[0], 3), flush=True)
    for parameter, value in zip(descent.parameters, best, strict=True):
        parameter.copy_(value)
