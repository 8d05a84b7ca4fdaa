"""Stands in for `accmon --json` on a host: far_end.py FILE --json --interval SECONDS ...

It sends the snapshot in FILE, and misbehaves as $BROKEN says.
"""

import itertools
import json
import os
import select
import sys
import time
from datetime import datetime, timezone
from pathlib import Path


def main():
    snapshot, fault = json.loads(Path(sys.argv[1]).read_text()), os.environ.get("BROKEN")
    interval = float(sys.argv[sys.argv.index("--interval") + 1])
    began = time.time()
    reader_gone = select.poll()
    reader_gone.register(sys.stdout, 0)
    for tick in itertools.count():
        now = began if fault == "repeats" else time.time()
        if fault == "steps" and tick >= 3:
            now, snapshot["stream"] = now - 3600, "after the step"
        snapshot["time"] = datetime.fromtimestamp(now, timezone.utc).isoformat()
        # Each snapshot says when it was really taken.
        snapshot["host"]["detail"], snapshot["interval_seconds"] = str(time.time()), interval
        if fault == "bulky":
            snapshot["padding"] = os.urandom(8000).hex()
        print(json.dumps(snapshot, separators=(",", ":")), flush=True)
        if reader_gone.poll(1000 * {"silent": 600, "repeats": 0.5}.get(fault, interval)):
            return


if __name__ == "__main__":
    main()
