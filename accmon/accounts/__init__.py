"""What is remembered from a run of snapshots. Nothing in here does any I/O.

Records that a cluster has thousands of are in no cycle, and have `gc=False`: searching them made a
key wait for 200 ms.
"""
