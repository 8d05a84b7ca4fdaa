"""Secrets on command lines reach no output."""

import json
import shlex
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon.model.secrets import hide, hide_in_arguments
from accmon.model.wire import decode
from tests.standins.nvml import GIB

FORMS = [
    *("--api-key {}", "--api-key={}", "--admin-api-key {}", "--hf_token {}", "--hf-token={}"),
    *("--password {}", "--token {}", "--IdentityProvider.token={}", "--ServerApp.password={}"),
    *("HF_TOKEN={}", "PGPASSWORD={}", "AWS_SECRET_ACCESS_KEY={}", "+wandb.api_key={}"),
    *("--passkey={}", "--account-token {}", "--attach_project http://p.invalid {}"),
    *("--apiKey {}", "-password {}", "postgres://me:{}@db/x", "--url=redis://:{}@db:6379"),
    *("--gradio-auth {}", "ROUTER_KEY={}"),
    "http://h:8888/lab?token={}&x=1",
]
HARMLESS = [
    *("--tokenizer gpt2", "--max-num-batched-tokens 8192", "--api-key-file /etc/key", "train.py"),
    *("--eos-token END", "--max_new_tokens=5", "--key loss", "--no-password --lr 3", "--bypass 1"),
    *("http://h:8000/a@b", "ssh://me@h:22/x", "TOKENIZERS_PARALLELISM=0", "--keys a b", "-n token"),
]
keys = st.text("ABCXYZ0189_+/=.@%", min_size=1, max_size=40).map("Q{}Q".format)
harmless = st.lists(st.sampled_from(HARMLESS), max_size=4).map(lambda each: " ".join(["x", *each]))


@given(harmless, st.sampled_from(FORMS), keys, harmless)
def test_a_secret_goes_and_all_else_stays(before, form, key, after):
    line, expected = (f"{before} {form.format(each)} {after}" for each in (key, "***"))
    assert hide(line) == hide(expected) == expected
    assert hide_in_arguments(line.split()) == expected.split()
    assert hide_in_arguments(["sh", "-c", line]) == ["sh", "-c", expected]


@given(st.sampled_from(FORMS[:15]), st.text("ab '\"\\\n;$").map("Q{}Q".format))
def test_a_secret_with_spaces_and_quotes_goes_whole(form, key):
    words = ["x", *(word.format(key) for word in form.split()), "--lr"]
    assert hide_in_arguments(words) == f"x {form.format('***')} --lr".split()
    assert "Q" not in hide(f"x {form.format(shlex.quote(key))}")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("vllm serve m --api-key Q Q --port 1", "vllm serve m --api-key *** --port 1"),
        ("""x '{"api_key": "Q Q", "n": 1}'""", """x '{"api_key": ***, "n": 1}'"""),
        ("curl -H 'Authorization: Bearer Q'", "curl -H 'Authorization: Bearer ***'"),
        ("login hf_" + "Q" * 34, "login hf_***"),
        ("x --token -Q8s", "x --token ***"),
    ],
)
def test_further_forms(line, expected):
    assert hide(line) == expected
    assert "Q" not in str(hide_in_arguments(shlex.split(line)))


@given(st.text())
def test_any_text_can_be_given(text):
    assert hide(f"--password=Q {text}").startswith("--password=*** ")
    assert hide_in_arguments(["x", "--password", "Q", text])[:3] == ["x", "--password", "***"]


@pytest.mark.parametrize(
    "piece",
    [
        "token",
        "a://b:",
        "--token '",
        "key= ",
        "token ",
        "--attach_project ",
        "sk-",
        'token="\\',
        " ",
    ],
)
def test_the_time_is_linear(piece):
    def seconds(length):
        text = "vllm @ --api-key" + piece * (length // len(piece))
        began = time.thread_time()
        hide(text)
        return time.thread_time() - began

    # Sixteen times the text would take 256 times as long if the time were quadratic.
    assert seconds(1 << 16) < 64 * seconds(1 << 12) + 0.05


def test_none_reaches_a_snapshot_or_what_run_reports(machine, driver):
    words = "--api-key", "SECRET one", "--tokenizer", "gpt2", "https://me:SECRET@h/"
    driver.run(0, (machine.sleeper(*words), GIB, 10))
    snapshot = machine.snapshot()
    assert snapshot["processes"][0]["command"].endswith("*** --tokenizer gpt2 https://me:***@h/")
    assert "SECRET" not in json.dumps(snapshot)

    report = machine.directory / "run.json"
    done = machine.accmon("run", "--report", report, "--", "echo", "--hf_token", "SECRET")
    assert done.stdout == "--hf_token SECRET\n"
    assert "echo --hf_token" in done.stderr
    assert "SECRET" not in done.stderr + report.read_text()
    assert "SECRET" not in machine.accmon("run", "--", "HF_TOKEN=SECRET", status=127).stderr

    # As an older accmon sends it over ssh, or has written it to a file.
    snapshot["processes"][0]["command"] = "serve --api-key SECRET --port 1"
    assert decode(json.dumps(snapshot)).processes[0].command == "serve --api-key *** --port 1"
