"""What a format answers: which layers it takes, which ranks it offers at what error, and the factors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ..layers import Geometry, Structure

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Choice:
    format: str
    ranks: Ranks


class Format(ABC):
    """An instance studies one group's kernel, of shape (outputs, inputs, *geometry.window)."""

    name: ClassVar[str]
    # Whether the factors of a kernel that was whitened mode by mode can be unwhitened one by one.
    whitens: ClassVar[bool] = True

    def __init__(self, kernel: Tensor, geometry: Geometry, seed: int) -> None:
        self.kernel, self.geometry, self.seed = kernel, geometry, seed

    @staticmethod
    def takes(geometry: Geometry) -> bool:
        return bool(geometry.axes)

    @abstractmethod
    def clamp(self, ranks: Ranks) -> Ranks:
        """The ranks lowered to what the shape allows."""

    @property
    def rank_count(self) -> int:
        return 1

    @abstractmethod
    def structure(self, ranks: Any) -> Structure:
        """Plain arithmetic on `ranks`, so that each may be an array."""

    @abstractmethod
    def options(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Candidate ranks (one row each, depending only on the shape) and their estimated squared errors."""

    @abstractmethod
    def factors(self, ranks: Ranks, sweeps: int) -> list[Tensor]:
        """One (outputs, inputs, ...) kernel per part of the structure, after at most `sweeps` of a solver."""

    @abstractmethod
    def rule_ranks(self, rule: Any) -> Ranks:
        """Ranks from a rule that gives the rank of a matrix."""


def rank_grid(limit: int, step: int, most: int = 1024) -> np.ndarray:
    """Ranks up to `limit`: multiples of `step`, which vector units like, or of less where the layer is narrow."""
    while step > 1 and limit < 8 * step:
        step //= 2
    while limit > most * step:
        step *= 2
    small = [rank for rank in (1, 2, 4, 8) if rank < step]
    return np.unique([*small, *range(step, limit, step), limit])
