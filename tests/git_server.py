"""A stand-in for a private git server on loopback: it answers only to the job's token."""

import base64
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stand_in import TOKEN

AUTHORIZATION = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()


class GitServer:
    """It serves each repository under `folder`. `requests` holds every path, and whether it came with the token."""

    def __init__(self, folder):
        self.folder, self.requests = folder, []
        folder.mkdir(parents=True, exist_ok=True)
        server = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                status, headers, reply = server.handle(self.command, self.path, self.headers, body)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(reply)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(reply)

            do_GET = do_POST = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def publish(self, project, name):
        """Serve the project's main branch as it is now, and return its address."""
        bare = self.folder / name
        subprocess.run(["git", "init", "-q", "--bare", "-b", "main", bare], check=True)
        for setting in ("uploadpack.allowFilter", "uploadpack.allowAnySHA1InWant", "http.receivepack"):
            subprocess.run(["git", "-C", bare, "config", setting, "true"], check=True)
        project.git("push", "-q", "--no-verify", "--force", bare, "HEAD:refs/heads/main")
        return f"{self.url}/{name}"

    def handle(self, method, path, headers, body):
        self.requests.append((path, allowed := headers.get_all("Authorization") == [AUTHORIZATION]))
        if not allowed:
            return 401, {"WWW-Authenticate": 'Basic realm="stand-in"'}, b""
        variables = {"GIT_PROJECT_ROOT": str(self.folder), "GIT_HTTP_EXPORT_ALL": "1", "REQUEST_METHOD": method}
        variables |= dict(zip(("PATH_INFO", "QUERY_STRING"), path.partition("?")[::2], strict=True))
        variables |= {"CONTENT_TYPE": headers["Content-Type"] or "", "GIT_PROTOCOL": headers["Git-Protocol"] or ""}
        variables |= {"HTTP_CONTENT_ENCODING": headers["Content-Encoding"] or "", "PATH": os.environ["PATH"]}
        done = subprocess.run(["git", "http-backend"], input=body, capture_output=True, env=variables)
        head, _, reply = done.stdout.partition(b"\r\n\r\n")
        fields = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(fields.pop("Status", "200").split()[0]), fields, reply


def clone(url, folder, *options):
    """As actions/checkout does with `persist-credentials: false`."""
    subprocess.run(
        ["git", "-c", f"http.extraheader=Authorization: {AUTHORIZATION}", "clone", "-q", *options, url, folder],
        check=True,
    )
