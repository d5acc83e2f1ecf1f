"""Random crops and flips of image batches."""

import torch
from torch import Tensor
from torch.nn import functional

from .batches import Batch

_SMALLEST_SIDE, _LARGEST_SHIFTED_SIDE = 16, 64


def is_images(batch: Batch) -> bool:
    """Whether the only input is a batch of grey or colour pictures."""
    first, *others = batch.tensors or [torch.empty(0)]
    shaped = first.ndim == 4 and first.shape[1] in (1, 3) and min(first.shape[2:]) >= _SMALLEST_SIDE
    return shaped and first.is_floating_point() and not others


def augmented(images: Tensor) -> Tensor:
    """Small pictures are shifted and large ones cropped. Only colour is mirrored: grey is often writing."""
    count, channels, height, width = images.shape
    offsets, transform = torch.rand(count, 2) * 2 - 1, torch.zeros(count, 2, 3)
    if small := max(height, width) <= _LARGEST_SHIFTED_SIDE:
        sides, sizes = torch.ones(count, 2), torch.tensor([width, height])
        transform[:, :, 2] = (offsets * sizes / 8).round() * 2 / sizes
    else:
        sides = (0.6 + 0.4 * torch.rand(count, 1) + 0.1 * torch.rand(count, 2)).clamp_max(1)
        transform[:, :, 2] = offsets * (1 - sides)
    mirror = torch.randint(2, (count,)) * 2 - 1 if channels == 3 else 1
    transform[:, 0, 0], transform[:, 1, 1] = sides[:, 0] * mirror, sides[:, 1]
    grid = functional.affine_grid(transform.to(images), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, "nearest" if small else "bilinear", "reflection", align_corners=False)
