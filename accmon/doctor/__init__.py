"""Checks that say whether a job can start on a machine, what is wrong there, and the fix.

A vendor's own checks are in its folder, and are built from `results`, `visibility`, `frameworks`,
`builds` and `environments`. The other modules run the checks, and report on them.
"""
