"""Reads TPU chips from sysfs and libtpu. Only the collector's process imports this."""
