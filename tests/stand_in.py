"""A stand-in for GitHub's API on loopback. What it takes and gives is held to GitHub's published schema."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import jsonschema

OPERATIONS = json.loads((Path(__file__).parent / "github_schema.json").read_text())["operations"]
TOKEN, BOT = "dummy-token", "github-actions[bot]"


def blank(schema):
    kind = schema["type"][0] if isinstance(schema["type"], list) else schema["type"]
    if kind == "object":
        return {name: blank(each) for name, each in schema["properties"].items()}
    return {"string": "", "integer": 1, "boolean": False}[kind]


class StandIn:
    """`faults` holds (method, status, headers, whether the request takes effect all the same), each used once."""

    def __init__(self, prefix="", tls=None):
        self.prefix, self.comments, self.pulls, self.faults, self.requests = prefix, [], [], [], []
        self._ids = iter(range(2**40, 2**41))
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "null")
                status, reply, headers = stand_in.handle(self.command, self.path, self.headers, body)
                data = b"" if status == 204 else json.dumps(reply).encode()
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(data)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST = do_PATCH = do_DELETE = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}{prefix}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def add(self, body, login=BOT):
        comment = blank(OPERATIONS["issues/create-comment"]["response"]) | {"id": next(self._ids), "body": body}
        comment["user"] = login and comment["user"] | {"login": login}
        self.comments.append(comment)
        return comment

    def handle(self, method, path, headers, body):
        self.requests.append((method, path))
        if headers["Authorization"] != f"Bearer {TOKEN}" or not headers["User-Agent"]:
            return 401, {"message": "Bad credentials"}, {}
        if not path.startswith(self.prefix):
            return 404, {"message": "Not Found"}, {}
        if self.faults and self.faults[0][0] == method and "comments" in path:
            _, status, extra, takes_effect = self.faults.pop(0)
            if takes_effect:
                self._route(method, path, body)
            return status, {"message": "Resource not accessible by integration" if status == 403 else "fault"}, extra
        return self._route(method, path, body)

    def _route(self, method, path, body):
        url = urlsplit(path.removeprefix(self.prefix))
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        route = re.sub(r"^/(repos/org/demo|repositories/1)", "", url.path)
        if method in ("POST", "PATCH") and "comments" in route:
            try:
                jsonschema.validate(body, OPERATIONS["issues/create-comment"]["request"])
                assert len(body["body"]) <= 65536
            except (jsonschema.ValidationError, AssertionError):
                return 422, {"message": "Validation Failed"}, {}
        if (method, route) == ("GET", "/issues/7/comments"):
            size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
            link = f'<{self.url}/repositories/1/issues/7/comments?per_page={size}&page={page + 1}>; rel="next"'
            listed = self.comments[(page - 1) * size : page * size]
            return self._valid("list-comments", 200, listed, {"Link": link} if page * size < len(self.comments) else {})
        if (method, route) == ("POST", "/issues/7/comments"):
            return self._valid("create-comment", 201, self.add(body["body"]))
        for comment in self.comments:
            if route == f"/issues/comments/{comment['id']}" and method == "PATCH":
                comment["body"] = body["body"]
                return self._valid("update-comment", 200, comment)
            if route == f"/issues/comments/{comment['id']}" and method == "DELETE":
                self.comments.remove(comment)
                return 204, None, {}
        if route == "/pulls/7" and self.pulls:
            return 200, self.pulls[0], {}
        if route == "/pulls" or route.startswith("/commits/"):
            return 200, [pull for pull in self.pulls if query.get("head") == pull["head"].get("label")], {}
        if route == "/user":
            return 403, {"message": "Resource not accessible by integration"}, {}
        if route == "/graphql":
            return 200, {"data": {"viewer": {"login": BOT}}}, {}
        return 404, {"message": "Not Found"}, {}

    def _valid(self, operation, status, reply, headers=None):
        jsonschema.validate(reply, OPERATIONS[f"issues/{operation}"]["response"])
        return status, reply, headers or {}
