"""Receivers of alerts on loopback: the real Alertmanager, and a webhook that records what it is sent."""

import json
import shutil
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.data import missing
from tests.support.waiting import free_port, listening, wait_until


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        hook = self.server.hook
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(body) if self.headers.get_content_type() == "application/json" else body
        status = hook.answer(body)
        if status == 200:
            hook.headers = self.headers
            hook.bodies.append(body)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", "7" if status == 429 else "")
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()


class Hook:
    """`bodies` holds what it accepted. Replace `answer` to make it refuse or hang."""

    def __init__(self):
        self.bodies, self.headers, self.answer = [], None, lambda body: 200
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hook = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Alertmanager:
    """Its `url` is known before it is entered, so a test can begin with it down."""

    def __init__(self, folder, forward_to=None):
        self._program = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
        if not self._program:
            missing("Alertmanager is not installed")
        self._folder, self._port = folder, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        route = {"receiver": "test", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
        receiver = {"name": "test", "webhook_configs": [{"url": forward_to}] if forward_to else []}
        (folder / "alertmanager.yml").write_text(json.dumps({"route": route, "receivers": [receiver]}))

    def __enter__(self):
        flags = [f"--config.file={self._folder}/alertmanager.yml", f"--storage.path={self._folder}/alerts"]
        flags += [
            f"--web.listen-address=127.0.0.1:{self._port}",
            "--cluster.listen-address=",
            "--log.level=error",
        ]
        self._process = subprocess.Popen([self._program, *flags])
        wait_until(lambda: listening(self._port), "Alertmanager to listen")
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def firing(self):
        with urllib.request.urlopen(f"{self.url}/api/v2/alerts") as response:
            return json.load(response)
