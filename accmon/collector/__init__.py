"""The child process that reads drivers and /proc, and writes one snapshot a line.

`main` is its loop, and `collector` one tick: `vendors` reads the devices, and `workload` finds
their `processes` and has `naming` give each its job. The other files each know a kind of job.
"""
