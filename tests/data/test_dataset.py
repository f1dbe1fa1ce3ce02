import pickle
import shutil
import subprocess
import sys

import grain
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxvideo.data import dataset as dataset_module
from jaxvideo.data import open_dataset, open_writer, read_embeddings, repack
from jaxvideo.errors import InputError
from tests.data.files import make_row, save_rows, to_cells

NO_LATENTS = {"vae_latent_bytes": b"", "vae_latent_shape": [], "vae_latent_dtype": ""}


def ids(path):
    return [row["id"] for row in open_dataset(path)]


def write(path, rows, **options):
    with open_writer(path, model="org/model", **options) as writer:
        for row in rows:
            writer.write(row)
    return path


@pytest.mark.parametrize(("shape_type", "row_group_size"), [("int32", 64), ("int64", 3), ("int64", 1)])
def test_rows_read_exactly_in_any_order(tmp_path, shape_type, row_group_size):
    rows = [make_row(i, (4, 1 + i % 2, 2, 2)) | {"text_attention_mask": np.ones(3, np.int64)} for i in range(12)]
    for chunk, part in enumerate((rows[:7], rows[7:])):
        save_rows(
            tmp_path / "worker_0" / f"data_chunk_{chunk}.parquet", part, shape_type, row_group_size=row_group_size
        )
    dataset = pickle.loads(pickle.dumps(open_dataset(tmp_path)))
    assert dataset.shapes["vae_latent"] == [row["vae_latent"].shape for row in rows]
    assert dataset.shapes["text_embedding"] == [row["text_embedding"].shape for row in rows]
    assert dataset.parts[0].provenance.model is None
    shuffled = list(grain.MapDataset.source(dataset).shuffle(0).to_iter_dataset(grain.ReadOptions(2, 2)))
    np.testing.assert_equal({row["id"]: row for row in shuffled}, {row["id"]: row for row in rows})


@pytest.mark.parametrize("name", ["float16", "bfloat16", "torch.float32", "float64"])
def test_the_dtype_column_is_honoured(tmp_path, name):
    latents = np.arange(16).reshape(4, 2, 2).astype(getattr(ml_dtypes, name, name.removeprefix("torch.")))
    save_rows(tmp_path / "a.parquet", [to_cells(make_row(0) | {"vae_latent": latents}) | {"vae_latent_dtype": name}])
    np.testing.assert_array_equal(open_dataset(tmp_path)[0]["vae_latent"], latents[:, None], strict=True)


@pytest.mark.parametrize("absent", [{}, NO_LATENTS, dict.fromkeys(NO_LATENTS)])
def test_a_text_only_row_has_no_latents(tmp_path, absent):
    dataset = open_dataset(save_rows(tmp_path / "a.parquet", [make_row(0, None) | absent]))
    assert (dataset[0].keys(), dataset.shapes["vae_latent"]) == ({"id", "caption", "text_embedding"}, [()])


@pytest.mark.parametrize("split", ["validation_parquet_dataset", "validation_dataset"])
def test_validation_splits_and_side_files_are_left_out(tmp_path, split):
    save_rows(tmp_path / "training_dataset" / "worker_0" / "a.parquet", [make_row(0)])
    save_rows(tmp_path / split / "worker_0" / "a.parquet", [make_row(1)])
    for junk in "a.parquet.tmp", "._a.parquet":
        (tmp_path / junk).write_text("junk")
    assert (ids(tmp_path), ids(tmp_path / split)) == (["clip0"], ["clip1"])


def test_linked_folders_are_read_once(tmp_path):
    save_rows(tmp_path / "elsewhere" / "a.parquet", [make_row(0)])
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root" / "loop").symlink_to(tmp_path / "root")
    assert ids(tmp_path / "root") == ["clip0"]


def test_every_spelling_of_a_mixture_agrees(tmp_path):
    a, b, odd = (
        save_rows(tmp_path / n / f"{i}.parquet", [make_row(i)]).parent for i, n in enumerate(["a", "b", "c,d:3"])
    )
    spellings = [f"{a}:2,{b}", f"{b}, {a}:2,", [a, b, a], [f"{a}:2", b], {b: 1, str(a): 2, odd: 0}]
    assert [ids(path) for path in spellings] == [["clip0", "clip0", "clip1"]] * 5
    assert len({open_dataset(path).fingerprint for path in spellings}) == 1
    assert ids(str(odd)) == ["clip2"]


def test_the_fingerprint_follows_contents_and_not_place(tmp_path):
    save_rows(tmp_path / "a" / "0.parquet", [make_row(0)])
    before = open_dataset(tmp_path / "a").fingerprint
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert open_dataset(moved).fingerprint == before != open_dataset({moved: 2}).fingerprint
    save_rows(moved / "0.parquet", [make_row(0), make_row(1)])
    assert open_dataset(moved).fingerprint != before


