"""Tucker decompositions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import TCompressError
from .factored import TuckerTensor
from .inputs import Array, check_ranks_or_error, checked_mode, checked_rank, norm, solver_input
from .ops import mode_dot, multi_mode_dot, unfold
from .svd import mode_basis

_OVERSAMPLING, _SKETCH_SAVING = 6, 8


def hosvd(
    tensor: Array,
    ranks: int | Sequence[int] | None = None,
    modes: Sequence[int] | None = None,
    *,
    error: float | None = None,
) -> TuckerTensor:
    """Sequentially truncated higher-order SVD on `modes`, to `ranks` or to a relative `error`.

    Ranks are clamped to what the shape and the other ranks allow.
    """
    check_ranks_or_error(ranks, error)
    core, size = solver_input(tensor)
    chosen = tuple(checked_mode(mode, core.ndim) for mode in (range(core.ndim) if modes is None else modes))
    if not chosen or len(set(chosen)) != len(chosen):
        raise TCompressError(f"Modes must be distinct, and at least one; got {chosen}.")
    wanted = [None] * len(chosen) if ranks is None else feasible_ranks(core.shape, ranks, chosen)
    factors, lost = [], 0.0
    for done, (mode, rank) in enumerate(zip(chosen, wanted, strict=True)):
        share = (((error or 0) * size) ** 2 - lost) / (len(chosen) - done)
        basis, outside = mode_basis(core, mode, rank, share)
        core = mode_dot(core, basis, mode, transpose=True)
        factors.append(basis)
        lost += outside
    return TuckerTensor(core, factors, chosen, error=math.sqrt(lost) / (size or 1), sweeps=1)


def hooi(
    tensor: Array,
    ranks: int | Sequence[int],
    modes: Sequence[int] | None = None,
    *,
    max_iter: int = 100,
    tol: float = 1e-4,
) -> TuckerTensor:
    """Higher-order orthogonal iteration from the HOSVD, until a sweep lowers the error by under `tol` of itself."""
    tensor, size = solver_input(tensor)
    # Below this, an error taken from the core's norm is rounding.
    floor = 10 * math.sqrt(torch.finfo(tensor.dtype).eps)
    result = _sketched(tensor, size, ranks) if modes is None else None
    if result is None or not (result.error or 0) > floor:
        result = hosvd(tensor, ranks, modes)
    factors, chosen, error = result.factors, result.modes, result.error or 0.0
    while result.sweeps < max_iter and error > floor:
        projected = tensor
        for position, mode in enumerate(chosen):
            later = slice(position + 1, None)
            others = multi_mode_dot(projected, factors[later], chosen[later], transpose=True)
            factors[position] = _improved(unfold(others, mode), factors[position])
            projected = mode_dot(projected, factors[position], mode, transpose=True)
        previous, error = error, math.sqrt(max(1 - (norm(projected) / size) ** 2, 0))
        result = TuckerTensor(projected, factors, chosen, error=error, sweeps=result.sweeps + 1)
        if previous - error < tol * error:
            break
    return result


def _sketched(tensor: Tensor, size: float, ranks: int | Sequence[int]) -> TuckerTensor | None:
    """The HOSVD within a random range finder's subspaces, where these are far cheaper than a Gram matrix."""
    wanted = feasible_ranks(tensor.shape, ranks, range(tensor.ndim))
    if len(tensor) < _SKETCH_SAVING * (wanted[0] + _OVERSAMPLING) or not size:
        return None
    # Once the first mode has shrunk, the others cost little.
    matrix, generator = tensor.flatten(1), torch.Generator().manual_seed(0)
    probes = torch.randn(wanted[0] + _OVERSAMPLING, len(tensor), generator=generator).to(tensor)
    basis = torch.linalg.qr(matrix @ (probes @ matrix).div_(size).T).Q
    result = hosvd(mode_dot(tensor, basis, 0, transpose=True), wanted)
    result.factors[0], result.error = basis @ result.factors[0], math.sqrt(max(1 - (norm(result.core) / size) ** 2, 0))
    return result


def _improved(matrix: Tensor, basis: Tensor) -> Tensor:
    """A basis nearer the leading subspace: on a small matrix the subspace itself, else two steps of iteration."""
    if min(matrix.shape) <= 64:
        return mode_basis(matrix, 0, basis.shape[1])[0]
    for _ in range(2):
        basis = torch.linalg.qr(matrix @ (matrix.T @ basis)).Q
    return basis


def feasible_ranks(shape: Sequence[int], ranks: int | Sequence[int], modes: Sequence[int]) -> list[int]:
    """The ranks lowered until none exceeds its mode's size or the product of the core's other sizes."""
    wanted = list(ranks) if isinstance(ranks, Sequence) else [ranks] * len(modes)
    if len(wanted) != len(modes):
        raise TCompressError(f"Modes {tuple(modes)} of shape {tuple(shape)} need one rank each; got {tuple(wanted)}.")
    core = list(shape)
    for mode, rank in zip(modes, wanted, strict=True):
        core[mode] = min(core[mode], checked_rank(rank))
    return [min(core[mode], math.prod(core) // core[mode]) for mode in modes]
