"""`accmon why`, and what the live view shares with it. watch.py is the way in.

choice, command          which jobs are meant; `why -- COMMAND`
probe, demo              one job's costly readings; those of a simulated job
processes, cpu           which processes are the job's, and how they fare with the host's CPUs
sampler, stacks, places  py-spy's samples, what they show, and the user's lines
answer, layout           what is said of a job, as JSON and as lines

The rule that names the limit is the fold's, in accounts/limit.
"""

DEFAULT_SECONDS = 10.0
