"""Finding layers, seeing how their parents use them, swapping them, and counting."""

from .count import count_macs, count_params
from .fold import fold_norms
from .sites import Site, find_sites
from .swap import clone, install, split_attention, to_dense, unwrapped
from .tails import Tail

__all__ = [
    "Site",
    "Tail",
    "clone",
    "count_macs",
    "count_params",
    "find_sites",
    "fold_norms",
    "install",
    "split_attention",
    "to_dense",
    "unwrapped",
]
