"""Whatever can be observed of a bare command is observed of one under `accmon run`."""

import fcntl
import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.machine import ACCMON, can_unshare, descendants, is_gone
from tests.run.test_run import after, wait_for_ticks
from tests.standins.nvml import GIB
from tests.terminal import PATIENCE, Terminal, wait_for

both = pytest.mark.parametrize("wrapper", [(), (ACCMON, "run", "--")], ids=["bare", "wrapped"])
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# Prints its pid, then the number of each signal and the value that came with it.
LISTEN = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
if "own-group" in sys.argv and os.getpgrp() != os.getpid():
    os.setpgid(0, 0)
print(os.getpid(), flush=True)
while True:
    got = signal.sigwaitinfo(signal.valid_signals())
    print(got.si_signo, got.si_status, flush=True)
"""
DESCRIBE = r"""
cat /proc/$$/limits /proc/$$/cmdline /proc/$$/environ /proc/$$/oom_score_adj
grep -E '^(Sig[BIP]|ShdPnd|Umask|Cpus_allowed:|NoNewPrivs|NSsid|NSpgid)' /proc/self/status
nice; pwd; ls /proc/$$/fd
# With a builtin, since a pipeline would list however many of its own parts had started.
read -r children </proc/$$/task/$$/children; echo "children: $children"
"""


def start(machine, *command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    return machine.spawn(*command, **(pipes | options))


def line_from(file):
    assert select.select([file], [], [], PATIENCE)[0], "nothing came, and no end"
    return file.readline()


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def family(process):
    return [*descendants(process.pid), psutil.Process(process.pid)]


class Listener:
    def __init__(self, machine, wrapper, *words):
        self.process = start(machine, *wrapper, sys.executable, "-Sc", LISTEN, *words)
        self.pid = int(line_from(self.process.stdout))

    def next(self):
        return tuple(map(int, line_from(self.process.stdout).split()))

    def expect_once(self, number):
        """The highest signal is passed on last, so a second copy would come before it."""
        assert self.next() == (number, 0)
        self.process.send_signal(signal.SIGRTMAX)
        assert self.next() == (signal.SIGRTMAX, 0)


@both
def test_every_signal_reaches_the_command(machine, wrapper):
    listener = Listener(machine, wrapper)
    for number in CATCHABLE:
        listener.process.send_signal(number)
        assert listener.next() == (number, 0)
    for value in "1", "2", "3":
        subprocess.run(
            ["/bin/kill", "-q", value, "-s", "40", str(listener.process.pid)], check=True
        )
    assert [listener.next() for _ in range(3)] == [(40, 1), (40, 2), (40, 3)]


@both
@pytest.mark.parametrize("group", ["same-group", "own-group"])
def test_a_signal_for_many_processes_arrives_once(machine, wrapper, group):
    listener = Listener(machine, wrapper, group)
    leader = listener.process.pid
    for number in signal.SIGTERM, signal.SIGTSTP, signal.SIGCONT, signal.SIGRTMIN:
        os.killpg(leader, number)
        listener.expect_once(number)
    everyone = family(listener.process)
    # As a scheduler does, and then as `pkill -f` does with the command's words.
    for chosen in everyone, [each for each in everyone if group in " ".join(each.cmdline())]:
        for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMIN:
            for each in chosen:
                # A collector that has only just begun does not outlast it, and is started again.
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)
            listener.expect_once(number)


def test_a_claim_on_gpus_takes_no_signal_and_holds_no_descriptor(machine, driver):
    wrapper = ACCMON, "run", "--gpus", "1", "--"
    test_what_the_command_closes_is_closed(machine, wrapper)
    test_a_signal_for_many_processes_arrives_once(machine, wrapper, "same-group")


def test_signals_still_pass_when_the_helpers_are_killed(machine):
    listener = Listener(machine, (ACCMON, "run"))
    for each in descendants(listener.process.pid):
        if each.pid != listener.pid:
            each.kill()
    listener.process.terminate()
    listener.expect_once(signal.SIGTERM)


@pytest.mark.parametrize(
    "setting",
    [
        "trap '' HUP INT USR1; ulimit -Sn 77 -c 0; umask 027; exec 7</dev/null 9>&2 <&- 2>&-",
        "set -- nice -n 3 env --block-signal=TERM,RTMIN --ignore-signal=CHLD -i "
        'LANG=C $\'A=\\xff\\n\' PATH=/bin "HOME=$HOME" "$@"',
    ],
)
def test_the_command_inherits_what_the_caller_set(machine, setting):
    def describe(*wrapper):
        # Bash tells each program its own path in $_.
        shell = ["bash", "-c", f'{setting}; exec env -u _ "$@"', "bash"]
        words = ["sh", "-c", DESCRIBE, "", "--", "--json", b"\xff"]
        return subprocess.check_output([*shell, *wrapper, *words], env=machine.env, timeout=60)

    bare = describe()
    assert b"SigIgn" in bare
    assert describe(ACCMON, "run", "--") == bare


@both
def test_what_the_command_closes_is_closed(machine, wrapper):
    reading, writing = os.pipe()
    with open(machine.directory / "lock", "w") as lock, open(reading, "rb", 0) as extra:
        fcntl.flock(lock, fcntl.LOCK_EX)
        script = f"exec <&- {lock.fileno()}>&- {writing}>&- >&-; exec sleep 600"
        options = {"pass_fds": (writing, lock.fileno()), "stdin": subprocess.PIPE}
        process = start(machine, *wrapper, "bash", "-c", script, **options)
        os.close(writing)
        assert (line_from(process.stdout), line_from(extra)) == (b"", b"")
    # Bash closes its copies in an order of its own, and all before the exec.
    wait_for(lambda: "sleep" in [each.name() for each in family(process)], "the exec")
    with open(lock.name) as again:
        fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with pytest.raises(BrokenPipeError):
        process.stdin.write(b"x")
    assert process.poll() is None


@both
def test_a_lock_and_an_alarm_from_before_the_exec_hold(machine, wrapper):
    path = machine.directory / "lock"
    launcher = (
        "import fcntl, os, signal, sys; file = open(sys.argv[1], 'w'); fcntl.lockf(file, 2);"
        "os.set_inheritable(file.fileno(), True); signal.pthread_sigmask(0, [signal.SIGALRM]);"
        "signal.setitimer(0, 0.2, 0.2); os.execv(sys.argv[2], sys.argv[2:])"
    )
    listener = Listener(machine, (sys.executable, "-c", launcher, path, *wrapper))
    assert listener.next()[0] == signal.SIGALRM
    with open(path, "w") as file, pytest.raises(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@both
def test_the_caller_sees_a_stop_and_either_process_can_be_continued(machine, wrapper):
    process = start(machine, *wrapper, "sh", "-c", "echo $$; exec cat", stdin=subprocess.PIPE)
    command = int(line_from(process.stdout))
    for continued in process.pid, command:
        os.kill(command, signal.SIGSTOP)
        _, status = wait_for(
            lambda: (found := os.waitpid(process.pid, os.WUNTRACED | os.WNOHANG))[0] and found
        )
        assert os.WSTOPSIG(status) == signal.SIGSTOP
        os.kill(continued, signal.SIGCONT)
        wait_for(lambda: not is_stopped(process.pid) and not is_stopped(command), "both to run")
    assert process.communicate(b"on", PATIENCE)[0] == b"on"
    assert process.returncode == 0


def interactive_shell(machine):
    # Tests that were started in the background inherit an ignored SIGINT.
    words = ["env", "--default-signal", "bash", "--norc", "-ib"]
    terminal = Terminal(words, machine.env | {"PS1": "> "}, (200, 60))
    machine.on_exit(terminal.close)
    return terminal


@both
def test_a_command_with_a_group_of_its_own_has_the_terminal(machine, wrapper):
    terminal = interactive_shell(machine)
    terminal.send(f"{' '.join(map(str, wrapper))} timeout 600 sed s/^/got/\nONE\n")
    terminal.wait_for("gotONE")
    terminal.send("\x1a")
    terminal.wait_for("Stopped")
    terminal.send("fg; echo status=$?\nTWO\n")
    terminal.wait_for("gotTWO")
    terminal.send("\x04")
    terminal.wait_for("status=0")


@both
def test_a_shells_job_control_and_ctrl_c(machine, wrapper):
    terminal = interactive_shell(machine)
    prefix = " ".join(map(str, wrapper))
    terminal.send(f"{prefix} sh -c 'echo up$((1+1)); exec sed s/^/got/'\n")
    terminal.wait_for("up2")
    terminal.send("\x1a")
    terminal.wait_for("Stopped")
    command = descendants(terminal.process.pid, is_command)[0]
    assert is_stopped(command.pid)
    # In the background it reads the terminal, and is stopped for that.
    terminal.send("bg; wait %1; echo wait=$?\n")
    terminal.wait_for(f"wait={128 + signal.SIGTTIN}")
    terminal.send("fg; echo status=$?\n")
    wait_for(lambda: not is_stopped(command.pid), "the command to run")
    terminal.send("LINE\n\x04")
    terminal.wait_for("gotLINE", "status=0")

    loop = f'for i in 1 2; do {prefix} sh -c "echo round$i; exec sleep 600"; done'
    terminal.send(f"bash -c '{loop}'\n")
    terminal.wait_for("round1")
    terminal.send("\x03echo loop=$?\n")
    text = terminal.wait_for("loop=130")
    assert "round2" not in text
    assert text.count("accmon: sh") == (2 if wrapper else 0)


def is_command(process):
    return process.name() in ("sh", "sed")


@pytest.mark.parametrize(
    ("script", "status"),
    [("kill -INT $$", -signal.SIGINT), ("exit 130", 130), ("kill -KILL $$", 137)],
)
def test_only_a_death_by_ctrl_c_is_repeated(machine, script, status):
    report = machine.directory / "report.json"
    machine.accmon("run", "--report", report, "sh", "-c", script, status=status)
    assert json.loads(report.read_text())["exit_status"] == max(status, 130)


def test_a_cancelled_job_leaves_its_report(machine, driver):
    driver.start_log()
    path = machine.directory / "reports" / "job.json"
    path.parent.mkdir()
    script = "trap '' TERM USR1; echo $$; exec sleep 600"
    process = machine.start("run", "--report", path, "--interval", 0.1, "sh", "-c", script)
    command = int(line_from(process.stdout))
    driver.run(0, (command, 2 * GIB, 80))
    wait_for_ticks(driver, 3)
    assert not path.exists()
    everyone = family(process)
    for each in everyone:
        each.terminate()
    wait_for(path.exists, "the report")
    # Saving its work takes more memory, and the same collector sees that.
    driver.run(0, (command, 5 * GIB, 80))
    wait_for(lambda: json.loads(path.read_text())["device_memory_peak_bytes"] == 5 * GIB)
    assert not any(is_gone(each.pid) for each in everyone)
    # Checked before the kill, which may come in the middle of a write.
    wait_for(lambda: os.listdir(path.parent) == ["job.json"], "no other file to be left")
    for each in everyone:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    job = json.loads(path.read_text())
    assert (job["verdict"], job["state"], job["exit_status"]) == ("used", "running", None)


def test_a_killed_accmon_leaves_the_command_and_nothing_else(machine):
    listener = Listener(machine, (ACCMON, "run"))
    helpers = [each for each in descendants(listener.process.pid) if each.pid != listener.pid]
    listener.process.kill()
    wait_for(lambda: all(is_gone(each.pid) for each in helpers), "every helper's end")
    os.kill(listener.pid, signal.SIGUSR1)
    assert listener.next() == (signal.SIGUSR1, 0)


def test_a_report_to_stdout_follows_the_commands_output(machine):
    with open(machine.directory / "out", "w+") as out:
        machine.accmon("run", "--report", "/dev/stdout", "echo", "first", stdout=out)
        out.seek(0)
        assert out.readline() == "first\n"
        assert json.load(out)["exit_status"] == 0


@pytest.mark.parametrize(
    "hardship",
    [
        "ulimit -f 0",
        "exec 2>/dev/full",
        "exec 2> >(true); wait $!",
        "export ACCMON_LOG=/dev/full",
        "ulimit -n 6",
        "ulimit -n 9",
        "ulimit -n 13",
        "ulimit -s 4000000 -v 3000000",
    ],
)
def test_no_hardship_of_accmons_changes_the_status(machine, driver, hardship):
    report = machine.write("/report.json")
    before = ["bash", "-c", f'{hardship}; exec "$@"', "bash"]
    words = "run", "--report", report, "sh", "-c", "echo ran; exit 7"
    assert machine.accmon(*words, before=before, status=7).stdout == "ran\n"
    assert json.loads(report.read_text() or "{}").get("exit_status", 7) == 7


@pytest.mark.skipif(not can_unshare("-rm"), reason="needs a mount namespace")
def test_a_full_disk_keeps_the_old_report_and_the_status(machine):
    machine.accmon("run", "--report", machine.directory / "old", "true")
    script = (
        'mount -t tmpfs -o size=4k none "$HOME/root/dev/shm"; cd "$HOME/root/dev/shm"; cp ~/old r;'
        '"$@"; echo $?; cmp r ~/old && echo old; ls -A'
    )
    before = ["unshare", "-rm", "sh", "-c", script, "sh"]
    done = machine.accmon("run", "--report", "r", "sh", "-c", "exit 7", before=before)
    assert done.stdout.split() == ["7", "old", "r"]
    assert "No space left" in done.stderr


def test_a_summary_that_nobody_reads_holds_back_neither_report_nor_status(machine):
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    report = machine.directory / "report.json"
    hurried = after("from accmon.run import launch; launch._SUMMING_UP_SECONDS = 3")
    process = machine.start("run", "--report", report, "false", stderr=writing, before=hurried)
    assert process.wait(PATIENCE) == json.loads(report.read_text())["exit_status"] == 1
    os.close(reading)
    os.close(writing)
