"""Saving, checking and keeping checkpoints. The runs are the small ones of version_1, saved again by this release."""

import dataclasses
import json
import random
import shutil

import jax
import numpy as np
import pytest
import tensorstore as ts
from safetensors.numpy import load_file

from jaxvideo import InputError, Run, cli, export
from jaxvideo.errors import DamageError, ResourceError
from jaxvideo.runs import checkpoint_files, checkpoint_writer, open_model, pin
from jaxvideo.runs.checkpoint_files import CheckpointFiles
from jaxvideo.runs.checkpoint_writer import CheckpointWriter
from jaxvideo.runs.checkpoints import Checkpoint
from jaxvideo.runs.folder import RunFolder
from jaxvideo.sharding import make_mesh
from tests.runs.version_1 import unpack
from tests.training import snapshot, stored_state

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def save(stored):
    """Saves the weights of the run `full` again, as each of some steps of a run."""
    facts, weights = Checkpoint.at(stored / "full").facts, stored_state(stored / "full")["weights"]
    tree = {"student": {"weights": jax.device_put(weights)}}

    def save(path, *steps, kept=0, **changes):
        with (run := RunFolder(path)).claimed():
            shutil.copy(stored / "full/config.yaml", run.config_file)
            writer = CheckpointWriter(run, kept)
            for step in steps:
                writer.save(tree, dataclasses.replace(facts, step=step, **changes))
            writer.close()
        return run

    return save


def contents(folder):
    return {path.relative_to(folder): content for path, content in snapshot(folder).items()}


def assert_same_tensors(one, other):
    jax.tree.map(np.testing.assert_array_equal, load_file(one), load_file(other))


@pytest.mark.parametrize(("name", "file"), [("full", WEIGHTS), ("dmd2", WEIGHTS), ("lora", "lora.safetensors")])
def test_version_1_exports_as_it_did(stored, tmp_path, name, file):
    assert_same_tensors(export(stored / name, tmp_path) / file, stored / f"{name}-export" / file)
    before, now = (json.loads((one / "jaxvideo.json").read_text()) for one in (stored / f"{name}-export", tmp_path))
    assert {key: now[key] for key in before} == before | {"version": now["version"]}


def test_no_single_flipped_bit_is_exported(save, tmp_path):
    """Some flips in every file, and more in the one that holds the tensors and in the one that holds the facts."""
    rng, run = random.Random(0), save(tmp_path / "run", 1)
    expected = contents(export(run.path, tmp_path / "right"))
    files = snapshot(run.checkpoints / "1")
    tensors, facts = max(files, key=lambda file: len(files[file])), run.checkpoints / "1/_CHECKPOINT_METADATA"
    refused = []
    for file in [*sorted(files), *[tensors] * 25, *[facts] * 10]:
        flipped = bytearray(files[file])
        if flipped:
            flipped[rng.randrange(len(flipped))] ^= 1 << rng.randrange(8)
        file.write_bytes(flipped)
        try:
            assert contents(export(run.path, tmp_path / "model")) == expected
            shutil.rmtree(tmp_path / "model")
        except DamageError as error:
            refused.append(str(error))
            assert not (tmp_path / "model").exists()
        file.write_bytes(files[file])
    # Most flips in a tensor still decode, so that only its checksum tells.
    assert sum("student.weights" in message and "its checksum" in message for message in refused) > 5


