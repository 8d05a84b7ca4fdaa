"""The config file, through the installed command."""

import json
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accmon import config
from accmon.cli import defaults, parser
from accmon.cli.sources import settings_of
from accmon.errors import UsageError
from accmon.sources.host_lists import gather
from tests.machine import REPOSITORY
from tests.snapshots import eventful, write_lines
from tests.standins.webhook import WebhookServer

EXAMPLE = re.search("```toml\n(.*?)```", (REPOSITORY / "docs/watch.md").read_text(), re.S)[1]


def configure(machine, content, folder=".config"):
    path = machine.directory / folder / "accmon" / "config.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def options_with(machine, monkeypatch):
    def options_with(content, *words):
        monkeypatch.setenv("ACCMON_CONFIG", str(configure(machine, content)))
        options = parser.parse(list(words))
        defaults.apply(options)
        return options

    return options_with


def test_the_example_works_as_notepad_saves_it_and_an_option_beats_it(machine):
    configure(machine, EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert machine.snapshot("--demo")["interval_seconds"] == 2
    assert machine.snapshot("--demo", "--interval", 1)["interval_seconds"] == 1


def test_variables_name_another_file_or_none(machine):
    configure(machine, "interval = 2")
    machine.env["XDG_CONFIG_HOME"] = str(configure(machine, "interval = 3", "xdg").parent.parent)
    assert machine.snapshot("--demo")["interval_seconds"] == 3
    machine.env["ACCMON_CONFIG"] = "/dev/null"
    assert machine.snapshot("--demo")["interval_seconds"] == 1
    machine.env["ACCMON_CONFIG"] = "absent.toml"
    assert "absent.toml" in machine.accmon("--demo", "--once", status=2).stderr


def test_price_and_ascii_change_the_text_and_never_json_or_csv(machine):
    path = write_lines(machine.directory / "a.jsonl", eventful(60, host="nœud"))

    def reports():
        return [
            machine.accmon("report", path, *form).stdout for form in ((), ["--json"], ["--csv"])
        ]

    text, *for_scripts = reports()
    configure(machine, "price = 1.125\nascii = true")
    new_text, *new_for_scripts = reports()
    assert new_for_scripts == for_scripts
    assert ("1.125/kWh" in text, text.isascii()) == (False, False)
    assert ("1.125/kWh" in new_text, new_text.isascii()) == (True, True)


def test_events_take_their_defaults_from_it_but_the_demo_notifies_nobody(machine, driver):
    server, ran = WebhookServer(machine), machine.directory / "ran"
    configure(machine, f'[events]\non = "xid"\nnotify = "{server.url}"\nexec = "cat > {ran}"')
    assert machine.json("events", "--demo", "--count", 1, "--on", "all")["simulated"]
    assert (server.posts, ran.exists()) == ([], False)
    driver.set(0, temperature=90)
    driver.set(xids="0:79")
    event = machine.json("events", "--count", 1, "--interval", 0.1)
    assert event["kind"] == "xid"
    assert [each.json for each in server.posts] == [event] == [json.loads(ran.read_text())]
    typed = "--on", "hot", "--notify", "none", "--exec", "true"
    assert machine.json("events", "--count", 1, *typed)["kind"] == "hot"
    assert (len(server.posts), json.loads(ran.read_text())) == (1, event)


def colours_on(terminal):
    return {cell.fg for row in terminal.screen.buffer.values() for cell in row.values()}


def test_the_live_view_takes_its_layout_and_columns_from_it(machine):
    configure(machine, EXAMPLE.replace('"compact"', '"panels"'))
    terminal = machine.terminal("--demo", size=(160, 60))
    titles = r"GPU. +PID +USER +GPU MEM +COMMAND\n"
    terminal.wait_until(lambda text: re.search(titles, text) and "╭" in text)
    assert len(colours_on(terminal)) > 1
    terminal.send("2")
    terminal.wait_until(lambda text: re.search(r"JOB +USER +ON +TIME +VERDICT", text))


def test_the_live_view_takes_its_look_from_it(machine):
    configure(machine, 'color = false\nascii = true\n[view]\nlayout = "lines"')
    terminal = machine.terminal("--demo", size=(160, 60))
    assert terminal.wait_for("TEMP", "UTIL", "COMMAND", "q quit").isascii()
    assert colours_on(terminal) == {"default"}


def test_the_live_view_refuses_a_column_that_it_lacks(machine):
    configure(machine, '[view]\njob_columns = ["jbo"]')
    terminal = machine.terminal("--demo", size=(200, 24))
    assert terminal.exit_status() == 2
    assert "config.toml: view.job_columns: no column 'jbo'; did you mean job?" in terminal.text


def test_letter_case_and_quotes_around_a_number_make_no_difference(options_with):
    typed = EXAMPLE.replace("interval = 2", 'Interval = "2"').replace("[view]", "[VIEW]")
    typed = typed.replace('"compact"', '"Compact"').replace("job_columns", "job-columns")
    assert options_with(typed).config == options_with(EXAMPLE).config


@pytest.mark.parametrize(
    ("in_file", "words", "seconds"),
    [
        (60, "record", 60),
        (60, "doctor", 1),
        (60, "run true", 1),
        (0.5, "run true", 0.5),
        (0.5, "run --interval 60 true", 60),
    ],
)
def test_its_interval_slows_only_what_watches_a_machine(options_with, in_file, words, seconds):
    assert settings_of(options_with(f"interval = {in_file}", *words.split())).interval == seconds


def test_groups_expand_among_other_hosts(options_with):
    options = options_with(EXAMPLE, "--host", "a,@everything u@b", "--host", "@lab")
    lab = "gpu01 gpu02 gpu03 gpu04 me@big.example.org"
    assert gather(options.host, []) == f"a {lab} tpu1 u@b".split()


def test_groups_that_each_name_the_next_twice_do_not_explode(options_with):
    groups = "".join(f'g{n} = "@g{n + 1},@g{n + 1}"\n' for n in range(60))
    assert options_with(f'[groups]\n{groups}g60 = "a"', "--host", "@g0").host == ["a"]


def nested(depth, hosts="a"):
    return "".join(f'{n} = "{hosts},@{n + 1}"\n' for n in range(depth)) + f'{depth} = "a"'


def test_groups_within_the_limits_are_read(options_with):
    assert options_with(f"[groups]\n{nested(99)}", "--host", "@0").host == ["a"]
    hosts = [f"gpu{n}.rack.lab.example.org" for n in range(256)]
    content = f"[groups]\na = {hosts}\nlab = '{'@a,' * 15_000}'"
    assert options_with(content, "--host", "@lab").host == [",".join(hosts)]


@pytest.mark.parametrize(
    ("line", "mode", "is_told"),
    [
        ('notify = "http://127.0.0.1:1/hunter2"', 0o644, True),
        ('notify = "http://127.0.0.1:1/hunter2"', 0o640, True),
        ('exec = "true https://hooks.example/hunter2"', 0o604, True),
        ('notify = "http://127.0.0.1:1/hunter2"', 0o600, False),
        ('notify = "none"\nexec = "true"', 0o644, False),
    ],
)
def test_a_webhook_that_others_can_read_is_told_with_the_fix(machine, line, mode, is_told):
    path = configure(machine, f"[events]\n{line}")
    path.chmod(mode)
    stderr = machine.accmon("events", "--demo", "--count", 1, "--json").stderr
    assert (f"Run: chmod 600 {path}\n" in stderr, "hunter2" in stderr) == (is_told, False)


def test_that_is_told_to_a_person_and_not_to_a_reader_of_json(machine):
    configure(machine, EXAMPLE).chmod(0o644)
    assert "chmod 600" in machine.accmon("--demo", "--once").stderr
    assert machine.accmon("--demo", "--once", "--json").stderr == ""


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("intervall = 2", "intervall: no such key; did you mean interval?"),
        ("interval = 1\nInterval = 2", "Interval: it is there twice"),
        ('path = "x"', "path: no such key"),
        ("[veiw]", "did you mean view?"),
        ('layout = "lines"', "layout: it belongs under [view]"),
        ("[view]\ninterval = 2", "view.interval: it belongs at the top"),
        ('[groups]\nprice = "0.25"', "groups.price: it belongs at the top"),
        ("interval = 0", "interval: '0.0' is not a number of seconds from 0.1 to 3600"),
        ("interval = nan", "interval: 'nan' is not a number of seconds"),
        ('interval = "2s"', "interval: expected a number, got text in quotes"),
        ('ascii = "yes"', "ascii: expected true or false"),
        ("price = -1", "is negative"),
        ('price = "25 cents"', "price: '25 cents' is in hundredths"),
        ("price = 0,25", "is not valid TOML"),
        ('[view]\nlayout = "wide"', "view.layout: expected one of auto, "),
        ("view = 3", "view: expected a [table], got a number"),
        ('[events]\non = ["ended"]', "events.on: no event is called 'ended'"),
        ('[events]\nnotify = "ntfy.sh/hunter2"', "events.notify: expected a URL"),
        ("[events]\nnotify = https://ntfy.sh/hunter2", "line 2"),
        ("[groups]\nlab = []", "groups.lab: expected hosts"),
        ('[groups]\nlab = "gpu[4-1]"', "groups.lab: [4-1] is not a range"),
        ('[groups]\nlab = "@a"\na = "@lab"', "groups.lab: the group contains itself"),
        ('[groups]\nlabs = "a"', "did you mean labs?"),
        ("", "no group 'lab'"),
        ("a = " + "[" * 60_000, "is not valid TOML"),
        ("#" * (config.MAX_BYTES + 1), "is over 64 KiB"),
        ("a" + ".a" * 300_000 + " = 1", "is over 64 KiB"),
        ("\na" + ".a" * 30_000 + " = 1", "line 2: a name has over 32 dots"),
        ("[a" + """ . "b.\\"". 'c'""" * 3000 + "]", "a name has over 32 dots"),
        ("[groups]\nlab = '@0'\n" + nested(2000), "groups.98: groups are nested over 100 deep"),
        (
            "[groups]\nlab = '@0'\n" + nested(99, "n[1-250],n[2-251],n[3-252],n[4-253],n[5-254]"),
            "100,000 times",
        ),
        ('[groups]\nlab = "@a,@b"\na = "a[1-200]"\nb = "b[1-200]"', "groups.b: more than 256"),
        ("ascii = true".encode("utf-16"), "is not in UTF-8"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_what_is_wrong_is_named_with_the_file(options_with, content, words):
    with pytest.raises(UsageError) as refusal:
        options_with(content, "--host", "@lab")
    assert words in str(refusal.value)
    assert "accmon/config.toml" in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@given(st.integers(0, len(EXAMPLE)), st.integers(0, 12), st.text('[]"=.,\n#@-1ae\\\0é', max_size=4))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, start, length, text):
    path = tmp_path_factory.getbasetemp() / "damaged.toml"
    path.write_text(EXAMPLE[:start] + text + EXAMPLE[start + length :])
    try:
        outcome = config.read(str(path)).path
    except UsageError as refusal:
        outcome = str(refusal)
    assert outcome.startswith(str(path))


def test_a_wrong_file_stops_a_monitor_but_not_the_command_of_run(machine):
    path = configure(machine, "intervall = 2")
    assert str(path) in machine.accmon("--once", status=2).stderr
    done = machine.accmon("run", "--", "sh", "-c", "echo ran; exit 7", status=7)
    assert (done.stdout, str(path) in done.stderr) == ("ran\n", True)


def test_without_a_file_nothing_is_imported_for_it(machine):
    before = sys.executable, "-X", "importtime"
    imports = machine.accmon("--demo", "--once", "--json", before=before).stderr.split()
    assert "accmon.config" in imports
    assert not {"tomllib", "tomli", "platformdirs", "difflib"} & set(imports)
