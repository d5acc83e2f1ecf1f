"""The formats, and which of them each method offers."""

from ..layers import Geometry
from .base import Choice, Format
from .cp import CP, MergedCP
from .pairs import SVD, Spatial
from .tt import TT
from .tt_matrix import TTMatrix, UnbalancedTTMatrix
from .tucker import Tucker

FORMATS: dict[str, type[Format]] = {
    each.name: each for each in (CP, MergedCP, Tucker, TT, Spatial, SVD, TTMatrix, UnbalancedTTMatrix)
}

# Per method, groups of formats; a layer is offered the first group in which some format takes it.
_METHODS: dict[str, list[list[type[Format]]]] = {
    "auto": [[MergedCP, Tucker, Spatial, SVD]],
    "cp": [[CP], [SVD]],
    "tucker": [[Tucker], [SVD]],
    "tt": [[TT, TTMatrix, UnbalancedTTMatrix], [SVD]],
    "spatial": [[Spatial], [SVD]],
    "svd": [[SVD]],
}


def formats_for(method: str, geometry: Geometry) -> list[type[Format]]:
    return next(filter(None, ([each for each in group if each.takes(geometry)] for group in _METHODS[method])))


__all__ = ["FORMATS", "Choice", "Format", "formats_for"]
