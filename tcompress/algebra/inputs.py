"""Checks on what callers hand to the algebra."""

import math
from numbers import Integral
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..errors import TCompressError

Array: TypeAlias = Tensor | np.ndarray


def as_tensor(array: Array) -> Tensor:
    # torch takes no negative strides, which NumPy's flipped views have.
    return array if isinstance(array, Tensor) else torch.as_tensor(np.require(array, requirements=["C", "W"]))


def solver_input(array: Array) -> tuple[Tensor, float]:
    """The tensor, contiguous and in at least single precision, and its norm."""
    tensor = as_tensor(array).detach()
    if tensor.ndim < 2 or tensor.numel() == 0 or tensor.is_complex():
        raise TCompressError(
            f"Expected a real tensor with two or more non-empty modes; got {tensor.dtype}, {tuple(tensor.shape)}."
        )
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
    size = norm(tensor)
    if not math.isfinite(size):
        raise TCompressError(f"The tensor of shape {tuple(tensor.shape)} holds NaN or Inf, or its norm overflows.")
    return tensor, size


def norm(tensor: Tensor) -> float:
    """Frobenius norm, summed in pieces: one long float32 sum loses digits."""
    return math.sqrt(sum(float(torch.dot(piece, piece)) for piece in tensor.reshape(-1).split(1 << 18)))


def checked_mode(mode: int, order: int) -> int:
    if not -order <= mode < order:
        raise TCompressError(f"Mode {mode} does not exist in a tensor of order {order}; modes count from 0.")
    return mode % order


def checked_rank(rank: object) -> int:
    if not isinstance(rank, Integral) or int(rank) < 1:
        raise TCompressError(f"A rank is a whole number of at least 1; got {rank!r}.")
    return int(rank)


def check_ranks_or_error(ranks: object, error: float | None) -> None:
    if (ranks is None) == (error is None):
        raise TCompressError("Give either `ranks` or `error`.")
    if error is not None and not 0 <= error < 1:
        raise TCompressError(f"`error` is a relative error from 0 up to 1; got {error}.")
