"""Plays a recording of `make hardware` to the installed command, and judges what it says."""

import gzip
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.hardware.nvidia.checks import job_figures
from tests.hardware.nvidia.checks.job_runs import JobRun, account_in
from tests.standins import nvml_player
from tests.standins.nvml import compile_library
from tests.terminal import wait_for

# Above the highest that Linux gives.
_NO_SUCH_PID = 1 << 23
# Prints a line, and the pids of $1 children that have the device node $2 open. Ends with its input.
_JOB = 'exec 3<&0 4<"$2"; echo; for _ in $(seq $1); do cat <&3 & echo $!; done; cat; wait'


def recordings_in(folder):
    """By file, line and name."""
    return {
        f"{path.name}-{number}-{recording['name']}": recording
        for path in sorted(Path(folder).glob("*.gz"))
        for number, recording in enumerate(map(json.loads, gzip.open(path)), 1)
    }


class Playback:
    """The recorded GPU in place of the machine's. It answers nothing until `start`."""

    def __init__(self, machine, recording):
        assert recording["format"] == 1
        self._machine, self._recording = machine, recording
        self._folder = machine.directory / "played"
        self._folder.mkdir()
        (self._folder / "recording.json").write_text(json.dumps(recording))
        functions = " ".join(f"F({n})" for n in (*nvml_player.OWN_FUNCTIONS, *recording["symbols"]))
        flags = f"-DFUNCTIONS={functions}", f'-DPLAYER="{nvml_player.__file__}"'
        library = compile_library("nvml_player.c", "libnvidia-ml.so.1", *flags)
        machine.env |= {"LD_LIBRARY_PATH": str(library), "PLAYED_NVML": str(self._folder)}
        if recording["in_container"]:
            machine.enter_container()
        self._node = machine.write("/dev/nvidia0")
        # By the recorded process. One that the recorder could not see gets a pid that nobody has.
        self.live = {}
        own = {pid for job in recording["jobs"] for pid in job["pids"]}
        for pid in set(recording["pids"].values()) - own - {None}:
            with self._node.open() as node:
                self.live[pid] = machine.sleeper(stdin=node)

    def start(self, moment):
        """From that moment of the recording. Returns how far the host's clock is ahead of it."""
        pids = {
            named: self.live.get(pid, _NO_SUCH_PID + n)
            for n, (named, pid) in enumerate(self._recording["pids"].items())
        }
        ahead, partial = time.monotonic() - moment, self._folder / "partial"
        partial.write_text(json.dumps({"ahead": ahead, "pids": pids}))
        partial.replace(self._folder / "state.json")
        return ahead

    def run_jobs(self):
        """Each job under `accmon run`, with processes that do nothing, for as long as it lived."""
        jobs, started = self._recording["jobs"], []
        for n, job in enumerate(jobs):
            path, launched = self._folder / f"{n}.json", time.monotonic()
            words = "sh", "-c", _JOB, "sh", len(job["pids"]), self._node
            process = self._machine.start(
                "run", "--report", path, "--", *words, stdin=subprocess.PIPE
            )
            process.stdout.readline()
            self.live |= {pid: int(process.stdout.readline()) for pid in job["pids"]}
            started.append((job, process, path, launched))
        # On a busy test machine accmon is slow to start, which the card's machine was not.
        wait_for(lambda: len(list(self._folder.glob("reader-*"))) >= len(jobs), "accmon's start")
        ahead = self.start(jobs[0]["launched"])

        def finish(job, process, path, launched):
            time.sleep(max(job["ended"] + ahead - time.monotonic(), 0))
            print(process.communicate(timeout=60)[1].decode())
            deeds = {key: job[key] for key in job.keys() - {"pids"}}
            times = {"launched": launched - ahead, "ended": time.monotonic() - ahead}
            return JobRun(account=account_in(path), **deeds | times)

        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(finish, *zip(*started, strict=True)))


def judge(machine, recording):
    """The kit's findings for what today's accmon makes of the recording, by job and name."""
    runs = Playback(machine, recording).run_jobs()
    return {
        f"{run.mode}.{finding.name}": finding
        for run in runs
        for finding in job_figures.everything(run, recording["gpu"], is_alone=len(runs) == 1)
        if not (finding.needs_gpu_alone and recording["neighbour"])
    }
