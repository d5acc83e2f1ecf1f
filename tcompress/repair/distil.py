"""Refining all factors together, without labels, so that outputs and late features match the original's."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..augment import augmented, is_images
from ..batches import Batch
from ..calibration import Samples
from ..calibration.prior import K
from ..layers import Factorised
from ..runtime import hooked, progress
from .descent import NaturalDescent

_CURVATURE_BATCHES, _CHECKS = 16, 6


class _WithFeatures(nn.Module):
    """Also returns what one module was given."""

    def __init__(self, model: nn.Module, name: str | None) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Tensor]]:
        seen: list[Tensor] = []
        modules = [] if self.name is None else [self.model.get_submodule(self.name)]
        with hooked(
            [each.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone())) for each in modules]
        ):
            return self.model(*args, **kwargs), seen


def _last_feature_map(model: nn.Module, batch: Batch) -> str | None:
    """The last module that is given many positions: they tell far more than a pooled output does."""
    names: list[str] = []

    def see(name: str, module: nn.Module, given: tuple[Any, ...]) -> None:
        tensor = given[0] if given else None
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and sum(size > 1 for size in tensor.shape[1:]) > 1:
            names.append(name)

    with hooked([module.register_forward_pre_hook(partial(see, name)) for name, module in model.named_modules()]):
        batch.run(model)
    return names[-1] if names else None


def _stream(samples: Samples) -> Iterator[Batch]:
    while True:
        for index in torch.randperm(len(samples.fit)).tolist():
            batch = samples.fit[index]
            yield from samples.placed([batch.map(augmented) if is_images(batch) else batch])


@torch.no_grad()
def distil(original: nn.Module, model: nn.Module, layers: Sequence[Factorised], samples: Samples, steps: int) -> None:
    """In place; the layers end as the best version on the held-out samples."""
    stream = _stream(samples)
    name = _last_feature_map(original, next(stream))
    teacher, student = _WithFeatures(original, name), _WithFeatures(model, name)
    weights = [K("FEAT", 2) / (float(each.var()) or 1) for each in next(stream).run(teacher)[1]]

    def slope(output: tuple[Any, list[Tensor]]) -> Tensor:
        pairs = zip(output[1], weights, strict=False)
        noise = ((each * torch.randn_like(each)).sum() * (weight / each.numel()) ** 0.5 for each, weight in pairs)
        return sum(noise, samples.distance.random_slope(output[0]))

    def loss(batch: Batch) -> Tensor:
        with torch.no_grad():
            expected, features = batch.map(torch.clone).run(teacher)
        output, ours = batch.run(student)
        triples = zip(ours, features, weights, strict=False)
        errors = (weight * (a - b).square().mean() for a, b, weight in triples if a.shape == b.shape)
        return sum(errors, samples.distance(output, expected))

    layers = [layer for layer in layers if layer.geometry.kind != "embedding"]
    descent = NaturalDescent(student, layers, list(itertools.islice(stream, _CURVATURE_BATCHES)), slope)
    if not descent.parameters:
        return
    least, best = samples.check(model), descent.snapshot()
    for step in progress(range(steps), "distilling"):
        descent.step(partial(loss, next(stream)), K("DRATE", 0.03) * (1 - step / steps))
        if (step + 1) % (steps // _CHECKS) == 0:
            distance = samples.check(model)
            if K("LOG", 0):
                print(step, distance, least, flush=True)
            if distance < least:
                least, best = distance, descent.snapshot()
    descent.restore(best)
