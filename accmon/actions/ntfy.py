"""Keeps within ntfy.sh's allowance: 250 messages a day, and one each 5 s after a burst of 60."""

import math
from collections import Counter
from collections.abc import Sequence

from accmon.output.events import Notice

# ntfy turns more than 4,096 bytes into an attachment. This leaves room for the line of counts.
_MOST_BYTES = 3500
_LONGEST_PAUSE_SECONDS = 900.0
# Each pace allows 97 messages a day beyond these, which makes 242 in all.
_ROUTINE_BURST, _URGENT_BURST = 12, 36
_DAY_SECONDS = 86_400


class _Pace:
    """The pause after a message grows with how many went lately, from 1 s to the longest."""

    def __init__(self, burst: int) -> None:
        self.due = self._last = -math.inf
        self.pause = self._lately = 0.0
        self._burst = burst

    def note_message(self, now: float) -> None:
        earlier = max(self._lately - (now - self._last) / _LONGEST_PAUSE_SECONDS, 0.0)
        self.pause = _LONGEST_PAUSE_SECONDS ** min(earlier / self._burst, 1.0)
        self._lately, self._last, self.due = earlier + 1, now, now + self.pause


class Allowance:
    """Urgent events have a share that routine ones cannot use up."""

    def __init__(self) -> None:
        self._routine, self._urgent = _Pace(_ROUTINE_BURST), _Pace(_URGENT_BURST)

    @property
    def is_short(self) -> bool:
        return self._routine.pause >= 60

    def due(self, is_urgent: bool) -> float:
        return min(self._routine.due, self._urgent.due) if is_urgent else self._routine.due

    def note_message(self, is_urgent: bool, now: float) -> None:
        (self._urgent if is_urgent and self._urgent.due <= now else self._routine).note_message(now)


def seconds_until_new_quota(unix_time: float) -> float:
    """It is renewed at midnight UTC. Just after that, our clock may be ahead of the server's."""
    since_midnight = unix_time % _DAY_SECONDS
    return 600.0 if since_midnight < 3600 else _DAY_SECONDS - since_midnight + 60


def digest(
    notices: Sequence[Notice], lines: Sequence[str], counts_rest: bool
) -> tuple[str, list[int]]:
    """One message, and the positions of the notices that it settles. `lines` has one for each.

    With `counts_rest`, the routine ones that do not fit are only counted. Urgent ones never are.
    """
    repeats: dict[str, list[int]] = {}
    for position, notice in enumerate(notices):
        repeats.setdefault(notice.message, []).append(position)
    # By the last of its repeats, so that what a device did last stands last.
    groups = {positions[-1]: positions for positions in repeats.values()}
    kinds = Counter(notices[last].kind for last in groups)
    chosen: dict[int, str] = {}
    room = _MOST_BYTES
    # Rare kinds first, so that a flood of one kind crowds out no other.
    for last in sorted(groups, key=lambda n: (not notices[n].is_urgent, kinds[notices[n].kind], n)):
        times = len(groups[last])
        line = lines[last] + (f" ({times} times)" if times > 1 else "")
        if (room := room - len(line.encode()) - 1) < 0 and chosen:
            break
        chosen[last] = line
    text = [chosen[last] for last in sorted(chosen, key=lambda n: (not notices[n].is_urgent, n))]
    settled = {position for last in chosen for position in groups[last]}
    rest = [n for n, each in enumerate(notices) if n not in settled and not each.is_urgent]
    if counts_rest and rest:
        counts = Counter(notices[n].kind.replace("_", " ") for n in rest)
        text.append("Also: " + ", ".join(f"{count} {kind}" for kind, count in counts.items()))
        settled.update(rest)
    return "\n".join(text), sorted(settled)
