"""Regenerates report.png: the top of the page of a simulated week, in Chromium."""

import os
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from accmon.cli.main import main as accmon
from accmon.demo.machines import A100, HOUR
from accmon.demo.simulation import DemoJob, Machine, snapshot_at
from accmon.model.device import Xid
from accmon.model.snapshot import Job
from accmon.model.times import instant
from tests.browser import chromium
from tests.snapshots import write_recording

MONDAY, INTERVAL = 1778457600.0, 120
REBOOT_HOURS, XID_HOUR = (99, 104), 98


def steady(percent):
    return lambda _, noise: percent * (0.8 + 0.3 * noise)


def by_day(moment, noise):
    return 8 + 3 * (12 - abs(moment / HOUR % 24 - 13)) + 25 * noise


def abandoned(moment, noise):
    return 70 * noise if moment < 17 * HOUR else 0


# Name, user, devices, GiB, load, and the hours in which it starts and ends.
JOBS = [
    ("pretrain.py", "ml01", (0, 1, 2, 3), 36.4, steady(97), 0, 98),
    ("resume.py", "ml01", (0, 1, 2, 3), 36.4, steady(97), 110, 168),
    ("chat-api", "svc", (4,), 33.1, by_day, 0, 168),
    ("finetune.py", "ml02", (5, 7), 11.7, steady(45), 9, 58),
    ("distil.py", "ml02", (5,), 21.5, steady(88), 106, 150),
    ("analysis.ipynb", "ml03", (6,), 12.9, abandoned, 10, 99),
    *((f"sweep-{n}.py", "ml04", (7,), 6.2, steady(75), 108 + 9 * n, 115 + 9 * n) for n in range(5)),
]


def week():
    for second in range(0, 168 * HOUR, INTERVAL):
        hour = second / HOUR
        if REBOOT_HOURS[0] <= hour < REBOOT_HOURS[1]:
            continue
        work = tuple(
            DemoJob(Job(name, "process", name, user=user), name, devices, gib, load, -start * HOUR)
            for name, user, devices, gib, load, start, end in JOBS
            if start <= hour < end
        )
        each = snapshot_at(Machine("node7", A100, 8, 512, work), MONDAY, MONDAY + second, INTERVAL)
        if hour == XID_HOUR:
            xid = Xid(instant(MONDAY + second), 48, "double-bit ECC error")
            each = replace(each, devices=(replace(each.devices[0], xids=(xid,)), *each.devices[1:]))
        yield each


def main():
    os.environ["TZ"] = "UTC"
    time.tzset()
    target = Path(__file__).with_suffix(".png")
    with tempfile.TemporaryDirectory() as folder:
        recording, page = write_recording(Path(folder, "week.db"), week()), Path(folder, "a.html")
        if accmon(["report", str(recording), "--price", "€0.25", "--html", str(page)]):
            raise SystemExit(1)
        chromium(page, Path(folder, "profile"), f"--screenshot={target}", "--window-size=1130,1500")
    print(target.name)


if __name__ == "__main__":
    main()
