"""The parser of all commands. It answers a usage error with one line and a hint."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NoReturn

from nc_onnx.errors import suggest

USAGE_ERROR = 2
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


class _Formatter(argparse.HelpFormatter):
    """Keeps the lines of an epilog, so that an example can be copied."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if "\n" in text else super()._fill_text(text, width, indent)


class Parser(argparse.ArgumentParser):
    """An ArgumentParser whose errors suggest what was meant, and do not repeat the usage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, **options)

    def error(self, message: str) -> NoReturn:
        lines = f"{self.prog}: error: {message}\nRun '{self.prog} --help' for usage and examples.\n"
        self.exit(USAGE_ERROR, lines)

    def parse_known_args(
        self, args: Iterable[str] | None = None, namespace: Any = None
    ) -> tuple[Any, list[str]]:
        """Refuse unknown arguments here, where the command's own flags are known."""
        parsed, unknown = super().parse_known_args(None if args is None else list(args), namespace)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            meant = " or ".join(self._flags_like(flags[0]))
            self.error(
                f"there is no option {flags[0]!r}." + f" Did you mean {meant}?" * bool(meant)
            )
        if unknown:
            self.error(f"{unknown[0]!r} is one argument too many.")
        return parsed, unknown

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            hint = suggest(str(value), map(str, action.choices))
            raise argparse.ArgumentError(action, f"{value!r} is unknown. {hint}")

    def _flags_like(self, flag: str) -> Sequence[str]:
        """Return the flags that are spelt like `flag`, or else those whose help has its word."""
        texts = {a.option_strings[-1]: a.help or "" for a in self._actions if a.option_strings}
        word = re.escape(flag.lstrip("-").lower())
        described = [name for name, text in texts.items() if re.search(rf"\b{word}", text)]
        return difflib.get_close_matches(flag.lower(), texts, n=1, cutoff=0.8) or described[:4]


def examples(*lines: str, note: str = "") -> str:
    """Return a command's epilog, in which each of the `lines` follows the program's name."""
    title = "example:" if len(lines) == 1 else "examples:"
    commands = (f"  nc-onnx {line}" for line in lines)
    return "\n".join([title, *commands, *(["", note] if note else [])])


def size(text: str) -> int:
    """Return the bytes of a size such as 50MB, 1.5 GiB or 4096."""
    match = _SIZE.fullmatch(text.strip().replace("_", ""))
    if match is None or ("." in match[1] and not match[2]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no size. Write it like 50MB, 1.5GiB or 4096."
        )
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if is_binary else 1000) ** power)
