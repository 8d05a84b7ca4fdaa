"""What a command line runs: past an interpreter, and past wrappers such as `uv run`."""

import os
import re
import shlex
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from accmon.system.common import IS_WINDOWS

_INTERPRETERS = (
    *("python", "pythonw", "pypy", "perl", "ruby", "node", "julia", "Rscript"),
    *("bash", "sh"),
)
_INTERPRETER_OPTIONS_WITH_VALUE = ("-X", "-W")
_SHELLS = ("sh", "bash", "dash", "zsh")
# In the text of `bash -c`, these only prepare the work or tell of it.
_SHELL_CHORES = frozenset(
    {
        *("cd", "source", ".", "export", "set", "unset", "ulimit", "eval", "module", "ml"),
        *("conda", "mamba", "micromamba", "mkdir", "echo", "date", "tee", "exit"),
    }
)
_ASSIGNMENT = r"[A-Za-z_]\w*="
_MOST_WRAPPERS = 16
_LONGEST_SHELL_TEXT = 4096


class _Wrapper(NamedTuple):
    # Its options that take the next word, apart by spaces.
    options_with_value: str = ""
    subcommand: str | None = None
    # How many words of its own stand between its options and the command.
    operands: int = 0


_UV_OPTIONS = (
    "--with -w --with-editable --with-requirements --from --python -p --python-platform "
    "--project --directory --package --extra --no-extra --group --no-group --only-group "
    "--env-file --config-file --cache-dir --color --index --default-index --index-url -i "
    "--extra-index-url --find-links -f --index-strategy --upgrade-package -P --resolution "
    "--prerelease --exclude-newer --reinstall-package --refresh-package --link-mode "
    "--config-setting -C --no-build-isolation-package --torch-backend"
)
_CONDA_OPTIONS = "-n --name -p --prefix --cwd -r --root-prefix -e --env -a --attach --label"
_APPTAINER_OPTIONS = "-B --bind --mount -H --home --pwd --cwd --env --env-file -o --overlay -W"
_WRAPPERS = {
    "env": _Wrapper("-u --unset -C --chdir"),
    "timeout": _Wrapper("-s --signal -k --kill-after", operands=1),
    "nice": _Wrapper("-n --adjustment"),
    "ionice": _Wrapper("-c --class -n --classdata"),
    "chrt": _Wrapper(operands=1),
    "taskset": _Wrapper(operands=1),
    "numactl": _Wrapper(
        "-N --cpunodebind -C --physcpubind -m --membind -i --interleave -p --preferred"
    ),
    "flock": _Wrapper("-w --timeout -E --conflict-exit-code", operands=1),
    "time": _Wrapper("-f --format -o --output"),
    "stdbuf": _Wrapper("-i --input -o --output -e --error"),
    "sudo": _Wrapper("-u --user -g --group -D --chdir"),
    "xvfb-run": _Wrapper("-s --server-args -n --server-num -e --error-file -f --auth-file -w"),
    **dict.fromkeys(("nohup", "setsid", "exec", "unbuffer"), _Wrapper()),
    "uv": _Wrapper(_UV_OPTIONS, "run"),
    "uvx": _Wrapper(_UV_OPTIONS),
    **dict.fromkeys(("conda", "mamba", "micromamba"), _Wrapper(_CONDA_OPTIONS, "run")),
    "pixi": _Wrapper("-e --environment -m --manifest-path", "run"),
    "poetry": _Wrapper("-C --directory -P --project", "run"),
    "pdm": _Wrapper("-p --project --venv", "run"),
    "pipx": _Wrapper("--spec --python", "run"),
    **dict.fromkeys(("pipenv", "hatch", "rye"), _Wrapper(subcommand="run")),
    **dict.fromkeys(("apptainer", "singularity"), _Wrapper(_APPTAINER_OPTIONS, "exec", operands=1)),
}


def program_of(words: Sequence[str]) -> str:
    """The script or module that an interpreter runs; otherwise the executable."""
    # A process that retitles itself has spaces where its arguments were apart.
    if len(words) == 1 and not IS_WINDOWS:
        words = words[0].split()
    return _file_name(words[_program_position(words)]) if words else ""


def arguments_of(words: Sequence[str]) -> Sequence[str]:
    """Those that its program gets, and not its interpreter."""
    return words[_program_position(words) + 1 :] if words else ()


def value_of(arguments: Sequence[str], *options: str) -> str | None:
    """Of the first of these options that has one. Where that is repeated, the last counts."""
    parts = [
        part for word in arguments for part in (word.split("=", 1) if word[:1] == "-" else [word])
    ]
    values = {option: value for option, value in pairwise(parts) if not value.startswith("-")}
    return next(filter(None, map(values.get, options)), None)


def unwrapped(words: Sequence[str]) -> Sequence[str]:
    """`timeout 1h uv run python train.py --lr 3` as `python train.py --lr 3`."""
    for _ in range(_MOST_WRAPPERS):
        if not (inner := _wrapped_command(words) or _shell_command(words)):
            break
        words = inner
    return words


def _program_position(words: Sequence[str]) -> int:
    if _file_name(words[0]).rstrip("0123456789.") in _INTERPRETERS:
        for position, (before, word) in enumerate(pairwise(words), 1):
            if re.fullmatch("-[a-zA-Z]*c|-e", word):
                break
            if not word.startswith("-") and before not in _INTERPRETER_OPTIONS_WITH_VALUE:
                return position
    return 0


def _file_name(path: str) -> str:
    name = os.path.basename(path)
    return name[:-4] if IS_WINDOWS and name.lower().endswith(".exe") else name


def _wrapped_command(words: Sequence[str]) -> Sequence[str]:
    """Empty where the program is no wrapper, or was given no command."""
    if not (wrapper := _WRAPPERS.get(program_of(words))):
        return ()
    rest = _after_options(arguments_of(words), wrapper)
    if wrapper.subcommand:
        if not rest or rest[0] != wrapper.subcommand:
            return ()
        rest = _after_options(rest[1:], wrapper)
    return _without_assignments(_after_options(rest[wrapper.operands :], wrapper))


def _after_options(words: Sequence[str], wrapper: _Wrapper) -> Sequence[str]:
    with_value, position = wrapper.options_with_value.split(), 0
    while position < len(words) and words[position].startswith("-"):
        position += 2 if words[position] in with_value else 1
    return words[position:]


def _without_assignments(words: Sequence[str]) -> Sequence[str]:
    first = next((n for n, word in enumerate(words) if not re.match(_ASSIGNMENT, word)), len(words))
    return words[first:]


def _shell_command(words: Sequence[str]) -> Sequence[str]:
    """Of `bash -c 'cd runs && python train.py'`. Empty unless one command does all the work."""
    if program_of(words) not in _SHELLS:
        return ()
    text = next((text for flag, text in pairwise(words) if re.fullmatch("-[a-z]*c", flag)), "")
    if len(text) > _LONGEST_SHELL_TEXT:
        return ()
    # The & of 2>&1 ends no command.
    text = re.sub(r"[0-9]?>&[0-9-]|&(?=>)", "", text)
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        return ()
    commands = (
        unwrapped(_without_assignments(list(group)))
        for is_separator, group in groupby(tokens, lambda token: not token.strip(";&|\n"))
        if not is_separator
    )
    work = [each for each in commands if each and each[0] not in _SHELL_CHORES]
    return work[0] if len(work) == 1 and not work[0][0].startswith(("$", "(", "`")) else ()
