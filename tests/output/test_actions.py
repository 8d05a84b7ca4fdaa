"""--notify's messages and retries, and both actions under floods. The clock is simulated."""

import json
import re
import shutil
import socket
import time
from base64 import b64encode
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from urllib.request import ProxyHandler, build_opener

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.cli.console import complain
from accmon.model.events import Event
from accmon.model.snapshot import Job
from accmon.output import actions, notify, webhooks
from accmon.output.events import notice_of
from tests.machine import REPOSITORY
from tests.snapshots import START
from tests.standins.clock import SimulatedClock
from tests.standins.sshd import accepts, free_port
from tests.standins.webhook import WebhookServer
from tests.terminal import PATIENCE, wait_for

SLACK, DISCORD = "/services/T000/B000/hunter2", "/api/webhooks/123/hunter2"
NTFY, DAY = "ntfy+{}/topic", 86_400
NTFY_PROGRAM = shutil.which("ntfy") or shutil.which(REPOSITORY / "build/ntfy/bin/ntfy")
PINGS = "<!channel> <@U123> @everyone @here [a](https://b.example) R&D é"


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(actions, "_HEAD_START_SECONDS", 0.01)


def notice(text="GPU 0: free", kind="device_free", status=None):
    job = None if status is None else Job("id", "process", "train.py", exit_status=status)
    return notice_of(Event(START, "node", "GPU-0", kind, text, job), False)


def send(url, *notices, clock=None):
    """As `events --count` does with its last events."""
    clock = clock or SimulatedClock()
    notifier = notify.Notifier(webhooks.parse(url), "--notify", complain, clock)
    notifier.submit(notices or [notice()])
    # With the lock, no time passes before the notifier knows of the end.
    with notifier._changed:
        clock.run_freely()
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


@pytest.mark.skipif(not NTFY_PROGRAM, reason="ntfy is absent")
def test_a_real_ntfy_shows_the_messages_and_its_spent_quota_is_named(machine, capsys):
    port, config = free_port(), machine.write("/ntfy.yml", "visitor-message-daily-limit: 2")
    address = f"127.0.0.1:{port}"
    machine.spawn(NTFY_PROGRAM, "serve", "--config", config, "--listen-http", address)
    wait_for(lambda: accepts(port), "ntfy")
    url = f"ntfy+http://{address}/lab"
    assert send(url, notice(PINGS, "xid"))
    assert send(url, notice("😀" * 5000))
    with build_opener(ProxyHandler({})).open(f"http://{address}/lab/json?poll=1") as answer:
        first, second = map(json.loads, answer)
    assert first["message"] == f"node: {PINGS}"
    assert (first["title"], first["priority"]) == ("accmon: xid", 4)
    assert (second["message"][:8], "attachment" in second) == ("node: 😀😀", False)
    assert not send(url)
    assert "daily quota of messages is spent" in capsys.readouterr().err


@pytest.mark.parametrize(("path", "key"), [(SLACK, "text"), (DISCORD, "content")])
def test_a_flood_becomes_few_messages_each_within_the_limit(machine, path, key):
    server = WebhookServer(machine)
    assert send(server.url + path, *(notice(f"job {n}") for n in range(500)), notice("<@" * 9000))
    texts = [each.json[key] for each in server.posts]
    assert "\n".join(texts).splitlines()[:500] == [f"node: job {n}" for n in range(500)]
    assert (len(texts), max(map(len, texts)) <= 2000) == (5, True)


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
        ((503, {"Retry-After": "Wed, 21 Oct 2099 07:28:00 GMT"}), "HTTP 503", False),
        ((503, {"Retry-After": "soon"}), "HTTP 503", True),
        ("babble", "no valid answer", True),
        ("hang", "no answer in 0.1 s", True),
    ],
)
def test_at_the_end_a_lasting_failure_is_given_up_without_the_secret(
    machine, monkeypatch, capsys, answer, words, is_retried
):
    if answer == "hang":
        monkeypatch.setattr(notify, "_ANSWER_SECONDS", 0.1)
    server = WebhookServer(machine, answer)
    assert not send(server.url + SLACK)
    server.wait(1 + is_retried)
    assert (len(server.posts) > 1) == is_retried
    stderr = capsys.readouterr().err
    assert (words in stderr, "1 event not sent" in stderr) == (True, True)
    assert "hunter2" not in stderr


