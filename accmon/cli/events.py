"""`accmon events`."""

import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

from accmon import system
from accmon.accounts.hosts import Fleet
from accmon.cli.console import complain, emit, on_stop_signal, wants_colour
from accmon.cli.sources import filters_of, open_source, why_devices_lack
from accmon.errors import Failure
from accmon.formatting.words import plural
from accmon.model.events import KINDS, Event
from accmon.model.filters import Filters
from accmon.model.snapshot import Snapshot
from accmon.model.wire import encode
from accmon.output.actions import Action, ShellAction
from accmon.output.events import HostEvents, line_of, notice_of
from accmon.sources.base import Source

# What actions get to finish in, after a signal. A batch job's end may be what is being sent.
_GRACE_SECONDS = 3.0


class _Stopped(BaseException):
    """Raised by a signal, so that even a write to a full pipe ends."""

    def __init__(self, number: int) -> None:
        self.number = number


def events(options: Namespace) -> int:
    source = open_source(options, topology=False)
    # The demo then starts with a past, and so with findings to tell of.
    source.ask_for_past()
    actions = _actions_of(options)
    on_stop_signal(_stop)
    try:
        with closing(source):
            has_printed = _watch(source, options, actions)
        for action in actions:
            action.wait()
    except _Stopped as stopped:
        deadline = time.monotonic() + _GRACE_SECONDS
        for action in actions:
            action.wait(deadline - time.monotonic())
        # Not a return: that would flush stdout, which may be what was stuck.
        os._exit(128 + stopped.number)
    return 0 if has_printed and not any(each.has_failed for each in actions) else 1


def _stop(number: int, _: object) -> None:
    # Another signal ends it at once, but for SIGHUP, which a closing terminal sends twice.
    for each in system.STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN if each.name == "SIGHUP" else signal.SIG_DFL)
    raise _Stopped(number)


def _actions_of(options: Namespace) -> list[Action]:
    actions: list[Action] = []
    if options.exec:
        actions.append(ShellAction(options.exec, complain))
    if options.notify:
        # Its HTTP client is slow to import.
        from accmon.output.notify import notifiers

        actions += notifiers(options.notify, complain)
    return actions


def _watch(source: Source, options: Namespace, actions: Sequence[Action]) -> bool:
    """Until --count is reached or a pipe's reader has left. Returns whether all was printed."""
    left, prints, is_terminal = options.count, True, system.is_terminal(1)
    colour = wants_colour(options)
    for whole_batch in _batches(source, options):
        batch = list(islice(whole_batch, left))
        notices = [notice_of(*each) for each in batch]
        for action in actions:
            action.submit(notices)
        if prints and batch:
            texts = (line_of(*each, colour) for each in batch)
            lines = map(encode, notices) if options.json else texts
            try:
                emit("".join(f"{line}\n" for line in lines), options.ascii)
            except BrokenPipeError:
                break
            except Failure as failure:
                # A full disk, or a terminal that was closed after `disown`, stops no action.
                if not actions:
                    raise
                complain(f"{failure}; the actions go on")
                prints = False
        if left is not None and (left := left - len(batch)) == 0:
            break
        if sys.stdout and not (actions and is_terminal) and system.reader_has_left():
            break
    return prints


def _batches(source: Source, options: Namespace) -> Iterator[list[tuple[Event, bool]]]:
    """What has happened, at least once a second, and whether each was on a simulated host."""
    fleet, filters = Fleet(source.hosts), filters_of(options)
    hosts: dict[str, HostEvents] = {}
    kinds = frozenset(options.on or KINDS)
    # Whoever waits only for a free device has no reason to wait where there is one.
    waits_for_device = bool(options.count) and kinds == {"device_free"}
    unheard, may_happen = set(source.hosts) or {""}, False
    while True:
        batch = []
        update = source.receive(1.0)
        fleet.restore(update.restored)
        # One at a time, so that the accounts are never ahead of the snapshot.
        for snapshot in map(fleet.add, update.snapshots):
            host_state = fleet.state_of(snapshot)
            if host_state.host not in hosts:
                hosts[host_state.host] = HostEvents(
                    kinds, filters, source.is_local, waits_for_device, complain
                )
            found = hosts[host_state.host].add(snapshot, host_state.accounts)
            batch += [(each, snapshot.simulated) for each in found]
            name = host_state.host if source.hosts else ""
            if name in unheard and snapshot.host.state != "starting":
                unheard.remove(name)
                if complaint := why_devices_lack(snapshot, filters, bool(source.hosts)):
                    complain(f"{snapshot.host.name}: {complaint}")
                may_happen = may_happen or _may_have_events(snapshot, filters)
                if not unheard:
                    if not may_happen:
                        raise Failure("there is nothing to watch")
                    _announce(source, options, hosts)
        yield batch
        if hosts and all(each.is_over for each in hosts.values()):
            return


def _may_have_events(snapshot: Snapshot, filters: Filters) -> bool:
    """A host that is down, or a driver that has failed, may yet bring the devices."""
    if snapshot.host.state != "ok" or filters.apply(snapshot).devices:
        return True
    # The end of a process needs no device.
    if filters.pids and not (filters.devices or filters.vendors):
        return True
    return any(each.state not in ("ok", "absent") for each in snapshot.backends)


def _announce(source: Source, options: Namespace, hosts: dict[str, HostEvents]) -> None:
    seen = set().union(*(each.seen_pids for each in hosts.values()))
    if unseen := ", ".join(str(pid) for pid in options.pid if pid not in seen):
        if source.is_local and not seen:
            raise Failure(f"no process {unseen} can be seen; it may have ended already")
        complain(f"no process {unseen} is on a device now")
    where = plural(len(hosts), "host") if len(hosts) > 1 else next(iter(hosts))
    complain(f"watching {where}; Ctrl-C ends it")