def test_a_tensor_is_checked_on_its_way_to_any_mesh(tmp_path, save, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(checkpoint_files, "_VALUES_AT_ONCE", 300)
    path, name = save(tmp_path, 1).checkpoints / "1", "student.weights.blocks.N.attn1.to_q.weight"
    expected = stored_state(tmp_path)["weights"][name.removeprefix("student.weights.")]
    weights = dict(Checkpoint(path).student_weights()[0].tensors())
    jax.tree.map(np.testing.assert_array_equal, weights, stored_state(tmp_path)["weights"])
    shardings = [
        jax.NamedSharding(make_mesh(2, 2, 2), spec)
        for spec in (jax.P(), jax.P(None, ("fsdp", "sequence")), jax.P(None, "data", "fsdp"))
    ]
    for sharding in shardings:
        np.testing.assert_array_equal(CheckpointFiles(path).load({name: sharding})[name], expected)
    checksums = json.loads((path / "checksums.json").read_text())
    *others, last = (key for key in checksums if key.startswith(name))
    (path / "checksums.json").write_text(json.dumps(checksums | {last: checksums[others[0]]}))
    with pytest.raises(DamageError, match="does not match its checksum"):
        CheckpointFiles(path).load({name: shardings[1]})


def test_any_legal_path_serves_as_a_run_a_model_and_an_output(stored, save, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rng = random.Random(0)
    pieces = [*"[]*?{}#%&$~'\"\\:;,=!() \t\n.-é猫🦊", "[1]", "**", "%41", "..", "a", "checkpoints", "7"]
    names = [
        "exp[1]",
        "x" * 255,
        "logs:",
        "a.__lock",
        "a\\b",
        "caf\udce9",
        *("".join(rng.choices(pieces, k=8)) for _ in range(6)),
    ]
    for number, name in enumerate(names):
        base = shutil.copytree(stored / "model", tmp_path / f"{number}-base" / name)
        run = save(tmp_path / f"{number}-run" / name, 1, 2, kept=1, base_model=str(base))
        assert run.steps() == [2], name
        output = export(str(run.path), str(tmp_path / f"{number}-output" / name))
        assert_same_tensors(output / WEIGHTS, stored / "full-export" / WEIGHTS)
        assert pin(open_model(output)[0]).fingerprint == pin(open_model(stored / "full-export")[0]).fingerprint


def test_an_older_checkpoint_goes_only_once_the_newer_has_been_read_back(save, tmp_path, monkeypatch):
    run, read_back = save(tmp_path, 1, kept=1), checkpoint_writer._read_back

    def lose_the_tensors(checkpoint):
        max(checkpoint.rglob("*"), key=lambda path: path.is_file() * path.stat().st_size).unlink()
        read_back(checkpoint)

    monkeypatch.setattr(checkpoint_writer, "_read_back", lose_the_tensors)
    with pytest.raises(DamageError, match="checkpoints/2 is damaged .* move it away"):
        save(tmp_path, 2, kept=1)
    (run.checkpoints / "2").rename(tmp_path / "away")
    assert Checkpoint.of(run).files.compute_checksums() == json.loads(
        (run.checkpoints / "1/checksums.json").read_text()
    )


def test_a_damaged_old_checkpoint_does_not_stop_a_run(save, tmp_path):
    (save(tmp_path, 1, 2).checkpoints / "1/_CHECKPOINT_METADATA").write_text("{")
    assert save(tmp_path, 3, kept=1).steps() == [1, 3]


def test_one_failed_save_costs_no_steps(save, tmp_path, monkeypatch, caplog):
    save_async = checkpoint_writer.ocp.save_async

    class Failing:
        def result(self):
            raise ValueError("UNAVAILABLE: connection reset [source locations='a.cc:1']")

    failing = {"1"}
    monkeypatch.setattr(
        checkpoint_writer.ocp,
        "save_async",
        lambda path, *more, **options: Failing() if path[-1] in failing else save_async(path, *more, **options),
    )
    assert save(tmp_path, 1, 2).steps() == [2] and "connection reset" in caplog.text
    failing |= {"3", "4"}
    with pytest.raises(ResourceError, match=r"Cannot save step 3 .*\(UNAVAILABLE: connection reset\)"):
        save(tmp_path, 3, 4)


@pytest.mark.parametrize(
    ("error", "status", "cause"),
    [
        (MemoryError(), 1, "ran out of memory"),
        (ValueError("UNAVAILABLE: Error reading: CURL error Timeout was reached"), 1, "Timeout was reached"),
        (ValueError("PERMISSION_DENIED: Failed to open file"), 2, "Check your access"),
    ],
)
def test_only_damage_is_called_damage(stored, tmp_path, monkeypatch, capsys, error, status, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(ts, "open", fail)
    monkeypatch.setattr(cli, "_log_to_terminal", lambda: None)
    assert cli.main(["export", "--run", str(stored / "full"), "--output", str(tmp_path)]) == status
    assert cause in (message := capsys.readouterr().err) and "damaged" not in message and "move it" not in message


def test_a_checkpoint_is_a_model_wherever_a_run_is(stored, save, tmp_path):
    run = save(tmp_path / "run", 1, 2)
    copy = shutil.copytree(run.checkpoints / "1", tmp_path / "copy")
    for number, path in enumerate((run.checkpoints / "1", f"{run.checkpoints}/1/", copy)):
        family, _ = open_model(path)
        assert (family.origin.model, family.origin.step) == (str(copy if path == copy else run.path), 1)
        assert_same_tensors(export(path, tmp_path / str(number)) / WEIGHTS, stored / "full-export" / WEIGHTS)
    with pytest.raises(InputError, match=r"no checkpoint of step 7. It has: \[1, 2\]"):
        open_model(run.checkpoints / "7")
    with pytest.raises(InputError, match="is step 1, not 2"):
        export(run.checkpoints / "1", tmp_path / "unused", step=2)


@pytest.mark.parametrize(("name", "file"), [("full", WEIGHTS), ("lora", "lora.safetensors")])
def test_the_advice_for_a_base_that_has_moved_works(tmp_path, name, file):
    (unpack(tmp_path) / "elsewhere").mkdir()
    (tmp_path / "model").rename(tmp_path / "elsewhere/base")
    with pytest.raises(
        InputError, match=f"set models.student.init_from to its new place.* {tmp_path / name}/config.yaml"
    ):
        export(tmp_path / name, tmp_path / "output")
    config = tmp_path / name / "config.yaml"
    config.write_text(config.read_text().replace(str(tmp_path / "model"), str(tmp_path / "elsewhere/base")))
    assert_same_tensors(export(tmp_path / name, tmp_path / "output") / file, tmp_path / f"{name}-export" / file)


def test_a_lora_finds_its_renamed_base_and_takes_no_other_for_it(tmp_path):
    (unpack(tmp_path) / "model").rename(tmp_path / "renamed")  # beside it lie exports with other weights
    assert open_model(tmp_path / "lora")[0].folder.path == tmp_path / "renamed"
    shutil.rmtree(tmp_path / "renamed")
    with pytest.raises(InputError, match="model is gone, and no model with its weights is at hand"):
        open_model(tmp_path / "lora")


@pytest.mark.parametrize(
    "files",
    [
        {"config.yaml": "lr: 0.1", "checkpoints/last.ckpt": ""},
        {"config.yaml": "models: {student: {init_from: tiny-wan}}", "checkpoints/notes": ""},
        {"config.yaml": "[", "checkpoints/5/commit_success.txt": "", "checkpoints/5/_CHECKPOINT_METADATA": "{}"},
        {"checkpoints/100/model.pt": ""},
    ],
)
def test_another_tools_folder_is_not_a_run(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="never overwritten"):
        RunFolder(tmp_path).check_free()
    with pytest.raises(InputError, match="is not a run folder"):
        Run(tmp_path)


def test_metrics_survive_an_editor_and_a_bad_line_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))
    file, rows = tmp_path / "full/metrics.jsonl", Run("full").metrics
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n \n"))
    assert Run("full").metrics == rows
    file.write_bytes(file.read_bytes() + b"[1]\n")
    with pytest.raises(InputError, match="metrics.jsonl, line 9, .* Delete that line"):
        Run("full").metrics  # noqa: B018
    file.write_bytes(file.read_bytes().removesuffix(b"[1]\n").rstrip())
    assert Run("full").metrics == rows
