"""What is remembered from a run of snapshots. Nothing in here does any I/O."""
