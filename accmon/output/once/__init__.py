"""The text of `accmon --once`."""
