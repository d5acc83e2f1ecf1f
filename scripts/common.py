"""What the benchmark scripts share."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

Result = TypeVar("Result")


def timed(work: Callable[[], Result], repeat_for: float = 0.5) -> tuple[float, Result]:
    """The shortest time of as many runs as fit in `repeat_for` seconds (at least one), and the result."""
    times: list[float] = []
    while not times or sum(times) < repeat_for:
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    row(names)
    row(["---"] * len(names))
