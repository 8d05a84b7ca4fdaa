"""Parses the command line, and tells shells how to complete it. options.py says what it takes."""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterator
from functools import cache
from typing import Any, NoReturn

from accmon.cli.console import emit
from accmon.cli.options import (
    SHARED_DEFAULTS,
    SUBCOMMANDS,
    TABLES,
    Parser,
    Subcommand,
    conflict_in,
    monitor_sections,
)
from accmon.formatting.words import capitalized
from accmon.model import secrets
from accmon.model.events import KINDS

_ANSWERED_AT_ONCE = ("-h", "--help", "--version")
# shtab's script for zsh offers the monitor's choices after a command, and only one of many files.
_ZSH_MENDS = {
    "-s $_shtab_accmon_options": "-s -A '-*' $_shtab_accmon_options",
    '"(*)::': '"*:',
}


def parse(words: list[str]) -> Namespace:
    """The options, with the `command`, None for the monitor, and the `module` that has it."""
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    command, rest = _split_off_command(words)
    typed, strays = _parser_of(command).parse_known_args(rest)
    if command == "why" and typed.words and typed.words[0].isdigit():
        # Unlike a command, a pid may have our options after it.
        pid, *after = typed.words
        strays += _parser_of(command).parse_known_args(after, typed)[1]
        typed.words = [pid, *typed.words]
    module = SUBCOMMANDS[command].module if command else "monitor"
    options = Namespace(**SHARED_DEFAULTS | vars(typed), command=command, module=module)
    if command == "report" and not any(word.startswith("-") for word in strays):
        # argparse takes only the files that stand together, with no option between them.
        options.files, strays = options.files + strays, []
    options.demo = options.demo or options.demo_machine is not None
    if strays:
        _refuse(strays, command)
    if conflict := conflict_in(options):
        _parser_of(None).error(conflict)
    if command is None and options.once and any(word.startswith("-i") for word in rest):
        # It would print every GPU, to someone who is used to `nvidia-smi -i 2`.
        _parser_of(None).error("-i is the time between readings; choose a GPU with --device")
    return options


def completion(options: Namespace) -> int:
    """`accmon completion`."""
    import shtab

    from accmon.output.rows import RowTable
    from accmon.vendors import VENDORS

    # These options take lists, so the parser has no choices for them.
    items = {
        "--on": (*KINDS, "job_failed", "finding", "all"),
        "--vendor": (*(each.name for each in VENDORS), "all"),
        "--fields": sorted({key for name in TABLES for key in RowTable(name).keys}),
    }
    root = _monitor_parser(for_completion=True)
    for action in _actions_under(root):
        if action.metavar in ("FILE", "PATH") or action.dest == "words":
            vars(action)["complete"] = shtab.FILE
        for name in action.option_strings:
            action.choices = items.get(name, action.choices)
    script = shtab.complete(root, options.shell)
    for flaw, mended in _ZSH_MENDS.items() if options.shell == "zsh" else ():
        script = script.replace(flaw, mended)
    emit(script + "\n")
    return 0


def _split_off_command(words: list[str]) -> tuple[str | None, list[str]]:
    """The command, and the other words. Its options may stand before it, as well as after."""
    leading, at = [], 0
    while at < len(words) and words[at].startswith("-"):
        name, equals, _ = words[at].partition("=")
        if name[1:2] != "-" and name[2:]:
            # A short option with its value attached, as in -i2.
            name, equals = name[:2], "="
        if name in _ANSWERED_AT_ONCE:
            return None, [words[at]]
        if (option := _option_of_any_command(name)) is None:
            # Nobody can tell whether the next word is its value, or the command.
            _refuse([words[at]], next((word for word in words[at:] if word in SUBCOMMANDS), None))
        leading.append(name)
        at += 1
        needs_value = option.nargs != 0 and not equals
        if needs_value and at < len(words) and not _is_option(words[at]):
            at += 1
    command = words[at] if at < len(words) else None
    if command is not None and command not in SUBCOMMANDS:
        # The monitor's parser refuses it, and lists the commands.
        return None, [command]
    if foreign := [name for name in leading if name not in _options_of(command)]:
        _refuse(foreign, command)
    return command, words[:at] + words[at + 1 :]


def _is_option(word: str) -> bool:
    return word.startswith("-") and _option_of_any_command(word) is not None


def _refuse(strays: list[str], command: str | None) -> NoReturn:
    from difflib import get_close_matches

    program, own = _parser_of(command).prog, _options_of(command)
    names = [word.partition("=")[0] for word in strays if word.startswith("--")]
    if foreign := [name for name in names if name not in own and _is_option(name)]:
        _parser_of(None).error(f"{foreign[0]} does not apply to `{program}`")
    near = get_close_matches(names[0][:80], own, 1, 0.75) if names else []
    advice = f"did you mean {near[0]}?" if near else f"see `{program} --help`"
    typed = " ".join(secrets.hide_in_arguments(strays))
    _parser_of(None).error(f"unrecognized arguments: {typed}; {advice}")


@cache
def _parser_of(command: str | None) -> Parser:
    """Each is made only when it is needed. Making them all would add 6 ms to every start."""
    if command is None:
        return _monitor_parser(for_completion=False)
    return Parser(prog=f"accmon {command}", **_arguments_of(SUBCOMMANDS[command]))


def _monitor_parser(for_completion: bool) -> Parser:
    """It lists the commands. Only completion needs their options in it."""
    # A parent of its own, so that --help has the commands first.
    listing = Parser()
    commands = listing.add_subparsers(title="commands", metavar="COMMAND", prog="accmon")
    for name, command in SUBCOMMANDS.items():
        arguments = _arguments_of(command) if for_completion else {}
        commands.add_parser(name, help=command.help, **arguments)
    return Parser(
        prog="accmon",
        usage="%(prog)s [OPTIONS] [COMMAND ...]",
        description="A terminal monitor for GPUs and TPUs. "
        "With no command, it shows the live view; press ? there for the keys.",
        epilog="`accmon COMMAND --help` has a command's options.",
        parents=[listing, *monitor_sections()],
    )


def _arguments_of(command: Subcommand) -> dict[str, Any]:
    return {
        "usage": f"%(prog)s {command.usage}",
        "description": f"{capitalized(command.help)}.",
        "parents": command.sections(),
    }


def _option_of_any_command(name: str) -> Action | None:
    found = (_options_of(command).get(name) for command in (None, *SUBCOMMANDS))
    return next(filter(None, found), None)


def _options_of(command: str | None) -> dict[str, Action]:
    # argparse lists them only in `_actions`.
    actions = _parser_of(command)._actions
    return {name: action for action in actions for name in action.option_strings}


def _actions_under(parser: ArgumentParser) -> Iterator[Action]:
    for action in parser._actions:
        yield action
        if isinstance(action.choices, dict):
            for child in action.choices.values():
                yield from _actions_under(child)
