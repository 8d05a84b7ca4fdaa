"""--notify's messages and retries, and both actions under floods. The waits are shortened."""

import json
import shutil
import socket
from base64 import b64encode
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.actions import base, command, notify, webhooks
from accmon.cli.console import complain
from accmon.model.events import Event
from accmon.outputs.events import notice_of
from tests.snapshots import START
from tests.standins.sshd import accepts, free_port
from tests.standins.webhook import WebhookServer
from tests.terminal import PATIENCE, wait_for

SLACK, DISCORD = "/services/T000/B000/hunter2", "/api/webhooks/123/hunter2"
PINGS = "<!channel> <@U123> @everyone @here [a](https://b.example) R&D é"


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(notify, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(command, "HEAD_START_SECONDS", 0.01)
    monkeypatch.setattr(webhooks.Webhook, "seconds_between_posts", 0)


def notice(text="GPU 0: free", kind="device_free"):
    return notice_of(Event(START, "node", "GPU-0", kind, text), False)


def send(url, *notices):
    notifier = notify.Notifier(webhooks.parse(url), "--notify", complain)
    notifier.submit(notices or [notice()])
    notifier.wait(PATIENCE)
    return not notifier.has_failed


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("https://ntfy.sh/topic", "ntfy"),
        ("https://NTFY.lab.example:8443/topic?priority=5", "ntfy"),
        ("ntfy+http://push.example/topic", "ntfy"),
        (f"https://hooks.slack.com{SLACK}", "slack"),
        ("https://hooks.slack.com/triggers/T0/1/x", "slack"),
        ("slack+https://chat.example/hooks/x", "slack"),
        (f"https://discord.com{DISCORD}", "discord"),
        ("https://discordapp.com/api/v10/webhooks/1/x?thread_id=2", "discord"),
        (f"https://discord.com{DISCORD}/slack", "slack"),
        ("https://example.org/ntfy", "json"),
        ("json+https://ntfy.example/in", "json"),
    ],
)
def test_the_service_is_told_from_the_url(url, service):
    assert webhooks.parse(url).service == service


@given(st.sampled_from(["", "https://", "ntfy+http://", "x+https://a/"]), st.text(), st.text())
def test_no_refusal_repeats_the_url(start, before, after):
    with pytest.raises(ValueError, match="URL") as refusal:
        webhooks.parse(f"{start}{before}hunter2{after}\n x")
    assert "hunter2" not in str(refusal.value)


def test_slack_and_discord_get_their_forms_and_no_name_can_ping(machine):
    server = WebhookServer(machine, 200, 204)
    assert send(server.url + SLACK, notice(PINGS))
    assert send(server.url + DISCORD, notice(PINGS))
    slack, discord = (each.json for each in server.posts)
    assert slack["mrkdwn"] is False
    assert slack["text"].replace("@\u200b", "(at)") == (
        "node: &lt;!channel&gt; &lt;(at)U123&gt; (at)everyone (at)here [a](https://b.example) "
        "R&amp;D é"
    )
    assert discord["allowed_mentions"] == {"parse": []}
    assert "@everyone" not in discord["content"]
    assert r"\[a\](https://b.example) R&D é" in discord["content"]
    assert server.posts[1].path == f"{DISCORD}?wait=true"
    assert server.posts[1].headers["User-Agent"].startswith("accmon/")


