"""Where snapshots come from: this machine, other hosts, a recording or a simulation."""
