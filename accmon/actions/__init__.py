"""What `accmon events` does for each event, off the thread that watches."""
