"""For comparing a snapshot's jobs from before and after a fault."""

_FIGURES = ("device_memory_bytes", "utilization_percent", "limit")


def without_figures(jobs):
    """Without what is of the moment, and so is unknown while a device cannot be read."""

    def lasting(keys):
        return {key: value for key, value in keys.items() if key not in _FIGURES}

    return [lasting(job) | {"missing": lasting(job["missing"])} for job in jobs]
