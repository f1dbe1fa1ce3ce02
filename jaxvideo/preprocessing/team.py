"""The hosts of one `preprocess`: who does what, and how they tell each other."""

import contextlib
import hashlib
import itertools
import json
import secrets
import time
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import jax

from jaxvideo import cluster
from jaxvideo.errors import InputError
from jaxvideo.storage import AnyPath, remove_tree, write_atomically

Item = TypeVar("Item")

_LONGEST_PAUSE = 2.0


class Team:
    """Messages are files in the output folder: one host may finish hours after another, and collectives time out."""

    def __init__(self, mail: AnyPath) -> None:
        self.host, self.size = jax.process_index(), jax.process_count()
        self._mail, self._rounds = mail, itertools.count()
        self._name = cluster.from_each_host(secrets.randbits(31))[0]

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This host's part of a list that all hosts have."""
        return items[self.host :: self.size]

    def gather(self, message: Any = None) -> list[Any]:
        """Wait for every host, and return the JSON message of each. JAX ends the wait if a host has died."""
        if self.size == 1:
            return [message]
        topic, pause = f"{self._name}-{next(self._rounds)}", 0.02
        write_atomically(self._mail / f"{topic}-{self.host}", json.dumps(message))
        while len(list(self._mail.glob(f"{topic}-*"))) < self.size:
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
        return [json.loads((self._mail / f"{topic}-{host}").read_bytes()) for host in range(self.size)]

    def agree(self, value: Any, subject: str) -> None:
        """Work that is split by position is lost or done twice if the hosts' lists differ."""
        digests = self.gather(hashlib.sha256(json.dumps(value).encode()).hexdigest())
        if others := [str(host) for host, digest in enumerate(digests) if digest != digests[0]]:
            raise InputError(
                f"Host {', '.join(others)} has other {subject} than host 0. Give every host the same command and input."
            )


@contextlib.contextmanager
def open_team(folder: AnyPath) -> Generator[Team]:
    """`folder` is claimed, and so known to be shared."""
    team = Team(mail := folder / ".hosts")
    yield team
    team.gather()
    cluster.wait_for_all()  # each has read the last message
    if cluster.is_leader():
        remove_tree(mail)
