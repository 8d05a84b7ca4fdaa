"""Google TPUs, through sysfs and libtpu's metrics server."""
