"""Unfoldings and products."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import TCompressError
from .inputs import Array, as_tensor, checked_mode

MOST_KRUSKAL_COLUMNS = 16


def unfold(tensor: Array, mode: int) -> Tensor:
    """The matrix whose rows are indexed by `mode`."""
    tensor = as_tensor(tensor)
    mode = checked_mode(mode, tensor.ndim)
    return tensor.movedim(mode, 0).reshape(tensor.shape[mode], -1)


def fold(matrix: Array, mode: int, shape: Sequence[int]) -> Tensor:
    """The inverse of `unfold`."""
    matrix, sizes = as_tensor(matrix), list(shape)
    mode = checked_mode(mode, len(sizes))
    rows = sizes.pop(mode)
    if matrix.shape != (rows, math.prod(sizes)):
        raise TCompressError(f"Shape {tuple(matrix.shape)} is not the mode-{mode} unfolding of {tuple(shape)}.")
    return matrix.reshape(rows, *sizes).movedim(0, mode)


def around(tensor: Tensor, mode: int) -> Tensor:
    """The tensor as (modes before, `mode`, modes after): unlike an unfolding, this needs no copy."""
    return tensor.reshape(math.prod(tensor.shape[:mode]), tensor.shape[mode], -1)


def mode_dot(tensor: Array, operand: Array, mode: int, transpose: bool = False) -> Tensor:
    """The n-mode product with a (new size, old size) matrix, or with a vector, which removes the mode."""
    tensor, operand = as_tensor(tensor), as_tensor(operand)
    mode = checked_mode(mode, tensor.ndim)
    matrix = operand.T if transpose and operand.ndim == 2 else torch.atleast_2d(operand)
    if operand.ndim not in (1, 2) or matrix.shape[1] != tensor.shape[mode]:
        raise TCompressError(
            f"Cannot multiply mode {mode} of shape {tuple(tensor.shape)} by shape {tuple(operand.shape)}"
            f"{' transposed' if transpose else ''}."
        )
    dtype = torch.promote_types(tensor.dtype, matrix.dtype)
    slabs, matrix = around(tensor.to(dtype), mode), matrix.to(dtype)
    if len(slabs) == 1 or slabs.shape[2] >= 32:
        product = torch.bmm(matrix.expand(len(slabs), -1, -1), slabs)
    else:  # many thin products are slower than one copy
        product = (slabs.mT.reshape(-1, slabs.shape[1]) @ matrix.T).view(len(slabs), -1, len(matrix)).mT
    return product.reshape((*tensor.shape[:mode], *matrix.shape[: operand.ndim - 1], *tensor.shape[mode + 1 :]))


def multi_mode_dot(
    tensor: Array,
    operands: Sequence[Array],
    modes: Sequence[int] | None = None,
    skip: int | None = None,
    transpose: bool = False,
) -> Tensor:
    """Products with matrices or vectors along distinct `modes`, leaving out the operand at position `skip`."""
    tensor = as_tensor(tensor)
    chosen = [checked_mode(mode, tensor.ndim) for mode in (range(len(operands)) if modes is None else modes)]
    if len(chosen) != len(operands) or len(set(chosen)) != len(chosen):
        raise TCompressError(f"{len(operands)} operands need as many distinct modes; got {chosen}.")
    order = tensor.ndim
    for position in sorted(range(len(chosen)), key=chosen.__getitem__):
        if position != skip:
            removed = order - tensor.ndim
            tensor = mode_dot(tensor, operands[position], chosen[position] - removed, transpose)
    return tensor


def khatri_rao(matrices: Sequence[Array]) -> Tensor:
    """The column-wise Kronecker product."""
    tensors = [as_tensor(matrix) for matrix in matrices]
    if not tensors or any(each.ndim != 2 or each.shape[1] != tensors[0].shape[-1] for each in tensors):
        shapes = [tuple(each.shape) for each in tensors]
        raise TCompressError(f"A Khatri-Rao product needs matrices with equally many columns; got {shapes}.")
    return functools.reduce(lambda left, right: (left[:, None] * right).flatten(0, 1), tensors)


def outer(tensors: Sequence[Array]) -> Tensor:
    """The outer product of any number of tensors."""
    return functools.reduce(lambda left, right: torch.tensordot(left, right, dims=0), map(as_tensor, tensors))


def multilinear_rank(tensor: Array) -> tuple[int, ...]:
    """The rank of each unfolding."""
    return tuple(_matrix_rank(unfold(tensor, mode)) for mode in range(tensor.ndim))


def kruskal_condition(factors: Sequence[Array]) -> bool:
    """Whether the factors' k-ranks sum to at least 2·rank + order − 1, which makes their CP decomposition unique."""
    matrices = [as_tensor(factor) for factor in factors]
    rank = khatri_rao([matrix[:1] for matrix in matrices]).shape[1]
    if rank > MOST_KRUSKAL_COLUMNS:
        raise TCompressError(f"k-ranks take exponential time: at most {MOST_KRUSKAL_COLUMNS} columns; got {rank}.")
    return sum(map(_k_rank, matrices)) >= 2 * rank + len(matrices) - 1


def _matrix_rank(matrix: Tensor) -> int:
    return int(torch.linalg.matrix_rank(matrix.to(torch.promote_types(matrix.dtype, torch.float32))))


def _k_rank(matrix: Tensor) -> int:
    for size in range(min(matrix.shape), 0, -1):
        subsets = itertools.combinations(range(matrix.shape[1]), size)
        if all(_matrix_rank(matrix[:, list(subset)]) == size for subset in subsets):
            return size
    return 0