def test_ntfy_gets_plain_text_and_the_login_goes_in_a_header(machine):
    server = WebhookServer(machine)
    url = server.url.replace("http://", "ntfy+http://me:p%40ss@") + "/tópico"
    assert send(url, notice("GPU 0: hot, at 90°C", "hot"))
    ((path, headers, body),) = server.posts
    assert (path, body.decode()) == ("/t%C3%B3pico", "node: GPU 0: hot, at 90°C")
    assert (headers["Title"], headers["Priority"]) == ("accmon: hot", "high")
    assert headers["Authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"


@pytest.mark.skipif(not shutil.which("ntfy"), reason="ntfy is absent")
def test_a_real_ntfy_shows_the_message(machine):
    port, config = free_port(), machine.write("/ntfy.yml")
    address = f"127.0.0.1:{port}"
    machine.spawn(shutil.which("ntfy"), "serve", "--config", config, "--listen-http", address)
    wait_for(lambda: accepts(port), "ntfy")
    assert send(f"ntfy+http://{address}/lab", notice(PINGS, "xid"), notice("語" * 5000))
    with build_opener(ProxyHandler({})).open(f"http://{address}/lab/json?poll=1") as answer:
        first, second = map(json.loads, answer)
    assert first["message"] == f"node: {PINGS}"
    assert (first["title"], first["priority"]) == ("accmon: xid", 4)
    assert (second["message"][:8], "attachment" in second) == ("node: 語語", False)


@pytest.mark.parametrize(("path", "key"), [(SLACK, "text"), (DISCORD, "content")])
def test_a_flood_becomes_few_messages_each_within_the_limit(machine, path, key):
    server = WebhookServer(machine)
    assert send(server.url + path, *(notice(f"job {n}") for n in range(500)), notice("<@" * 9000))
    texts = [each.json[key] for each in server.posts]
    assert "\n".join(texts).splitlines()[:500] == [f"node: job {n}" for n in range(500)]
    assert (len(texts), max(map(len, texts)) <= 2000) == (6, True)


def test_a_failure_that_may_pass_is_retried_and_told_once(machine, capsys):
    server = WebhookServer(machine, 500, "babble", (429, {"Retry-After": "0.05"}), 200)
    assert send(server.url + SLACK)
    assert [each.body for each in server.posts] == [server.posts[0].body] * 4
    assert capsys.readouterr().err == (
        "accmon: --notify: HTTP 500 Internal Server Error; trying again\n"
    )


@pytest.mark.parametrize(
    ("answer", "words", "is_retried"),
    [
        (403, "HTTP 403 Forbidden", False),
        ((302, {"Location": "/hunter2/b"}), "give the URL that it redirects to", False),
        ((429, {"Retry-After": "86400"}), "HTTP 429", False),
        ((503, {"Retry-After": "Wed, 21 Oct 2099 07:28:00 GMT"}), "HTTP 503", True),
        ("babble", "no valid answer", True),
        ("hang", "no answer in 0.2 s", True),
    ],
)
def test_a_lasting_failure_is_given_up_without_the_secret(
    machine, monkeypatch, capsys, answer, words, is_retried
):
    monkeypatch.setattr(notify, "RETRY_SECONDS", 0.05)
    if answer == "hang":
        monkeypatch.setattr(notify, "ANSWER_SECONDS", 0.2)
    server = WebhookServer(machine, answer)
    assert not send(server.url + SLACK)
    server.wait(1 + is_retried)
    assert (len(server.posts) > 1) == is_retried
    stderr = capsys.readouterr().err
    assert (words in stderr, "1 event not sent" in stderr) == (True, True)
    assert "hunter2" not in stderr


def test_a_dead_server_does_not_cost_each_waiting_event_its_own_retries(monkeypatch, capsys):
    monkeypatch.setattr(notify, "RETRY_SECONDS", 0.05)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        assert not send(f"http://127.0.0.1:{ours.getsockname()[1]}", *[notice()] * 900)
    assert "Connection refused; 900 events not sent" in capsys.readouterr().err


def test_commands_run_in_order(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "HEAD_START_SECONDS", PATIENCE)
    action = command.Command(
        f'sleep 0.0$((9 - ACCMON_TEXT * 3)); echo "$ACCMON_TEXT" >> {tmp_path}/a', complain
    )
    monkeypatch.setattr("sys.stderr", None)
    action.submit([notice(str(n)) for n in range(4)])
    action.wait(PATIENCE)
    assert (tmp_path / "a").read_text().split() == list("0123")


def test_hung_commands_are_bounded_and_what_is_skipped_is_counted(monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(command, "MOST_AT_ONCE", 3)
    monkeypatch.setattr(base, "MOST_WAITING", 10)
    ran, gate = tmp_path / "ran", tmp_path / "gate"
    action = command.Command(f"echo >> {ran}; until [ -e {gate} ]; do sleep 0.05; done", complain)

    def count():
        with suppress(FileNotFoundError):
            return len(ran.read_text())

    try:
        action.submit([notice("a\0b \udc80")] * 25)
        wait_for(lambda: count() == 3)
        action.submit([notice()])
        assert count() == 3
    finally:
        gate.touch()
    action.wait(PATIENCE)
    assert count() == 10
    assert capfd.readouterr().err.splitlines() == [
        "accmon: --exec: 10 events are waiting, so further ones are skipped",
        "accmon: --exec: skipped 16 events",
    ]
