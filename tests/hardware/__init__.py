"""Checks accmon on a real GPU, through its command line only.

To add a check, write a function that takes the `Rig` and yields `Finding`s. Put it in
nvidia/checks/, and name it in `CHECKS` there:

    def memory_is_seen(rig: Rig) -> Iterator[Finding]:
        with rig.load("hold"):
            device = accmon_cli.device_in(accmon_cli.ask("--once"), rig.gpu)
        yield in_range("bytes", device["memory_used_bytes"], BUFFER_BYTES, 1 << 30)

Raise `Skip` where it cannot be judged. `unknown` from accmon is a failure where the driver gave the
evidence, and a skip where it did not. Add a way to make the check fail to `LIES` in test_kit.py; a
test insists on one. `make test ARGS="-m kit_proof"` runs every lie, the whole run with and without
a neighbour, the playback of every job, and the packed kit with no network, on each Python in
KIT_PYTHONS (paths, joined with ":").

The GPU may be somebody else's too. Outside `why.torch`, a job takes one CUDA context and 64 MiB, at
most two run at once, and no kernel is longer than 10 ms. NVML is asked who else is there five times
a second. With another compute process, unexplained utilisation or unexplained memory on the GPU:

- fixed readings, pids and wrong verdicts are still judged;
- a finding that `needs_gpu_alone` becomes a skip, with the reason and the value;
- a check that calls `rig.require_gpu_alone()` does not run;
- no job is started unless 3 GiB are free.

A neighbour in another PID namespace may be missed if it comes and goes within one check.

The exit status is 0 if nothing failed, 1 if something did or the run was cut short, 2 for wrong
usage, and 3 if nothing could be checked.
"""
