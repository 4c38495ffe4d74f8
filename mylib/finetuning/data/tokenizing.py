"""Tokenizes rows, and marks the tokens that the loss falls on."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from mylib.errors import DataError
from mylib.finetuning.data.examples import Examples, ExampleWriter
from mylib.finetuning.data.records import Notes, plural
from mylib.finetuning.data.rows import Row, Rows
from mylib.finetuning.data.templates import Template, Turn, adds_bos, choose_template

Example = tuple[list[int], bytearray]  # the tokens, and for each 1 if it is trained

_OVERLONG = ("error", "truncate", "drop")
# Enough to keep the tokenizer's threads busy. It needs about 100 bytes for each character.
_BATCH_CHARACTERS = 1 << 18


def tokenize(
    rows: Rows,
    tokenizer: Any,
    *,
    max_length: int,
    overlong: str = "error",
    chat_template: str | None = None,
    now: datetime | None = None,
    folder: Path,
) -> Examples:
    """Renders the rows as examples of at most `max_length` tokens.

    `chat_template`, or the default for chats when the tokenizer has none, is set on the tokenizer.
    A row may give several examples: a long text does, and a chat whose template rewrites its turns.
    Some templates write the date, as Llama 3.2's does, and are told that it is `now`.
    """
    if overlong not in _OVERLONG:
        raise DataError(f'overlong is {overlong!r}, and must be "error", "truncate" or "drop".')
    if not isinstance(max_length, int) or max_length < 2:
        raise DataError(f"max_length is {max_length!r}, and must be a whole number of at least 2.")
    notes = Notes()
    with ExampleWriter(folder) as writer:
        if rows.kind == "text":
            if chat_template is not None:
                notes.say("chat_template isn't used, as the data is plain text.")
            end_of_turn = tokenizer.eos_token_id
            groups = _text_windows(rows, tokenizer, max_length, notes)
        else:
            text = choose_template(tokenizer, rows.kind, chat_template, notes)
            template = Template(tokenizer, text, now or datetime.now(), notes)
            encoder = _ChatEncoder(tokenizer, template, notes)
            end_of_turn = encoder.end_of_turn
            groups = _fit(encoder.encode(rows), rows, max_length, overlong, notes)
        for group in groups:
            writer.add_group(group)
    if not writer.group_count:
        raise DataError(
            f"Nothing of {rows.origin} is left to learn with max_length={max_length}. "
            + " ".join(notes.sentences())
        )
    digest = writer.hash.hexdigest()
    return Examples(writer.folder, digest, notes.sentences(), end_of_turn, rows.kind == "text")


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Adds no special tokens, since a template writes its own."""
    options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    tokens: list[list[int]] = tokenizer(texts, add_special_tokens=False, **options)["input_ids"]
    return tokens


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row.text) + sum(len(message["content"]) + 32 for message in row.messages)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _text_windows(
    rows: Rows, tokenizer: Any, max_length: int, notes: Notes
) -> Iterator[list[Example]]:
    """A window's first token is no target, so it is BOS, or else the last of the window before."""
    bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
    eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if not eos:
        notes.say("The tokenizer has no end-of-text token, so nothing marks the end of a text.")
    pending: list[int] = []  # what is left of a text that continues in the next row
    is_split = False
    for batch in _batches(rows):
        for row, new in zip(batch, _encode(tokenizer, [row.text for row in batch]), strict=True):
            tokens = (pending or ([] if new[:1] == bos else bos)) + new
            if not row.continues and tokens[-1:] != eos:
                tokens += eos
            first, start = tokens[:1], 1
            while len(tokens) - start >= max_length:
                window = first + tokens[start : start + max_length - 1]
                yield [_all_trained(window)]
                first, start, is_split = bos or window[-1:], start + max_length - 1, True
            pending = first + tokens[start:]
            if row.continues:
                continue
            if len(pending) > 1:
                yield [_all_trained(pending)]
            else:
                notes.count("Texts skipped, as they have no token to learn", row.place)
            if is_split:
                notes.count(f"Texts split into windows of {max_length:,} tokens", row.place)
            pending, is_split = [], False


def _all_trained(tokens: list[int]) -> Example:
    return tokens, bytearray(b"\0" + b"\1" * (len(tokens) - 1))


