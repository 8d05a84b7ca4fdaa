"""A long recording made cheaply: one stretch's stored accounts, again and again.

`python -m tests.week FOLDER HOSTS` writes a week of each host, whose 8 GPUs have 5,208 jobs.
"""

import sys
from contextlib import closing

from msgspec.structs import replace

from accmon.recording import blobs, database
from tests.snapshots import churn, write_recording


def shifted(blob, seconds):
    """The same accounts that much later, of other jobs."""
    accounts = blobs.load_accounts(blob)
    accounts.until += seconds
    for account in accounts.jobs.values():
        account.job = replace(account.job, id=f"{account.job.id}/{seconds}")
        account.first_seen += seconds
        account.last_seen += seconds
    for device in accounts.devices.values():
        device.profile.points = [
            replace(each, start=each.start + seconds, end=each.end + seconds)
            for each in device.profile.points
        ]
    return blobs.dump_accounts(accounts)


def repeat(path, seconds, times):
    """The copies come before the original, and hold no snapshots: only a whole report works."""
    with closing(database.connect(str(path))) as db, database.transaction(db):
        rollups = db.execute("SELECT id, host, first, last, ledger FROM rollups").fetchall()
        chunks = db.execute("SELECT rollup, host, first, last, ledger FROM chunks").fetchall()
        # The reader adds accounts up in the order of their chunks' ids.
        db.execute("UPDATE chunks SET id = id + ?", (times * len(chunks),))
        columns, chunk_id = "host, first, last, ledger", 0
        for shift in range(-(times - 1) * seconds, 0, seconds):
            copies = {}
            for id, host, first, last, blob in rollups:
                row = host, first + shift, last + shift, shifted(blob, shift)
                query = f"INSERT INTO rollups ({columns}) VALUES (?, ?, ?, ?)"
                copies[id] = db.execute(query, row).lastrowid
            for rollup, host, first, last, blob in chunks:
                chunk_id += 1
                row = host, first + shift, last + shift, shifted(blob, shift)
                query = f"INSERT INTO chunks (id, rollup, {columns}) VALUES (?, ?, ?, ?, ?, ?)"
                db.execute(query, (chunk_id, copies.get(rollup), *row))
    return path


if __name__ == "__main__":
    for name in (f"gpu{number}" for number in range(1, int(sys.argv[2]) + 1)):
        hour = (replace(s, host=replace(s.host, name=name)) for s in churn(3600, 8, 8, 1200))
        repeat(write_recording(f"{sys.argv[1]}/{name}.db", hour), 3600, 7 * 24)
