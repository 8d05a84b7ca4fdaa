"""`accmon why`, and what the live view shares with it. watch.py is the way in.

choice.py      which jobs the user means
command.py     `why -- COMMAND`: starts it, and waits until it is at work
watch.py       reads the devices for the window, with a probe for each job
probe.py       one job's threads, stacks and server, which are too costly for a snapshot
demo.py        the probe of a simulated job
processes.py   which processes belong to a job
cpu.py         their CPU time, and their waits for cores and storage
sampler.py     runs py-spy
stacks.py      what its samples show
places.py      the user's lines, by group of processes
answer.py      the answer, and its JSON
layout.py      the answer as text

The rule that names the limit is in accounts/limit, since every view shares it.
"""

DEFAULT_SECONDS = 10.0
