"""CP chains: 1×1, depthwise stages, 1×1."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..algebra import CPTensor, cp_als
from ..algebra.inputs import norm
from ..layers import Chain, Geometry, Stage
from .base import Format, Ranks, rank_grid

# The error curve is drawn through short fits at these shares of the largest rank.
_PROBED_SHARES, _PROBE_SWEEPS = (1 / 32, 1 / 8, 1 / 4, 1 / 2), 8
# A full fit reaches about this power of a short fit's relative error.
_FULL_FIT_POWER = 1.08
_MOST_OFFERED = 2304  # a sweep grows with the cube of the rank


class CP(Format):
    """One depthwise stage per axis: for Conv2d, the four-conv chain."""

    name = "cp"

    def __init__(self, kernel: Tensor, geometry: Geometry, seed: int) -> None:
        super().__init__(kernel, geometry, seed)
        sizes = [math.prod(geometry.kernel[axis] for axis in axes) for axes in self._stage_axes]
        # The small modes go in the middle, where the solver's two halves are cheapest.
        self._tensor = kernel.reshape(*kernel.shape[:2], *sizes).movedim(1, -1).contiguous()
        self._probes: dict[int, CPTensor] = {}

    @property
    def _stage_axes(self) -> list[tuple[int, ...]]:
        return [(axis,) for axis in self.geometry.axes]

    def clamp(self, ranks: Ranks) -> Ranks:
        return ranks

    def structure(self, ranks: Any) -> Chain:
        depthwise = (Stage(ranks[0], axes, depthwise=True) for axes in self._stage_axes)
        return Chain((Stage(ranks[0]), *depthwise, Stage(self.geometry.outputs)))

    def _fit(self, rank: int, sweeps: int, start: int | None) -> CPTensor:
        return cp_als(self._tensor, rank, sweeps, 2e-5, self.seed, init=self._probe(start) if start else None)

    def _probe(self, rank: int) -> CPTensor:
        if rank not in self._probes:
            smaller = max((each for each in self._probed_ranks if rank / 2.1 <= each < rank), default=None)
            self._probes[rank] = self._fit(rank, _PROBE_SWEEPS, smaller)
        return self._probes[rank]

    @property
    def _probed_ranks(self) -> list[int]:
        return sorted({max(1, round(share * self._largest_rank)) for share in _PROBED_SHARES})

    @property
    def _largest_rank(self) -> int:
        """Where nothing is saved any more, or fitting takes too long."""
        return min(_MOST_OFFERED, max(1, self._tensor.numel() // sum(self._tensor.shape)))

    @cached_property
    def _curve(self) -> tuple[list[float], list[float]]:
        """The logarithm of the relative squared error against the rank."""
        ranks, logs = [0.0], [0.0]
        for rank in self._probed_ranks:
            ranks.append(rank)
            logs.append(min(logs[-1], 2 * math.log(max(self._probe(rank).error or 0, 1e-7))))
        slope = (logs[-1] - logs[-2]) / (ranks[-1] - ranks[-2])
        return [*ranks, ranks[-1] + self._largest_rank], [*logs, logs[-1] + slope * self._largest_rank]

    def options(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        ranks = rank_grid(self._largest_rank, step)
        return ranks[:, None], np.exp(_FULL_FIT_POWER * np.interp(ranks, *self._curve)) * norm(self._tensor) ** 2

    def factors(self, ranks: Ranks, sweeps: int) -> list[Tensor]:
        (rank,) = ranks
        # Starting only from probes makes a fit the same whatever else was fitted before.
        start = next((each for each in self._probed_ranks if rank / 1.5 <= each <= rank * 2), None)
        # A small kernel's sweeps cost next to nothing, and its errors matter most.
        solved = self._fit(rank, sweeps * (3 if self._tensor.numel() * rank < 1e8 else 1), start)
        last, *depthwise, first = solved.factors
        root = solved.weights.sqrt()
        return [(first * root).T, *(factor.T[:, None] for factor in depthwise), last * root]

    def rule_ranks(self, rule: Any) -> Ranks:
        # No CP rank is below the rank of any unfolding.
        shape = self._tensor.shape
        return (max(rule(self._tensor.reshape(math.prod(shape[:cut]), -1)) for cut in range(1, len(shape))),)


class MergedCP(CP):
    """One k×k depthwise stage: more exact at the same rank, and one pass less over the activations."""

    name = "cp-merged"

    @property
    def _stage_axes(self) -> list[tuple[int, ...]]:
        return [self.geometry.axes]
