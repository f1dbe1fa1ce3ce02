import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxvideo.errors import InputError
from jaxvideo.preprocessing.inputs import find_inputs
from jaxvideo.preprocessing.manifests import is_manifest

CAPTIONS = {"videos/a.mp4": "a cat, running; “fast”", "videos/Café.MOV": "一只猫"}
FASTVIDEO = json.dumps([{"path": f[7:], "cap": [c, "other"], "fps": 1} for f, c in CAPTIONS.items()], indent=1)
FORMS = {
    "metadata.csv": "file_name,text\n" + "".join(f'{file},"{caption}"\n' for file, caption in CAPTIONS.items()),
    "metadata.jsonl": "".join(json.dumps({"file_name": file, "caption": c}) + "\n" for file, c in CAPTIONS.items()),
    "videos2caption.json": FASTVIDEO,
    "dataset.json": json.dumps([{"caption": c, "media_path": file} for file, c in CAPTIONS.items()], indent=1),
    "captions.json": json.dumps(CAPTIONS, indent=1, ensure_ascii=False).replace("\n}", ",\n}"),
    "dataset.tsv": "about\tclip\ttext\n" + "".join(f'"12\t{file}\t{c}\n' for file, c in CAPTIONS.items()),
    "video.txt": "\n".join(CAPTIONS) + "\n",
    "merge.txt": "data/moved/videos,data/moved/list.json\n",
    "videos.txt": "\n".join(CAPTIONS) + "\n",
}
SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n") + " \n",
    "case": lambda text: text.replace("a.mp4", "A.MP4").replace("file_name", "File Name").replace("Café", "cafe\u0301"),
}


def make(folder, files):
    for name, text in (dict.fromkeys(CAPTIONS, "") | files).items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def find(path):
    inputs, problems = find_inputs(path)
    return {input.file: input.caption for input in inputs}, problems


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_captions_however_it_is_saved(tmp_path, name, saved):
    make(
        tmp_path, {name: SAVED[saved](FORMS[name]), "list.json": FASTVIDEO, "prompt.txt": "\n".join(CAPTIONS.values())}
    )
    assert find(tmp_path) == find(tmp_path / name) == (CAPTIONS, {})
    assert is_manifest((tmp_path / name).rename(tmp_path / f"my {name}"))


def test_separators_of_cells_and_of_paths(tmp_path):
    make(tmp_path / "deep", {"metadata.csv": "Video;Prompt\nvideos\\a.mp4;one, two\n./videos/Café.MOV;\n"})
    assert find(tmp_path) == ({"deep/videos/a.mp4": "one, two", "deep/videos/Café.MOV": ""}, {})


def test_a_blank_line_that_lines_up_is_an_empty_caption(tmp_path):
    make(tmp_path, {"videos.txt": FORMS["videos.txt"], "prompt.txt": "\na dog\n"})
    assert find(tmp_path) == (dict(zip(CAPTIONS, ["", "a dog"], strict=True)), {})


