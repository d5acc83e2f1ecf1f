"""Fitting all factors of one layer to recorded examples, through its norm, skip connection and activation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..batches import Batch
from ..layers import Geometry
from ..metric import Metric
from ..surgery import Site
from .descent import NaturalDescent
from .lockstep import Stop

_POSITIONS_PER_STEP, _TOTAL_RATE = 2048, 0.32
_SHARES = (1.0, 0.7, 0.45, 0.2)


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
            lined_up = theirs.tensor.shape[:dim] == ours.tensor.shape[:dim] and (theirs.skip is None) == (
                ours.skip is None
            )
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

    def forward(self, inputs: Tensor, skips: Tensor | None) -> Tensor:
        return self.tail(self.layer(inputs), skips) * self.weights

    def loss(self, examples: Examples) -> Tensor:
        errors = self.tail(self.layer(examples.inputs), examples.skips) - examples.targets
        return (errors * self.weights).square().mean()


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
    size = max(2, min(_POSITIONS_PER_STEP // positions, len(learn.inputs) // 2))

    def slope(output: Tensor) -> Tensor:
        return (output * torch.randn_like(output)).sum() / math.sqrt(output.numel())

    pieces = [learn.rows(which) for which in learn.shuffled(size)[:4]]
    descent = NaturalDescent(fit, layer, [Batch((each.inputs, each.skips), {}) for each in pieces], slope)
    if not descent.parameters:
        return
    start, losses = descent.snapshot(), {0.0: float(fit.loss(check))}
    rate = _TOTAL_RATE / math.sqrt(max(steps, 40))
    queue: list[Tensor] = []
    for step in range(steps):
        queue = queue or learn.shuffled(size)
        descent.step(partial(fit.loss, learn.rows(queue.pop())), rate * (1 - step / steps))
    # With few examples the whole way overfits, and part of it does not.
    end = descent.snapshot()
    for share in _SHARES:
        descent.restore(torch.lerp(a, b, share) for a, b in zip(start, end, strict=True))
        losses[share] = float(fit.loss(check).nan_to_num(math.inf))
        if losses[share] > min(list(losses.values())[1:]):
            break
    share = min(losses, key=losses.__getitem__)
    descent.restore(torch.lerp(a, b, share) if share else a for a, b in zip(start, end, strict=True))
