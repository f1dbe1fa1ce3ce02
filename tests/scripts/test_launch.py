"""The launchers, against stand-ins for the cloud's and Slurm's programs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from jaxvideo.cli import execute

SCRIPTS = Path(__file__).parents[2] / "scripts"
AWKWARD = ["--config", "my run.yaml", "--training.tracker.run_name", 'it\'s "é" $(touch hit) `touch hit`; *\n\\', ""]
# A dry run needs the run file. A real one records its arguments, then does the next thing in `script`.
JAXVIDEO = """case "$*" in *--dry-run) exec grep -q valid "my run.yaml";; esac
printf '%s\\0' "$@" > "$ROOT/arguments"; ls > "$ROOT/files"; echo started >> "$ROOT/starts$HOST"
eval "$(sed -n "$(wc -l < "$ROOT/starts$HOST")p" "$ROOT/script")"
"""
PYTHON = """echo "$@" >> "$ROOT/installs"; test ! -e "$ROOT/no-network" && test -f source/jaxvideo/hardware.py &&
mkdir -p .venv/bin && cp "$ROOT/bin/jaxvideo" .venv/bin"""


@pytest.fixture
def launch(tmp_path):
    programs = {
        "gcloud": f'exec "{sys.executable}" -IS "{Path(__file__).with_name("gcloud.py")}" "$@"',
        "python3": PYTHON,
        "jaxvideo": JAXVIDEO,
        "df": "echo Avail; echo $FREE_KIB",
        "sudo": 'echo "$@" >> "$ROOT/sudo"',
        "ssh-add": 'test "$SSH_AUTH_SOCK" = our-key',
        "srun": 'shift; export BATCH_SHELL=$PPID; exec "$@"',
        "scontrol": 'echo "$@" > "$ROOT/scontrol"',
    }
    (tmp_path / "bin").mkdir()
    for name, body in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "my run.yaml").write_text("valid")
    usual = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}", "ROOT": str(tmp_path), "SLURM_JOB_ID": "7"}
    usual |= {"HOSTS": "1", "FREE_KIB": str(2**40), "HOME": str(tmp_path)}

    def run(command, *script, **variables):
        (tmp_path / "script").write_text("\n".join(script) + "\n")
        return subprocess.run(command, cwd=tmp_path, env=usual | variables, capture_output=True, text=True, timeout=120)

    return run


def on_tpu(*more, tpu=("--name=a", "--accelerator=v5p-64"), words=AWKWARD):
    options = [*tpu, "--zone=z", "--output=gs://b/my run", "--poll-seconds=0.01", "--copy=my run.yaml"]
    return [sys.executable, SCRIPTS / "launch_tpu.py", *options, *more, "--", *words]


def starts(folder, host="0"):
    return (folder / f"starts{host}").read_text().count("started")


def calls(folder, *verbs):
    return [call for call in map(json.loads, (folder / "calls").read_text().splitlines()) if call[0] in verbs]


def arguments(folder):
    assert not list(folder.rglob("hit"))
    return (folder / "arguments").read_text().split("\0")[:-1]


def test_a_tpu_run_outlasts_preemption_sigterm_and_a_lost_connection(launch, tmp_path):
    (tmp_path / "drop-a-connection").touch()
    script = 'echo SUSPENDED > "$ROOT/state"; exit 1', "exit 143", "echo the last step"
    done = launch(on_tpu("--spot", "--slices=2"), *script)
    assert done.returncode == 0, done.stderr
    assert "the last step" in done.stdout
    assert starts(tmp_path) == 3
    assert arguments(tmp_path) == ["train", *AWKWARD, "--training.checkpoint.output_dir", "gs://b/my run"]
    assert (tmp_path / "files").read_text() == "my run.yaml\n"
    changes = calls(tmp_path, "create", "delete")
    assert [call[:2] for call in changes] == [["create", "jaxvideo-a"], ["delete", "jaxvideo-a"]] * 2
    assert {"--spot", "--node-count=2", "--runtime-version=v2-alpha-tpuv5"} < set(changes[0])


def test_a_pod_shows_any_hosts_log_and_retries_a_crash_with_its_cache_folder_kept(launch, tmp_path):
    crash = 'touch "$XDG_CACHE_HOME/bad-kernel"; [ $HOST = 1 ] && exit 134; sleep 100'  # host 0 hangs without host 1
    finish = '[ $HOST = 0 ] || echo "saw $(ls "$XDG_CACHE_HOME"), compiled in <$JAX_COMPILATION_CACHE_DIR>"'
    done = launch(on_tpu("--cache=gs://b/c"), crash, finish, HOSTS="2", SSH_AUTH_SOCK="other-keys", FREE_KIB="1")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("saw bad-kernel, compiled in <>") == 1
    assert [call[0] for call in calls(tmp_path, "create", "delete")] == ["create", "delete"]
    assert "mount -t tmpfs" in (tmp_path / "sudo").read_text()


@pytest.mark.parametrize(("status", "tries"), [(2, 2), (1, 3)])
def test_retries_end_and_sooner_for_bad_input(launch, tmp_path, status, tries):
    done = launch(on_tpu("--keep", "--retries=2"), *[f"echo the cause; exit {status}"] * 4)
    assert (done.returncode, done.stdout.count("the cause"), starts(tmp_path)) == (status, tries, tries)
    assert [call[0] for call in calls(tmp_path, "create", "delete")] == ["create"]


def test_a_tpu_on_which_nothing_installs_is_kept(launch, tmp_path):
    (tmp_path / "no-network").touch()
    assert "queued-resources delete jaxvideo-a" in launch(on_tpu()).stderr
    assert not calls(tmp_path, "delete")


def test_an_existing_tpu_preprocesses_with_variables_and_extras(launch, tmp_path):
    (tmp_path / "state").write_text("READY")
    options = "--env=HF_TOKEN", "--env=NOTE=a b", "--extra=wandb", "--cache=gs://b/c"
    script = 'printf %s "$HF_TOKEN" > "$ROOT/token"; echo "$HF_TOKEN|$NOTE|$JAX_COMPILATION_CACHE_DIR|$SSH_AUTH_SOCK"'
    command = on_tpu(*options, tpu=["--tpu=mine"], words=["preprocess", "--input=clips"])
    done = launch(command, script, HF_TOKEN="hf_s3cret'$(touch hit)", SSH_AUTH_SOCK="our-key")
    assert done.returncode == 0, done.stderr
    assert "$HF_TOKEN|a b|gs://b/c|our-key" in done.stdout
    assert (tmp_path / "token").read_text() == "hf_s3cret'$(touch hit)"
    assert "s3cret" not in done.stdout + done.stderr + (tmp_path / "calls").read_text()
    assert (tmp_path / "hosts/0/jaxvideo-job/variables").stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.glob("hosts/0/*.tar.gz")) and not (tmp_path / "sudo").exists()
    assert arguments(tmp_path) == ["preprocess", "--input=clips", "--output", "gs://b/my run"]
    assert "./source[tpu,wandb]" in (tmp_path / "installs").read_text()
    assert not calls(tmp_path, "create", "delete")


def test_a_run_that_fails_its_check_asks_for_no_tpu(launch, tmp_path):
    (tmp_path / "my run.yaml").write_text("a typo")
    assert "Nothing was launched" in launch(on_tpu()).stderr
    assert not (tmp_path / "calls").exists()


def test_a_refused_request_is_described_and_removed(launch, tmp_path):
    (tmp_path / "no-quota").touch()
    assert "request for jaxvideo-a failed" in launch(on_tpu()).stderr
    assert [call[0] for call in calls(tmp_path, "describe", "delete")] == ["describe", "delete"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--output=runs/x", "must be on gs://"),
        ("--copy=gone", "nothing to --copy"),
        ("--accelerator=v9-8", "--runtime"),
        ("--env=HF_TOKEN=abc", "give --env HF_TOKEN"),
        ("--env=UNSET", "UNSET is not set"),
        ("--extra=wand", "wandb"),
    ],
)
def test_a_bad_option_asks_for_no_tpu(launch, tmp_path, option, message):
    assert message in launch(on_tpu(option)).stderr.splitlines()[-1]
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize(
    ("script", "status", "requeued"),
    [("exit 0", 0, False), ("exit 2", 2, False), ("exit 143", 143, True), ("kill $BATCH_SHELL; exit 143", 143, False)],
)
def test_slurm_requeues_only_a_run_that_was_warned_of_its_time_limit(launch, tmp_path, script, status, requeued):
    assert launch(["bash", SCRIPTS / "train.sbatch", *AWKWARD], script).returncode == status
    assert arguments(tmp_path) == ["train", *AWKWARD]
    assert [path.read_text() for path in tmp_path.glob("scontrol")] == ["requeue 7\n"] * requeued


@pytest.mark.parametrize(("script", "status", "tries"), [(["exit 134", "exit 0"], 0, 2), (["exit 1"] * 5, 1, 4)])
def test_slurm_retries_a_crash_in_its_allocation(launch, tmp_path, script, status, tries):
    assert launch(["bash", SCRIPTS / "train.sbatch", "preprocess", "--input=a"], *script).returncode == status
    assert (arguments(tmp_path), starts(tmp_path, "")) == (["preprocess", "--input=a"], tries)


def test_the_gke_job_is_a_valid_run_and_keeps_the_images_cache_folder():
    service, job = YAML(typ="safe").load_all(SCRIPTS / "gke-tpu7x.yaml")
    pod = job["spec"]["template"]["spec"]
    [container], [volume] = pod["containers"], pod["volumes"]
    assert execute([*container["args"], "--dry-run"]) == 0
    assert pod["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"] == {"job-name": job["metadata"]["name"]}
    x, y, z = map(int, pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x"))
    assert x * y * z == job["spec"]["completions"] * container["resources"]["limits"]["google.com/tpu"]
    [mount] = container["volumeMounts"]
    assert mount["name"] == volume["name"]
    assert f"XDG_CACHE_HOME={mount['mountPath']} " in (SCRIPTS.parent / "Dockerfile").read_text()
