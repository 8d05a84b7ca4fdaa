"""Puts what a recording holds from before a block into a Watch. Call it within a transaction."""

import math
import sqlite3

from accmon.accounts.history import TIERS
from accmon.accounts.host_accounts import FINISHED_JOBS_KEPT
from accmon.accounts.hosts import HostState
from accmon.recording import blobs
from accmon.recording.blocks import Block
from accmon.recording.damage import Damage
from accmon.recording.database import TAIL

_DAY = TIERS[-1][0] * TIERS[-1][1]
_FINE_SECONDS = TIERS[0][0] * TIERS[0][1]


def restore_jobs(
    db: sqlite3.Connection, host_state: HostState, block: Block | None, began: float, damage: Damage
) -> None:
    """The accounts of jobs as they stood when the block began."""
    # Where the tail begins, each job's whole account is still the one from before.
    until = math.inf if block and block.id == TAIL else began
    query = "SELECT 'jobs', account FROM jobs WHERE host = ? AND last < ? ORDER BY last DESC"
    running = len(block.snapshot(0).jobs) if block else 0
    values = host_state.host, until, FINISHED_JOBS_KEPT + running
    found = db.execute(f"{query} LIMIT ?", values).fetchall()
    if block and block.id != TAIL:
        found += db.execute("SELECT 'chunks', jobs_before FROM chunks WHERE id = ?", (block.id,))
    for table, blob in found:
        with damage.skipped(table):
            host_state.accounts.jobs.update({each.job.id: each for each in blobs.load_jobs(blob)})


def restore_graphs(
    db: sqlite3.Connection, host_state: HostState, began: float, damage: Damage
) -> None:
    """A day of graphs: coarse ones from rollups, and the latest from chunks."""
    hours = db.execute(
        "SELECT 'rollups', last, traces FROM rollups WHERE host = ? AND last > ? AND last < ? "
        "ORDER BY last",
        (host_state.host, began - _DAY, began),
    ).fetchall()
    fine_from = min(hours[-1][1] if hours else began - _DAY, began - _FINE_SECONDS)
    minutes = db.execute(
        "SELECT 'chunks', last, traces FROM chunks WHERE host = ? AND first > ? AND first < ? "
        "ORDER BY first DESC LIMIT 200",
        (host_state.host, fine_from, began),
    ).fetchall()
    for table, _, blob in hours + minutes[::-1]:
        with damage.skipped(table):
            host_state.history.absorb(blobs.load_traces(blob))
