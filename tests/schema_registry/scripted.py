"""The part of Confluent's REST API that its Python client uses, with logins and faults on demand.

It is for what Apicurio cannot show. It does not parse schemas, or check their compatibility.
"""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"


class Refusal(Exception):
    """Its arguments are the API's error code and message."""


class ScriptedRegistry:
    """`fault` is an HTTP status, "hang up" or "silence". `login` is the Authorization it wants."""

    def __init__(self, tls=None):
        self.fault = self.login = None
        self.is_read_only = False
        self.descriptors = {}  # what format=serialized gives for each text
        self.requests = []
        self._schemas, self._subjects = [], {}
        self._closed = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.registry = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, method, target, headers, body):
        """A status and JSON data, or None for no answer."""
        path, query = urlsplit(target).path, parse_qs(urlsplit(target).query)
        self.requests.append(f"{method} {path}")
        if path == "/token":
            return self._token(headers)
        if self.fault == "silence":
            self._closed.wait()
        if isinstance(self.fault, str):
            return None
        try:
            if self.fault:
                raise Refusal(self.fault, "Something is wrong")
            if self.login not in (None, headers["Authorization"]):
                raise Refusal(401, "Unauthorized")
            if method == "POST" and headers["Content-Type"] != CONTENT_TYPE:
                raise Refusal(415, "Unsupported Media Type")
            found = self._post(path, json.loads(body)) if method == "POST" else self._get(path)
        except Refusal as refusal:
            code, message = refusal.args
            return int(str(code)[:3]), {"error_code": code, "message": message}
        if query.get("format") == ["serialized"]:
            found = found | {"schema": self.descriptors.get(found["schema"], found["schema"])}
        return 200, found

    def _token(self, headers):
        if headers["Authorization"] != "Basic d29ya2VyOnNlc2FtZS1zZXNhbWU=":  # worker:sesame-sesame
            return 401, {"error": "invalid_client"}
        return 200, {"access_token": "issued-token", "token_type": "Bearer", "expires_in": 3600}

    def _get(self, path):
        if path == "/schemas/types":
            return ["JSON", "PROTOBUF", "AVRO"]
        if match := re.fullmatch(r"/schemas/(id|guid)s/([\w-]+)", path):
            for schema in self._schemas:
                if str(schema[match[1]]) == match[2]:
                    return {name: value for name, value in schema.items() if name != "id"}
            raise Refusal(40403, f"Schema {match[2]} not found")
        if match := re.fullmatch(r"/subjects/([^/]+)/versions(?:/(\d+|latest))?", path):
            versions = self._versions(unquote(match[1]))
            if match[2] is None:
                return [each["version"] for each in versions]
            for each in reversed(versions):
                if match[2] in ("latest", str(each["version"])):
                    return each
            raise Refusal(40402, "Version not found")
        raise Refusal(404, "HTTP 404 Not Found")

    def _post(self, path, given):
        if not (match := re.fullmatch(r"/subjects/([^/]+)(/versions)?", path)):
            raise Refusal(404, "HTTP 404 Not Found")
        subject, registers = unquote(match[1]), bool(match[2])
        if given.get("schemaType") == "AVRO":
            del given["schemaType"]  # the API leaves out its default
        if registers and self.is_read_only:
            raise Refusal(40301, "User is denied operation Write")
        versions = self._subjects.setdefault(subject, []) if registers else self._versions(subject)
        if known := _among(versions, given):
            return known
        if not registers:
            raise Refusal(40403, "Schema not found")
        if (schema := _among(self._schemas, given)) is None:
            schema = given | {"id": len(self._schemas) + 1, "guid": str(uuid.uuid4())}
            self._schemas.append(schema)
        versions.append(schema | {"subject": subject, "version": len(versions) + 1})
        return versions[-1]

    def _versions(self, subject):
        if subject not in self._subjects:
            raise Refusal(40401, f"Subject '{subject}' not found.")
        return self._subjects[subject]


def _among(schemas, given):
    return next((each for each in schemas if given.items() <= each.items()), None)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if answer := self.server.registry.answer(self.command, self.path, self.headers, body):
            data = json.dumps(answer[1]).encode()
            self.send_response(answer[0])
            self.send_header("Content-Type", CONTENT_TYPE)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
