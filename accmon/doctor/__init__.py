"""Checks that say what is wrong with a machine, and the fix."""
