"""The Tucker-2 bottleneck: 1×1, k×k, 1×1. Its ranks are (input, output)."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algebra import hooi, multi_mode_dot, unfold
from ..algebra.svd import mode_spectrum
from ..algebra.tucker import feasible_ranks
from ..layers import Chain, Stage, Structure
from .base import Format, Ranks, rank_grid


class Tucker(Format):
    name = "tucker"

    @property
    def rank_count(self) -> int:
        return 2

    @property
    def tensor(self) -> Tensor:
        """What is decomposed; ranks belong to its modes 1 and 0, in that order."""
        return self.kernel

    @cached_property
    def bases(self) -> list[Tensor]:
        """Every singular vector of modes 0 and 1."""
        matrices = [unfold(self.tensor, mode) for mode in (0, 1)]
        return [
            mode_spectrum(each)[1] if len(each) <= each.shape[1] else torch.linalg.svd(each, full_matrices=False).U
            for each in matrices
        ]

    def core(self) -> Tensor:
        return multi_mode_dot(self.tensor, self.bases, transpose=True)

    @cached_property
    def surface(self) -> np.ndarray:
        """Entry (o − 1, i − 1) is the squared error of the HOSVD at output rank o and input rank i."""
        energy = self.core().square_().flatten(2).sum(2).double()
        kept = energy.cumsum(0).cumsum(1)
        return (kept[-1, -1] - kept).clamp_min(0).cpu().numpy()

    def clamp(self, ranks: Ranks) -> Ranks:
        return tuple(feasible_ranks(self.tensor.shape, ranks, (1, 0)))

    def structure(self, ranks: Any) -> Structure:
        return Chain((Stage(ranks[0]), Stage(ranks[1], self.geometry.axes), Stage(self.geometry.outputs)))

    def options(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        outputs, inputs = (each.ravel() for each in np.meshgrid(*(rank_grid(n, step, 96) for n in self.surface.shape)))
        between = self.tensor[0, 0].numel()
        feasible = (outputs <= between * inputs) & (inputs <= between * outputs)
        return np.stack([inputs, outputs], 1)[feasible], self.surface[outputs - 1, inputs - 1][feasible]

    def factors(self, ranks: Ranks, sweeps: int) -> list[Tensor]:
        solved = hooi(self.tensor, ranks, (1, 0), max_iter=sweeps // 4, tol=1e-3)
        return [solved.factors[0].T, solved.core, solved.factors[1]]

    def rule_ranks(self, rule: Any) -> Ranks:
        return rule(unfold(self.tensor, 1)), rule(unfold(self.tensor, 0))
