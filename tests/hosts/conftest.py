"""Starting a command on several hosts, each a real process on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cloud_storage import CloudStorage

POD_HOST = Path(__file__).with_name("pod_host.py")


class Hosts:
    def __init__(self, folders, devices, command, cache):
        """One process in each of `folders`, with `devices` devices each. The first leads, though it joins last."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.logs = [folder / f"host{number}.log" for number, folder in enumerate(folders)]
        self.processes = []
        for number, (folder, log) in enumerate(zip(folders, self.logs, strict=True)):
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_COMPILATION_CACHE_DIR": str(cache)}
            if len(folders) > 1:
                environment |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
                joins_as = (number - 1) % len(folders)
                environment |= {"JAX_NUM_PROCESSES": str(len(folders)), "JAX_PROCESS_ID": str(joins_as)}
            program = [sys.executable, "-P", str(POD_HOST), *map(str, command)]
            with log.open("w") as file:
                self.processes.append(subprocess.Popen(program, cwd=folder, env=environment, stdout=file, stderr=file))

    def statuses(self):
        return [process.wait(timeout=400) for process in self.processes]

    def succeed(self):
        assert set(self.statuses()) == {0}, self.output()

    def output(self):
        return [log.read_text() for log in self.logs]

    def wait_until(self, condition):
        while not condition():
            assert all(process.poll() is None for process in self.processes), self.output()
            time.sleep(0.005)

    def kill(self):
        for process in self.processes:
            process.kill()
        self.statuses()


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
