"""NVIDIA's Xid error codes and recovery actions, with the first step that its catalogue gives."""

from typing import NamedTuple


class _Action(NamedTuple):
    text: str
    # Whether it is something to be done to the GPU or the machine.
    is_repair: bool = False


def _repair(text: str) -> _Action:
    return _Action(text, is_repair=True)


_IGNORE = _Action("Nothing to do unless it recurs.")
_PROGRAM_BUG = _Action("Restart the application; a bug in it is the usual cause.")
_RESTART_PROGRAM = _Action("Restart the application.")
_SEE_OTHER_XID = _Action("Follow the Xid that came with it.")
_SEE_LOG = _Action("The GPU needs a reset only if the kernel's log calls it Fatal.")
_NO_ACTION_YET = _Action("NVIDIA's catalogue gives no action for it yet.")
_LOOK_UP = _Action("Look it up in NVIDIA's Xid catalogue.")
_RESET = _repair("Reset the GPU, or reboot.")
_NVLINK = _repair("Reset the GPU; if it recurs, have the links inspected.")

_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_VIDEO_DECODERS = (68, 83, 84, 88, 89, 96, 97, 98)
_JPEG_DECODERS = (82, *range(99, 106))
# The kernel's line gives each of these a gravity. NVML's event does not.
_GRADED = tuple(range(144, 151))
_BY_GRAVITY = {
    "Fatal": ("fatal NVLink error", _NVLINK),
    "Nonfatal": ("non-fatal NVLink error", _IGNORE),
}

_CATALOGUE: tuple[tuple[tuple[int, ...], str, _Action], ...] = (
    ((8,), "GPU stopped processing", _RESTART_PROGRAM),
    ((11, 25, 32, 80), "corrupt stream of commands", _RESTART_PROGRAM),
    ((13,), "graphics engine exception", _PROGRAM_BUG),
    ((31,), "GPU memory page fault", _PROGRAM_BUG),
    ((37, 38), "driver firmware error", _IGNORE),
    (_COPY_ENGINES, "copy engine error", _RESTART_PROGRAM),
    ((43,), "GPU stopped processing a faulty application", _IGNORE),
    ((44,), "graphics engine fault in a context switch", _IGNORE),
    ((45,), "clean-up after an earlier error", _SEE_OTHER_XID),
    ((46,), "GPU timed out", _RESET),
    ((48, 171, 172), "double-bit ECC error", _RESET),
    ((54,), "auxiliary power is not connected", _repair("Check the GPU's power cables.")),
    ((60,), "video processor exception", _RESTART_PROGRAM),
    ((62,), "micro-controller halted", _RESET),
    ((63,), "faulty memory was remapped", _IGNORE),
    ((64,), "remapping of faulty memory failed", _RESET),
    ((66, 67), "illegal access by the driver", _IGNORE),
    (_VIDEO_DECODERS, "video decoder error", _RESTART_PROGRAM),
    ((69,), "graphics engine error", _RESTART_PROGRAM),
    ((74,), "NVLink error", _NVLINK),
    ((78,), "a vGPU could not start", _repair("Update the vGPU software.")),
    ((79,), "GPU has fallen off the bus", _repair("Reboot the host; check its power and cooling.")),
    (_JPEG_DECODERS, "JPEG decoder error", _RESTART_PROGRAM),
    ((86, 139), "optical flow engine error", _RESTART_PROGRAM),
    ((92,), "high rate of single-bit ECC errors", _IGNORE),
    ((93,), "the infoROM's wear limit was passed", _IGNORE),
    ((94,), "contained memory error", _RESTART_PROGRAM),
    ((95,), "uncontained memory error", _RESET),
    ((106, 107), "test message", _IGNORE),
    ((109,), "context switch timed out", _RESET),
    ((110,), "security fault", _RESET),
    ((119,), "GSP firmware timed out", _RESET),
    ((120,), "GSP firmware error", _RESET),
    ((121,), "error on the link between CPU and GPU", _IGNORE),
    ((136,), "link training failed", _RESET),
    ((137,), "NVLink privilege error", _IGNORE),
    ((140,), "unrecovered ECC error", _RESET),
    ((141,), "CUDA fast path error", _IGNORE),
    ((142,), "video encoder error", _repair("Ask the GPU's vendor.")),
    ((143,), "GPU initialisation error", _RESET),
    (_GRADED, "NVLink error", _SEE_LOG),
    ((151,), "key rotation error", _repair("Restart the virtual machine.")),
    ((152, 153), "deep learning accelerator error", _IGNORE),
    ((154,), "the recovery action changed", _SEE_OTHER_XID),
    ((155,), "NVLink error raised by software", _RESET),
    ((156,), "a faulty part of the GPU was retired", _RESET),
    ((157,), "a faulty part of the GPU could not be retired", _IGNORE),
    ((158,), "fatal timeout", _RESET),
    (
        (159,),
        "error on the coherent link to the CPU",
        _repair("Follow NVIDIA's procedure for Xid 159."),
    ),
    ((160,), "a memory channel was retired", _IGNORE),
    ((161,), "a memory channel could not be retired", _IGNORE),
    ((162, 163, 164, 165), "change in the power smoothing circuit", _NO_ACTION_YET),
    ((166, 170), "NVLink error in confidential computing", _NO_ACTION_YET),
    ((167,), "fatal PCIe timeout", _NO_ACTION_YET),
    ((168,), "reduced memory capacity", _NO_ACTION_YET),
    ((169,), "security micro-controller halted", _NO_ACTION_YET),
)
_XIDS = {code: (meaning, action) for codes, meaning, action in _CATALOGUE for code in codes}
_UNLISTED = ("an error that accmon does not know", _LOOK_UP)

_RECOVERY_ACTIONS = {
    0: "none",
    1: "reset the GPU",
    2: "reboot the host",
    3: "drain peer-to-peer traffic",
    4: "drain and reset the GPU",
    5: "recover the IMEX domain (NVLink between hosts)",
    6: "reset the GPU's PCIe bus",
    7: "reboot the whole system",
}


class ReportedXid(NamedTuple):
    code: int
    # "Fatal" or "Nonfatal", where the kernel's line says so.
    gravity: str = ""

    @property
    def meaning(self) -> str:
        return self._entry()[0]

    @property
    def advice(self) -> str:
        return self._entry()[1].text

    @property
    def needs_repair(self) -> bool:
        return self._entry()[1].is_repair

    def _entry(self) -> tuple[str, _Action]:
        if self.gravity and self.code in _GRADED:
            return _BY_GRAVITY[self.gravity]
        return _XIDS.get(self.code, _UNLISTED)


def meaning(code: int) -> str:
    return ReportedXid(code).meaning


def recovery_action(code: int) -> str:
    return _RECOVERY_ACTIONS.get(code, f"an action that accmon does not know (code {code})")
