"""Saving checkpoints in the background, reading each back, and only then removing older ones."""

import contextlib
import fnmatch
import json
import logging
import os
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, Self

import jax
from etils import epath
from orbax.checkpoint import v1 as ocp

from jaxvideo import cluster
from jaxvideo.errors import DamageError, DiskFullError, InputError, ResourceError
from jaxvideo.runs import retention
from jaxvideo.runs.checkpoint_files import CHECKSUMS, CheckpointFiles, brief_cause
from jaxvideo.runs.checkpoints import VERSION, Checkpoint, Facts
from jaxvideo.runs.folder import RunFolder
from jaxvideo.storage import AnyPath, reporting_full_disk, storage_of, write_atomically

logger = logging.getLogger(__name__)
# Orbax logs a failed write once for each of its threads, with a traceback, and then raises it.
logging.getLogger("absl").addFilter(lambda record: not record.exc_info)

TIMED_KEPT = 2
_CHUNK_BYTES = 2**26  # a chunk is read whole, and checked whole
_LONGEST_PAUSE = 2.0


class CheckpointWriter:
    """Every host makes the same calls."""

    def __init__(self, run: RunFolder, scheduled_kept: int) -> None:
        self._run, self._folder, self._scheduled_kept = run, run.checkpoints.resolve(), scheduled_kept
        self._finisher = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._facts: dict[int, Facts] = {}
        """On the leader, of the checkpoints that retention may remove."""
        if cluster.is_leader():
            retention.refuse_foreign(self._folder, steps := run.steps())
            retention.remove_leftovers(self._folder)
            for step in steps:
                try:
                    self._facts[step] = Checkpoint(self._folder / str(step)).facts
                except DamageError as error:  # this run does not need it
                    logger.warning("%s", error)
        cluster.wait_for_all()

    def save(self, tree: Any, facts: Facts) -> None:
        """Returns once the tensors are copied to the host, so the next step may donate them.

        If the save before this one failed, this one must keep the steps since, and so is waited for.
        """
        try:
            self._wait()
        except (InputError, ResourceError) as error:
            try:
                self._start(tree, facts)
                self._wait()
            except (InputError, ResourceError):
                raise error from error.__cause__
            logger.warning("Step %d is saved, though the save before it failed: %s", facts.step, error)
        else:
            self._start(tree, facts)

    def close(self) -> None:
        with self._finisher:
            self._wait()

    def _start(self, tree: Any, facts: Facts) -> None:
        self._run.check_claim()
        path, context = self._folder / str(facts.step), ocp.Context()
        context.file.path_class = _LiteralPath
        context.array.saving.storage_options.chunk_byte_size = _CHUNK_BYTES
        with self._failure_explained(facts.step), context:
            if cluster.is_leader():
                self._run.outbox.flush(self._run.metrics_file.name)  # or a resume would leave a gap in them
                retention.announce(path)
            stored: Any = {"version": VERSION} | asdict(facts)
            written = ocp.save_async(os.fspath(storage_of(path).orbax_path(path)), tree, custom_metadata=stored)
        self._saving = self._finisher.submit(self._finish, written, facts)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _finish(self, written: Any, facts: Facts) -> None:
        with self._failure_explained(facts.step):
            written.result()
        _read_back(self._folder / str(facts.step))
        if cluster.is_leader():
            self._run.check_claim()
            self._facts[facts.step] = facts
            try:
                self._thin_out(newest=facts.step)
            except (InputError, ResourceError, OSError) as error:
                logger.warning("An old checkpoint could not be removed, and training goes on: %s", error)

    def _thin_out(self, newest: int) -> None:
        steps = sorted(self._facts)
        kept = [step for step in steps if self._facts[step].timed][-TIMED_KEPT:]
        kept += [step for step in steps if not self._facts[step].timed][-self._scheduled_kept :]  # 0 keeps them all
        kept += [step for step in steps if self._facts[step].healthy][-1:]
        for step in set(steps) - set(kept):
            retention.retire(self._folder / str(step), newest=self._folder / str(newest))
            del self._facts[step]
        retention.remove_leftovers(self._folder)

    @contextlib.contextmanager
    def _failure_explained(self, step: int) -> Generator[None]:
        try:
            with reporting_full_disk(self._folder):
                yield
        except Exception as error:  # orbax re-raises write failures as bare Exception
            with contextlib.suppress(InputError, ResourceError, OSError):  # the bucket may be out of reach
                if cluster.is_leader():
                    retention.remove_leftovers(self._folder)
            cause = brief_cause(error.__cause__ if isinstance(error, DiskFullError) and error.__cause__ else error)
            message = f"Cannot save step {step} to {self._folder} ({cause}). The checkpoints before it are intact."
            if isinstance(error, DiskFullError):
                raise DiskFullError(f"{message} Free some space; the same command then resumes.") from error
            if isinstance(error, InputError | PermissionError) or "PERMISSION_DENIED" in cause or "Forbidden" in cause:
                raise InputError(f"{message} Check your access to it; the same command then resumes.") from error
            raise ResourceError(f"{message} The same command resumes from the newest.") from error


def _read_back(checkpoint: AnyPath) -> None:
    """Each host reads a share of the chunks, and the leader stores their checksums once it has every share.

    The shares travel as files, since a background thread must not start a collective.
    """
    host, hosts = jax.process_index(), jax.process_count()
    checksums = CheckpointFiles(checkpoint).compute_checksums(host, hosts)
    if not cluster.is_leader():
        write_atomically(checkpoint / f".{host}-{CHECKSUMS}", json.dumps(checksums))
        return
    for share in (checkpoint / f".{other}-{CHECKSUMS}" for other in range(1, hosts)):
        pause = 0.01
        while not share.is_file():  # JAX ends the wait if that host has failed
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
        checksums |= json.loads(share.read_bytes())
        share.unlink()
    write_atomically(checkpoint / CHECKSUMS, json.dumps(checksums, indent=0))


class _LiteralPath(type(epath.Path())):
    """epath takes a folder's own name for part of a pattern, so under `exp[1]/` orbax would not find what it wrote."""

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        for entry in self.iterdir() if self.is_dir() else ():
            if fnmatch.fnmatchcase(entry.name, first):
                yield from entry.glob(rest) if rest else [entry]
