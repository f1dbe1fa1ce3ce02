"""How every case is timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def measure(run: Callable[[], object], repeats: int) -> dict[str, Any]:
    """`run` must wait for its device. The first call, which compiles, is reported apart from the rest's median."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return {"seconds": statistics.median(times[1:]), "first_call_seconds": times[0]}
