"""An HTTP server on loopback that keeps what is posted to it, and answers as it is told."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.terminal import wait_for


class Posted(NamedTuple):
    path: str
    headers: object
    body: bytes

    @property
    def json(self):
        assert self.headers["Content-Type"] == "application/json"
        return json.loads(self.body)


class WebhookServer:
    """`answers` are used in turn, and the last for good: a status, (status, headers),
    (status, headers, body), "hang" until `release` is set, "babble", or a function of the post
    that gives one of those."""

    def __init__(self, machine, *answers):
        self.posts, self.answers, self.release = [], list(answers or [200]), threading.Event()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                answer = outer.answers.pop(0) if len(outer.answers) > 1 else outer.answers[0]
                outer.posts.append(post := Posted(self.path, self.headers, body))
                answer = answer(post) if callable(answer) else answer
                if answer == "hang":
                    outer.release.wait()
                    answer = 200
                if answer == "babble":
                    self.wfile.write(f"no such hook: {self.path}\r\n".encode())
                    return
                status, headers, *content = answer if isinstance(answer, tuple) else (answer, {})
                # As some servers do, it quotes the path.
                self.send_response(status, f"for {self.path}")
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.writelines(content)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        # A client that has given up is no error of the test's.
        server.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        machine.on_exit(lambda: (self.release.set(), server.shutdown(), server.server_close()))

    def wait(self, count=1):
        wait_for(lambda: len(self.posts) >= count, "a post")
        return self.posts[count - 1]
