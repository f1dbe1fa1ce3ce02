"""Train or preprocess on a Cloud TPU VM or pod: check the run, queue, install this checkout, and restart after faults.

Arguments after `--` go to `jaxvideo train`, or to `jaxvideo preprocess` if they start with that word. The job outlives
this script, and the same command picks it up again.
"""

import argparse
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

_CHECKOUT = Path(__file__).resolve().parents[1]
_SOURCES = ("pyproject.toml", "README.md", "LICENSE", "constraints", "jaxvideo")
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_OUTPUT_OPTIONS = {"train": "--training.checkpoint.output_dir", "preprocess": "--output"}
_SECRET_NAME = re.compile("(^|_)(TOKEN|KEY|SECRET|PASSWORD)($|_)")
_BAD_INPUT, _TERMINATED = 2, 143
_MOST_FAILED_STARTS = 5
_POLLS_BEFORE_KILLING = 20

# The rest run on the hosts, in the home folder. The job holds the lock, so that a second launch disturbs nothing.
_JOB, _ARCHIVE, _STATUS = "jaxvideo-job", "jaxvideo-job.tar.gz", "jaxvideo-host-status:"
_UNLESS_RUNNING = f"mkdir -p {_JOB}/files {_JOB}/cache && cd {_JOB} && exec 9>lock && {{ flock -n 9 || exit 0; }}"
# The largest models do not fit a boot disk of 100 GiB, so downloads go to memory where that has more room. This is a
# mount of its own because systemd empties a user's part of /dev/shm when their last ssh session ends.
_MOUNT_CACHE = """memory=$(awk '/^MemTotal/ {print int($2 * 0.8)}' /proc/meminfo) &&
if ! mountpoint -q cache && [ "$memory" -gt "$(df -k --output=avail cache | tail -n 1)" ]; then
  sudo -n mount -t tmpfs -o "size=${memory}k,mode=0700,uid=$(id -u)" tmpfs cache
fi"""
_REPORT = f"""cd {_JOB} || {{ echo {_STATUS} gone; exit; }}
status=$(flock -n lock sh -c 'cat status 2>/dev/null || echo gone' || echo running)
shown=$(cat shown) && size=$(wc -c < log) && tail -c "+$((shown + 1))" log | head -c "$((size - shown))" &&
echo "$size" > shown; echo; echo {_STATUS} "$status" """
_KILL = f'cd {_JOB} && {{ flock -n lock true || kill -s KILL -- "-$(cat pid)"; }}'


class LaunchError(Exception):
    """The launch cannot go on, and the TPU is left as it is."""


class Tpu:
    """A TPU VM or pod that the user made. It is never created or deleted."""

    _GROUP, _ALL_HOSTS = "tpu-vm", ("--worker=all",)

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self._options, self._environment = name, options, _gcloud_environment()

    def is_up(self) -> bool:
        described = self._gcloud("describe", self.name, "--format=json", stdout=subprocess.PIPE).stdout
        return json.loads(described)["state"] == "READY"

    def acquire(self) -> None:
        if not self.is_up():
            raise LaunchError(f"{self.name} is not ready. Start it, or make it again if it was preempted.")

    def release(self) -> None:
        print(f"{self.name} is still running, and billed.")

    def how_to_delete(self) -> str:
        return f"gcloud compute tpus {self._GROUP} delete {self.name} --zone={self._options.zone}"

    def copy(self, file: Path) -> None:
        self._gcloud("scp", str(file), f"{self.name}:", *self._ALL_HOSTS)

    def on_all_hosts(self, command: str, **how: Any) -> subprocess.CompletedProcess:
        return self._gcloud("ssh", self.name, *self._ALL_HOSTS, f"--command={command}", **how)

    def _gcloud(self, *words: str, check: bool = True, **how: Any) -> subprocess.CompletedProcess:
        command = ["gcloud", "compute", "tpus", self._GROUP, *words, f"--zone={self._options.zone}", "--quiet"]
        return subprocess.run(
            command, check=check, env=self._environment, errors="replace", stdin=subprocess.DEVNULL, **how
        )


