"""Secrets on command lines reach no output."""

import json
import shlex
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from accmon.model.secrets import hide, hide_in_arguments
from accmon.model.wire import decode
from tests.snapshots import gpu, process, snapshot, write_lines
from tests.standins.nvml import GIB
from tests.standins.sshd import write_script

FORMS = [
    *("--api-key {}", "--api-key={}", "--admin-api-key {}", "--hf_token {}", "--hf-token={}"),
    *("--password {}", "--token {}", "--IdentityProvider.token={}", "--ServerApp.password={}"),
    *("HF_TOKEN={}", "PGPASSWORD={}", "AWS_SECRET_ACCESS_KEY={}", "+wandb.api_key={}"),
    *("--passkey={}", "--account-token {}", "--attach_project http://p.invalid {}"),
    *("--apiKey {}", "-password {}", "postgres://me:{}@db/x", "--url=redis://:{}@db:6379"),
    *("--gradio-auth {}", "ROUTER_KEY={}"),
    *(
        "http://h:8888/lab?token={}&x=1",
        "X-API-Key:{}",
        "--header=PRIVATE-TOKEN:{}",
        "API_KEY_2={}",
    ),
    *("https://a.example/m.pt?sv=2&sig={}&sp=r", "https://a.example/m?X-Amz-Signature={}"),
    *("https://a.example/v1?key={}", "Authorization=Bearer {}", "Authorization: {}", "DB_PASS={}"),
    *("wandb login {}", "wandb login --relogin --host https://w.example {}", "Server=db;Pwd={}"),
    *("WANDB.API_KEY {}", "--opts LOG.HF_TOKEN {}", "aws configure set aws_secret_access_key {}"),
    *("https://hooks.slack.com/{}", "https://discord.com/api/webhooks/{}", "ntfy.sh/{}"),
    *("https://chat.example/hooks/{}", "ntfy+https://push.example/{}", "SLACK_WEBHOOK_URL={}"),
    *("sshpass -p {}", "mysql -h db -p{}", "redis-cli -a {}", "curl -s -u me:{}", "MYSQL_PWD={}"),
    *("docker login -u me -p {}", "https://x-access-token:{}@git.example/a", "Cookie:{}"),
]
HARMLESS = [
    *("--tokenizer gpt2", "--max-num-batched-tokens 8192", "--api-key-file /etc/key", "train.py"),
    *("--eos-token END", "--max_new_tokens=5", "--key loss", "--no-password --lr 3", "--bypass 1"),
    *("http://h:8000/a@b", "ssh://me@h:22/x", "TOKENIZERS_PARALLELISM=0", "--keys a b", "-n token"),
    *("PWD=/work", "--pwd /work", "-e HF_TOKEN image", "--api-key-env OPENAI_API_KEY model"),
    *("cat /run/hf_token train.py", "-v /run/secret:/secret", "-p 8000:8000", "--sig-level=0.05"),
    *("nvcr.io/pytorch:24.01@sha256:0123456789abcdef", "abfss://data@lake.example/x", "git@h:a/b"),
    *("https://h.example/m?download=true&rev=main", "wandb login --relogin && sync", "-u 10:10"),
    *("count each token once", "MODEL.CLS_TOKEN True", "--input_key text", "--metric_key=val/f1"),
    *("--key /data/0123456789abcdef.pem", "--notify none", "--hooks ema", "--credentials a.json"),
    *("hf_llama_3_8b_instruct_finetune.py", "task-sk-learn", "--num-pass 2", "ssh -p 22 login"),
]
RANDOM = "Q7f3a9c1e5b2d8064Q1a2b3c"
keys = st.text("ABCXYZ0189_+/=.@%", min_size=1, max_size=40).map("Q{}Q".format)
harmless = st.lists(st.sampled_from(HARMLESS), max_size=4).map(lambda each: " ".join(["x", *each]))


