"""A flat bucket on loopback: as much of Cloud Storage's JSON API as gcsfs and TensorStore use."""

import base64
import email
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

NAME = "bucket"


class Reply(NamedTuple):
    status: int
    body: bytes | dict = b""
    headers: tuple = ()


class Bucket(ThreadingHTTPServer):
    """`before(action, name)` sees each "read", "write", "delete" and "list". A status that it returns is the reply."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.before = lambda action, name: None
        self.lock = threading.RLock()
        self._generations, self._counter, self._uploads = {}, itertools.count(1), []

    def handle_error(self, *_):
        """Clients are killed in the middle of their requests."""

    def answer(self, method, path, query, headers, body):
        if path.startswith("/batch"):
            return self._delete_many(body)
        if path.startswith("/upload"):
            return self._upload(path, query, headers, body)
        _, *names = (unquote(part.partition("/")[0]) for part in path.split("/o/"))
        if len(names) == 2:
            return self._copy(*names, is_move="/moveTo/" in path)
        if names and names[0]:
            return self._delete(names[0]) if method == "DELETE" else self._read(names[0], query, headers)
        if path.rstrip("/").endswith("/o"):
            return self._list(query)
        return Reply(200, {"kind": "storage#bucket", "name": NAME})

    def _describe(self, name):
        data, when = self.objects[name], "2026-01-01T00:00:00.000Z"
        return {
            "kind": "storage#object",
            "bucket": NAME,
            "name": name,
            "size": str(len(data)),
            "generation": str(self._generations[name]),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "timeCreated": when,
            "updated": when,
        }

    def _is_stale(self, name, query):
        generation = self._generations[name] if name in self.objects else 0
        return int(query.get("ifGenerationMatch", generation)) != generation

    def _list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        if status := self.before("list", prefix):
            return Reply(status)
        start, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
        names = [name for name in sorted(self.objects) if name.startswith(prefix) and start <= name < end]
        deeper = {name for name in names if delimiter and delimiter in name[len(prefix) :]}
        folders = {name[: name.index(delimiter, len(prefix)) + 1] for name in deeper}
        items = [self._describe(name) for name in names if name not in deeper]
        return Reply(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def _read(self, name, query, headers):
        if status := self.before("read", name) or (name not in self.objects and 404):
            return Reply(status)
        if self._is_stale(name, query):
            return Reply(412)
        data, generation = self.objects[name], self._generations[name]
        if query.get("ifGenerationNotMatch") == str(generation):
            return Reply(304)
        if query.get("alt") != "media":
            return Reply(200, self._describe(name))

        facts = {"generation": generation, "metageneration": 1, "stored-content-length": len(data)}
        about = tuple((f"x-goog-{key}", value) for key, value in facts.items())
        if "Range" not in headers or not data:
            return Reply(200, data, about)
        first, last = headers["Range"].removeprefix("bytes=").split("-")
        places = range(len(data))
        part = places[int(first) : int(last) + 1 if last else None] if first else places[-int(last) :]
        if not part:
            return Reply(416)
        where = ("Content-Range", f"bytes {part[0]}-{part[-1]}/{len(data)}")
        return Reply(206, data[part.start : part.stop], (*about, where))

    def _write(self, name, data, query):
        if status := self.before("write", name) or (self._is_stale(name, query) and 412):
            return Reply(status)
        self.objects[name], self._generations[name] = data, next(self._counter)
        return Reply(200, self._describe(name))

    def _upload(self, path, query, headers, body):
        if "upload_id" in query:
            name, parts, first_query = self._uploads[int(query["upload_id"])]
            parts.append(body)
            if headers.get("Content-Range", "").endswith("/*"):
                return Reply(308, headers=(("Range", f"bytes=0-{sum(map(len, parts)) - 1}"),))
            return self._write(name, b"".join(parts), first_query)
        if query["uploadType"] == "resumable":
            self._uploads.append((query.get("name") or json.loads(body)["name"], [], query))
            location = f"{self.url}{path}?uploadType=resumable&upload_id={len(self._uploads) - 1}"
            return Reply(200, headers=(("Location", location),))
        if query["uploadType"] == "media":
            return self._write(query["name"], body, query)
        message = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\n\n".encode() + body)
        about, data = (part.get_payload(decode=True) for part in message.get_payload())
        return self._write(json.loads(about)["name"], data, query)

    def _copy(self, source, target, is_move):
        if source not in self.objects:
            return Reply(404)
        reply = self._write(target, self.objects[source], {})
        if reply.status != 200:
            return reply
        if is_move:
            del self.objects[source]
            return reply
        return Reply(200, {"done": True, "resource": reply.body})

    def _delete(self, name):
        if status := self.before("delete", name) or (name not in self.objects and 404):
            return Reply(status)
        del self.objects[name]
        return Reply(204)

    def _delete_many(self, body):
        names = map(unquote, re.findall(r"DELETE \S*/o/([^\s?]+)", body.decode()))
        parts = "".join(f"--end\nHTTP/1.1 {self._delete(name).status} Done\n\n" for name in names)
        return Reply(200, f"{parts}--end--".encode(), (("Content-Type", "multipart/mixed; boundary=end"),))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        length, url = int(self.headers.get("Content-Length") or 0), urlsplit(self.path)
        sent = self.rfile.read(length)
        if len(sent) < length:
            raise ConnectionError
        with self.server.lock:
            query = dict(parse_qsl(url.query))
            status, body, headers = self.server.answer(self.command, url.path, query, self.headers, sent)
        if status >= 400:
            body = {"error": {"code": status, "message": f"The mock says {status}."}}
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), (*headers, ("Content-Type", "application/json"))
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *_):
        pass
