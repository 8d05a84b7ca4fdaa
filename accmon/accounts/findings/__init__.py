"""What is wrong with a job. docs/findings.md states the rules."""
