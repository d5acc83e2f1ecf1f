"""What an error in a kernel costs: one positive matrix per mode, estimated from samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# A wider covariance is never formed: it is kept as rows, of which there are at most `_MOST_ROWS`.
_WIDEST_GRAM, _MOST_ROWS = 4096, 2048


@dataclass(frozen=True)
class Weighting:
    """Per group, the matrix SᵀS with S = (I + U·diag(gains)·Uᵀ)^½ · diag(scale). `directions` is U."""

    scale: Tensor  # (groups, size)
    directions: Tensor | None = None  # (groups, size, count), orthonormal
    gains: Tensor | None = None  # (groups, count)

    @classmethod
    def of(cls, matrix: Tensor, floor: float) -> "Weighting":
        """`matrix` + `floor` · I, for correlation matrices of shape (groups, size, size)."""
        values, vectors = torch.linalg.eigh(matrix)
        return cls(torch.full_like(values, math.sqrt(floor)), vectors, values.clamp_min(0) / floor)

    def times(self, factor: float | Tensor) -> "Weighting":
        return replace(self, scale=self.scale * factor**0.5)

    def _bend(self, columns: Tensor, power: float) -> Tensor:
        if self.directions is None or self.gains is None:
            return columns
        change = (1 + self.gains[..., None]) ** power - 1
        directions = self.directions.expand(len(columns), -1, -1)
        return torch.baddbmm(columns, directions, (directions.mT @ columns).mul_(change))

    def whiten(self, columns: Tensor) -> Tensor:
        """S · columns, for columns of shape (groups, size, count)."""
        return self._bend(columns * self.scale[..., None], 0.5)

    def unwhiten(self, columns: Tensor) -> Tensor:
        return self._bend(columns, -0.5) / self.scale[..., None]

    def eigenmaps(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """Products with T and with Tᵀ, where TᵀT is the inverse. If all directions are known, T's rows follow them."""
        if self.directions is None or self.gains is None or self.directions.shape[2] < self.scale.shape[1]:
            return lambda columns: self._bend(columns / self.scale[..., None], -0.5), self.unwhiten
        transposed = self.directions * (1 + self.gains[:, None]) ** -0.5 / self.scale[..., None]
        if self.scale.shape[1] == 1:
            return transposed.mul, transposed.mul
        return transposed.squeeze(0).mT.matmul, transposed.squeeze(0).matmul

    def diagonal(self) -> Tensor:
        if self.directions is None or self.gains is None:
            return self.scale.square()
        return self.scale.square() * (1 + (self.directions.square() @ self.gains[..., None])[..., 0])


@dataclass(frozen=True)
class Metric:
    """Weightings for the modes of a (groups, outputs, inputs, *kernel) tensor, by dimension."""

    modes: dict[int, Weighting]
    mean: Tensor | None = None  # of the input channels, where the weighting is centred on it

    def whiten(self, kernel: Tensor) -> Tensor:
        for dim, weighting in self.modes.items():
            kernel = along(kernel, dim, weighting.whiten)
        return kernel

    def energy(self, kernel: Tensor) -> float:
        return float(torch.linalg.vector_norm(self.whiten(kernel), dim=-1).square().sum())

    def times(self, factor: float) -> "Metric":
        return replace(self, modes={**self.modes, 1: self.modes[1].times(factor)})


def along(tensor: Tensor, dim: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of (groups, size, count) columns along one dimension."""
    moved = tensor.movedim(dim, 1)
    return change(moved.reshape(*moved.shape[:2], -1)).reshape(moved.shape).movedim(1, dim)


class Moments:
    """Running mean and second moment of rows of shape (groups, count, size), in bounded memory."""

    def __init__(self) -> None:
        self.count = 0
        self.rows: list[Tensor] = []
        self.gram: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        if not self.count:
            # Sums are taken about the first mean, so that a large mean does not swamp the variance.
            self.origin, self.total = rows.mean(1, keepdim=True), torch.zeros_like(rows[:, :1])
        size = rows.shape[2]
        if size > _WIDEST_GRAM and self.count >= _MOST_ROWS:
            return
        self.rows.append(rows - self.origin)
        self.total += self.rows[-1].sum(1, keepdim=True)
        self.count += rows.shape[1]
        if size <= _WIDEST_GRAM and sum(each.shape[1] for each in self.rows) > size:
            self._fold()

    def _fold(self) -> None:
        rows, self.rows = torch.cat(self.rows, 1), []
        self.gram = rows.mT @ rows if self.gram is None else self.gram.baddbmm_(rows.mT, rows)

    @property
    def mean(self) -> Tensor:
        return (self.origin + self.total / self.count)[:, 0]

    def weighting(self, damping: float, centred: bool) -> Weighting:
        """The second moment, with correlations shrunk by as much as sampling noise explains (Ledoit and Wolf)."""
        shift, mean = self.total / self.count, self.mean[:, None]
        if self.gram is None:
            rows = (torch.cat(self.rows, 1) + (-shift if centred else self.origin)) / math.sqrt(self.count)
            variance = rows.square().sum(1)
        else:
            if self.rows:
                self._fold()
            moment = self.gram / self.count - shift.mT @ shift + (0 if centred else mean.mT @ mean)
            variance = moment.diagonal(dim1=1, dim2=2).clamp_min(0)
        size, level = variance.shape[1], float(variance.mean())
        if not 0 < level < math.inf:
            return Weighting(torch.zeros_like(variance))
        # With few rows, a channel that looks dead may only be rare.
        floor = level * (damping + 4 / self.count)
        scale = (variance + floor).sqrt()
        if size == 1:
            return Weighting(scale)
        if self.gram is None:
            directions, values, _ = torch.linalg.svd((rows / scale[:, None]).mT, full_matrices=False)
            values = values.square()
        else:
            values, directions = torch.linalg.eigh(moment / (scale[:, None] * scale[..., None]))
        diagonal = variance / scale.square()
        noise = float(diagonal.sum(1).square().sum()) / self.count
        signal = float(values.square().sum() - diagonal.square().sum())
        shrinkage = min(1.0, damping + noise / max(signal, noise))
        return Weighting(scale * math.sqrt(shrinkage), directions, values.clamp_min(0) * (1 - shrinkage) / shrinkage)
