"""What an inference server says of itself, in one line."""

from accmon.accounts.limit.readings import ServerReadings
from accmon.formatting import units
from accmon.formatting.words import plural


def server_line(server: ServerReadings) -> str:
    """Such as "412 tokens/s; 8 requests running, 3 waiting; KV cache 91% full"."""
    parts = []
    if server.tokens_per_second is not None:
        parts.append(units.number(server.tokens_per_second, " tokens/s"))
    if server.requests_running is not None:
        running = plural(round(server.requests_running), "request")
        parts.append(f"{running} running, {units.number(server.requests_waiting)} waiting")
    if server.kv_cache_percent is not None:
        parts.append(f"KV cache {units.percent(server.kv_cache_percent)} full")
    if server.preemptions:
        parts.append(f"{plural(round(server.preemptions), 'request')} preempted")
    if server.spilled_percent:
        parts.append(f"{units.percent(server.spilled_percent)} of the model has spilled to the CPU")
    elif server.spilled_percent is not None:
        parts.append("the whole model is on the GPU")
    return "; ".join(parts)
