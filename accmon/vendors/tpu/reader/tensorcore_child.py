"""A program of its own, for any Python that has libtpu: prints TensorCore use once a second.

Its argument is the folder that holds the libtpu package.
"""

import json
import sys
import time


def report(**facts: object) -> None:
    # libtpu writes to the same output.
    print("\naccmon " + json.dumps(facts), flush=True)


def main() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path.append(sys.argv[1])
    try:
        libtpu = __import__("libtpu", fromlist=["sdk"])
        monitoring = getattr(libtpu.sdk, "tpumonitoring", None) or libtpu.sdk.monitoring
        while True:
            report(percents=[float(n) for n in monitoring.get_metric("tensorcore_util").data()])
            time.sleep(1)
    except (ImportError, AttributeError, RuntimeError) as error:
        # An older libtpu, one for another Python, or a host without the agent that measures it.
        report(refusal=repr(error))


if __name__ == "__main__":
    main()