class QueuedTpu(Tpu):
    """A queued resource. Its name has our prefix, so that nothing made by other means is ever deleted."""

    _GROUP, _ALL_HOSTS = "queued-resources", ("--node=all", "--worker=all")

    def is_up(self) -> bool:
        return self._state() == "ACTIVE"

    def acquire(self) -> None:
        """Wait until it is active. A preempted one cannot restart, and so is asked for anew."""
        options = self._options
        while (state := self._state()) != "ACTIVE":
            print(f"{self.name}: {state or 'asking for it'}", flush=True)
            if state is None:
                nodes = f"--node-count={options.slices}" if options.slices > 1 else f"--node-id={self.name}"
                kind = f"--accelerator-type={options.accelerator}", f"--runtime-version={options.runtime}"
                self._gcloud("create", self.name, nodes, *kind, *options.create_flag)
            elif state == "SUSPENDED":
                self._delete()
            elif state == "FAILED":
                self._gcloud("describe", self.name)
                self._delete()
                sys.exit(f"The request for {self.name} failed, for the reason above.")
            time.sleep(options.poll_seconds)

    def release(self) -> None:
        if self._options.keep:
            super().release()
        else:
            self._delete()

    def how_to_delete(self) -> str:
        return f"{super().how_to_delete()} --force"

    def _state(self) -> str | None:
        """None if there is no such request."""
        listed = json.loads(self._gcloud("list", "--format=json", stdout=subprocess.PIPE).stdout)
        return next((one["state"]["state"] for one in listed if one["name"].endswith(f"/{self.name}")), None)

    def _delete(self) -> None:
        self._gcloud("delete", self.name, "--force")


def supervise(tpu: Tpu, options: argparse.Namespace, archive: Path) -> int:
    """Until the job finishes or its retries run out. Returns its exit status."""
    failures: list[int] = []
    while True:
        _start(tpu, options, archive)
        statuses = _follow(tpu, options)
        if statuses == {0}:
            return 0
        time.sleep(3 * options.poll_seconds)  # a host that loses another fails before the cloud reports the preemption
        if not (failed := statuses - {0, _TERMINATED}) or not tpu.is_up():
            continue
        # A network fault can pass for bad input, so that gets a second try too.
        failures.append(status := _BAD_INPUT if _BAD_INPUT in failed else max(failed))
        if len(failures) > options.retries or failures[-2:] == [_BAD_INPUT] * 2:
            return status
        print(f"The job failed with status {status}. Retry {len(failures)} of {options.retries}.", flush=True)


def _start(tpu: Tpu, options: argparse.Namespace, archive: Path) -> None:
    for _ in range(_MOST_FAILED_STARTS):
        tpu.acquire()
        try:
            tpu.copy(archive)
            installed = tpu.on_all_hosts(_install_command(options), stdout=subprocess.PIPE).stdout
            tpu.on_all_hosts(_start_command(options, hosts=installed.count(_STATUS)))
            return
        except subprocess.CalledProcessError:  # new hosts take a while to answer, and may be preempted meanwhile
            time.sleep(options.poll_seconds)
    raise LaunchError(f"The job could not be started on {tpu.name}, for the reason above.")


def _follow(tpu: Tpu, options: argparse.Namespace) -> set[int]:
    """Show what every host logs until all have ended, and return their statuses; none if the TPU went away.

    JAX numbers the hosts of a pod in its own order, so the one that logs may be any worker.
    """
    polls_since_failure = 0
    while tpu.is_up():
        answer, states = tpu.on_all_hosts(_REPORT, check=False, capture_output=True), set()
        for line in filter(None, answer.stdout.splitlines()):
            if line.startswith(_STATUS):
                states.add(line.removeprefix(_STATUS).strip())
            else:
                print(_without_secrets(line, options.env), flush=True)
        if answer.returncode:
            print(answer.stderr, file=sys.stderr)
        elif states and "running" not in states:
            return {int(state) if state.isdecimal() else 1 for state in states}
        polls_since_failure += bool(states - {"running", "0"})
        if polls_since_failure > _POLLS_BEFORE_KILLING:  # the others wait for a host that will not come back
            tpu.on_all_hosts(_KILL, check=False)
        time.sleep(options.poll_seconds)
    return set()