@pytest.mark.parametrize(
    "damage", [{"vae_latent_bytes": b"1234"}, {"vae_latent_bytes": None}, {"vae_latent_dtype": "object"}]
)
def test_a_corrupt_cell_is_named(tmp_path, damage):
    dataset = open_dataset(save_rows(tmp_path / "a.parquet", [make_row(0), to_cells(make_row(1)) | damage]))
    assert dataset[0]["id"] == "clip0"
    with pytest.raises(InputError, match=r"a\.parquet, row 1, column vae_latent_bytes"):
        dataset[1]


def test_a_flipped_bit_is_named_when_its_row_is_read(tmp_path):
    path = write(tmp_path / "a.parquet", [make_row(i) for i in range(3)])
    data = bytearray(path.read_bytes())
    data[data.index(make_row(1)["vae_latent"].tobytes())] ^= 1
    path.write_bytes(data)
    dataset = open_dataset(path)
    assert dataset[2]["id"] == "clip2"
    with pytest.raises(InputError, match=r"a\.parquet, row 1, column vae_latent_bytes"):
        dataset[1]


def test_what_is_not_a_dataset_is_named(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.parquet").write_bytes(write(tmp_path / "a.parquet", [make_row(0)]).read_bytes()[:-20])
    save_rows(tmp_path / "prompts.parquet", [{"caption": "a cat"}])
    save_rows(tmp_path / "shape.parquet", [to_cells(make_row(0)) | {"vae_latent_shape": [4, -1, 2, 2]}])
    newer = pa.Table.from_pylist([to_cells(make_row(0))], metadata={"jaxvideo.format_version": "2"})
    pq.write_table(newer, tmp_path / "newer.parquet")
    write(tmp_path / "rowless.parquet", [])
    for name, cause in {
        "absent": "no dataset at",
        "empty": "no .parquet files",
        "cut.parquet": "not a readable parquet",
        "prompts.parquet": "no column text_embedding_bytes",
        "shape.parquet": "row 0, column vae_latent_shape",
        "newer.parquet": "version 2",
        "rowless.parquet": "no rows",
    }.items():
        with pytest.raises(InputError, match=cause) as error:
            open_dataset(tmp_path / name)
        assert name in str(error.value)


@pytest.mark.parametrize("text_only", [False, True])
def test_written_files_read_back_with_plain_pyarrow(tmp_path, text_only):
    rows = [make_row(i, None if text_only else (4, 3, 2, 2)) for i in range(5)]
    rows[0]["text_embedding"] = np.asfortranarray(make_row(4)["text_embedding"])
    file = pq.ParquetFile(write(tmp_path / "a.parquet", rows, text_only=text_only))
    for stored, row in zip(file.read().to_pylist(), map(to_cells, rows), strict=True):
        assert {name: tuple(stored[name]) if "_shape" in name else stored[name] for name in row} == row
    assert (file.num_row_groups, len(file.schema_arrow)) == (5, 5 if text_only else 15)
    assert file.metadata.metadata[b"jaxvideo.normalisation"] == b"raw"
    assert open_dataset(tmp_path).parts[0].provenance.model == "org/model"


@pytest.mark.parametrize("text_only", [False, True])
def test_a_row_of_the_other_schema_is_refused_and_leaves_no_file(tmp_path, text_only):
    with pytest.raises(InputError, match=r"clip\d.*vae_latent"):
        write(tmp_path / "a.parquet", [make_row(0), make_row(1, None)], text_only=text_only)
    assert not list(tmp_path.iterdir())


def test_loading_batches_starts_no_jax_backend(tmp_path):
    script = (
        "import sys, jaxvideo.data as data\n"
        "batches = data.Loader(data.open_dataset(sys.argv[1]), batch_size=1, seed=0, max_text_length=8).batches()\n"
        "print(next(batches).ids)"
    )
    command = [sys.executable, "-c", script, write(tmp_path / "a.parquet", [make_row(0)])]
    assert subprocess.check_output(command, env={"JAX_PLATFORMS": "nonexistent"}, text=True) == "['clip0']\n"


def test_rows_with_a_first_frame_are_written_in_the_i2v_schema(tmp_path):
    row = make_row(0) | {"first_frame_latent": make_row(1)["vae_latent"]}
    (stored,) = pq.read_table(write(tmp_path / "a.parquet", [row])).to_pylist()
    assert (len(stored), stored["first_frame_latent_bytes"]) == (24, row["first_frame_latent"].tobytes())
    assert [stored[f"clip_feature_{part}"] for part in ("bytes", "shape", "dtype")] == [b"", [], ""]
    with pytest.raises(InputError, match="clip1' has no first_frame_latent"):
        write(tmp_path / "b.parquet", [row, make_row(1)])


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["train/a", "val/a", "Test/a", "valley/a"], [0, 3]),
        (["data/train-00000-of-00001", "data/validation-00000-of-00001"], [0]),
        (["cats/a", "test/a"], [0, 1]),
    ],
)
def test_other_held_out_names_count_beside_a_training_split(tmp_path, names, kept):
    for number, name in enumerate(names):
        save_rows(tmp_path / f"{name}.parquet", [make_row(number)])
    assert ids(tmp_path) == [f"clip{number}" for number in kept]


