"""Which rows make batch n: a pure function of the buckets, the seed and the batch size."""

import functools
from collections.abc import Sequence

import numpy as np

_MAX_ROUND = 64
_PHASES, _TURNS, _ROWS = range(3)  # independent random streams


class BatchOrder:
    """Each bucket is an endless stream of its rows, shuffled anew at every pass, and a batch takes the next few.

    Buckets take turns in proportion to their rows. Turns are shuffled within short rounds, since a fixed rotation
    would show a model that is updated every k-th step only some of the buckets.
    """

    def __init__(self, buckets: Sequence[Sequence[int] | np.ndarray], batch_size: int, seed: int) -> None:
        self._buckets = [np.asarray(rows) for rows in buckets]
        self._batch_size, self._seed = batch_size, seed % 2**64
        self._rows = sum(map(len, buckets))
        self._round = min(self._rows, _MAX_ROUND)
        self._phases = self._random(_PHASES).integers(self._rows, size=len(buckets)).tolist()
        self._shuffled = functools.lru_cache(maxsize=2 * len(buckets))(self._shuffle)

    def __call__(self, batch: int) -> list[int]:
        round_number, slot = divmod(batch, self._round)
        before, after = (self._turns_taken(number * self._round) for number in (round_number, round_number + 1))
        turns = np.repeat(np.arange(len(self._buckets)), np.subtract(after, before))
        turns = self._random(_TURNS, round_number).permutation(turns).tolist()
        bucket = turns[slot]
        start = (before[bucket] + turns[:slot].count(bucket)) * self._batch_size
        places = (divmod(start + offset, len(self._buckets[bucket])) for offset in range(self._batch_size))
        return [int(self._shuffled(bucket, epoch)[place]) for epoch, place in places]

    def _turns_taken(self, batches: int) -> list[int]:
        """Each bucket takes its share of the batches that those before it left. Exact at multiples of the row count."""
        taken, rows_left = [], self._rows
        for rows, phase in zip(self._buckets, self._phases, strict=True):
            taken.append((batches * len(rows) + phase % rows_left) // rows_left)
            batches, rows_left = batches - taken[-1], rows_left - len(rows)
        return taken

    def _shuffle(self, bucket: int, epoch: int) -> np.ndarray:
        return self._random(_ROWS, bucket, epoch).permutation(self._buckets[bucket])

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=stream))
