"""Leading singular subspaces, from Gram matrices where their precision allows."""

import torch
from torch import Tensor

from ..errors import TCompressError
from .inputs import Array, checked_rank, solver_input
from .ops import around, unfold

_GRAM_BLOCK = 512
_COPY_ENTRIES = 1 << 19
# Below this many multiplications, a real SVD costs less than the calls that avoid it.
_SMALL_WORK = 1 << 13
# Gram eigenvalues below this many machine epsilons of the largest are mostly rounding.
_TRUSTED_EPSILONS = 30


def gram(matrix: Tensor) -> Tensor:
    """`matrix @ matrix.mT`, multiplying out only one triangle of a large result."""
    size = matrix.shape[-2]
    if size < 2 * _GRAM_BLOCK:
        return matrix @ matrix.mT
    result = matrix.new_empty(*matrix.shape[:-1], size)
    for start in range(0, size, _GRAM_BLOCK):
        rows = slice(start, start + _GRAM_BLOCK)
        block = matrix[..., rows, :] @ matrix[..., start:, :].mT
        result[..., rows, start:] = block
        result[..., start:, rows] = block.mT
    return result


def mode_spectrum(tensor: Tensor, mode: int = 0) -> tuple[Tensor, Tensor]:
    """Every squared singular value of an unfolding, descending, and the eigenvectors of its Gram matrix."""
    slabs = around(tensor, mode)
    if len(slabs) == 1 or slabs.shape[2] == 1:
        square = gram(unfold(slabs, 1))
    else:  # unfolded piece by piece, so that the copies stay in cache
        pieces = slabs.split(max(1, _COPY_ENTRIES // slabs[0].numel()))
        square = sum((gram(unfold(piece, 1)) for piece in pieces[1:]), gram(unfold(pieces[0], 1)))
    # LAPACK can fail to converge on entries near the ends of the float range.
    scale = square.diagonal().max().clamp_min(torch.finfo(square.dtype).tiny)
    energies, vectors = torch.linalg.eigh(square / scale)
    return energies.flip(0).clamp_min(0) * scale, vectors.flip(1)


def tail_sums(energies: Tensor) -> Tensor:
    """Entry r is the energy lost at rank r."""
    return torch.cat([energies.double().flip(0).cumsum(0).flip(0), energies.new_zeros(1, dtype=torch.float64)])


def mode_basis(tensor: Tensor, mode: int, rank: int | None, loss: float = 0.0) -> tuple[Tensor, float]:
    """Leading left singular vectors of an unfolding, and the energy outside them.

    There are `rank` of them or, without a rank, the fewest that leave at most `loss` outside.
    """

    def cut(energies: Tensor) -> tuple[int, float]:
        tails = tail_sums(energies)
        kept = min(rank or max(1, int((tails > loss).sum())), len(energies))
        return kept, float(tails[kept])

    rows = tensor.shape[mode]
    columns = tensor.numel() // rows
    if rows * columns * min(rows, columns) > _SMALL_WORK:
        wide = rows <= columns
        energies, vectors = mode_spectrum(tensor, mode) if wide else mode_spectrum(unfold(tensor, mode), 1)
        kept, lost = cut(energies)
        noise = _TRUSTED_EPSILONS * torch.finfo(tensor.dtype).eps * float(energies[0])
        if (kept == rows and rank) or (energies[kept - 1] > noise and (rank or loss > noise)):
            basis = vectors[:, :kept]
            return (basis if wide else torch.linalg.qr(unfold(tensor, mode) @ basis).Q), lost
    matrix = unfold(tensor, mode)
    if columns > 2 * rows:
        matrix = torch.linalg.qr(matrix.T, mode="r").R.T
    left, values, _ = torch.linalg.svd(matrix, full_matrices=False)
    kept, lost = cut(values.square())
    return left[:, :kept], lost


def truncated_svd(matrix: Array, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """`U, S, Vh` of the best approximation of that rank, which is clamped to the shape."""
    matrix, _ = solver_input(matrix)
    if matrix.ndim != 2:
        raise TCompressError(f"An SVD needs a matrix; got shape {tuple(matrix.shape)}.")
    basis, _ = mode_basis(matrix, 0, checked_rank(rank))
    right, values, rotation = torch.linalg.svd(matrix.T @ basis, full_matrices=False)
    return basis @ rotation.T, values, right.T