def test_what_is_no_secret_stays_readable():
    assert list(map(hide, HARMLESS)) == HARMLESS
    assert [" ".join(hide_in_arguments(["x", *each.split()])[1:]) for each in HARMLESS] == HARMLESS


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=25)
@given(before=harmless, key=keys, after=harmless)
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
        (
            "pip install git+https://Q@git.example/a@v1",
            "pip install git+https://***@git.example/a@v1",
        ),
        (f"x https://{RANDOM}:x-oauth-basic@h/a", "x https://***:***@h/a"),
        ("x --proxy me:Q@proxy:3128", "x --proxy me:***@proxy:3128"),
        (f"x https://h/a?code={RANDOM}&n=1", "x https://h/a?code=***&n=1"),
        ("accmon events --notify https://Q.example/Q --json", "accmon events --notify *** --json"),
        ("x http://relay/services/T0Q/B0Q/Q", "x http://relay/services/***"),
        ("x https://api.telegram.org/bot12:Q/send", "x https://api.telegram.org/bot12:***/send"),
        ("curl -H 'X-API-Key: Q' -H 'A: b'", "curl -H 'X-API-Key: ***' -H 'A: b'"),
        ("curl -H 'Cookie: a=Q; b=Q' url", "curl -H 'Cookie: ***' url"),
        ("x 'Uid=me;Pwd={Q; Q}' -n", "x 'Uid=me;Pwd=***' -n"),
        (f"x --comet_key {RANDOM} --key loss", "x --comet_key *** --key loss"),
        (f"""python -c 'login(key="{RANDOM}") ; go()'""", "python -c 'login(key=*** ; go()'"),
        ("""python -c 'env["HF_TOKEN"] = "Q"'""", """python -c 'env["HF_TOKEN"] = ***'"""),
        ("sh -c 'x --token \\\n  Q -n'", "sh -c 'x --token \\\n  *** -n'"),
        (f"x glpat-{RANDOM} eyJ{RANDOM}.Q.Q", "x glpat-*** eyJ***"),
    ],
)
def test_further_forms(line, expected):
    assert hide(line) == expected
    assert "Q" not in str(hide_in_arguments(shlex.split(line)))


@given(st.text())
def test_any_text_can_be_given(text):
    assert hide(f"--password=Q {text}").startswith("--password=*** ")
    assert hide_in_arguments(["x", "--password", "Q", text])[:3] == ["x", "--password", "***"]


PIECES = [
    *("token", "a://b:", "--token '", "key= ", "token ", "--attach_project ", "sk-", 'token="\\'),
    *(" ", "key=", "a_key ", "token:", "a:b=", "?a=", "://hook.", "://a/", "curl ", "mysql", "{"),
    *("wandb login --a ", "Cookie: a; ", "Bearer  ", "notify=", "eyJ", "pwd={", "\\\n", "/bot1"),
    *("/services/T", "key: ", "ntfy+http://", "authorization:", "https://", "az login ", "\0"),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, *FORMS, "@", "'", '"', "a"])).map("".join))
def test_no_argument_is_lost_or_joined_to_another(text):
    words = ["x", *text.split("\0")]
    assert list(map(bool, hide_in_arguments(words))) == list(map(bool, words))


@pytest.mark.parametrize("piece", PIECES)
def test_the_time_is_linear(piece):
    def seconds(length):
        text = f"vllm @ ? curl x {piece * (length // len(piece))}"
        began = time.thread_time()
        hide(text)
        hide(f"vllm --api-key {text[16:]}")
        return time.thread_time() - began

    # Sixteen times the text would take 256 times as long if the time were quadratic.
    assert seconds(1 << 15) < 64 * seconds(1 << 11) + 0.05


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


def test_none_that_an_older_accmon_kept_is_passed_on(machine):
    url = "https://a.example/m.gguf?sig=SECRET"
    row = process("a", 50, command=f"vllm serve {url}", parents=("7 x token=SECRET", "1 init"))
    older = [snapshot(n, [gpu(0, 50)], [row]) for n in range(3)]
    job = replace(older[0].jobs[0], name="vllm m.gguf?sig=SECRET", application=url)
    path = write_lines(machine.directory / "a.jsonl", [replace(s, jobs=(job,)) for s in older])
    report = machine.accmon("report", path, "--json").stdout
    assert ("m.gguf?sig=***" in report, "SECRET" in report) == (True, False)

    script = f'case "$*" in *down*) echo "cannot run {url}" >&2; exit 1; esac; cat {path}; sleep 9'
    machine.env["PATH"] = f"{write_script(machine.directory / 'bin/ssh', script).parent}:/usr/bin"
    sent = machine.accmon("--once", "--json", "--host", "up,down", status=None).stdout
    up, down = map(json.loads, sent.splitlines())
    assert up["processes"][0]["parents"] == ["7 x token=***", "1 init"]
    assert down["host"]["detail"] == "cannot run https://a.example/m.gguf?sig=***"
    assert "SECRET" not in sent
