import pytest

from tests.cloud_storage import CloudStorage
from tests.hosts.processes import Hosts


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    started, cache = [], tmp_path_factory.mktemp("compiled")

    def start(folders, devices, *command):
        started.append(Hosts(folders, devices, command, cache))
        return started[-1]

    yield start
    for hosts in started:
        hosts.kill()


@pytest.fixture
def cloud(tmp_path_factory, monkeypatch):
    """The hosts that a test starts find gs://bkt here."""
    server = CloudStorage()
    for name, value in server.environment(tmp_path_factory.mktemp("cache")).items():
        monkeypatch.setenv(name, value)
    yield server
    server.shutdown()
