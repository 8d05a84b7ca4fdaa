"""Hides the secrets on a command line. The time taken is linear in its length.

Arguments that are still apart are joined with NUL, which none of them can hold. One set of
patterns then serves for them, for a command that was joined with spaces, and for a script.
"""

import re
from collections.abc import Sequence

_HIDDEN = "***"

_SECRET_ENDINGS = (
    *("token", "password", "passwd", "passphrase", "passkey", "passcode", "secret", "pwd"),
    *("apikey", "apikeys", "accesskey", "secretkey", "privatekey", "accountkey", "authkey"),
    *("masterkey", "adminkey", "licensekey", "encryptionkey", "wandbkey", "openaikey", "hfkey"),
    *("authenticator", "requirepass", "sshpass", "webhook", "webhookurl"),
)
# Before "token", these mean a piece of a model's text.
_TEXT_TOKENS = frozenset(
    {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "stop", "start", "end", "per", "max"}
)
_PASSWORD_OWNERS = ("", "db", "auth", "user", "proxy", "smtp")
_WORKING_FOLDER = ("PWD", "OLDPWD", "--pwd")
_LONGEST_NAME = 100
_NAME = r"[\w.+-]+"
_NAME_HINTS = ("token", "pass", "pwd", "secret", "key", "auth", "hook", "sig", "credential")