def test_entries_that_cannot_be_used_are_named(tmp_path):
    entries = [("a.mp4", "one"), ("a.mp4", "two"), ("gone.mp4", "x"), ("Café.MOV", None), ("b.mp4", "\ud83d")]
    manifest = json.dumps([{"path": path, "cap": caption} for path, caption in entries])
    make(
        tmp_path, {"videos2caption.json": manifest, "videos/b.mp4": "", "unlisted.mp4": "", "c.mp4": "", "c.txt": "own"}
    )
    inputs, problems = find(tmp_path)
    assert inputs == {"videos/a.mp4": "one", "c.mp4": "own"}
    causes = ["entry 2 lists videos/a.mp4 again", "entry 3 lists", "entry 4 has no caption", "entry 5", "unlisted.mp4"]
    assert all(cause in problem for cause, problem in zip(causes, problems.values(), strict=True))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"metadata.csv": "file_name,text\na.mp4,café\n".encode("cp1252")}, "not UTF-8"),
        ({"metadata.csv": "file_name,text\na.mp4,one, two\n"}, "line 2: more cells"),
        ({"metadata.csv": "file_name,about\na.mp4,one\n"}, "line 2 has no caption"),
        ({"metadata.csv": "clip,text\na,one\n"}, "line 2 names no file"),
        ({"metadata.jsonl": '{"file_name" "a.mp4"}'}, "line 1: not JSON"),
        ({"metadata.jsonl": "[" * 900 + "]" * 900}, "line 1 nests"),
        ({"videos2caption.json": "[" * 100_000}, "nests"),
        ({"videos2caption.json": f"[{'1' * 5000}]"}, "thousands of digits"),
        ({"metadata.csv": "file_name,text,Text\na.mp4,one,two\n"}, "two columns called text"),
        ({"metadata.csv": 'file_name,text\na.mp4,"one\nb.mp4,two\n'}, "line 2: unexpected end"),
        ({"videos.txt": "a.mp4\nb.mp4\nc.mp4", "caption.txt": "a\n\nc\nd"}, "caption.txt, line 2 is blank"),
        ({"videos.txt": FORMS["videos.txt"]}, "prompt.txt"),
        ({"videos.txt": FORMS["videos.txt"], "prompt.txt": "one\n"}, "2 clips, but .* has 1 captions"),
        ({"videos.txt": "a.mp4|a cat\nb.mp4|a dog\n"}, "Save it as .csv"),
        ({"merge.txt": "videos"}, "a comma and a .json"),
        ({"merge.txt": "videos,gone.json"}, "names gone.json"),
    ],
)
def test_a_manifest_that_cannot_be_read_says_why(tmp_path, files, cause):
    make(tmp_path, files)
    with pytest.raises(InputError, match=cause):
        find(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "a cat\na poster that says cat.png\na dog\n"),
        ("a.csv", "caption,file\na cat,notes.md\n"),
        ("a.json", '{"data": [{"caption": "a cat", "image_path": null, "video_path": null}]}'),
    ],
)
def test_prompts_are_not_taken_for_a_manifest(tmp_path, name, text):
    make(tmp_path, {name: text})
    assert not is_manifest(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"caption": "a cat", "image_path": "a.png"}'),
        ("a.csv", "caption,clip\na cat,\na dog,\na bird,gone.mp4\n"),
        ("a.csv", "caption,video\na cat,0001\n"),
        ("a.txt", "a.mp4|a cat\nb.mp4|a dog\n"),
        ("a.txt", "one\ntwo\nvideos/a.mp4\n"),
    ],
)
def test_one_clip_makes_a_file_a_manifest(tmp_path, name, text):
    make(tmp_path, {name: text})
    assert is_manifest(tmp_path / name)


def test_a_parquet_table_of_clips_is_refused(tmp_path):
    pq.write_table(pa.table({"caption": ["a cat"], "video": ["a.mp4"]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="column video"):
        is_manifest(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("rows", "captions"),
    [
        ('videos/a.mp4\t"Go, she said\nvideos/Café.MOV\ta 12"\n', ['"Go, she said', 'a 12"']),
        ('videos/a.mp4\t"Go" she said\nvideos/Café.MOV\tx\n', ['"Go" she said', "x"]),
        ('videos/a.mp4\t"""Go""\nshe said"\nvideos/Café.MOV\tx\n', ['"Go"\nshe said', "x"]),
    ],
)
def test_quotes_in_tab_separated_files_from_scripts_and_spreadsheets(tmp_path, rows, captions):
    make(tmp_path, {"a.tsv": f"file\tcaption\n{rows}"})
    assert find(tmp_path / "a.tsv") == (dict(zip(CAPTIONS, captions, strict=True)), {})


def test_a_caption_file_that_contradicts_the_manifest_is_refused_and_each_remedy_works(tmp_path):
    make(tmp_path, {"metadata.csv": FORMS["metadata.csv"], "videos/a.txt": "corrected"})
    with pytest.raises(InputError, match=r"a\.txt differs from the caption in .*metadata\.csv"):
        find(tmp_path)
    assert find(tmp_path / "metadata.csv")[0] == CAPTIONS
    assert {one.file: one.caption for one in find_inputs(tmp_path, legacy=True)[0]} == CAPTIONS
    (tmp_path / "metadata.csv").unlink()
    assert find(tmp_path)[0] == {"videos/a.mp4": "corrected"}


def test_files_that_only_have_a_manifests_name_are_not_one(tmp_path):
    make(tmp_path, {"video.mp4": "", "video.txt": "a cat", "dataset.json": '{"repeats": 3}'})
    inputs, problems = find(tmp_path)
    assert inputs == {"video.mp4": "a cat"}
    assert "dataset.json has the captions, give it as --input" in problems["videos/a.mp4"]
