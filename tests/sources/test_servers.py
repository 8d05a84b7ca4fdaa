"""Reading an inference server: real processes and sockets, with pages in each server's form."""

import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accmon import system
from accmon.model.snapshot import Job, Process
from accmon.model.times import instant
from accmon.sources import servers
from accmon.sources.servers import ServerReader, connection, pages
from tests.collector.test_server_jobs import HASH, manifest
from tests.machine import REPOSITORY, SLEEP, can_unshare
from tests.standins.nvml import GIB
from tests.terminal import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in forks")
STAND_IN = (REPOSITORY / "tests/standins/inference_server.py").read_text()


def vllm_page(tokens=0, preemptions=0):
    return f"""# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{{engine="0",model_name="a \\"b}} 7"}} 5.0
vllm:num_requests_running{{engine="1",model_name="a"}} 3.0
vllm:num_requests_waiting{{engine="0",model_name="a"}} 3.0
vllm:num_requests_waiting_by_reason{{engine="0",reason="capacity"}} 3.0
vllm:kv_cache_usage_perc{{engine="0",model_name="a"}} 0.91
vllm:kv_cache_usage_perc{{engine="1",model_name="a"}} 0.2
vllm:generation_tokens_total{{engine="0",model_name="a"}} {tokens}
vllm:generation_tokens_created{{engine="0",model_name="a"}} 1.7e+09
vllm:num_preemptions_total{{engine="0",model_name="a"}} {preemptions}
"""


def llama_page(steps):
    return f"""llamacpp:tokens_predicted_total 5
llamacpp:n_decode_total {steps}
llamacpp:n_busy_slots_per_decode 2
llamacpp:requests_processing 2
llamacpp:requests_deferred 1
"""


VLLM_LINE = "8 requests running, 3 waiting; KV cache 91% full"


def row_of(pid):
    return Process(pid, "GPU-0", "C", started=instant(psutil.Process(pid).create_time()))


def reader_of(engine, *pids):
    return ServerReader(Job("id", "process", "", server=engine), [row_of(pid) for pid in pids])


