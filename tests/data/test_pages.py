import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxvideo.data import open_dataset, pages
from jaxvideo.data.pages import PagedColumn
from jaxvideo.errors import InputError
from jaxvideo.storage import Stamp, disk
from tests.data.files import make_row, save_rows, to_cells


@pytest.mark.parametrize("seed", range(60))
def test_every_cell_is_what_pyarrow_wrote(tmp_path, seed, monkeypatch):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    nullable, rows = pick(True, True, False), pick(1, 9, 70, 300)
    values = [random.bytes(pick(0, 3, 50, 5000)) for _ in range(pick(1, 4, 300))] + [None] * nullable
    cells = [pick(*values) for _ in range(rows)]
    table = pa.table(
        {"n": [[1, 2]] * rows, "x": cells},
        pa.schema([("n", pa.list_(pa.int8())), pa.field("x", pa.binary(), nullable)]),
    )
    pq.write_table(
        table,
        path := tmp_path / "a.parquet",
        compression=pick("none", "zstd", "snappy", "gzip", "lz4"),
        data_page_version=pick("1.0", "2.0"),
        use_dictionary=pick(True, False),
        dictionary_pagesize_limit=pick(100, 2**20),
        data_page_size=pick(100, 2**20),
        write_batch_size=pick(2, 1024),
        row_group_size=pick(1, 64, 1000),
        write_page_checksum=pick(True, False),
    )
    monkeypatch.setattr(pages, "_LARGE_PAGE", pick(1000, 2**30))
    footer = pq.read_metadata(path)
    column, sizes = (
        PagedColumn.of(path, footer, "x"),
        [footer.row_group(n).num_rows for n in range(footer.num_row_groups)],
    )
    with pa.OSFile(str(path)) as file:
        read = [column.read(file, group, row, size) for group, size in enumerate(sizes) for row in range(size)]
    assert [cell if cell is None else cell.to_pybytes() for cell in read] == cells


def test_a_row_of_a_shared_group_costs_only_its_own_page(tmp_path):
    rows = [make_row(i, (4, 4, 16, 16)) for i in range(64)]
    table = pa.concat_tables([pa.Table.from_pylist(list(map(to_cells, rows[i : i + 2]))) for i in range(0, 64, 2)])
    pq.write_table(
        table, path := tmp_path / "a.parquet", compression="none", data_page_size=1, dictionary_pagesize_limit=1
    )
    data = bytearray(path.read_bytes())
    start = data.index(rows[10]["vae_latent"].tobytes())
    data[start - 4 : start] = b"\xff\xff\xff\x00"
    path.write_bytes(data)
    dataset = open_dataset(path)
    np.testing.assert_equal([dataset[i] for i in (0, 9, 12, 63)], [rows[i] for i in (0, 9, 12, 63)])
    with pytest.raises(InputError, match="row 10, column vae_latent_bytes"):
        dataset[10]


@pytest.mark.parametrize(
    "options",
    [{"use_dictionary": False, "column_encoding": {"vae_latent_bytes": "DELTA_BYTE_ARRAY"}}, {"compression": "brotli"}],
)
def test_other_encodings_and_codecs_are_left_to_pyarrow(tmp_path, options):
    rows = [make_row(i) | {"id": i} for i in range(3)]
    np.testing.assert_equal(list(open_dataset(save_rows(tmp_path / "a.parquet", rows, **options))), rows)


def test_large_shared_pages_are_pointed_out_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pages, "_LARGE_PAGE", 1000)
    assert len(list(open_dataset(save_rows(tmp_path / "a.parquet", map(make_row, range(20)))))) == 20
    assert caplog.text.count("data repack") == 1


@pytest.mark.parametrize("compression", ["none", "zstd", "snappy"])
def test_damage_anywhere_in_a_checked_file_gives_the_right_row_or_a_message(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(disk, "_stamp", lambda status: Stamp(status.st_size, ""))  # decay leaves a file's times alone
    rows = [make_row(i) for i in range(3)]
    path = save_rows(tmp_path / "a.parquet", rows, compression=compression, write_page_checksum=True)
    whole, dataset, random, refused = path.read_bytes(), open_dataset(path), np.random.default_rng(0), 0
    dataset[0]
    for place in random.integers(4, len(whole) - 8 - pq.read_metadata(path).serialized_size, 150):
        path.write_bytes(whole[:place] + random.bytes(1) + whole[place + 1 :])
        try:
            np.testing.assert_equal(dataset.read(2, ["vae_latent"])["vae_latent"], rows[2]["vae_latent"])
        except InputError:
            refused += 1
    assert 0 < refused < 150
