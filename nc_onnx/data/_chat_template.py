"""The template with which a model's tokenizer writes a chat as text.

A template is a Jinja program that comes with the model. It runs in Jinja's sandbox, where it sees
the chat and the special tokens, and can reach no file, module or private attribute.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nc_onnx.data._chats import Chat
from nc_onnx.errors import DataError
from nc_onnx.files import read_text
from nc_onnx.interface.model_files import read_settings

# Some templates write today's date. A fixed one gives the same samples on every day.
_TODAY = datetime(2025, 1, 1)
_REMEDY = "write each sample as the model gets it into a field 'text'."


class ChatTemplate:
    """The chat template of a tokenizer, which is run as transformers' `apply_chat_template` does.

    Args:
        folder: The tokenizer's folder.

    Attributes:
        special_tokens: The text of each special token, by a name such as "bos_token".
    """

    def __init__(self, folder: Path) -> None:
        config = read_settings(folder / "tokenizer_config.json")
        self.special_tokens = {
            **_special_tokens(read_settings(folder / "special_tokens_map.json")),
            **_special_tokens(config),
        }
        self._file, sources = _template_sources(folder, config)
        self._templates = {name: self._compiled(source) for name, source in sources.items()}

    def write(self, chat: Chat) -> str:
        """Return `chat` as the model reads it. One that awaits an answer ends in its opening."""
        for_tools = self._templates.get("tool_use") if chat.tools else None
        template = for_tools or self._templates["default"]
        try:
            return template.render(
                self.special_tokens,
                messages=chat.messages,
                tools=chat.tools,
                documents=None,
                add_generation_prompt=chat.messages[-1]["role"] != "assistant",
            )
        except Exception as error:  # A template can fail in any way that an expression can.
            raise DataError(
                f"{chat.origin}: the chat template in {self._file} fails on this chat: {error}. "
                f"Mend the chat, or {_REMEDY}"
            ) from error

    def _compiled(self, source: str) -> Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda pattern: _TODAY.strftime(pattern)
        try:
            return sandbox.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise DataError(
                f"The chat template in {self._file} is not valid: {error}. Mend it, or {_REMEDY}"
            ) from error


def _template_sources(folder: Path, config: Mapping[str, Any]) -> tuple[Path, dict[str, str]]:
    """Return the file that holds the templates, and their sources by name. One is "default"."""
    file = folder / "chat_template.jinja"
    stated = config.get("chat_template")
    if file.is_file():
        stated = read_text(file)
    elif stated:
        file = folder / "tokenizer_config.json"
    else:
        file = folder / "chat_template.json"
        stated = read_settings(file).get("chat_template")
    entries = stated if isinstance(stated, list) else [{"name": "default", "template": stated}]
    sources = {
        str(entry.get("name")): entry["template"]
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }
    if "default" not in sources:
        raise DataError(
            f"The samples are chats, but the tokenizer in {folder} has no chat template. Put the "
            f"model's chat_template.jinja or tokenizer_config.json there, or {_REMEDY}"
        )
    return file, sources


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    stated = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: v.get("content") if isinstance(v, dict) else v for key, v in stated.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's words for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON as it is. Jinja's own filter escapes it for HTML, and sorts its keys."""
    layout = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
