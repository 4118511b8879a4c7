"""ClickHouse over HTTP: a container where Docker runs, and elsewhere a front on the embedded engine.

The front is for tests only. It is a process of its own, since chDB allows one folder in each, and speaks
as much of the server's HTTP interface as clickhouse-connect uses. It can also be down, slow or full.
"""

import argparse
import base64
import contextlib
import re
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
import zstandard

from tests.support.data import ROOT
from tests.support.kafka import docker_runs
from tests.support.waiting import free_port, listening, wait_until

_FULL = "Code: 243. DB::Exception: Cannot reserve 1.00 MiB, not enough space. (NOT_ENOUGH_SPACE)"
_DENIED = "Code: 516. DB::Exception: Authentication failed: password is incorrect. (AUTHENTICATION_FAILED)"
_TRANSPORT = re.compile("database|query|query_id|wait_end_of_query|client_protocol_version|.*http.*")


class Front:
    """`with Front(folder) as front:` serves at `front.url`. `stop()` is a kill; `start()` keeps the data."""

    def __init__(self, folder, *, login=None, certificate=None):
        """`login` is USER:PASSWORD. `certificate` is a PEM file with its key, and turns on HTTPS."""
        self._folder, self.port, self._process = Path(folder), free_port(), None
        self._folder.mkdir(parents=True, exist_ok=True)
        self._flags = ["--login", login] * bool(login) + ["--certificate", str(certificate)] * bool(
            certificate
        )
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"

    def start(self):
        command = [
            sys.executable,
            "-m",
            "tests.support.clickhouse",
            str(self._folder),
            str(self.port),
            *self._flags,
        ]
        self._process = subprocess.Popen(command, cwd=ROOT)
        wait_until(lambda: listening(self.port), "the ClickHouse front to listen")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def fault(self, kind):
        """Inserts are `slow`, find the disk `full`, or are stored and `unacknowledged`. None mends it."""
        (self._folder / "fault").write_text(kind or "")

    def __enter__(self):
        self.fault(None)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


@pytest.fixture(scope="module")
def clickhouse(tmp_path_factory):
    """A server's URL, without a database."""
    if not docker_runs():
        with Front(tmp_path_factory.mktemp("clickhouse")) as front:
            yield front.url
        return
    from testcontainers.clickhouse import ClickHouseContainer

    with ClickHouseContainer("clickhouse/clickhouse-server:26.11", username="u", password="pw4tests") as box:
        yield f"http://u:pw4tests@{box.get_container_host_ip()}:{box.get_exposed_port(8123)}"


def new_database(server_url):
    return f"{server_url}/test_{uuid.uuid4().hex}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _reply(self, status, body):
        self.send_response(status)
        if status != 200:
            code = re.search(rb"Code: (\d+)", body)
            self.send_header("X-ClickHouse-Exception-Code", code[1].decode() if code else "0")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _request(self):
        fields = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "zstd":
            body = zstandard.decompress(body)
        if self.headers.get_content_type() == "multipart/form-data":
            form = BytesParser().parsebytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
            )
            for part in form.get_payload():
                fields[part.get_param("name", header="Content-Disposition")] = part.get_payload(
                    decode=True
                ).decode()
            body = b""
        return (fields, fields["query"], body) if "query" in fields else (fields, body.decode(), b"")

    def do_POST(self):
        import chdb

        options = self.server.options
        fields, sql, data = self._request()
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if options.login and login != options.login:
            return self._reply(403, _DENIED.encode())
        fault = (options.folder / "fault").read_text() if data else ""
        if fault == "full":
            return self._reply(500, _FULL.encode())
        if fault == "slow":
            time.sleep(2)
        try:
            with chdb.connect(str(options.folder / "data")) as engine:
                result = _execute(engine, sql, fields, data)
        except (chdb.ChdbError, RuntimeError) as error:
            return self._reply(500, str(error).encode())
        self.close_connection = fault == "unacknowledged"
        return None if self.close_connection else self._reply(200, result)


def _execute(engine, sql, fields, data):
    if "database" in fields:
        engine.query(f"USE {fields['database']}")
    parameters = {key.removeprefix("param_"): fields[key] for key in fields if key.startswith("param_")}
    settings = [key for key in fields if not key.startswith("param_") and not _TRANSPORT.fullmatch(key)]
    if settings:
        engine.query("SET " + ", ".join(f"{key} = '{fields[key]}'" for key in settings))
    if not data:
        return engine.query(sql, "TSV", params=parameters).bytes()
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return engine.query(
            sql.replace(" FORMAT ", f" FROM INFILE '/dev/fd/{file.fileno()}' FORMAT ")
        ).bytes()


class _Server(ThreadingHTTPServer):
    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), OSError):  # Tests kill clients halfway.
            super().handle_error(*arguments)


def _serve():
    import chdb

    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("port", type=int)
    parser.add_argument("--login")
    parser.add_argument("--certificate")
    options = parser.parse_args()
    with chdb.connect(str(options.folder / "data")), _Server(("127.0.0.1", options.port), _Handler) as server:
        server.options = options
        if options.certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(options.certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    _serve()
