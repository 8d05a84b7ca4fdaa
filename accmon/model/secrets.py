"""Hides the secrets on a command line. The time taken is linear in its length."""

import re
from collections.abc import Sequence

HIDDEN = "***"

# The patterns are compiled on first use, which most command lines never cause.
_HINTS = ("token", "pass", "secret", "key", "auth", "attach", "@", "hf_", "sk-", "ghp_", "_pat_")
_SECRET_ENDINGS = (
    *("token", "password", "passwd", "passphrase", "passkey", "secret", "authenticator"),
    *("apikey", "apikeys", "accesskey", "secretkey", "privatekey", "accountkey", "authkey"),
    *("masterkey", "adminkey", "licensekey", "encryptionkey", "wandbkey", "openaikey", "hfkey"),
)
# Before "token", these mean a piece of a model's text.
_TEXT_TOKENS = frozenset(
    {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "stop", "start", "end", "per", "max"}
)
_LONGEST_NAME = 100
_NAME = r"[\w.+-]+"
_OPTION = r"--[a-zA-Z]|-[a-zA-Z](?!\S)"
# `name=`, `"name":` or `--name `, where the name may be a secret's.
_LEAD = (
    r"(?i)(?:token|pass(?:word|wd|phrase)?|secret|keys?|auth(?:enticator)?)"
    r"""(?P<separator>=|\ =\ |\\?["']\ ?[:=]\ ?|:\ |\s+)"""
)
# As a shell reads one word. A quote that is never closed takes the rest.
_VALUE = r"""(?:"(?:[^"\\]|\\.)*"?|'[^']*'?|\\.?|[^\s"'\\])+"""
_QUOTED = r""""(?:[^"\\]|\\.)*"?|'[^']*'?|[^\s,}]+"""
_QUERY_VALUE = r"""[^\s&"']+"""
# In each of these, what follows group 1 is secret.
_OTHER_FORMS = (
    # A URL's password. It may hold @ and /, but digits and a slash are a port.
    ("@", r"(://[^\s/:\[]*:)(?![0-9]{1,5}/)(?:(?!://)\S)+(?=@)"),
    ("authorization", r"""(?i)(authorization["']?:\ ?["']?(?:bearer|basic|token)\ )[^\s"']+"""),
    ("attach", r"(--(?:attach_project|project_attach)\s+\S{1,300}\s+)\S+"),
    # Keys that their issuer's prefix gives away.
    ("hf_", r"(?<![\w-])(hf_)[A-Za-z0-9]{30,}"),
    ("sk-", r"(?<![\w/-])(sk-)[\w-]{32,}"),
    ("ghp_", r"(?<![\w-])(ghp_)\w{30,}"),
    ("_pat_", r"(?<![\w-])(github_pat_)\w{30,}"),
)


def hide(text: str) -> str:
    """For a command line whose arguments are joined, or a script inside one argument."""
    lowered = text.lower()
    if not _has_hint(lowered):
        return text
    # A bare word, such as --tokenizer, gives no value, and is spared the pattern's compiling.
    if "=" in text or ":" in text or text.split() != [text]:
        text = _hide_named_values(text, "vllm" in lowered)
    for hint, pattern in _OTHER_FORMS:
        if hint in lowered:
            text = re.sub(pattern, rf"\1{HIDDEN}", text)
    return text


def hide_in_arguments(arguments: Sequence[str]) -> list[str]:
    """Where the arguments are still apart, a secret with spaces in it is hidden whole."""
    lowered = " ".join(arguments).lower()
    if not _has_hint(lowered):
        return list(arguments)
    is_vllm = "vllm" in lowered
    words: list[str] = []
    option = ""
    for word in arguments:
        name, equals, value = word.partition("=")
        is_script = not words or re.fullmatch("-[a-z]{0,3}c", words[-1])
        if option and not re.match(_OPTION, word):
            words.append(word and HIDDEN)
            option = option if is_vllm and _takes_several(option) else ""
            continue
        is_secret = _is_secret(name) and re.fullmatch(_NAME, name)
        option = name if is_secret and not equals and name.startswith("-") else ""
        if words[-2:-1] in (["--attach_project"], ["--project_attach"]):
            words.append(HIDDEN)
        elif is_secret and value and not is_script:
            words.append(f"{name}={HIDDEN}")
        else:
            words.append(hide(word))
    return words


def _has_hint(lowered: str) -> bool:
    return any(map(lowered.__contains__, _HINTS))


def _is_secret(name: str) -> bool:
    parts = re.split(r"[-_.+]+", name[-_LONGEST_NAME:].lower())
    if parts[-1] == "token" and len(parts) > 1 and parts[-2] in _TEXT_TOKENS:
        return False
    if parts[-1] == "auth" or name.endswith("_KEY"):
        return True
    if parts[-1] == "pass":
        return len(parts) > 1 and parts[-2] in ("", "db", "auth", "user", "proxy", "smtp")
    return "".join(parts).endswith(_SECRET_ENDINGS)


def _takes_several(option: str) -> bool:
    """vLLM takes every word after this option for a key."""
    return option in ("--api-key", "--api_key")


def _name_ending_at(text: str, end: int) -> str:
    before = text[max(end - _LONGEST_NAME, 0) : end]
    name = re.match(_NAME, before[::-1])
    return name[0][::-1] if name else ""


def _hide_named_values(text: str, is_vllm: bool) -> str:
    pieces, done = [], 0
    for lead in re.finditer(_LEAD, text):
        if lead.start() < done:
            continue
        name = _name_ending_at(text, lead.start("separator"))
        if not _is_secret(name):
            continue
        if value := re.compile(_value_pattern(text, lead, name, is_vllm)).match(text, lead.end()):
            pieces += [text[done : lead.end()], HIDDEN]
            done = value.end()
    return "".join([*pieces, text[done:]])


def _value_pattern(text: str, lead: re.Match[str], name: str, is_vllm: bool) -> str:
    separator, start = lead["separator"], lead.start("separator") - len(name)
    if separator == "=":
        return _QUERY_VALUE if text[max(start - 1, 0) : start] in ("?", "&") else _VALUE
    if not separator.isspace():
        return _QUOTED
    if not name.startswith("-"):
        # A plain word, as in "count each token once", is followed by no value.
        return "(?!)"
    value = f"(?!{_OPTION}){_VALUE}"
    if is_vllm and _takes_several(name):
        return rf"{value}(?:\ (?![-&|;<>]){_VALUE})*"
    return value
