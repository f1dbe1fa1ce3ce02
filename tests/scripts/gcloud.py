"""Stands in for `gcloud compute tpus`. Each host is a folder, and its commands really run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

group, verb, *words = sys.argv[3:]
flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
state, hosts = Path("state"), [Path("hosts", str(number)) for number in range(int(os.environ["HOSTS"]))]
with Path("calls").open("a") as calls:
    print(json.dumps([verb, *words]), file=calls)
if group == "tpu-vm" and "--node" in flags:
    sys.exit("unrecognized arguments: --node")
if verb in ("scp", "ssh") and flags.get("--worker") != "all":
    hosts = hosts[:1]

if verb == "list":
    other = {"name": "projects/p/locations/z/queuedResources/not-jaxvideo-a", "state": {"state": "ACTIVE"}}
    now = state.read_text().strip() if state.exists() else None
    ours = {"name": "projects/p/locations/z/queuedResources/jaxvideo-a", "state": {"state": now}}
    print(json.dumps([other, ours] if now else [other]))
    if now == "WAITING_FOR_RESOURCES":
        state.write_text("FAILED" if Path("no-quota").exists() else "ACTIVE")
elif verb == "describe" and group == "tpu-vm":
    print(json.dumps({"state": state.read_text().strip()}))
elif verb == "create":
    state.write_text("WAITING_FOR_RESOURCES")
elif verb == "delete":
    shutil.rmtree("hosts", ignore_errors=True)
    state.unlink()
elif verb == "scp":
    if len(hosts) > 1 and os.environ.get("SSH_AUTH_SOCK") == "other-keys":
        sys.exit("SSH Key is not present in the SSH agent.")
    for host in hosts:
        host.mkdir(parents=True, exist_ok=True)
        shutil.copy(words[0], host)
elif verb == "ssh":
    if "tail -c" in flags["--command"] and (dropped := Path("drop-a-connection")).exists():
        dropped.unlink()
        sys.exit(255)
    command = ["bash", "-c", flags["--command"]]
    sys.exit(max(subprocess.run(command, cwd=host, env=os.environ | {"HOST": host.name}).returncode for host in hosts))
