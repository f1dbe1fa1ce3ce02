"""The exceptions that users are meant to read."""

import contextlib
from collections.abc import Generator


class InputError(ValueError):
    """A mistake in what the user gave us. The message names the file, row or key, and the mend."""


class DamageError(InputError):
    """Something that jaxvideo stored is no longer as it was written."""


class DiskFullError(InputError):
    """A disk or a quota has no room. Running the command again cannot help until the user makes some."""


class ResourceError(RuntimeError):
    """The machine or the network failed. Nothing is wrong with the input, and the same command may work later."""


class DivergenceError(RuntimeError):
    """Training stopped because step after step was not finite."""


@contextlib.contextmanager
def blaming(source: object) -> Generator[None]:
    """Start the message of any `InputError` with where the input came from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__
