"""Totals, verdicts, findings and limits, worked out from snapshots with no I/O.

Start at `host_accounts`. For each snapshot it finds every job's `usage`, adds that to the totals of
the `job` and the `device`, and judges `findings`, `limit` and `availability`. `hosts` keeps one for
each host, with the `history` of its graphs and its `events`. `totals`, `profile` and `periods` are
for reports. `namesakes` tells a sweep's jobs apart.

Records that a cluster has thousands of are in no cycle, and have `gc=False`: the garbage collector
would take 200 ms to search them.
"""
