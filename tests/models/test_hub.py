"""Downloads, by the real client from a hub on loopback."""

import errno
import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants, file_download
from safetensors.numpy import load_file, save_file

from jaxvideo import InputError
from jaxvideo.errors import ResourceError
from jaxvideo.runs import open_model

NAME, COMMIT = "Wan-AI/Wan2.1-T2V-14B-Diffusers", "ab" * 20
STALE = "diffusion_pytorch_model"


def write_shards(folder, stem, tensors):
    places = {name: f"{stem}-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.fixture(scope="module")
def repository(wan_folder, tmp_path_factory):
    """Its text encoder has a stale second set of shards, as that of Lightricks/LTX-2 has."""
    folder = shutil.copytree(wan_folder, tmp_path_factory.mktemp("hub") / "model") / "text_encoder"
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    write_shards(folder, "model", tensors)
    write_shards(folder, STALE, {name: -tensor for name, tensor in tensors.items()})
    return folder.parent


@pytest.fixture
def fetched(repository, tmp_path, monkeypatch):
    """The names of the files that the hub has sent."""
    files = {path.relative_to(repository).as_posix(): path for path in repository.rglob("*") if path.is_file()}
    sent = []

    def digest(name):
        return hashlib.sha1(files[name].read_bytes()).hexdigest()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path, headers = unquote(urlsplit(self.path).path), {"X-Repo-Commit": COMMIT}
            if "/resolve/" in path:
                name = path.partition("/resolve/")[2].partition("/")[2]
                body, headers["ETag"] = files[name].read_bytes(), f'"{digest(name)}"'
                sent.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                rows = [
                    {"type": "file", "path": n, "size": p.stat().st_size, "oid": digest(n)} for n, p in files.items()
                ]
                body = json.dumps(rows).encode()
            else:
                body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
            self.send_response(200)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, format, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield sent
        server.shutdown()


def test_only_the_weights_in_use_are_fetched_and_then_need_no_network(fetched, wan_folder, monkeypatch):
    family, record = open_model(NAME)
    assert (record.shift, record.guidance, record.height, record.width) == (5, 5, 720, 1280)
    assert not family.folder.has_weights("text_encoder")
    expected = open_model(wan_folder)[0].signature("text_encoder")
    assert family.signature("text_encoder") == expected
    large = sorted(name for name in fetched if not name.endswith(".json") and not name.startswith("tokenizer/"))
    assert large == [f"text_encoder/model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(NAME)[0].signature("text_encoder") == expected
    with pytest.raises(InputError, match="hub did not serve it"):
        open_model(NAME)[0].signature("vae")


def test_a_copy_leaves_out_stale_shards_and_pickles(repository):
    names = [file.name for file in open_model(repository)[0].folder.component_files("text_encoder")]
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert names == ["config.json", *shards, "model.safetensors.index.json"]


def test_space_is_checked_before_a_download(fetched, repository, monkeypatch):
    family, size = open_model(NAME)[0], sum(f.stat().st_size for f in repository.glob("text_encoder/model-*"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size - 1))
    with pytest.raises(InputError, match="text_encoder/ of .* HF_HOME"):
        family.load_text_encoder(np.float32)
    assert all(name.endswith(".json") for name in fetched)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size))
    assert family.folder.component("text_encoder") and family.folder.has_weights("text_encoder")


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError(f"IO Error: {os.strerror(errno.ENOSPC)}")]
)
def test_a_disk_that_fills_is_not_called_a_network_fault(fetched, monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    family, _ = open_model(NAME)
    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(InputError, match="filled up.*HF_HOME") as raised:
        family.load_autoencoder(np.float32)
    assert "network" not in str(raised.value)


def test_a_broken_download_is_no_mistake_in_the_input_and_running_again_cures_it(fetched):
    family, _ = open_model(NAME)
    broken = mock.patch.object(file_download, "http_get", side_effect=ConnectionError("reset by peer"))
    with broken, pytest.raises(ResourceError, match="reset by peer.*again"):
        family.folder.component("vae")
    assert family.folder.component("vae") and family.folder.has_weights("vae")
