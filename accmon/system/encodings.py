"""Tells how a text file was saved."""

import codecs


def encoding_of(start: bytes) -> str:
    """From its first bytes. Windows tools write a BOM, and PowerShell writes UTF-16."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"