def test_trajectories_are_read_under_their_names(tmp_path):
    extra = {
        "trajectory_latents": np.arange(96, dtype="f").reshape(1, 2, 4, 3, 2, 2),
        "trajectory_timesteps": np.ones(2),
    }
    row = make_row(0, None) | extra | {"pil_image": np.ones((3, 2, 2), np.uint8), "media_type": "text"}
    dataset = open_dataset(save_rows(tmp_path / "a.parquet", [row]))
    np.testing.assert_equal([dataset[0], dataset.read(0, extra)], [row, {"id": "clip0"} | extra])


def test_only_new_and_changed_files_are_opened_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for number in range(40):
        save_rows(tmp_path / "data" / f"{number:02}.parquet", [make_row(number)])
    first, opened, index_file = open_dataset(tmp_path / "data"), [], dataset_module.index_file
    monkeypatch.setattr(
        dataset_module, "index_file", lambda path, *rest: opened.append(path.stem) or index_file(path, *rest)
    )
    again = open_dataset(tmp_path / "data")
    assert (opened, again.fingerprint, again.shapes) == ([], first.fingerprint, first.shapes)

    save_rows(tmp_path / "data" / "07.parquet", [make_row(7, (4, 2, 3, 2))])
    (tmp_path / "data" / "08.parquet").rename(tmp_path / "data" / "40.parquet")
    assert open_dataset(tmp_path / "data")[7]["vae_latent"].shape == (4, 2, 3, 2)
    assert (sorted(opened), len(list((tmp_path / "data").iterdir()))) == (["07", "40"], 40)
    next((tmp_path / "cache").rglob("*.json")).write_text("{")
    assert ids(tmp_path / "data")[-1] == "clip8"


def test_a_file_that_changes_under_the_reader_is_named(tmp_path):
    dataset = open_dataset(save_rows(tmp_path / "a.parquet", [make_row(0)]))
    save_rows(tmp_path / "a.parquet", [make_row(1)])
    with pytest.raises(InputError, match=r"a\.parquet has changed"):
        dataset[0]


def test_a_row_past_the_limit_is_refused_unread(tmp_path):
    save_rows(tmp_path / "a.parquet", [to_cells(make_row(0)) | {"vae_latent_shape": [16, 2**10, 2**10, 2**10]}])
    with pytest.raises(InputError, match="row 0: vae_latent .* over the limit"):
        open_dataset(tmp_path)


def test_pickles_are_never_loaded(tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(tmp_path / "loaded"), "w")

    save_rows(tmp_path / "data" / "a.parquet", [make_row(0)])
    (tmp_path / "data" / "map_style_cache").mkdir()
    (tmp_path / "data" / "map_style_cache" / "file_info.pkl").write_bytes(pickle.dumps(Marks()))
    repack(tmp_path / "data", tmp_path / "copy")
    assert ids(tmp_path / "data") == ids(tmp_path / "copy") == ["clip0"]
    assert not (tmp_path / "loaded").exists()


def test_a_repacked_dataset_is_the_same_dataset(tmp_path):
    names = ["training_dataset/a.parquet", "training_dataset/b.parquet", "validation_dataset/a.parquet"]
    for number, name in enumerate(names):
        save_rows(tmp_path / "old" / name, [make_row(5 * number + i) | {"note": i} for i in range(5)], "int32")
    assert repack(tmp_path / "old", tmp_path / "new") == 15
    for name in names:
        new = pq.ParquetFile(tmp_path / "new" / name)
        assert new.num_row_groups == 5 and new.read().equals(pq.read_table(tmp_path / "old" / name))
    assert open_dataset(tmp_path / "new").fingerprint == open_dataset(tmp_path / "old").fingerprint
    for output, cause in (("new", "never overwritten"), ("old/new", "twice")):
        with pytest.raises(InputError, match=cause):
            repack(tmp_path / "old", tmp_path / output)


def test_a_repack_that_stops_leaves_no_dataset_and_continues(tmp_path):
    save_rows(tmp_path / "old" / "a.parquet", [make_row(0)])
    (tmp_path / "old" / "b.parquet").write_text("junk")
    with pytest.raises(InputError, match=r"b\.parquet"):
        repack(tmp_path / "old", tmp_path / "new")
    assert not (tmp_path / "new").exists()
    done = next(tmp_path.glob(".*/*/a.parquet")).stat().st_ino
    save_rows(tmp_path / "old" / "b.parquet", [make_row(1)])
    repack(tmp_path / "old", tmp_path / "new")
    assert (ids(tmp_path / "new"), (tmp_path / "new" / "a.parquet").stat().st_ino) == (["clip0", "clip1"], done)


def test_fastvideos_first_validation_files_give_their_embeddings(tmp_path):
    row = make_row(3, None)
    path = save_rows(tmp_path / "a.parquet", [row | NO_LATENTS])
    np.testing.assert_equal(read_embeddings(path, 8), {"caption 3": row["text_embedding"]})
    assert read_embeddings(save_rows(tmp_path / "b.parquet", [{"caption": "a cat"}])) == {}
    with pytest.raises(InputError, match=r"row 0: text_embedding is \[4, 8\]"):
        read_embeddings(path, 16)
