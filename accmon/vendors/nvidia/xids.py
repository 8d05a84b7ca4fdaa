"""What NVIDIA's Xid error codes mean, and what to do about each."""

_APPLICATION = "Restart the application; it is usually a bug there."
_RESET = "Reset the GPU, or reboot."
_NOTHING = "Nothing to do unless it recurs."
_NVLINK = "Reset the GPU; if it recurs, have the links inspected."

_XIDS = {
    13: ("graphics engine exception", _APPLICATION),
    31: ("GPU memory page fault", _APPLICATION),
    32: ("corrupt push buffer", _APPLICATION),
    43: ("GPU stopped processing a faulty application", _NOTHING),
    45: ("clean-up after an earlier error", _NOTHING),
    48: ("double-bit ECC error", _RESET),
    62: ("micro-controller halted", _RESET),
    63: ("faulty memory was remapped", _NOTHING),
    64: ("remapping of faulty memory failed", _RESET),
    74: ("NVLink error", _NVLINK),
    79: ("GPU has fallen off the bus", "Reboot the host; check its power and cooling."),
    92: ("high rate of single-bit ECC errors", "Tell the vendor if it recurs."),
    94: ("contained memory error", "Restart the application."),
    95: ("uncontained memory error", _RESET),
    109: ("context switch timed out", _RESET),
    119: ("GSP firmware timed out", _RESET),
    120: ("GSP firmware error", _RESET),
    140: ("unrecovered ECC error", _RESET),
    143: ("GPU initialisation error", _RESET),
    145: ("NVLink error", _NVLINK),
    149: ("NVLink error", _NVLINK),
    154: ("the recovery action changed", "Follow the Xid that came with it."),
}
_UNLISTED = ("an error that accmon does not know", "Look it up in NVIDIA's Xid catalogue.")


def meaning(code: int) -> str:
    return _XIDS.get(code, _UNLISTED)[0]


def advice(code: int) -> str:
    return _XIDS.get(code, _UNLISTED)[1]


def is_machine_fault(code: int) -> bool:
    """False for the codes that a healthy machine logs when a program crashes."""
    return advice(code) not in (_APPLICATION, _NOTHING)
