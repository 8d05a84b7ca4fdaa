"""Words a fix for where the user is."""

import os

from msgspec import Struct

from accmon import system
from accmon.model.checks import Fix


class Place(Struct, frozen=True):
    """The defaults are for another host, of which none of this is known."""

    in_container: bool = False
    in_slurm_job: bool = False
    on_wsl: bool = False
    on_windows: bool = False
    lacks_root: bool = False

    def own_text(self, fix: Fix) -> str | None:
        texts = (
            (self.in_slurm_job, fix.in_slurm_job),
            (self.in_container, fix.in_container),
            (self.on_wsl, fix.on_wsl),
            (self.on_windows, fix.on_windows),
        )
        return next((text for applies, text in texts if applies and text), None)

    @property
    def how_to_be_root(self) -> str | None:
        if self.in_slurm_job:
            return (
                "A Slurm job cannot do that: tell the cluster's administrators, and meanwhile "
                "submit with --exclude for this node."
            )
        if self.on_windows:
            return "That may need an administrator."
        if self.on_wsl:
            return "On WSL the GPU and its driver belong to Windows, so do that there."
        if self.in_container:
            return "That is for root on the host, and cannot be done in this container."
        return "That needs root: use sudo, or ask the administrator." if self.lacks_root else None

    def word(self, fixes: list[Fix | str]) -> str | None:
        """Each fix once. Those that need root come last, followed by what that means here."""
        plain, privileged = [], []
        for fix in (Fix(each) if isinstance(each, str) else each for each in fixes):
            if (own := self.own_text(fix)) or not fix.needs_root:
                plain.append(own or fix.text)
            else:
                privileged.append(fix.text)
        if privileged and self.how_to_be_root:
            privileged.append(self.how_to_be_root)
        return " ".join(dict.fromkeys(plain + privileged)) or None


def here() -> Place:
    return Place(
        in_container=system.in_container(),
        in_slurm_job="SLURM_JOB_ID" in os.environ,
        on_wsl=system.on_wsl(),
        on_windows=system.IS_WINDOWS,
        lacks_root=system.own_user_id() != 0,
    )
