"""`accmon why`, and what the live view shares with it. watch.py is the way in.

processes, cpu    which processes are the job's, and how they fare with the host's CPUs
sampler, stacks   py-spy's samples, and the lines and calls that they show
answer, layout    what is said of a job, and its lines
command, demo     `why -- COMMAND`; the readings of a simulated job

The rule that names the limit is the fold's, in accounts/limit.
"""
