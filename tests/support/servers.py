"""`allennlp t5heads serve` in a process of its own, on a free port of the loopback address."""

import json
import re
import socket
import threading
import time
from contextlib import contextmanager

from support.commands import start_allennlp


class Server:
    def __init__(self, process, token):
        import httpx

        self.process, self.token, self.log = process, token, ""
        while not (found := re.search(r"at (http://127\.0\.0\.1:(\d+))", self.log)):
            line = process.stderr.readline()
            assert line, self.log
            self.log += line
        self.url, self.port = found[1], int(found[2])
        self._reader = threading.Thread(target=self._read_log)
        self._reader.start()
        headers = {"authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)

    def _read_log(self):
        self.log += self.process.stderr.read()

    def post(self, path, body, **keys):
        headers = {"content-type": "application/json", **keys.pop("headers", {})}
        content = body if isinstance(body, bytes) else json.dumps(body)
        return self.http.post(path, content=content, headers=headers, **keys)

    def begin(self, path, body, held_back=0):
        """A socket on which the request has been sent, but for its last bytes."""
        content = json.dumps(body)
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.token or '-'}"
            f"\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall((head + content[: len(content) - held_back]).encode())
        return connection

    def metric(self, name):
        found = re.search(
            rf"^t5heads_{re.escape(name)} (\S+)", self.http.get("/metrics").text, re.M
        )
        return float(found[1]) if found else 0

    def wait_for(self, **metrics):
        for _ in range(500):
            if (now := {name: self.metric(name) for name in metrics}) == metrics:
                return
            time.sleep(0.02)
        raise AssertionError(now)

    def end(self):
        """Its exit status. `log` is then whole."""
        status = self.process.wait(60)
        self._reader.join()
        return status


@contextmanager
def serving(model, *flags, token=""):
    words = ("t5heads", "serve", model, "--port", 0, *flags)
    with start_allennlp(*words, env={"T5HEADS_API_KEY": token}) as process:
        try:
            server = Server(process, token)
            with server.http:
                yield server
        finally:
            process.kill()
        server.end()


def events(response):
    """The JSON events of a stream."""
    lines = [line[6:] for line in response.text.split("\n\n") if line]
    return [json.loads(line) for line in lines if line != "[DONE]"]
