"""A double of Cloud Storage's JSON API on loopback, as far as gcsfs and tensorstore use it."""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_PAGE = 20  # the service's is 1000


class Request(NamedTuple):
    method: str
    name: str | None
    """The object's, if the request is about one."""
    sent: int
    """Bytes of the object's contents in the answer."""


class CloudStorage(ThreadingHTTPServer):
    """One bucket, gs://bkt, and gs://private, which refuses everyone."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.generations, self.uploads, self.requests = {}, {}, {}, []
        self.refuses = lambda method, name: False
        self.lock = threading.RLock()
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, cache):
        """Points every client here, and keeps each from looking for credentials or a metadata server."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            "GOOGLE_APPLICATION_CREDENTIALS": str(cache / "no-credentials.json"),
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "true",
            "GCE_METADATA_HOST": self.address,
            "GCE_METADATA_ROOT": self.address,
            "no_proxy": "127.0.0.1",
            "XDG_CACHE_HOME": str(cache),
        }

    def put(self, name, data):
        with self.lock:
            self.objects[name], self.generations[name] = data, time.time_ns() // 1000

    def put_folder(self, prefix, folder):
        for file in folder.rglob("*"):
            if file.is_file():
                self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())

    def below(self, prefix):
        with self.lock:
            return {
                n.removeprefix(f"{prefix}/"): data for n, data in self.objects.items() if n.startswith(f"{prefix}/")
            }

    def get_folder(self, prefix, folder):
        for name, data in self.below(prefix).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder

    def facts(self, name):
        data, moment = self.objects[name], "2026-01-01T00:00:00.000Z"
        facts = {"kind": "storage#object", "bucket": "bkt", "name": name, "size": str(len(data)), "metageneration": "1"}
        facts |= {"generation": str(self.generations[name]), "updated": moment, "timeCreated": moment}
        return facts | {"md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode()}

    def listing(self, query):
        prefix, entries = query.get("prefix", ""), set()
        for name in self.objects:
            if name.startswith(prefix):
                cut = name.find("/", len(prefix)) if query.get("delimiter") else -1
                entries.add((name, False) if cut < 0 else (name[: cut + 1], True))
        rest = sorted(entry for entry in entries if entry[0] > query.get("pageToken", ""))
        page = rest[: min(_PAGE, int(query.get("maxResults", _PAGE)))]
        listing = {
            "items": [self.facts(name) for name, is_folder in page if not is_folder],
            "prefixes": [name for name, is_folder in page if is_folder],
            "nextPageToken": page[-1][0] if len(page) < len(rest) else None,
        }
        return {"kind": "storage#objects"} | {key: value for key, value in listing.items() if value}

    def handle_error(self, request, client_address):
        """Clients that are killed hang up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, answer, headers = self._answer(body)
        if status >= 400:
            answer = {"error": {"code": status, "message": answer}}
        if isinstance(answer, dict):
            answer, headers = json.dumps(answer).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(answer)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass

    def _answer(self, body):
        store, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        route = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o/?)?(.+)?", url.path)
        if route and route[1] == "private":
            return 401, "Anonymous caller does not have storage.objects.list access to the bucket.", {}
        if not route or route[1] != "bkt":
            store.requests.append(Request("STRAY", url.path, 0))
            return 404, "The specified bucket does not exist.", {}
        name = unquote(route[3]) if route[3] else query.get("name")
        if query.get("uploadType") == "multipart":
            boundary = body[: body.index(b"\n")]
            facts, body = (part.partition(b"\n\n")[2][:-1] for part in body.split(boundary)[1:3])
            name = json.loads(facts)["name"]
        elif query.get("uploadType") == "resumable":
            name = json.loads(body)["name"]
            store.uploads[name] = b""
            return 200, b"", {"Location": f"http://{store.address}{url.path}?upload_id=1&name={quote(name)}"}
        if store.refuses(self.command, name):
            return 403, "Access denied.", {}
        answer = (
            self._write(name, query, body) if self.command in ("POST", "PUT") else self._read(name, query, route[2])
        )
        store.requests.append(Request(self.command, name, len(answer[1]) if isinstance(answer[1], bytes) else 0))
        return answer

    def _write(self, name, query, body):
        store = self.server
        if "upload_id" in query:
            body = store.uploads[name] = store.uploads[name] + body
            if self.headers["Content-Range"].rpartition("/")[2] != str(len(body)):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        if self._fails_condition(name, query):
            return 412, "Precondition failed.", {}
        store.put(name, body)
        return 200, store.facts(name), {}

    def _read(self, name, query, of_objects):
        store = self.server
        if name is None:
            return 200, store.listing(query) if of_objects else {"kind": "storage#bucket", "name": "bkt"}, {}
        if name not in store.objects or query.get("generation") not in (None, str(store.generations[name])):
            return 404, "No such object.", {}
        if self._fails_condition(name, query):
            return 412, "Precondition failed.", {}
        if self.command == "DELETE":
            del store.objects[name], store.generations[name]
            return 204, b"", {}
        if query.get("ifGenerationNotMatch") == str(store.generations[name]):
            return 304, b"", {}
        if query.get("alt") != "media":
            return 200, store.facts(name), {}
        data, headers = store.objects[name], {"x-goog-generation": store.generations[name]}
        if "Range" not in self.headers:
            return 200, data, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        span = range(len(data))[
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        ]
        if not span:
            return 416, "The requested range cannot be satisfied.", {}
        return 206, data[span.start : span.stop], headers | {"Content-Range": f"bytes {span[0]}-{span[-1]}/{len(data)}"}

    def _fails_condition(self, name, query):
        return query.get("ifGenerationMatch") not in (None, str(self.server.generations.get(name, 0)))
