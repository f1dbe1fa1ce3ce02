import logging
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from jaxvideo.cli import main

SIZE = ["--height", "32", "--width", "48", "--num-frames", "9", "--steps", "2"]


@pytest.fixture(autouse=True)
def leave_no_trace(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger := logging.getLogger("jaxvideo"), name, getattr(logger, name))


def test_help_does_not_import_jax():
    program = (
        "import sys, jaxvideo.cli\ntry: jaxvideo.cli.main(['train', '--help'])\nfinally: print('jax' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "--dry-run" in output
    assert output.endswith("False\n")


def test_a_dry_run_prints_the_run_without_opening_anything(tmp_path):
    command = "-m jaxvideo.train --config wan2.1-1.3b/vsa --dry-run --training.vsa.sparsity 0.5 --training.data.seed=3"
    output = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, check=True).stdout
    training = YAML(typ="safe").load(output)["training"]
    assert (training["vsa"]["sparsity"], training["data"]["seed"], training["data"]["global_batch_size"]) == (0.5, 3, 8)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --config nothing.yaml", "There is no run file 'nothing.yaml'"),
        ("train --config wan2.1-1.3b/vsa --training.lop.max_train_steps 3", "Did you mean 'loop'?"),
        ("train --config wan2.1-1.3b/vsa --training.data.seed", "Cannot read '--training.data.seed'"),
        ("export --run . --output model", "is not a run folder"),
        ("generate --model nothing --prompt cat --output a.mp4", "There is no model 'nothing'"),
        ("generate --model . --prompt cat --output a.mp4", "not a diffusers model"),
        ("generate --model nothing --prompt cat --output a.avi", "a.avi"),
        ("preprocess --model nothing --input . --output data", "There is no model 'nothing'"),
    ],
)
def test_a_mistake_exits_with_status_2_and_one_line(command, message, capsys, tmp_path):
    assert main(command.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_prompt_file_fills_a_folder_and_replaces_nothing(wan_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\n../the dog; $(runs)\n")
    for _ in range(2):
        assert main(["generate", "--model", str(wan_folder), "--prompts", "prompts.txt", "--output", "out", *SIZE]) == 0
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert names == ["0000-a-cat.mp4", "0001-the-dog-runs.mp4", "0002-a-cat.mp4", "0003-the-dog-runs.mp4"]


def test_the_doctor_fails_random_weights(wan_folder, capsys):
    assert main(["doctor", "--model", str(wan_folder)]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert [line.split(":")[0] for line in failed] == ["FAILED VAE round trip", "FAILED flow loss"]


def test_generate_replaces_a_strangers_file_only_when_told_to(wan_folder, tmp_path, capsys):
    (file := tmp_path / "holiday.mp4").write_bytes(b"the only copy")
    command = ["generate", "--model", str(wan_folder), "--prompt", "a cat", "--output", "holiday.mp4", *SIZE]
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err and file.read_bytes() == b"the only copy"
    assert main([*command, "--overwrite"]) == 0
    first = file.read_bytes()
    assert main([*command[:-2], "--solver", "euler", "--shift", "5", "--timesteps", "1000,625"]) == 0
    assert file.read_bytes() != first and list(tmp_path.iterdir()) == [file]
