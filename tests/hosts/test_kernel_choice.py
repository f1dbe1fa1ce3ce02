"""Kernels that end the process, and hosts that see different things, in real processes."""

import signal
from pathlib import Path

import pytest

from tests.hosts.processes import Hosts

PLANTED = Path(__file__).parents[1] / "attention/planted.py"


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Starts hosts with these kernels. They share a home folder, as Slurm's do."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    started = []

    def plant(count, *kernels):
        folders = [tmp_path / str(number) for number in range(count)]
        for folder in folders:
            folder.mkdir(exist_ok=True)
        started.append(Hosts(folders, 1, kernels, script=PLANTED))
        return started[-1]

    yield plant
    for hosts in started:
        hosts.kill()


def choices(hosts):
    hosts.succeed()
    return [output.split("Chose ")[1].split()[0] for output in hosts.output()]


def test_two_hosts_outlive_an_abort_and_agree_on_a_right_kernel(plant):
    kernels = "aborting", "drops-a-tile", "slow", "raising", "right"
    assert 0 not in plant(2, *kernels).statuses()
    assert choices(hosts := plant(2, *kernels)) == ["right", "right"]
    assert "Avoiding the attention kernel aborting: it aborted or hung" in hosts.output()[0]


def test_a_fault_on_any_host_counts_and_the_leaders_time_decides(plant, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")  # each host has its own
    assert choices(plant(2, "wrong-on-follower", "slow-on-leader", "slow-on-follower")) == ["slow-on-follower"] * 2


def test_a_hang_ends_the_job_with_a_word_and_the_next_start_avoids_the_kernel(plant, monkeypatch):
    monkeypatch.setenv("TIME_LIMIT", "3")
    hosts = plant(1, "hanging", "right")
    assert hosts.statuses() == [1] and "kernel hanging hung for 3 s" in hosts.output()[0]
    monkeypatch.setenv("TIME_LIMIT", "300")
    assert choices(hosts := plant(1, "hanging", "right")) == ["right"]
    assert "Avoiding the attention kernel hanging" in hosts.output()[0]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_preemption_condemn_no_kernel(plant, tmp_path, stop):
    hosts = plant(1, "waiting")
    hosts.wait_until((tmp_path / "0/started").exists)
    hosts.processes[0].send_signal(stop)
    assert hosts.statuses() != [0]
    assert choices(plant(1, "waiting")) == ["waiting"]


def test_nor_does_the_abort_that_follows_the_loss_of_another_host(plant, tmp_path):
    hosts = plant(2, "waiting")
    hosts.wait_until(lambda: len(list(tmp_path.glob("*/started"))) == 2)
    hosts.processes[1].kill()  # it joined first, and so runs JAX's coordinator
    assert hosts.statuses() == [-signal.SIGABRT, -signal.SIGKILL]
    assert choices(plant(2, "waiting")) == ["waiting"] * 2