# Between two words. A script may break its line there.
_GAP = r"(?:\0|\s+(?:\\\n\s*)?)"
_OPTION = r"--[a-zA-Z]|-[a-zA-Z](?![^\s\0])"
_NO_OPERATOR = r"(?![-&|;<>])"
# `name=`, `"name":`, `["name"] = ` or `--name `, where the name may be a secret's.
_LEAD = (
    r"(?i)(?:token|pass(?:word|wd|phrase|code)?|pwd|secret|keys?|auth(?:enticator)?"
    r"|webhook(?:[-_]?url)?|sig(?:nature)?|credentials?)(?P<number>_?[0-9]{0,2})"
    rf"""(?P<separator>=|\ =\ |\\?["']\]?\ ?[:=]\ ?|:[\ \0]?|{_GAP})"""
)
_DOUBLE_QUOTED = r'"(?:[^"\\\0]|\\[^\0])*"?'
# ODBC's way to quote.
_BRACED = r"\{[^{}\0]*\}"
# As a shell reads one word. A quote that is never closed takes the rest, unless it ends the word.
_SHELL_WORD = (
    rf"""(?:(?:{_BRACED}|[^\s\0"'\\{{]+)(?=["'](?![^\s\0]))"""
    rf"""|(?:{_DOUBLE_QUOTED}|'[^'\0]*'?|{_BRACED}|\\[^\0]?|[^\s\0"'\\])+)"""
)
_VALUE = rf"(?:(?<=\0)[^\0]+|{_SHELL_WORD})"
_JSON_VALUE = rf"{_DOUBLE_QUOTED}|'[^'\0]*'?|[^\s\0,}}]+?(?=[\"']?(?:[\s\0,}}]|$))"
_QUERY_VALUE = r"""[^\s\0&"']+"""
_REST = r"""[^\s\0"']+"""
# The start of a value that looks random, as a name or a path seldom does.
_RANDOM = (
    r"""(?=["']?(?![/~.])[\w+/=%.~-]{0,60}?"""
    r"(?:[A-Za-z]{24}|(?=[A-Za-z]{0,11}[0-9])[A-Za-z0-9]{12}))"
)
# After these, a variable is only named, and the next word is not its value.
_NAMES_A_VARIABLE = r"(?:(?<![^\s\0])(?:-e|-x|-u|export|unset)|[-_](?:env|var|name))[\s\0]\Z"
_SOME_WORDS = r"(?:[\s\0]+[^\s\0;&|]+){0,12}?[\s\0]+"
_KEY_PREFIXES = (
    *("hf_", "ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "xoxb-", "xoxp-"),
    *("nvapi-", "wandb_v1_", "gsk_", "AIza", "eyJ"),
)

# Each is tried, and so compiled, only where the text has one of its hints. What follows group 1
# is secret.
_OTHER_FORMS: tuple[tuple[tuple[str, ...], str], ...] = (
    # A URL's password. It may hold @ and /, but digits and a slash are a port.
    (("@",), r"(://[^\s\0/:\[]*:)(?![0-9]{1,5}/)(?:(?!://)[^\s\0])+(?=@)"),
    # A token in the place of the user. In ssh://me@host, that is only a user.
    (("@",), r"""(?i)((?:https?|wss?|rediss?|nats)://)[^\s\0/:@?#"']+(?=@)"""),
    (("@",), r"(://)[\w%.~+=-]{20,}(?=(?::\*\*\*|:)?@)"),
    # me:password@host, but not an image's tag@sha256.
    (("@",), r"""(?<![^\s\0="'])([\w.-]{1,64}:)[^\s\0/@]{1,200}(?=@(?!sha256:)\w)"""),
    (("?",), rf"((?:\?|(?<!&)&)[\w.-]{{1,64}}=){_RANDOM}{_QUERY_VALUE}"),
    # A webhook's path is its password.
    (("notify",), rf"""(?i)(notify(?:[-_]url)?(?:=|{_GAP})["']?)[\w+]{{1,20}}://{_REST}"""),
    (
        ("hook", "ntfy", "hc-ping"),
        rf"(?i)(://(?=[^\s\0/]*?\b(?:(?:web)?hooks?|ntfy|hc-ping)\b)[^\s\0/]*/){_REST}",
    ),
    (("hook",), rf"(?i)(://(?:[^\s\0/]+/){{1,4}}?(?:web)?hooks?/){_REST}"),
    (("+http",), rf"(?i)((?:ntfy|slack|discord|json)\+https?://[^\s\0/]*/){_REST}"),
    (("ntfy.sh/", "slack.com/"), rf"(?i)(?<![\w/.-])((?:ntfy\.sh|hooks\.slack\.com)/){_REST}"),
    (("/services/t",), rf"(/services/)T\w+/B\w+/{_REST}"),
    (("/bot",), r"(/bot[0-9]+:)[\w-]+"),
    # Headers.
    (
        ("authorization",),
        rf"""(?i)(authorization\\?["']?(?:\ ?[:=][\ \0]?|\0)\\?["']?"""
        rf"""(?:(?:bearer|basic|token|bot|negotiate|(?:api-?)?key){_GAP})?)[^\s\0"'\\]+""",
    ),
    (("bearer",), rf"""(\bBearer{_GAP})(?!{_OPTION})[^\s\0"'\\]+"""),
    (("cookie",), rf"(?i)(\bcookie:\ ?|--cookie(?:=|{_GAP})[\"']?){_REST}(?:(?<=;)\ {_REST})*"),
    # Where only the program tells that a word is secret.
    (("attach",), rf"(--(?:attach_project|project_attach){_GAP}[^\s\0]{{1,300}}{_GAP}){_VALUE}"),
    (
        ("login",),
        rf"(wandb{_GAP}login(?:{_GAP}(?:--host{_GAP}|(?!--host[\s\0])--)[^\s\0;&|]+){{0,6}}{_GAP})"
        rf"{_NO_OPERATOR}{_VALUE}",
    ),
    (("login",), rf"((?:docker|podman|registry|az){_GAP}login{_SOME_WORDS}-p{_GAP}){_VALUE}"),
    (("sshpass",), rf"(sshpass{_GAP}-p{_GAP}?){_VALUE}"),
    (("mysql",), rf"(mysql(?:dump|admin)?{_SOME_WORDS}-p){_SHELL_WORD}"),
    (("redis-cli",), rf"(redis-cli{_SOME_WORDS}-a{_GAP}){_VALUE}"),
    (("curl",), rf"""(curl{_SOME_WORDS}(?:-u|--user){_GAP}["']?[^\s\0:]{{0,64}}:){_SHELL_WORD}"""),
    # Keys that their issuer's prefix gives away.
    (("sk-",), r"(?<![\w/-])(sk-)[\w-]{32,}"),
    (
        tuple(map(str.lower, _KEY_PREFIXES)),
        rf"(?<![\w/-])({'|'.join(_KEY_PREFIXES)})(?=[\w-]{{20}}){_RANDOM}[\w.-]+",
    ),
)
_HINTS = frozenset(_NAME_HINTS).union(*(hints for hints, _ in _OTHER_FORMS))


def hide(text: str) -> str:
    """For a command line whose arguments are joined, a script, a name or a message."""
    lowered = text.lower()
    if not (present := set(filter(lowered.__contains__, _HINTS))):
        return text
    for hints, pattern in _OTHER_FORMS:
        if not present.isdisjoint(hints):
            text = re.sub(pattern, rf"\1{_HIDDEN}", text)
    return text if present.isdisjoint(_NAME_HINTS) else _hide_named_values(text)


def hide_in_arguments(arguments: Sequence[str]) -> list[str]:
    """Where the arguments are still apart, a secret with spaces in it is hidden whole."""
    return hide("\0".join(arguments)).split("\0") if arguments else []


def _hide_named_values(text: str) -> str:
    pieces, done, is_vllm = [], 0, "vllm" in text.lower()
    for lead in re.finditer(_LEAD, text):
        if lead.start() < done:
            continue
        pattern = _value_pattern(text, lead, is_vllm)
        if pattern and (value := re.compile(pattern).match(text, lead.end())):
            pieces += [text[done : lead.end()], re.sub("[^\0]+", _HIDDEN, value[0])]
            done = value.end()
    return "".join([*pieces, text[done:]])


def _value_pattern(text: str, lead: re.Match[str], is_vllm: bool) -> str | None:
    """What to hide after a name and its separator."""
    end, separator = lead.start("number"), lead["separator"]
    backwards = text[max(end - _LONGEST_NAME, 0) : end][::-1]
    name = found[0][::-1] if (found := re.match(_NAME, backwards)) else ""
    before = backwards[len(name) :][:20][::-1]
    if separator == "=" and re.search(r"(?:\?|(?<!&)&)\Z", before):
        return _QUERY_VALUE
    if _is_text_token(name):
        return None
    # A name such as `key` is as often that of a column or a metric.
    condition = "" if _is_secret(name) else _RANDOM
    if name in _WORKING_FOLDER:
        condition = "(?![/$])"
    if separator != "=":
        condition += f"(?!{_OPTION})"
    is_script = re.search(r"\0-[a-z]{0,3}c\0\Z", before)
    if separator[0] in "=:" and before.endswith("\0") and not is_script:
        return condition + "[^\0]+"
    if separator == "=":
        return condition + _SHELL_WORD
    if separator == ":":
        # Not the x-access-token:***@host of a URL, nor a folder in -v /run/secret:/secret.
        return None if before.endswith("/") else f"(?!/){condition}{_SHELL_WORD}"
    if "=" in separator or ":" in separator:
        return f"{condition}(?:{_JSON_VALUE})"
    if name.startswith("-"):
        value = condition + _VALUE
        # vLLM takes every word after this option for a key.
        takes_several = is_vllm and name in ("--api-key", "--api_key")
        return rf"{value}(?:[\ \0]{_NO_OPERATOR}{_VALUE})*" if takes_several else value
    # WANDB.API_KEY is followed by its value. A file's name, or "each token once", is not.
    is_setting = re.search(r"\w[._-]\w", name) and not before.endswith(("/", "$"))
    if is_setting and not re.search(_NAMES_A_VARIABLE, before):
        return _NO_OPERATOR + condition + _VALUE
    return None


def _parts(name: str) -> list[str]:
    return re.split(r"[-_.+]+", name.lower())


def _is_text_token(name: str) -> bool:
    *first, last = _parts(name)
    return last == "token" and not _TEXT_TOKENS.isdisjoint(first[-1:])


def _is_secret(name: str) -> bool:
    parts = _parts(name)
    if parts[-1] == "auth" or name.endswith(("_KEY", "_PASS")):
        return True
    if parts[-1] == "pass" and len(parts) > 1 and parts[-2] in _PASSWORD_OWNERS:
        return True
    return "".join(parts).endswith(_SECRET_ENDINGS)
