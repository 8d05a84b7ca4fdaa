"""Names the job behind each process."""
