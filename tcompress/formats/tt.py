"""A convolution as a train over (input, height, width, output): 1×1, k×1, 1×k, 1×1."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algebra import hooi, tt_svd
from ..algebra.svd import gram, tail_sums
from ..algebra.tt import feasible_ranks
from ..layers import Chain, Stage
from .base import Ranks, rank_grid
from .tucker import Tucker

_CHANNEL_SHARES = (0.02, 0.06, 0.125, 0.19, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0)


class TT(Tucker):
    """The outer ranks cut the channels as Tucker's do; the inner ones then cut its core between the axes."""

    name = "tt"

    @property
    def rank_count(self) -> int:
        return len(self.geometry.axes) + 1

    @cached_property
    def _train_shape(self) -> tuple[int, ...]:
        return (self.geometry.inputs, *self.geometry.window, self.geometry.outputs)

    def clamp(self, ranks: Ranks) -> Ranks:
        return tuple(feasible_ranks(self._train_shape, (1, *ranks, 1))[1:-1])

    def structure(self, ranks: Any) -> Chain:
        inner = (Stage(rank, (axis,)) for rank, axis in zip(ranks[1:], self.geometry.axes, strict=True))
        return Chain((Stage(ranks[0]), *inner, Stage(self.geometry.outputs)))

    def options(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        if self.rank_count == 2:
            return super().options(step)
        core, found = self.core().movedim(0, -1), {}
        for first, last in self._outer_ranks(step):
            kept = core[:first, ..., :last]
            tails = [_tails(kept.reshape(math.prod(kept.shape[:cut]), -1)) for cut in range(2, kept.ndim - 1)]
            for middle in rank_grid(max(map(len, tails)) - 1, step, 128):
                ranks = (first, *(min(int(middle), len(tail) - 1) for tail in tails), last)
                if ranks == self.clamp(ranks):
                    inner = sum(tail[rank] for tail, rank in zip(tails, ranks[1:], strict=False))
                    found[ranks] = self.surface[last - 1, first - 1] + inner
        return np.array(list(found)), np.array(list(found.values()))

    def _outer_ranks(self, step: int) -> list[tuple[int, int]]:
        """Equal shares of both channel counts, and equal ranks."""
        outputs, inputs = (rank_grid(size, step) for size in self.surface.shape)
        pairs = {(1, 1)}
        for share in _CHANNEL_SHARES:
            widest = share * max(inputs[-1], outputs[-1])
            for first, last in ((share * inputs[-1], share * outputs[-1]), (widest, widest)):
                pairs.add((int(inputs[abs(inputs - first).argmin()]), int(outputs[abs(outputs - last).argmin()])))
        return sorted(pairs)

    def factors(self, ranks: Ranks, sweeps: int) -> list[Tensor]:
        outer = hooi(self.kernel, (ranks[0], ranks[-1]), (1, 0), max_iter=sweeps // 4, tol=1e-3)
        head, *inner, foot = tt_svd(outer.core.movedim(0, -1), (1, *ranks, 1)).factors
        first, last = outer.factors[0] @ head[0], outer.factors[1] @ foot[..., 0].T
        return [first.T, *(core.permute(2, 0, 1) for core in inner), last]

    def rule_ranks(self, rule: Any) -> Ranks:
        train, shape = self.kernel.movedim(0, -1), self._train_shape
        return tuple(rule(train.reshape(math.prod(shape[:cut]), -1)) for cut in range(1, len(shape)))


def _tails(matrix: Tensor) -> np.ndarray:
    square = gram(matrix if len(matrix) <= matrix.shape[1] else matrix.T)
    return tail_sums(torch.linalg.eigvalsh(square).flip(0).clamp_min(0)).cpu().numpy()
