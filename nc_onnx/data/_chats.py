"""Recognises the chats in a file, and brings them into the form that templates expect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

#: A message has one of these sets of keys. The last is ShareGPT's.
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
# ShareGPT's files name the speakers differently.
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Chat:
    """The messages of one chat, each with a `role` and its `content`."""

    messages: list[dict[str, Any]]
    #: The descriptions of the functions that the model may call, if there are any.
    tools: Any
    #: The file and the line, for error messages.
    origin: str


def is_chat(value: Any) -> bool:
    """Return whether the JSON `value` is a list of messages, in OpenAI's form or in ShareGPT's."""
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(message, dict) and any(keys <= message.keys() for keys in _MESSAGE_KEYS)
        for message in value
    )


def as_chat(messages: list[dict[str, Any]], tools: Any, origin: str) -> Chat:
    """Return the `messages` that `is_chat` accepts in the form that templates expect."""
    return Chat([_standard(message) for message in messages], tools or None, origin)


def _standard(message: dict[str, Any]) -> dict[str, Any]:
    if "role" not in message:
        message = {"role": message["from"], "content": message["value"]}
    # Tables fill in null for the keys that only other messages have, and templates test for keys.
    standard = {"content": "", **{key: v for key, v in message.items() if v is not None}}
    # A template may silently drop a message whose role it does not know.
    role = str(message["role"]).strip().lower()
    standard["role"] = _ROLES.get(role, role)
    parts = standard["content"]
    if isinstance(parts, list) and all(isinstance(p, dict) and "text" in p for p in parts):
        standard["content"] = "".join(str(part["text"]) for part in parts)
    return standard
