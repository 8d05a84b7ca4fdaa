"""What is wrong with a job. docs/jobs.md states the rules."""
