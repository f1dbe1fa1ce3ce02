"""Prompts to text-only rows: a dataset for methods that need no clips, or one file for validation."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxvideo import cluster
from jaxvideo.data import open_writer
from jaxvideo.data.parquet_file import index_file
from jaxvideo.data.schema import ENCODERS_KEY, NEGATIVE_CAPTION, NEGATIVE_TEXT, SPLIT_KEY, TEXT, tensor_columns
from jaxvideo.errors import InputError
from jaxvideo.inference.prompts import Prompt, read_prompts
from jaxvideo.models.encoder_records import record_encoders
from jaxvideo.models.family import Family
from jaxvideo.preprocessing.encode import embed
from jaxvideo.preprocessing.omissions import describe_cut_captions, overlong_captions
from jaxvideo.preprocessing.store import Record, open_store
from jaxvideo.preprocessing.summary import Summary
from jaxvideo.runs.record import SamplingRecord
from jaxvideo.storage import AnyPath, check_writable


def preprocess_prompts(family: Family, input: Path, output: AnyPath) -> Summary:
    """Make `output` hold one row for each prompt in the file, encoding only those that it lacks."""
    prompts, origin = _by_id(read_prompts(input)), str(input.resolve())
    with open_store(output, {"rows": "prompts"}, family) as store:
        store.team.agree(list(prompts), "prompts")
        stored = store.records
        gone = stored.keys() - prompts.keys()
        if gone and all(record["folder"] != origin for record in stored.values()):
            raise InputError(
                f"{output} was made from the prompts in {stored[min(gone)]['folder']}, {len(gone)} of which are not in "
                f"{input}. Give a new output folder; training can read several."
            )
        if prompts.keys() - stored.keys():
            store.check_encoders()
        restored = store.restore(lambda record: record["file"] in prompts)
        new = {id: prompt.caption for id, prompt in prompts.items() if id not in stored and id not in restored}
        own = dict(store.team.share(list(new.items())))
        overlong = overlong_captions(family, own.values())

        def record(id: str) -> Record:
            return {"file": id, "folder": origin} | ({"tokens": overlong[own[id]]} if own[id] in overlong else {})

        store.add(
            ({"id": id, "caption": caption, TEXT: text}, record(id))
            for (id, caption), text in zip(own.items(), embed(family, list(own.values())), strict=True)
        )
        store.set_aside(gone)
        statuses = dict.fromkeys(new, "encoded") | dict.fromkeys(restored, "restored")
        store.write_report(
            {"file": prompt.source, "status": statuses.get(id, "unchanged"), "id": id} for id, prompt in prompts.items()
        )
    tokens = {prompts[id].source: one["tokens"] for id, one in store.records.items() if "tokens" in one}
    omissions = describe_cut_captions(tokens, family.text_length)
    return Summary(output, len(prompts), len(new), omissions=omissions, set_aside=len(gone), restored=len(restored))


def preprocess_validation(family: Family, defaults: SamplingRecord, input: Path, output: AnyPath) -> Summary:
    """Write the prompts in order, each with its own settings, and each negative prompt's embedding once."""
    if input.is_dir():
        raise InputError(f"{output} names one file, which only a prompt file makes. For clips, give an output folder.")
    check_writable(output)
    if output.exists() and not _is_validation_file(output):
        raise InputError(f"{output} exists, and is not a validation file that preprocess wrote. Give another name.")
    prompts = _by_id(read_prompts(input))
    if cluster.is_leader():
        _write_validation(family, defaults, prompts, output)
    cluster.wait_for_all()
    overlong = overlong_captions(family, (prompt.caption for prompt in prompts.values()))
    tokens = {prompt.source: overlong[prompt.caption] for prompt in prompts.values() if prompt.caption in overlong}
    return Summary(output, len(prompts), len(prompts), omissions=describe_cut_captions(tokens, family.text_length))


def _write_validation(family: Family, defaults: SamplingRecord, prompts: dict[str, Prompt], output: AnyPath) -> None:
    negatives = [prompt.record(defaults, family.geometry).negative_prompt for prompt in prompts.values()]
    settings = list(map(_own_settings, prompts.values()))
    types = {name: pa.infer_type([own[name] for own in settings]) for name in settings[0]}
    columns = {name: kind for name, kind in types.items() if kind != pa.null()}
    columns |= {NEGATIVE_CAPTION: pa.string()} | tensor_columns(NEGATIVE_TEXT)

    first_use = {negative: id for id, negative in reversed(list(zip(prompts, negatives, strict=True)))}
    negative_of = {id: negative for negative, id in first_use.items()}
    texts = [
        text for id, prompt in prompts.items() for text in (prompt.caption, negative_of.get(id)) if text is not None
    ]
    embeddings = embed(family, texts)
    with open_writer(output, model=family.folder.name, text_only=True, columns=columns) as writer:
        for (id, prompt), own in zip(prompts.items(), settings, strict=True):
            row = {"id": id, "caption": prompt.caption, TEXT: next(embeddings), **own}
            if id in negative_of:
                row |= {NEGATIVE_CAPTION: negative_of[id], NEGATIVE_TEXT: next(embeddings)}
            writer.write(row)
        writer.annotate(SPLIT_KEY, "validation")
        writer.annotate(ENCODERS_KEY, json.dumps(record_encoders(family, text_only=True)))


def _own_settings(prompt: Prompt) -> dict[str, Any]:
    """An image's path is made absolute, since the new file may be in another folder."""
    settings = prompt.model_dump(exclude={"caption", "source"})
    return settings | {"image_path": prompt.image_path and str(prompt.image_path.absolute())}


def _is_validation_file(path: AnyPath) -> bool:
    try:
        return index_file(path)["metadata"].get(SPLIT_KEY) == "validation"
    except InputError:
        return False


def _by_id(prompts: Sequence[Prompt]) -> dict[str, Prompt]:
    """An id comes from the words, so that it survives lines being added above. A repeated prompt is numbered."""
    found, repeats = {}, Counter()
    for prompt in prompts:
        digest = hashlib.sha256(prompt.caption.encode()).hexdigest()[:16]
        repeats[digest] += 1
        found[digest if repeats[digest] == 1 else f"{digest}-{repeats[digest]}"] = prompt
    return found
