"""Tensor trains."""

import math
from collections.abc import Sequence

from ..errors import TCompressError
from .factored import TTMatrix, TTTensor
from .inputs import Array, as_tensor, check_ranks_or_error, checked_rank, solver_input
from .svd import mode_basis


def tt_svd(tensor: Array, ranks: int | Sequence[int] | None = None, *, error: float | None = None) -> TTTensor:
    """TT-SVD to `ranks` (with the outer ones, and clamped to what the shape allows) or to a relative `error`."""
    check_ranks_or_error(ranks, error)
    rest, size = solver_input(tensor)
    shape = tuple(rest.shape)
    wanted = [None] * (len(shape) - 1) if ranks is None else feasible_ranks(shape, ranks)[1:-1]
    cores, lost, before = [], 0.0, 1
    for done, rank in enumerate(wanted):
        rest = rest.reshape(before * shape[done], -1)
        share = (((error or 0) * size) ** 2 - lost) / (len(wanted) - done)
        basis, outside = mode_basis(rest, 0, rank, share)
        cores.append(basis.reshape(before, shape[done], -1))
        rest, before = basis.T @ rest, basis.shape[1]
        lost += outside
    return TTTensor([*cores, rest.unsqueeze(2)], error=math.sqrt(lost) / (size or 1), sweeps=1)


def tt_matrix(
    matrix: Array,
    rows: Sequence[int],
    columns: Sequence[int],
    ranks: int | Sequence[int] | None = None,
    *,
    error: float | None = None,
) -> TTMatrix:
    """The TT-matrix whose core n pairs `rows[n]` with `columns[n]`; these multiply to the matrix's shape."""
    matrix = as_tensor(matrix)
    if len(rows) != len(columns) or matrix.shape != (math.prod(rows), math.prod(columns)):
        raise TCompressError(f"Shape {tuple(matrix.shape)} does not split into {tuple(rows)} by {tuple(columns)}.")
    pairs = list(zip(rows, columns, strict=True))
    paired = matrix.reshape(*rows, *columns).permute([m for n in range(len(rows)) for m in (n, len(rows) + n)])
    train = tt_svd(paired.reshape([math.prod(pair) for pair in pairs]), ranks, error=error)
    cores = [core.unflatten(1, pair) for core, pair in zip(train.factors, pairs, strict=True)]
    return TTMatrix(cores, error=train.error, sweeps=train.sweeps)


def feasible_ranks(shape: Sequence[int], ranks: int | Sequence[int]) -> list[int]:
    """The ranks lowered until none exceeds a neighbour times the mode between them."""
    wanted = list(ranks) if isinstance(ranks, Sequence) else [1, *[ranks] * (len(shape) - 1), 1]
    if len(wanted) != len(shape) + 1 or wanted[0] != 1 or wanted[-1] != 1:
        raise TCompressError(
            f"Shape {tuple(shape)} needs {len(shape) + 1} TT ranks that begin and end with 1; got {tuple(wanted)}."
        )
    wanted = [checked_rank(rank) for rank in wanted]
    for mode, size in enumerate(shape):
        wanted[mode + 1] = min(wanted[mode + 1], wanted[mode] * size)
    for mode, size in reversed(list(enumerate(shape))):
        wanted[mode] = min(wanted[mode], wanted[mode + 1] * size)
    return wanted
