"""Takes the figures from each server's page. It does no I/O."""

import re
from collections.abc import Collection
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct
from prometheus_client.parser import text_string_to_metric_families

from accmon.sources.servers.connection import Unreadable

_MOST_SERIES = 5000
_LARGEST = 1e18
# llama.cpp prints six digits, so a product of two figures may be off by this share of itself.
_LLAMA_ROUNDING = 1e-5


class Figures(Struct, frozen=True):
    """One server at one moment. None is unknown."""

    # Counters, since the server began.
    tokens: float | None = None
    preemptions: float | None = None
    # How far `tokens` may be off.
    tokens_rounding: float = 0
    # The server's own figure, for where it has no counter.
    tokens_per_second: float | None = None
    running: float | None = None
    waiting: float | None = None
    kv_cache_percent: float | None = None
    spilled_percent: float | None = None


class _Sample(NamedTuple):
    # Which of the server's copies of the model it is of.
    replica: str
    value: float


class _Page:
    def __init__(self, body: bytes, prefix: str, *names: str) -> None:
        """Only the series that are named are parsed: most of a page is histograms."""
        wanted = rf"^{prefix}[:_]((?:{'|'.join(names)})[{{ ].*)"
        lines = re.findall(wanted, body.decode(errors="replace"), re.MULTILINE)
        if len(lines) > _MOST_SERIES:
            raise Unreadable(f"its page has more than {_MOST_SERIES} series of the figures wanted")
        try:
            families = list(text_string_to_metric_families("\n".join(lines)))
        except (ValueError, IndexError):
            raise Unreadable("its page is not in Prometheus's text format") from None
        self._samples: dict[str, list[_Sample]] = {}
        for name, labels, value, *_ in (each for family in families for each in family.samples):
            # SGLang counts the tokens of prompts in the same series, under other modes.
            if 0 <= value < _LARGEST and labels.get("mode", "decode") == "decode":
                replica = labels.get("engine") or labels.get("dp_rank", "")
                self._samples.setdefault(name, []).append(_Sample(replica, value))

    def total(self, name: str) -> float | None:
        """Sum each replica's largest value: its ranks repeat it, and priorities split it."""
        largest = dict(sorted(self._samples.get(name, ())))
        return sum(largest.values()) if largest else None

    def fullest_percent(self, *names: str) -> float | None:
        shares = [each.value for name in names for each in self._samples.get(name, ())]
        return 100 * max(shares) if shares and max(shares) <= 1 else None


def of_vllm(body: bytes) -> Figures:
    # The second is the name before release 0.10.
    caches = "kv_cache_usage_perc", "gpu_cache_usage_perc"
    page = _Page(body, "vllm", "generation_tokens_total", r"num_[a-z_]+", *caches)
    return Figures(
        tokens=page.total("generation_tokens_total"),
        preemptions=page.total("num_preemptions_total"),
        running=page.total("num_requests_running"),
        waiting=page.total("num_requests_waiting"),
        kv_cache_percent=page.fullest_percent(*caches),
    )


def of_sglang(body: bytes) -> Figures:
    """SGLang's figures. generation_tokens_total is no use: it grows only as a request ends."""
    names = "realtime_tokens_total", "gen_throughput", "num_running_reqs", "num_queue_reqs"
    page = _Page(body, "sglang", *names, "token_usage")
    tokens, rate, running, waiting = map(page.total, names)
    return Figures(
        tokens=tokens,
        tokens_per_second=rate,
        running=running,
        waiting=waiting,
        kv_cache_percent=page.fullest_percent("token_usage"),
    )


def of_llama_server(body: bytes) -> Figures:
    """llama.cpp's figures. Tokens are steps times slots: its count lags until a request ends."""
    names = "n_decode_total", "n_busy_slots_per_decode", "requests_processing", "requests_deferred"
    steps, slots, running, waiting = map(_Page(body, "llamacpp", *names).total, names)
    if steps is None or slots is None:
        return Figures(running=running, waiting=waiting)
    tokens = steps * slots
    return Figures(
        tokens, tokens_rounding=tokens * _LLAMA_ROUNDING, running=running, waiting=waiting
    )


class _LoadedModel(Struct):
    name: str
    size: Annotated[int, Meta(ge=0, le=1 << 60)]
    size_vram: Annotated[int, Meta(ge=0, le=1 << 60)]


class _LoadedModels(Struct):
    models: list[_LoadedModel]


def of_ollama(body: bytes, names: Collection[str]) -> Figures:
    """For the loaded model that has one of these names. This is how `ollama ps` reckons."""
    try:
        loaded = msgspec.json.decode(body, type=_LoadedModels).models
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise Unreadable("its list of loaded models cannot be understood") from None
    wanted = {name.lower() for name in names}
    for model in loaded:
        if model.name.lower() in wanted and model.size and model.size_vram <= model.size:
            return Figures(spilled_percent=100 * (1 - model.size_vram / model.size))
    return Figures()
