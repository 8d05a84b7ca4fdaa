"""The seams to Linux: /proc, sysfs and signals."""