class Server:
    def __init__(self, machine, engine, *arguments, port=True, before=(), first=""):
        """`port` is True for a free one, and None to leave --port out. `first` is code to run."""
        self.engine, self.folder = engine, Path(tempfile.mkdtemp(dir=machine.directory))
        if port is True:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
        program = self.folder / engine
        program.write_text(f"{first}\n{STAND_IN}")
        words = [*arguments, *(("--port", port) if port else ()), self.folder]
        command = *before, sys.executable, "-S", program, *words
        self.process = machine.spawn(*command, stdout=subprocess.PIPE)
        self.port = int(self.process.stdout.readline().split()[-1])
        self.answer(vllm_page())
        self.reader = reader_of(engine, self.process.pid)

    def answer(self, body, status=200, headers=""):
        """In chunks, as uvicorn sends it."""
        head = f"HTTP/1.1 {status} X\r\nTransfer-Encoding: chunked\r\n{headers}\r\n"
        self.answer_raw(f"{head}{len(body.encode()):x}\r\n{body}\r\n0\r\n\r\n")

    def answer_raw(self, text):
        (self.folder / "answer").write_bytes(text.encode())

    def text(self):
        return self.reader.read().text

    @property
    def requests(self):
        log = self.folder / "requests"
        return list(filter(None, log.read_text().splitlines())) if log.exists() else []


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each page is read 10 s after the last, and a busy machine misses no deadline."""
    monkeypatch.setattr(servers, "DEADLINE_SECONDS", 30)
    rate = servers._token_rate
    monkeypatch.setattr(servers, "_token_rate", lambda before, now, _: rate(before, now, 10))


def test_vllm_is_read_through_its_engine_and_on_its_own_port_alone(machine, monkeypatch):
    engine = "import os; os.posix_spawn('/bin/sleep', ['VLLM::EngineCore', '600'], {})"
    server = Server(machine, "vllm", "serve", "--rendezvous", first=engine)
    proxy = Server(machine, "proxy")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
    server.reader = reader_of("vllm", psutil.Process(server.process.pid).children()[0].pid)
    server.answer(vllm_page(1000, 4))
    assert server.text() == VLLM_LINE
    server.answer(vllm_page(5120, 6))
    reading = server.reader.read()
    assert reading.text == f"412 tokens/s; {VLLM_LINE}; 2 requests preempted"
    assert reading.figures.tokens_per_second == 412
    # Its counters have been started anew.
    server.answer(vllm_page(7))
    assert server.text() == VLLM_LINE
    assert (server.requests, proxy.requests) == (["GET /metrics"] * 3, [])


def test_a_worker_may_answer_on_its_parents_socket(machine):
    assert Server(machine, "vllm", "serve", "--workers").text() == VLLM_LINE


def test_the_servers_of_one_job_are_added(machine):
    one, two = (Server(machine, "vllm", "serve") for _ in "12")
    reader = reader_of("vllm", one.process.pid, one.process.pid, two.process.pid)
    assert reader.read().text == "2 servers: 16 requests running, 6 waiting; KV cache 91% full"
    two.answer("")
    assert reader.read().figures is None


@pytest.mark.parametrize(
    ("arguments", "steps", "rate"),
    [
        ((), 1000, "50 tokens/s; "),
        (("--model-draft", "small.gguf"), 1000, ""),
        # Six digits no longer tell 250 steps.
        ((), 10**8, ""),
    ],
)
def test_llama_servers_rate_counts_requests_that_have_not_ended(machine, arguments, steps, rate):
    server = Server(machine, "llama-server", "--api-prefix", "/llm", *arguments, port=None)
    for each in (steps, steps + 250):
        server.answer(llama_page(each))
        text = server.text()
    assert text == f"{rate}2 requests running, 1 waiting"
    assert server.requests == ["GET /llm/metrics"] * 2


def test_sglangs_ranks_priorities_and_prompts_are_not_counted_twice():
    page = "".join(
        f'sglang:num_running_reqs{{dp_rank="{dp}",tp_rank="{tp}",priority=""}} 4\n'
        f'sglang:num_running_reqs{{dp_rank="{dp}",tp_rank="{tp}",priority="1"}} 1\n'
        f'sglang:realtime_tokens_total{{dp_rank="{dp}",tp_rank="{tp}",mode="decode"}} 100\n'
        f'sglang:realtime_tokens_total{{dp_rank="{dp}",tp_rank="{tp}",mode="prefill_cache"}} 900\n'
        f'sglang:token_usage{{dp_rank="{dp}",tp_rank="{tp}"}} 0.{dp}\n'
        for dp in (0, 5)
        for tp in (0, 1)
    )
    expected = pages.Figures(tokens=200, running=8, kv_cache_percent=50)
    assert pages.of_sglang(page.encode()) == expected


def test_an_older_sglang_gives_its_own_rate(machine):
    server = Server(machine, "sglang", "serve")
    server.answer("sglang:gen_throughput 86.4\nsglang:num_running_reqs 1\nsglang:num_queue_reqs 0")
    assert server.text() == "86 tokens/s; 1 request running, 0 waiting"


def test_ollama_says_how_much_of_this_model_is_on_the_cpu(machine):
    manifest(machine, "registry.ollama.ai/library/gemma3/27b", HASH, 100)
    manifest(machine, "hf.co/me/mine/latest", HASH, 200)
    blob = f"{machine.root}/store/blobs/sha256-{HASH}"
    words = [sys.executable, "-S", str(machine.write("ollama", SLEEP)), "runner", "--model", blob]
    runner = f"import os; os.posix_spawn({sys.executable!r}, {words!r}, {{}})"
    server = Server(machine, "ollama", "serve", port=None, first=runner)
    server.reader = reader_of("ollama", psutil.Process(server.process.pid).children()[0].pid)
    for name, in_vram, text in [
        ("gemma3:27b", 62, "38% of the model has spilled to the CPU"),
        ("hf.co/me/mine:latest", 100, "the whole model is on the GPU"),
        ("gemma3:4b", 0, "not read: it does not list this model as loaded; see `ollama ps`"),
    ]:
        other = {"name": "other:1b", "size": 10, "size_vram": 1}
        loaded = {"models": [other, {"name": name, "size": 100, "size_vram": in_vram}]}
        server.answer(json.dumps(loaded))
        assert server.text() == text
    assert server.requests == ["GET /api/ps"] * 3


@pytest.mark.parametrize(
    ("engine", "status", "words"),
    [
        ("vllm", 200, "without --disable-log-stats"),
        ("sglang", 404, "--enable-metrics"),
        ("llama-server", 501, "start it with --metrics"),
        ("llama-server", 401, "API key"),
        ("llama-server", 400, "router"),
        ("llama-server", 503, "loading"),
        ("vllm", 307, "HTTP 307"),
    ],
)
def test_a_refusal_says_what_would_work(machine, engine, status, words):
    server = Server(machine, engine, "serve")
    elsewhere = f"Location: http://127.0.0.1:{server.port}/elsewhere\r\n"
    server.answer("process_open_fds 45.0", status, elsewhere)
    reading = server.reader.read()
    assert reading.figures is None and words in reading.text
    assert server.requests == ["GET /metrics"]


@pytest.mark.parametrize(
    ("engine", "arguments", "words"),
    [
        ("vllm", ("serve", "--config", "a.yaml"), "not listening on port 8000"),
        ("llama-server", ("--rendezvous",), "not listening on one TCP port"),
        ("llama-server", ("--sleep-idle-seconds", "60"), "would wake it"),
        ("llama-server", ("--ssl-key-file", "key.pem"), "plain HTTP"),
        ("trtllm-serve", (), "reads only vLLM"),
    ],
)
def test_nothing_is_sent_where_it_could_disturb(machine, engine, arguments, words):
    server = Server(machine, engine, *arguments, port=None)
    assert words in server.text()
    assert server.requests == []


def test_another_users_server_is_not_asked(machine, monkeypatch):
    server = Server(machine, "vllm", "serve")
    monkeypatch.setattr(system, "own_user_id", lambda: 4242)
    assert server.text() == "not read: it is another user's; its owner can run `accmon why`"
    assert server.requests == []


@pytest.mark.skipif(not can_unshare("-n"), reason="needs a network namespace")
def test_a_containers_port_number_is_not_asked_on_the_host(machine):
    neighbour = Server(machine, "vllm", "serve")
    inside = "serve", "--host", "0.0.0.0"
    server = Server(machine, "vllm", *inside, port=neighbour.port, before=("unshare", "-n"))
    assert "--network host" in server.text()
    assert neighbour.requests == server.requests == []


def test_of_two_servers_on_one_port_only_the_jobs_own_is_asked(machine, monkeypatch):
    monkeypatch.setattr(servers, "DEADLINE_SECONDS", 0.3)
    server = Server(machine, "vllm", "serve")
    psutil.Process(server.process.pid).suspend()
    twin = Server(machine, "vllm", "serve", port=server.port)
    # The kernel hands each connection to either, and the twin notes even one that says nothing.
    wait_for(lambda: server.reader.read().figures or (twin.folder / "requests").exists(), "it")
    assert twin.requests == []


def test_an_answer_that_trickles_ends_at_the_deadline(machine, monkeypatch):
    monkeypatch.setattr(servers, "DEADLINE_SECONDS", 0.3)
    server = Server(machine, "vllm", "serve", "--slow")
    server.answer(vllm_page() * 100)
    assert "did not answer" in server.text()
    wait_for(lambda: not server.reader._task.in_flight, "the thread to be free")


def test_bad_answers_are_refused_and_the_next_is_read(machine):
    server = Server(machine, "vllm", "serve")
    server.answer(vllm_page() + "#" * connection.MOST_BYTES)
    assert "larger than 4 MiB" in server.text()
    server.answer("vllm:num_requests_running 1\n" * 6000)
    assert "more than 5000 series" in server.text()
    server.answer("vllm:num_requests_running \x1b[2J")
    assert "Prometheus's text format" in server.text()
    for raw in ("", "SSH-2.0\r\n", f"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n{vllm_page()}"):
        server.answer_raw(raw)
        assert "cut short, or is not HTTP" in server.text()
    server.answer(vllm_page())
    assert server.text() == VLLM_LINE
    server.process.kill()
    server.process.wait()
    assert server.text() == "not read: it has ended"


VALUES = st.sampled_from(["NaN", "+Inf", "-1", "1e999", "0.5", "7", "", "1 2 3"]) | st.text()
LABELS = st.sampled_from(["", "{}", '{engine="0"}', '{a="', "{=}", '{"x"}']) | st.text()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(LABELS, VALUES), max_size=3))
def test_any_page_gives_sound_figures_or_a_reason(series):
    names = "num_requests_running", "kv_cache_usage_perc"
    page = "".join(f"vllm:{name}{labels} {value}\n" for labels, value in series for name in names)
    try:
        figures = pages.of_vllm(page.encode())
    except connection.Unreadable:
        return
    assert figures.running is None or 0 <= figures.running < 1e19
    assert figures.kv_cache_percent is None or 0 <= figures.kv_cache_percent <= 100


def test_why_shows_what_the_server_says(machine, driver):
    server = Server(machine, "vllm", "serve", "org/chat")
    driver.run(0, (server.process.pid, GIB, 0))
    out = machine.accmon("why", "--for", "3s").stdout
    assert out.startswith("vllm chat (pid") and VLLM_LINE in out