def _install_command(options: argparse.Namespace) -> str:
    package = shlex.quote(f"./source[{','.join(['tpu', *options.extra])}]")
    return f"""echo {_STATUS} installing && trap 'rm -f ../{_ARCHIVE}' EXIT && {_UNLESS_RUNNING} &&
rm -rf source && tar xzf ../{_ARCHIVE} && {_MOUNT_CACHE} &&
python3 -m pip install -q --user uv && python3 -m uv venv -q --allow-existing --python 3.12 .venv &&
python3 -m uv pip install -q --reinstall-package jaxvideo -c source/constraints/new-jax.txt {package}"""


def _start_command(options: argparse.Namespace, hosts: int) -> str:
    settings = 'XDG_CACHE_HOME="$PWD/cache"'
    if options.cache and hosts > 1:
        print("--cache is not used: hosts that share compiled programs can hang at the first step.", flush=True)
    elif options.cache:
        settings += f" JAX_COMPILATION_CACHE_DIR={shlex.quote(options.cache)}"
    command = shlex.join(["../.venv/bin/jaxvideo", *options.arguments])
    job = shlex.quote(f"export {settings} && . ./variables && cd files && {command}; echo $? > ../status")
    detached = f"nohup setsid sh -c {job} > log 2>&1 < /dev/null & echo $! > pid"
    return f"{_UNLESS_RUNNING} && rm -f status && echo 0 > shown && : > log && {{ {detached}; }}"


def _without_secrets(line: str, variables: dict[str, str]) -> str:
    for name, value in variables.items():
        if value and _SECRET_NAME.search(name):
            line = line.replace(value, f"${name}")
    return line


def _gcloud_environment() -> dict[str, str]:
    """gcloud refuses to reach several hosts through an ssh-agent that lacks its key, but needs no agent."""
    key, environment = Path.home() / ".ssh" / "google_compute_engine.pub", dict(os.environ)
    if not shutil.which("ssh-add") or subprocess.run(["ssh-add", "-T", key], capture_output=True).returncode:
        environment.pop("SSH_AUTH_SOCK", None)
    return environment


def _check(options: argparse.Namespace, folder: Path) -> int:
    """A dry run of this checkout, in a folder that holds just what the hosts will have."""
    folder.mkdir()
    for file in options.copy:
        (folder / file.name).symlink_to(file)
    environment = os.environ | {"PYTHONPATH": str(_CHECKOUT), "JAX_PLATFORMS": "cpu"}
    command = [os.path.abspath(shutil.which("jaxvideo")), *options.arguments, "--dry-run"]  # noqa: PTH100
    return subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL).returncode


def _pack(archive: Path, options: argparse.Namespace) -> None:
    """The variables travel in a file that only its owner can read, and so are in no command line."""
    archive.touch(0o600)
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name in _SOURCES:
            tar.add(_CHECKOUT / name, f"source/{name}", filter=lambda one: None if "__pycache__" in one.name else one)
        for file in options.copy:
            tar.add(file, f"files/{file.name}")
        exports = os.fsencode("".join(f"export {name}={shlex.quote(value)}\n" for name, value in options.env.items()))
        entry = tarfile.TarInfo("variables")
        entry.size, entry.mode, entry.mtime = len(exports), 0o600, int(time.time())
        tar.addfile(entry, io.BytesIO(exports))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        raise argparse.ArgumentTypeError("give NAME or NAME=VALUE")
    if equals and _SECRET_NAME.search(name):
        raise argparse.ArgumentTypeError(f"other users can read a command line. Export {name}, and give --env {name}")
    if not equals and name not in os.environ:
        raise argparse.ArgumentTypeError(f"{name} is not set here. Export it first")
    return name, value if equals else os.environ[name]


