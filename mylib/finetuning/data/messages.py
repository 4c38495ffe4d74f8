"""Brings a row of any layout into the one form that chat templates take."""

import ast
import datetime
import json
import re
import reprlib
from collections.abc import Mapping
from numbers import Number
from typing import Any

from mylib.finetuning.data.columns import Layout
from mylib.finetuning.data.records import BadRow, is_blank, listed

Message = dict[str, Any]

_SPELLINGS = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt chatgpt bot model ai function_call",
    "tool": "tool function observation ipython function_response",
}
_ROLES = {name: role for role, names in _SPELLINGS.items() for name in names.split()}
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


def is_message(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    return "role" in (keys := {_key(key) for key in value}) and "content" in keys


def is_answer(message: Message) -> bool:
    """Whether the loss falls on this message. A weight of 0 is OpenAI's way to say no."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def to_chat(row: Mapping[str, Any], layout: Layout) -> tuple[list[Message], list[Any] | None]:
    """The messages and the tools of a row."""
    names = layout.columns
    cells = {part: row[name] for part, name in names.items() if not is_blank(row[name])}
    if layout.kind == "chat":
        if "messages" not in cells:
            raise BadRow(f"has nothing in {names['messages']!r}. Fill it in, or remove the row.")
        messages = _messages(cells["messages"], names["messages"])
    else:
        prompt, completion = _prompt(cells, layout), _completion(cells, names["completion"])
        # Preference data repeats the prompt at the start of each completion.
        repeated = len(prompt) if _texts(completion[: len(prompt)]) == _texts(prompt) else 0
        messages = prompt + completion[repeated:]
    if "system" in cells:
        system = {"role": "system", "content": to_text(cells["system"], names["system"])}
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0] != system:
            raise BadRow(f"has a system message in the chat and in {names['system']!r}. Keep one.")
    if not any(map(is_answer, messages[1:])):
        raise BadRow(
            "has nothing to learn, as the assistant never answers in it. Add an answer, or remove "
            "the row."
        )
    tools = _objects(cells["tools"], repr(names["tools"])) if "tools" in cells else None
    return messages, tools or None


def to_text(value: object, column: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number | datetime.date | datetime.time):
        return str(value)
    raise BadRow(
        f"has {reprlib.repr(value)} in {column!r}, where text is expected. To train on JSON, "
        "store it as a string."
    )


def holds_messages(value: object) -> bool:
    """Whether a prompt or a completion is a list of messages, perhaps written out in a cell."""
    if isinstance(value, str):
        return bool(_STARTS_LIKE_MESSAGES.match(value)) and is_message(_first_in(value))
    return is_message(value[0] if isinstance(value, list | tuple) and value else value)


def _texts(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]


def _first_in(cell: str) -> object:
    try:
        return _objects(cell, "")[0]
    except BadRow:
        return None


def _prompt(cells: dict[str, Any], layout: Layout) -> list[Message]:
    parts = [part for part in (layout.kind, "input") if part in cells]
    name = layout.columns[layout.kind]
    if not parts:
        raise BadRow(f"has nothing in {name!r}. Fill it in, or remove the row.")
    if holds_messages(cells.get(layout.kind)):
        if "input" in cells:
            raise BadRow(
                f"has messages in {name!r}, which {layout.columns['input']!r} can't be added to. "
                "Move it into a message, or leave it out with `columns`."
            )
        # Answers within a prompt are there to be read, as worked examples are.
        messages = _messages(cells[layout.kind], name)
        return [each | {"weight": 0} if is_answer(each) else each for each in messages]
    texts = [to_text(cells[part], layout.columns[part]) for part in parts]
    return [{"role": "user", "content": "\n\n".join(texts)}]


def _completion(cells: dict[str, Any], name: str) -> list[Message]:
    if "completion" not in cells:
        raise BadRow(f"has nothing to learn, as {name!r} is empty. Fill it in, or remove the row.")
    if holds_messages(cells["completion"]):
        return _messages(cells["completion"], name)
    return [{"role": "assistant", "content": to_text(cells["completion"], name)}]


def _messages(value: object, column: str) -> list[Message]:
    if not (found := _objects(value, repr(column))):
        raise BadRow(f"has no messages in {column!r}. Add some, or remove the row.")
    return [_message(each, f"message {number}") for number, each in enumerate(found, 1)]


def _message(given: Mapping[str, Any], which: str) -> Message:
    fields = {_key(key): value for key, value in given.items() if value is not None}
    if "role" not in fields:
        raise BadRow(f"has no role in {which}, only {listed(given)}. Give it a role and content.")
    spelling = str(fields.pop("role")).strip().lower()
    if spelling not in _ROLES:
        raise BadRow(f"has the role {spelling!r} in {which}. Use one of {listed(_SPELLINGS)}.")
    role, content = _ROLES[spelling], fields.pop("content", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if spelling == "function_call":
        calls, content = content, ""
    if content is None and not calls:
        raise BadRow(f"has no content in {which}. Add some, or remove the message.")
    message: Message = {"role": role, "content": _content(content, role, which)}
    if calls and (calls := _objects(calls, f"the tool calls of {which}")):
        message["tool_calls"] = [_tool_call(call, which) for call in calls]
    weight = fields.pop("weight", 1)
    if weight not in (0, 1):
        raise BadRow(f"has the weight {weight!r} in {which}. Use 1 to learn a message, or else 0.")
    if not weight:
        message["weight"] = 0
    if is_answer(message) and is_blank(message["content"]) and not calls:
        raise BadRow(f"has an empty answer in {which}. Fill it in, or remove it.")
    return message | fields


def _content(value: object, role: str, which: str) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(p, Mapping) and "type" in p for p in value):
        if other := [part["type"] for part in value if not isinstance(part.get("text"), str)]:
            raise BadRow(
                f"has a part of type {other[0]!r} in {which}. Only text can be trained on."
            )
        return "".join(part["text"] for part in value)
    if role == "tool" and isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return to_text(value, which)


def _tool_call(call: Mapping[str, Any], which: str) -> dict[str, Any]:
    """OpenAI's format has the arguments as a JSON string, which a template would quote again."""
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"has a tool call without a name in {which}. Add the function's name.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):
        arguments = _parse(arguments, f"the arguments of the tool call in {which}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    function = {"name": function["name"], "arguments": arguments}
    return identity | {"type": "function", "function": function}


def _objects(value: object, where: str) -> list[Any]:
    """A list of dicts, from such a list, from one dict, or from either written as a string."""
    if isinstance(value, str):
        value = _parse(value, where)
    if isinstance(value, Mapping):
        return [value]
    if isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value):
        return list(value)
    raise BadRow(f"has {reprlib.repr(value)} in {where}, where a list of objects is expected.")


def _parse(cell: str, where: str) -> object:
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(cell.strip())  # This is how pandas writes a list to a CSV file.
        except (ValueError, SyntaxError, TypeError):
            raise BadRow(
                f"has {reprlib.repr(cell)} in {where}, which isn't valid JSON ({error.msg}, "
                f"character {error.pos + 1})."
            ) from None


def _key(key: object) -> str:
    lower = str(key).strip().lower()
    return _KEYS.get(lower, lower)
