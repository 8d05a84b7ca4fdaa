"""The child process that reads drivers and /proc, and writes one snapshot a line."""
