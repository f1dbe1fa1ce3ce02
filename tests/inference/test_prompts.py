import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxvideo import InputError
from jaxvideo.inference.prompts import read_prompts

ROWS = [{"caption": "a cat, café; 猫", "num_inference_steps": 8, "image_path": None}, {"caption": "a dog"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", json.dumps({"data": ROWS})),
        ("p.JSON", "\ufeff" + json.dumps(ROWS)),
        ("p.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("p.csv", 'caption,num_inference_steps,notes\n"a cat, café; 猫",8,x\na dog,,\n'),
        ("p.csv", '\ufeff\r\n Prompt ;Steps\r\n"a cat, café; 猫"; 8\r\n;\r\na dog\r\n'),
        ("p.tsv", "caption\tsteps\na cat, café; 猫\t8\na dog\t\n"),
        ("p.parquet", None),
    ],
)
def test_every_form_gives_the_same_prompts(tmp_path, name, text):
    if text is None:
        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(text.encode())
    assert [(p.caption, p.steps) for p in read_prompts(tmp_path / name)] == [("a cat, café; 猫", 8), ("a dog", None)]


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    (tmp_path / "p.txt").write_bytes("\ufeffa cat \r\n\r\n# a dog\r\n".encode())
    assert [prompt.caption for prompt in read_prompts(tmp_path / "p.txt")] == ["a cat", "# a dog"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.txt", b"caf\xe9", "not UTF-8"),
        ("p.csv", b"caption\na cat, a dog\n", "line 2: more cells than the header"),
        ("p.csv", b"text\na cat\n", "line 2: no caption"),
        ("p.csv", b"caption,height\na cat,tall\n", "line 2: height: .*'tall'"),
        ("p.json", b'[{"caption": "a", "control_video_path": "a.mp4"}]', "entry 1: control_video_path is set"),
        ("p.csv", b"caption,negative_promt\na,b\n", "line 2: .*'negative_promt'. Did you mean 'negative_prompt'"),
        ("p.csv", b"caption,cfg,guidance\na,2,3\n", "line 2: guidance and another column both set guidance"),
        ("p.csv", b'caption,timesteps\na,"500,900"\n', "line 2: timesteps must fall"),
        ("p.json", b'{"data": [', "Cannot read"),
        ("p.jsonl", b'"a cat"\n{"caption": ', "line 2"),
        ("p.parquet", b"not parquet", "Cannot read the prompts"),
        ("p.docx", b"", "not a list or a table"),
    ],
)
def test_faults_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / name)


def test_the_usual_names_of_settings_are_read(tmp_path):
    (tmp_path / "p.csv").write_text(
        'Prompt,Negative,CFG,Frames,FPS,timesteps,notes\na cat,blur,2.5,9,30,"1000, 500",x\n'
    )
    [prompt] = read_prompts(tmp_path / "p.csv")
    assert (prompt.negative_prompt, prompt.guidance, prompt.num_frames, prompt.fps) == ("blur", 2.5, 9, 30)
    assert prompt.timesteps == (1000, 500)


@pytest.mark.parametrize("clip", [{"video_path": "absent.mp4", "fps": 30}, {"duration_sec": 0, "fps": 0, "height": 0}])
def test_what_fastvideo_says_of_a_source_clip_is_no_setting(tmp_path, clip):
    (tmp_path / "p.json").write_text(json.dumps({"data": [{"caption": "a cat"} | clip]}))
    [prompt] = read_prompts(tmp_path / "p.json")
    assert prompt.model_dump(exclude_none=True, exclude={"source"}) == {"caption": "a cat"}
