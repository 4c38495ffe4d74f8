"""Chats of mixed lengths, made from the docstrings of Python's standard library.

Their lengths have the long tail that real chats have: most are short, and a few are very long.
"""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

# In characters. They give about the quartiles of Dolly 15k, 70, 120 and 220 tokens, and its tail.
_MEDIAN, _SPREAD, _LONGEST = 480, 0.85, 4000
_QUESTIONS = ("What does {} do?", "Explain {} to me.", "How do I use {}?")


def _docstrings() -> Iterator[tuple[str, str, str]]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8")
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (
                doc := ast.get_docstring(node)
            ):
                code = "\n".join(ast.unparse(line) for line in node.body[1:])
                yield f"`{path.stem}.{node.name}`", doc, code


def write_chats(path: Path, count: int) -> None:
    """A third have code in the question, as a context, and some have a second exchange."""
    generator, pool = random.Random(0), list(_docstrings())
    generator.shuffle(pool)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            room = min(generator.lognormvariate(0, _SPREAD) * _MEDIAN, _LONGEST)
            messages = []
            while room > 100 or not messages:
                nearest = min(pool[:40], key=lambda each, room=room: abs(len(each[1]) - room))
                pool.remove(nearest)
                name, doc, code = nearest
                question = generator.choice(_QUESTIONS).format(name)
                if generator.random() < 1 / 3:
                    question += f"\n\n{code[: max(int(room) - len(doc), 200)]}"
                messages += [
                    {"role": "user", "content": question},
                    {"role": "assistant", "content": doc},
                ]
                room -= len(question) + len(doc)
            print(json.dumps({"messages": messages}), file=file)
