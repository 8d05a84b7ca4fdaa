"""Simulated machines, for trying accmon without an accelerator."""
