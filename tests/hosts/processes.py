"""Starting a command on several hosts, each a real process on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

POD_HOST = Path(__file__).with_name("pod_host.py")


class Hosts:
    def __init__(self, folders, devices, command, cache=None, script=POD_HOST):
        """One process in each of `folders`, with `devices` devices each. The first leads, though it joins last.

        With no `cache` for compiled programs, the product's default holds.
        """
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.logs = [folder / f"host{number}.log" for number, folder in enumerate(folders)]
        self.processes = []
        for number, (folder, log) in enumerate(zip(folders, self.logs, strict=True)):
            environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_COMPILATION_CACHE_DIR": str(cache)}
            if cache is None:
                del environment["JAX_COMPILATION_CACHE_DIR"]
            if len(folders) > 1:
                environment |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
                joins_as = (number - 1) % len(folders)
                environment |= {"JAX_NUM_PROCESSES": str(len(folders)), "JAX_PROCESS_ID": str(joins_as)}
            program = [sys.executable, "-P", str(script), *map(str, command)]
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
