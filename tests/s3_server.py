"""A real S3 server on loopback: moto, in a process of its own, behind a layer that injects faults and counts requests.

python -m tests.s3_server    # prints its address
"""

import contextlib
import io
import json
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

KEY, SECRET = "MADEUPKEYFORTESTS", "made-up-secret-for-tests"
FAULTS = ("throttled", "internal error", "dropped before", "dropped after", "dropped within")
# Without these, the SDK would look for the machine's own credentials.
NO_CREDENTIALS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}


def forget_credentials():
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(NO_CREDENTIALS)


class Server:
    def __init__(self, url):
        self.url = url
        self.environment = NO_CREDENTIALS | {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def client(self):
        """Plain boto3, to look at a bucket without Ithaca."""
        import boto3

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return boto3.client("s3", endpoint_url=self.url, region_name="us-east-1", **keys)

    def upload(self, folder, address):
        bucket, _, prefix = address.removeprefix("s3://").partition("/")
        client = self.client()
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            client.upload_file(str(path), bucket, f"{prefix}/{path.relative_to(folder)}".lstrip("/"))

    def objects(self, address):
        """The content of all below an address, by its path from there."""
        bucket, _, prefix = f"{address}/".removeprefix("s3://").partition("/")
        client = self.client()
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [each["Key"] for page in pages for each in page.get("Contents", ())]
        return {key.removeprefix(prefix): client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def download(self, address, folder):
        for name, content in self.objects(address).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return Path(folder)

    def misbehave(self, share=0.0, faults=FAULTS, only="", latency_s=0.0, seed=0):
        """From now on, this share of the requests whose `METHOD /path` holds `only` meets a fault, or is "denied"."""
        self._control({"share": share, "faults": faults, "only": only, "latency_s": latency_s, "seed": seed})

    def requests(self):
        """Those since the last call, each with its `method`, `path`, `range`, the `bytes` sent back and its `fault`."""
        return self._control({})

    def _control(self, settings):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/_control", json.dumps(settings).encode()) as answer:
            return json.load(answer)


@contextlib.contextmanager
def s3_server():
    command = [sys.executable, "-m", "tests.s3_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=os.environ | NO_CREDENTIALS, **pipes) as process:
        try:
            yield Server(process.stdout.readline().decode().strip())
        finally:
            process.kill()


class Unreliable:
    def __init__(self, app):
        self.app, self.log, self.one_at_a_time = app, [], threading.Lock()
        self.settings, self.random = {"share": 0, "only": "", "latency_s": 0}, random.Random(0)

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        request = Request(environ)
        content = request.get_data()
        if request.path == "/_control":
            answer = []
            if settings := json.loads(content):
                self.settings, self.random = settings, random.Random(settings["seed"])
            else:
                answer, self.log = self.log, []
            return Response(json.dumps(answer))(environ, start_response)
        settings, fault = self.settings, None
        if settings["only"] in f"{request.method} {request.path}" and self.random.random() < settings["share"]:
            fault = self.random.choice(settings["faults"])
        entry = {"method": request.method, "path": request.path, "range": request.headers.get("Range"), "bytes": 0}
        self.log.append(entry := entry | {"fault": fault})
        threading.Event().wait(settings["latency_s"])
        errors = {"throttled": (503, "SlowDown"), "internal error": (500, "InternalError")}
        if error := (errors | {"denied": (403, "AccessDenied")}).get(fault):
            text = f"<Error><Code>{error[1]}</Code><Message>No, {KEY}</Message></Error>"
            return Response(text, error[0])(environ, start_response)
        if fault != "dropped before":
            environ = {key: value for key, value in environ.items() if key != "werkzeug.request"}
            with self.one_at_a_time:  # moto checks a write's condition, and then writes
                response = Response.from_app(self.app, environ | {"wsgi.input": io.BytesIO(content)}, buffered=True)
            entry["bytes"] = len(answer := response.get_data())
            if not fault:
                return response(environ, start_response)
            if fault == "dropped within" and answer:
                head = f"HTTP/1.1 {response.status}\r\nContent-Length: {len(answer)}\r\n\r\n"
                environ["werkzeug.socket"].sendall(head.encode() + answer[: len(answer) // 2])
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError


def main():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, Unreliable(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()  # It ends with whoever started it.
    os._exit(0)


if __name__ == "__main__":
    main()
