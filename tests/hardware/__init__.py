"""Checks accmon on a real GPU, through its command line only. See docs/hardware.md."""
