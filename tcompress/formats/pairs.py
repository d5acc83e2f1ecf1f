"""Two stages from one SVD: the SVD pair, and the split into k×1 then 1×k."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..algebra.svd import mode_basis, mode_spectrum, tail_sums
from ..layers import Chain, Geometry, Stage
from .base import Format, Ranks, rank_grid

# A spectrum from a Gram matrix is rounding noise below this share of its largest entry.
_TRUSTED_SHARE = 1e-5


class SVD(Format):
    name = "svd"

    @staticmethod
    def takes(geometry: Geometry) -> bool:
        return True

    @property
    def _cut(self) -> int:
        """How many of the kernel's axes the first stage takes."""
        return len(self.geometry.axes)

    @cached_property
    def _matrix(self) -> Tensor:
        later = range(2 + self._cut, self.kernel.ndim)
        rows = len(self.kernel) * math.prod(self.geometry.window[self._cut :])
        return self.kernel.permute(0, *later, *range(1, 2 + self._cut)).reshape(rows, -1)

    @property
    def _short_mode(self) -> int:
        return int(self._matrix.shape[0] > self._matrix.shape[1])

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        return mode_spectrum(self._matrix, self._short_mode)

    def clamp(self, ranks: Ranks) -> Ranks:
        return (min(ranks[0], *self._matrix.shape),)

    def structure(self, ranks: Any) -> Chain:
        axes = self.geometry.axes
        return Chain((Stage(ranks[0], axes[: self._cut]), Stage(self.geometry.outputs, axes[self._cut :])))

    def options(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        ranks = rank_grid(min(self._matrix.shape), step)
        return ranks[:, None], tail_sums(self._spectrum[0]).cpu().numpy()[ranks]

    def factors(self, ranks: Ranks, sweeps: int) -> list[Tensor]:
        (rank,), (energies, vectors) = ranks, self._spectrum
        trusted = energies[rank - 1] > _TRUSTED_SHARE * energies[0]
        basis = vectors[:, :rank] if trusted else mode_basis(self._matrix, self._short_mode, rank)[0]
        last, first = (self._matrix @ basis, basis.T) if self._short_mode else (basis, basis.T @ self._matrix)
        # Both stages get the root of each singular value, so that neither dominates in training.
        sizes = (first.norm(dim=1) / last.norm(dim=0)).sqrt().nan_to_num(1.0, 1.0).clamp(1e-6, 1e6)
        return [first / sizes[:, None], (last * sizes).reshape(len(self.kernel), -1, rank).mT]

    def rule_ranks(self, rule: Any) -> Ranks:
        return (rule(self._matrix),)


class Spatial(SVD):
    name = "spatial"

    @staticmethod
    def takes(geometry: Geometry) -> bool:
        return len(geometry.axes) > 1

    @property
    def _cut(self) -> int:
        return len(self.geometry.axes) - 1
