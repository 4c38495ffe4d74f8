"""Asks a chat template what each answer is prompted with, and how the answer is written.

Few templates mark the assistant's part, and many write a turn differently once others follow it.
So no answer is looked for in the rendered chat. For each one, the chat is rendered up to it, as
generation would be, and then through it. What the second text adds is what the model must write.
"""

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from mylib.errors import DataError
from mylib.finetuning.data.columns import Kind
from mylib.finetuning.data.messages import Message, is_answer
from mylib.finetuning.data.records import Notes
from mylib.finetuning.data.rows import Row

_DEFAULT = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:{{ '\\n' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# A model without a template continues a prompt just as it is written.
_PROMPT_THEN_COMPLETION = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'system' %}{{ '\\n\\n' }}"
    "{% elif message['role'] == 'assistant' and not message['content'].endswith(eos_token) %}"
    "{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
_BOS = "{% if not messages[0]['content'].startswith(bos_token) %}{{ bos_token }}{% endif %}"
# Stands in for a message's content, to find where a template puts it.
_MARK = "mylib7mark7text"
_TRIAL = Row("a trial chat of plain user and assistant turns", [])
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# A prompt may end with this to tell the model not to reason, though no finished turn has it.
_EMPTY_REASONING = re.compile(r"(<think>\s*</think>|<\|channel>thought\s*<channel\|>)\s*$")
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(?P<format>[^'"]*)\1\s*\)""")
_OTHER_TEMPLATE = "pass a chat_template that suits the data"


class Turn(NamedTuple):
    prompt: str  # all that comes before the answer
    answer: str  # up to and including the end-of-turn token


def adds_bos(tokenizer: Any) -> bool:
    plain, full = (tokenizer.encode("a", add_special_tokens=flag) for flag in (False, True))
    return bool(full[:1] == [tokenizer.bos_token_id] and full[:1] != plain[:1])


def choose_template(tokenizer: Any, kind: Kind, given: str | None, notes: Notes) -> str | None:
    """Sets the template that is to be saved with the model. Returns one that isn't, if any."""
    if given is not None:
        if not isinstance(given, str) or "messages" not in given or "{" not in given:
            raise DataError(
                f"chat_template is {str(given)[:80]!r}, and must be the text of a Jinja template "
                "that renders `messages`."
            )
        tokenizer.chat_template = given
    if tokenizer.chat_template:
        return None
    if tokenizer.eos_token is None:
        raise DataError(
            "The tokenizer has neither a chat template nor an end-of-text token, so an answer "
            "would have no end. Set its eos_token, or pass a chat_template."
        )
    bos = _BOS if adds_bos(tokenizer) else ""
    if kind == "prompt":
        notes.say(
            "The model has no chat template, so each completion directly follows its prompt, "
            f"with nothing between them, and ends with {tokenizer.eos_token}."
        )
        return bos + _PROMPT_THEN_COMPLETION
    notes.say(
        'The model has no chat template, so it gets a simple one, which is saved with it: "User:" '
        f'or "Assistant:" on a line before each turn, and {tokenizer.eos_token} after an answer.'
    )
    tokenizer.chat_template = bos + _DEFAULT
    return None


class Template:
    """A tokenizer's chat template, and the habits that a trial chat shows it to have."""

    def __init__(self, tokenizer: Any, text: str | None, now: datetime, notes: Notes) -> None:
        self._tokenizer, self._text, self._now, self._notes = tokenizer, text, now, notes
        self._checked: set[str] = set()
        question, answer = (
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": _MARK},
        )
        [prompt] = self._render([[question | {"content": _MARK}]], _TRIAL, is_prompt=True)
        [last] = self._render([[question, answer]], _TRIAL, is_prompt=False)
        [followed] = self._render([[question, answer, question]], _TRIAL, is_prompt=True)
        if _MARK not in prompt or _MARK not in last:
            raise DataError(
                "The chat template leaves out the content of the user's or the assistant's "
                "messages. Pass a chat_template that renders each message's `content`."
            )
        self.header: str = _after_mark(prompt)  # what lies between a question and its answer
        ending = _after_mark(last)
        self.end_of_turn = self._find_end_of_turn(ending, _after_mark(followed))
        # What follows the end of the turn is the template's to write, and not the model's.
        self._trailer = ending.partition(self.end_of_turn)[2] if self.end_of_turn else ""
        self._added_end = ""
        if not self.end_of_turn and tokenizer.eos_token:
            self.end_of_turn = self._added_end = tokenizer.eos_token
            notes.say(
                f"The chat template has no token that ends an answer, so {self.end_of_turn} is "
                "added to each, and the model learns to stop."
            )

    def turns(self, row: Row) -> list[Turn]:
        messages = row.messages
        answers = [index for index, each in enumerate(messages) if index and is_answer(each)]
        if is_answer(messages[0]):
            self._notes.count("Opening turns of the assistant, read but not learned", row.place)
        if answers[-1] < len(messages) - 1:
            self._notes.count("Chats whose turns after the last answer are left out", row.place)
        if self.end_of_turn and any(self.end_of_turn in each["content"] for each in messages):
            self._notes.count(
                f"Rows with {self.end_of_turn}, which ends a turn, in them", row.place
            )
        self._check_nothing_is_ignored(row, answers)
        prompts = self._render([messages[:index] for index in answers], row, is_prompt=True)
        wholes = self._render([messages[: index + 1] for index in answers], row, is_prompt=False)
        turns = []
        for index, prompt, whole in zip(answers, prompts, wholes, strict=True):
            is_extension = whole.startswith(prompt)
            answer = whole[len(prompt) :] if is_extension else self._find_answer(row, index)
            turns.append(Turn(prompt, answer.removesuffix(self._trailer) + self._added_end))
        return turns

    def _render(self, chats: list[list[Message]], row: Row, *, is_prompt: bool) -> list[str]:
        try:
            text = self._tokenizer.get_chat_template(self._text, row.tools)
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats,
                tools=row.tools,
                chat_template=_with_clock_at(self._now, text),
                add_generation_prompt=is_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            fix = "Correct it" if row is _TRIAL else "Change the row"
            raise DataError(
                f"The chat template fails on {row.place}: {str(error).rstrip('.')}. {fix}, or "
                f"{_OTHER_TEMPLATE}."
            ) from error
        return texts

    def _find_end_of_turn(self, when_last: str, when_followed: str) -> str:
        """Picks the token that ends an answer, from the texts that follow one.

        Some templates close a whole chat with EOS, after the token that closes each turn.
        """
        eos = self._tokenizer.eos_token
        if eos and eos in when_last[: _shared_length(when_last, when_followed)]:
            return str(eos)
        added = self._tokenizer.added_tokens_decoder.values()
        found = [token for token in added if token.content.strip() and token.content in when_last]
        found.sort(key=lambda token: (when_last.index(token.content), -len(token.content)))
        closing = [token for token in found if token.special and token.content != eos] or found
        return str(closing[0].content) if closing else ""

    def _find_answer(self, row: Row, index: int) -> str:
        """For a template that rewrites earlier turns, as Mistral's moves the system message.

        A mark at the end of the previous message shows where the two renderings meet again.
        """
        *earlier, previous, answer = row.messages[: index + 1]
        marked = [*earlier, previous | {"content": previous["content"] + _MARK}]
        [prompt] = self._render([marked], row, is_prompt=True)
        [whole] = self._render([[*marked, answer]], row, is_prompt=False)
        header, rest = _after_mark(prompt), _after_mark(whole)
        if not any(map(answer.get, _REASONING_KEYS)) and "</think>" not in answer["content"]:
            header = _EMPTY_REASONING.sub("", header)
        shared = _shared_length(header, rest)
        if _MARK not in prompt or _MARK not in whole or header[shared:].strip():
            raise DataError(
                f"The chat template prompts for message {index + 1} of {row.place} with "
                f"{header[-60:]!r}, but writes that answer as {rest[:80]!r}, so the model would "
                "learn to follow a prompt that it never gets. If the prompt opens the model's "
                f"reasoning, give the answers reasoning too. Or else {_OTHER_TEMPLATE}."
            )
        return rest[shared:]

    def _check_nothing_is_ignored(self, row: Row, answers: list[int]) -> None:
        """Templates skip in silence what they don't know. Each thing is tried at its first use."""
        if row.tools and "tools" not in self._checked:
            self._require("tools", row, row._replace(tools=None), answers[-1])
        for index, message in enumerate(row.messages[: answers[-1] + 1]):
            role = message["role"]
            changes: dict[str, Message] = {}
            if role in ("system", "tool"):
                changes[f"{role} messages"] = {"content": _MARK}
            if calls := message.get("tool_calls"):
                renamed = [
                    call | {"function": call["function"] | {"name": _MARK}} for call in calls
                ]
                changes["tool calls"] = {"tool_calls": renamed}
            if index in answers and (keys := [key for key in _REASONING_KEYS if message.get(key)]):
                changes["reasoning"] = dict.fromkeys(keys, _MARK)
            for what in sorted(changes.keys() - self._checked):
                messages = list(row.messages)
                messages[index] = message | changes[what]
                answer = next(each for each in answers if each >= index)
                self._require(what, row, row._replace(messages=messages), answer)

    def _require(self, what: str, row: Row, changed: Row, answer: int) -> None:
        """Requires that a change to `what` shows in this answer or in its prompt."""
        self._checked.add(what)
        before, after = (
            self._render([each.messages[:answer]], each, is_prompt=True)
            + self._render([each.messages[: answer + 1]], each, is_prompt=False)
            for each in (row, changed)
        )
        if before == after and what == "reasoning":  # The answer is whole without it.
            self._notes.say(f"The chat template leaves out reasoning, such as that of {row.place}.")
        elif before == after:
            raise DataError(
                f"The chat template leaves out the {what} of {row.place}. Remove that from the "
                f"data, choose a model that knows of {what}, or {_OTHER_TEMPLATE}."
            )


@lru_cache(maxsize=4)
def _with_clock_at(now: datetime, template: str) -> str:
    """In the text, as transformers lets no function be passed to a template."""
    return _CLOCK.sub(lambda call: json.dumps(now.strftime(call["format"])), template)


def _shared_length(one: str, other: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _after_mark(text: str) -> str:
    return text.rpartition(_MARK)[2]