class _ChatEncoder:
    """Tokenizes chats so that each answer follows the very tokens that would prompt it.

    Tokenizing a chat whole could merge the end of a prompt with the start of its answer, and
    tokenizing every prompt would take quadratic time. So each piece is tokenized once, behind a
    short lead-in that gives it the right surroundings and is then taken off. For the text between
    two answers that is the end-of-turn token, which nothing merges with, and for an answer it is
    the template's header.
    """

    def __init__(self, tokenizer: Any, template: Template, notes: Notes) -> None:
        self._tokenizer, self._template, self._notes = tokenizer, template, notes
        self._end = template.end_of_turn
        self._header = template.header or self._end
        self._end_tokens, self._header_tokens = _encode(tokenizer, [self._end, self._header])
        self.end_of_turn = tokenizer.convert_tokens_to_ids(self._end) if self._end else None

    def encode(self, rows: Rows) -> Iterator[tuple[Row, list[Example]]]:
        for batch in _batches(rows):
            chats = [self._template.turns(row) for row in batch]
            texts = [text for turns in chats for text in self._pieces(turns)]
            pieces = iter(_encode(self._tokenizer, texts))
            for row, turns in zip(batch, chats, strict=True):
                examples = self._join(turns, list(islice(pieces, 2 * len(turns))))
                if len(examples) > 1:
                    self._notes.count(
                        "Chats split into several examples, because a later answer is prompted "
                        "with an earlier turn in another form than the one that is learned",
                        row.place,
                    )
                yield row, examples

    def _pieces(self, turns: list[Turn]) -> Iterator[str]:
        """Two texts for each turn: its prompt or the new part of it, and its answer."""
        for index, turn in enumerate(turns):
            new = self._new_part(turns, index)
            yield turn.prompt if new is None else self._end + new
            yield self._header + turn.answer

    def _new_part(self, turns: list[Turn], index: int) -> str | None:
        """What a prompt adds to the turn before it, if it repeats that to its end-of-turn token."""
        before = "".join(turns[index - 1]) if index else ""
        if self._end and before.endswith(self._end) and turns[index].prompt.startswith(before):
            return turns[index].prompt[len(before) :]
        return None

    def _join(self, turns: list[Turn], pieces: list[list[int]]) -> list[Example]:
        """One example for as long as each prompt begins with the tokens so far."""
        examples: list[Example] = []
        tokens: list[int] = []
        trained = bytearray()
        has_merged = False
        for index, turn in enumerate(turns):
            prompt, answer = pieces[2 * index : 2 * index + 2]
            if self._new_part(turns, index) is not None:
                if has_merged:
                    [prompt] = _encode(self._tokenizer, [turn.prompt])
                else:
                    prompt = tokens + prompt[len(self._end_tokens) :]
            if not examples or prompt[: len(tokens)] != tokens:
                tokens, trained = [], bytearray()
                examples.append((tokens, trained))
            has_merged = answer[: len(self._header_tokens)] != self._header_tokens
            if has_merged:
                [answer] = _encode(self._tokenizer, [self._end + turn.answer])
            answer = answer[len(self._end_tokens if has_merged else self._header_tokens) :]
            trained += bytes(len(prompt) - len(tokens)) + b"\1" * len(answer)
            tokens += prompt[len(tokens) :] + answer
            trained[:1] = bytes(len(trained[:1]))
        return examples


def _fit(
    chats: Iterable[tuple[Row, list[Example]]],
    rows: Rows,
    max_length: int,
    overlong: str,
    notes: Notes,
) -> Iterator[list[Example]]:
    """Deals with the chats that are longer than `max_length`."""
    too_long = f"longer than max_length={max_length}"
    count, first, longest = 0, "", (0, "")
    for row, examples in chats:
        if not any(1 in trained for _, trained in examples):
            raise DataError(
                f"{row.place} has nothing to learn, as the chat template renders its answer as "
                "nothing. Remove the row, or pass another chat_template."
            )
        length = max(len(tokens) for tokens, _ in examples)
        if length <= max_length:
            yield examples
        elif overlong == "error":
            count, first = count + 1, first or f"{row.place}, with {length:,} tokens"
            longest = max(longest, (length, row.place), key=lambda each: each[0])
        elif overlong == "drop":
            notes.count(f"Rows dropped for being {too_long}", row.place)
        elif kept := [cut for each in examples if (cut := _truncate(each, max_length))]:
            notes.count(f"Rows cut short for being {too_long}", row.place)
            yield kept
        else:
            notes.count(f"Rows dropped, as no answer starts within {max_length} tokens", row.place)
    if count:
        which = f"The first is {first}, and the longest is {longest[1]}, with {longest[0]:,}"
        raise DataError(
            f"{count:,} of {plural(len(rows), 'row')} {'is' if count == 1 else 'are'} {too_long}. "
            f"{f'It is {first}' if count == 1 else which}. Raise max_length to {longest[0]} if "
            'the model allows, or pass overlong="truncate" to cut off the ends, or '
            'overlong="drop" to leave such rows out.'
        )


def _truncate(example: Example, max_length: int) -> Example | None:
    """Keeps the start, up to the last trained token that fits."""
    tokens, trained = example
    end = trained.rfind(1, 0, max_length) + 1
    return (tokens[:end], trained[:end]) if end else None