def _extra(name: str) -> str:
    """Checked here because uv only warns of an unknown extra. tomllib would need Python 3.11 on this machine."""
    table = (_CHECKOUT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2]
    if name not in (known := re.findall(r"^([\w-]+) =", table.partition("\n[")[0], re.MULTILINE)):
        raise argparse.ArgumentTypeError(f"give one of {', '.join(known)}")
    return name


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--name", help="of this launch, for a new TPU: lower-case letters, digits and hyphens")
    which.add_argument("--tpu", metavar="NAME", help="a TPU VM or pod that you have already; it is never deleted")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--output", required=True, metavar="gs://FOLDER", help="the run folder, or the dataset")
    parser.add_argument("--copy", type=Path, action="append", default=[], metavar="PATH", help="into the job's folder")
    parser.add_argument("--env", type=_variable, action="append", default=[], metavar="NAME[=VALUE]")
    parser.add_argument("--extra", type=_extra, action="append", default=[], help="to install, such as wandb")
    parser.add_argument("--cache", metavar="gs://FOLDER", help="on one host: keep compiled programs there")
    parser.add_argument("--retries", type=int, default=5, help="after failures; preemptions do not count")
    parser.add_argument("--no-check", action="store_true", help="skip the dry run on this machine")
    parser.add_argument("--poll-seconds", type=float, default=30)
    new = parser.add_argument_group("for a new TPU")
    new.add_argument("--accelerator", metavar="TYPE", help="such as v5p-64, v6e-8 or v5litepod-256")
    new.add_argument("--slices", type=int, default=1)
    new.add_argument("--spot", dest="create_flag", action="append_const", const="--spot", default=[])
    new.add_argument("--create-flag", action="append", metavar="FLAG", help="for gcloud: --create-flag=--reserved")
    new.add_argument("--runtime", help="the TPU software version; by default the one for the accelerator")
    new.add_argument("--keep", action="store_true", help="do not delete the TPU at the end")
    parser.add_argument("arguments", nargs="+", metavar="ARGUMENT")
    options = parser.parse_args()

    if options.tpu and (options.accelerator or options.runtime or options.create_flag or options.slices > 1):
        parser.error("--tpu names a TPU that exists; leave out the options for a new one")
    options.runtime = options.runtime or _RUNTIMES.get((options.accelerator or "").partition("-")[0])
    if options.name and not (options.accelerator and options.runtime):
        parser.error(f"--accelerator must start with one of {', '.join(_RUNTIMES)}; for another, give --runtime")
    if not options.output.startswith("gs://"):
        parser.error("--output must be on gs://, since a TPU's own disks are deleted with it")
    if options.arguments[0] not in _OUTPUT_OPTIONS:
        options.arguments.insert(0, "train")
    output_option = _OUTPUT_OPTIONS[options.arguments[0]]
    if any(word.partition("=")[0] == output_option for word in options.arguments):
        parser.error(f"the launcher's --output sets {output_option}; leave that out after --")
    options.arguments += [output_option, options.output]
    options.env = dict(options.env)
    options.copy = [Path(os.path.abspath(file)) for file in options.copy]  # noqa: PTH100 (resolve would follow links)
    if missing := [str(file) for file in options.copy if not file.exists()]:
        parser.error(f"there is nothing to --copy at {', '.join(missing)}")
    if len({file.name for file in options.copy}) < len(options.copy):
        parser.error("two paths to --copy have the same last name; rename one")
    if not options.no_check and not shutil.which("jaxvideo"):
        parser.error("checking the run needs the jaxvideo command here: pip install this checkout, or give --no-check")
    return options


def main() -> int:
    options = _parse()
    tpu = Tpu(options.tpu, options) if options.tpu else QueuedTpu(f"jaxvideo-{options.name}", options)
    with tempfile.TemporaryDirectory() as folder:
        if not options.no_check and (status := _check(options, Path(folder, "files"))):
            print("Nothing was launched. The check sees only the files that --copy names.", file=sys.stderr)
            return status
        try:
            _pack(archive := Path(folder, _ARCHIVE), options)
            status = supervise(tpu, options, archive)
            tpu.release()
        except (KeyboardInterrupt, LaunchError, OSError, subprocess.CalledProcessError) as error:
            sys.exit(
                f"{error}\n{tpu.name} may still be queued or working, and billed. Run the same command to go on, or:\n"
                f"  {tpu.how_to_delete()}"
            )
    return status


if __name__ == "__main__":
    sys.exit(main())
