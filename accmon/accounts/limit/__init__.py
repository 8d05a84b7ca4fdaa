"""What limits a job. docs/keys.md states the rule.

readings.py   the threads, stacks and server figures that `why` adds, and the answer
use.py        a job's last seconds or minutes, as means
rule.py       the rule, and what the device's readings show
host.py       what the host's readings show
facts.py      the evidence, in keys and in words
wording.py    each kind in words; server_line.py, a server's figures
"""
