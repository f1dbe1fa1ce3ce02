import itertools
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxvideo.cli import execute
from jaxvideo.data import Loader, open_dataset, open_writer, repack
from jaxvideo.data import dataset as dataset_module
from tests.data.files import make_row, save_rows

ROWS = [make_row(number, (4, 1 + number % 2, 2, 2)) for number in range(12)]


def loader(source):
    return Loader(source if isinstance(source, list) else open_dataset(source), batch_size=2, seed=0, max_text_length=8)


def write(path, rows):
    with open_writer(path, model="org/model") as writer:
        for row in rows:
            writer.write(row)
    return path


@pytest.mark.parametrize("seed", range(4))
def test_the_same_rows_in_any_shards_are_the_same_data(tmp_path, seed):
    random = np.random.default_rng(seed)
    for number, part in enumerate(np.split(random.permutation(12), np.sort(random.choice(range(1, 12), 3, False)))):
        save = (write, save_rows)[number % 2]
        save(tmp_path / "shuffled" / f"{number}.parquet", [ROWS[row] for row in part])
    whole, shuffled = loader(write(tmp_path / "a.parquet", ROWS)), loader(tmp_path / "shuffled")
    assert shuffled.continues(whole.fingerprint)
    assert [shuffled.ids(number) for number in range(12)] == [whole.ids(number) for number in range(12)]


@pytest.mark.parametrize("name", ["vae_latent", "text_embedding"])
@pytest.mark.parametrize("save", [write, save_rows, lambda path, rows: rows])
def test_one_other_value_is_other_data(tmp_path, name, save):
    changed = [*ROWS[:-1], ROWS[-1] | {name: ROWS[-1][name].copy()}]
    changed[-1][name].flat[-1] += 1
    before = loader(save(tmp_path / "a.parquet", ROWS)).fingerprint
    assert not loader(save(tmp_path / "a.parquet", changed)).continues(before)
    assert loader(save(tmp_path / "a.parquet", ROWS)).continues(before)


@pytest.mark.parametrize("read", [pq.read_table, lambda path: pq.ParquetFile(path).read()])
def test_digests_do_not_outlive_an_edit_with_pyarrow(tmp_path, read):
    before = loader(path := write(tmp_path / "a.parquet", ROWS)).fingerprint
    table = read(path)
    column = table.schema.get_field_index("caption")
    pq.write_table(table.set_column(column, "caption", pa.array(["other"] * 12)), path, row_group_size=1)
    assert not loader(path).continues(before)


def test_rows_that_differ_at_each_read_still_continue():
    class Augmented(list):
        noise = itertools.count()

        def __getitem__(self, index):
            return ROWS[index] | {"vae_latent": ROWS[index]["vae_latent"] + next(self.noise)}

    assert loader(Augmented(ROWS)).continues(loader(Augmented(ROWS)).fingerprint)


def test_a_huge_dataset_without_digests_is_not_read_whole_and_continues_on_its_repacked_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "_MOST_BYTES_TO_DIGEST", 0)
    path = save_rows(tmp_path / "old" / "a.parquet", ROWS[::-1])
    old = loader(path.parent)
    os.utime(path, (0, 0))
    repack(path.parent, tmp_path / "new")
    new = loader(tmp_path / "new")
    assert old.source.files[0].digests is None and new.continues(old.fingerprint)
    assert [new.ids(number) for number in range(12)] == [old.ids(number) for number in range(12)]


@pytest.mark.parametrize("place", [".", "link"])
def test_a_repack_goes_into_the_working_folder_or_through_a_link(tmp_path, monkeypatch, place):
    save_rows(tmp_path / "old" / "a.parquet", ROWS)
    (tmp_path / "new").mkdir()
    (tmp_path / "link").symlink_to("new")
    monkeypatch.chdir(tmp_path / "new" if place == "." else tmp_path)
    repack(tmp_path / "old", place)
    assert len(open_dataset(place)) == 12 and (tmp_path / "link").is_symlink()
    assert (tmp_path / "new" / "a.parquet").stat().st_mode == (tmp_path / "old" / "a.parquet").stat().st_mode


def test_a_mapping_on_the_command_line_is_not_split_at_its_colons(tmp_path, capsys):
    a, b = (write(tmp_path / f"{name}.parquet", ROWS) for name in "ab")
    assert execute(["data", "inspect", f"{{{a}: 2, {b}: 1}}"]) == 0
    assert capsys.readouterr().out.startswith("Rows       36\n")