@pytest.mark.parametrize(("kind", "seconds"), [("hot", 7200), ("job_ended", 7200), ("idle", 30)])
def test_at_the_end_a_dead_server_is_tried_for_as_long_as_the_events_matter(capsys, kind, seconds):
    clock = SimulatedClock()
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        assert not send(url, *[notice(kind=kind)] * 900, clock=clock)
    assert "Connection refused; 900 events not sent" in capsys.readouterr().err
    assert max(seconds - 60, seconds / 2) <= clock.now() <= seconds


def watch(machine, url, answer, events, seconds):
    """Submit each (second, notice). Returns the second and the post of all that were taken."""
    clock, taken = SimulatedClock(), []

    def answer_and_note(post):
        if (given := answer(clock.now(), post)) == 200:
            taken.append((clock.now(), post))
        return given

    server = WebhookServer(machine, answer_and_note)
    webhook = webhooks.parse(url.format(server.url))
    notifier = notify.Notifier(webhook, "--notify", complain, clock)
    clock.run([(second, partial(notifier.submit, [each])) for second, each in events], seconds)
    return taken, server, notifier


def first_with(taken, text):
    return next(second for second, post in taken if text.encode() in post.body)


class NtfySh:
    """Answers with ntfy.sh's limits, in the words of ntfy 2.21."""

    def __init__(self, left=250):
        self._left, self._day = left, START // DAY
        self._requests, self._last = 60, 0

    def __call__(self, second, post):
        assert len(post.body) <= 4096
        self._requests = min(self._requests + (second - self._last) / 5, 60)
        self._last = second
        if (day := (START + second) // DAY) != self._day:
            self._left, self._day = 250, day
        if self._requests < 1:
            return 429, {}, b'{"code":42901,"http":429}'
        self._requests -= 1
        self._left -= 1
        return 200 if self._left >= 0 else (429, {}, b'{"code":42908,"http":429}')


def sweep(every, seconds):
    return [(n, notice(f"trial {n} ended.", "job_ended", 0)) for n in range(0, seconds, every)]


def test_a_day_of_routine_events_leaves_ntfys_allowance_for_urgent_ones(machine, capsys):
    urgent = [(80_003, notice("Xid 79", "xid")), (80_033, notice("exit 1", "job_ended", 1))]
    taken, server, _ = watch(machine, NTFY, NtfySh(), sweep(10, DAY) + urgent, DAY + 900)
    assert (len(server.posts), capsys.readouterr().err) == (len(taken), "")
    assert len(taken) <= 115
    assert (first_with(taken, "Xid 79"), first_with(taken, "exit 1")) == (80_003, 80_033)
    assert [second for second, post in taken if post.headers["Priority"] == "high"] == [
        80_003,
        80_033,
    ]
    text = "\n".join(post.body.decode() for _, post in taken)
    assert text.count(" ended.") + sum(map(int, re.findall(r"Also: (\d+)", text))) == DAY // 10


def test_a_few_routine_events_each_go_at_once(machine):
    events = sweep(1000, DAY)
    taken, *_ = watch(machine, NTFY, NtfySh(), events, DAY)
    assert [second for second, _ in taken] == [second for second, _ in events]


def test_a_storm_of_urgent_events_stays_within_the_allowance_and_hides_no_other(machine):
    storm = [(n, notice("Xid 13", "xid")) for n in range(0, DAY, 5)]
    failures = [(n, notice(f"job {n} {'x' * 300}", "job_ended", 1)) for n in range(0, 9000, 10)]
    events = [*storm, *failures, *sweep(60, DAY), (8000, notice("GPU 3: lost", "state"))]
    taken, server, _ = watch(machine, NTFY, NtfySh(), events, DAY)
    assert len(server.posts) == len(taken) <= 242
    assert first_with(taken, "GPU 3: lost") <= 8900
    assert b"".join(post.body for _, post in taken).count(b"x" * 300) == len(failures)


def test_a_spent_quota_is_named_and_waited_out(machine, capsys, utc):
    events = [(0, notice()), (60, notice("Xid 79", "xid")), (600, notice("Xid 48", "xid"))]
    taken, server, notifier = watch(machine, NTFY, NtfySh(left=1), events, DAY)
    assert "the daily quota of messages is spent (ntfy's code 42908)" in capsys.readouterr().err
    assert (len(server.posts), notifier.has_failed) == (3, False)
    second, post = taken[1]
    assert (START + second) % DAY == 60
    assert post.body == b"16:00 node: Xid 79\n16:00 node: Xid 48"


@pytest.mark.parametrize("url", [NTFY, "{}" + SLACK, "{}" + DISCORD, "{}"])
def test_an_outage_of_an_hour_loses_no_urgent_event_however_many_others_wait(machine, url):
    urgent = [(n, notice(f"Xid at {n}.", "xid")) for n in (0, 1800, 3590)]
    urgent.append((3000, notice("exit 1", "job_ended", 1)))

    def answer(second, _):
        return 200 if second >= 3600 else 503

    taken, *_ = watch(machine, url, answer, sweep(3, 3600) + urgent, 7200)
    assert all(first_with(taken, each.text) <= 3700 for _, each in urgent)


@pytest.mark.parametrize("status", [429, 403])
@pytest.mark.parametrize(
    "retry_after",
    ["3600", formatdate(START + 3600, usegmt=True), time.asctime(time.gmtime(START + 3600))],
)
def test_a_retry_after_holds_for_every_later_event(machine, status, retry_after):
    def answer(second, _):
        return 200 if second else (status, {"Retry-After": retry_after})

    events = [(0, notice("first")), (700, notice("second", "xid")), (3000, notice("third"))]
    taken, server, _ = watch(machine, "{}", answer, events, DAY)
    assert [second for second, _ in taken] == [3600] * (len(server.posts) - 1)
    expected = ["first", "second", "third"][status == 403 :]
    assert [post.json["text"] for _, post in taken] == expected


@pytest.mark.parametrize(
    ("path", "status", "posts"),
    [(DISCORD, 404, 1), (DISCORD, 401, 1), (DISCORD, 400, 3), ("", 404, 3)],
)
def test_a_discord_webhook_that_is_gone_is_not_used_again(machine, capsys, path, status, posts):
    _, server, notifier = watch(machine, "{}" + path, lambda *_: status, sweep(100, 300), DAY)
    notifier.wait(PATIENCE)
    stderr = capsys.readouterr().err
    assert (len(server.posts), stderr.count("\n"), notifier.has_failed) == (posts, posts, True)
    assert ("is not used again" in stderr) == (posts == 1)


def test_discord_is_asked_in_the_version_whose_retry_after_is_in_seconds():
    url = webhooks.parse(f"https://discord.com{DISCORD}").url
    assert url == "https://discord.com/api/v10/webhooks/123/hunter2?wait=true"


def test_an_event_that_the_server_always_fails_on_holds_up_no_other(machine):
    def answer(_, post):
        return 500 if post.json["text"] == "bad" else 200

    events = [(0, notice("bad")), (1, notice("good")), (5000, notice("later"))]
    taken, *_ = watch(machine, "{}", answer, events, 5100)
    assert (first_with(taken, "good") <= 60, first_with(taken, "later") <= 5060) == (True, True)


def test_what_waits_for_a_fuller_message_goes_when_the_watching_ends(machine):
    server = WebhookServer(machine)
    clock = SimulatedClock()
    notifier = notify.Notifier(webhooks.parse(NTFY.format(server.url)), "", complain, clock)
    clock.run([(n, partial(notifier.submit, [each])) for n, each in sweep(10, 3000)], 3000)
    assert b"trial 2990 " not in server.posts[-1].body
    notifier.wait(PATIENCE)
    assert (b"trial 2990 " in server.posts[-1].body, clock.now()) == (True, 3000)


def test_commands_run_in_order(monkeypatch, tmp_path):
    monkeypatch.setattr(actions, "_HEAD_START_SECONDS", PATIENCE)
    action = actions.ShellAction(
        f'sleep 0.0$((9 - ACCMON_TEXT * 3)); echo "$ACCMON_TEXT" >> {tmp_path}/a', complain
    )
    monkeypatch.setattr("sys.stderr", None)
    action.submit([notice(str(n)) for n in range(4)])
    action.wait(PATIENCE)
    assert (tmp_path / "a").read_text().split() == list("0123")


def test_hung_commands_are_bounded_and_what_is_skipped_is_counted(monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(actions, "_MOST_AT_ONCE", 3)
    monkeypatch.setattr(actions, "_MOST_WAITING", 10)
    ran, gate = tmp_path / "ran", tmp_path / "gate"
    action = actions.ShellAction(
        f"echo >> {ran}; until [ -e {gate} ]; do sleep 0.05; done", complain
    )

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
