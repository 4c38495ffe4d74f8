"""The loss falls on the answers, and each follows the tokens that generation would be given."""

import dataclasses
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from mylib import DataError
from mylib.finetuning.data import files, read, tokenize
from tests.finetuning.tiny import CHATML, tiny_tokenizer

# Small templates, each with the habits of a family of models.
TEMPLATES = {
    "chatml": CHATML,
    # Writes BOS, and trims.
    "llama3": "{{ bos_token }}{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '<h>\\n\\n' + m.content | trim + '<eot>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant<h>\\n\\n' }}{% endif %}",
    # Folds the system message into the first turn, and ends turns with a token that isn't EOS.
    "gemma": "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "{{ '<h>' + ('model' if m.role == 'assistant' else 'user') + '\\n' }}"
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}"
    "{% endif %}{{ m.content | trim + '<eot>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<h>model\\n' }}{% endif %}",
    # Shows the system message only in a user's turn that comes last.
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}"
    "{% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}{% endif %}"
    "{% endfor %}",
    # Shows reasoning only in the last answer.
    "qwen3": "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' and loop.last %}"
    "{{ '<think>' + m.reasoning_content | default('') + '</think>' }}{% endif %}"
    "{{ m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    # Prompts with empty reasoning, which finished turns lack.
    "no_thinking": CHATML.replace("assistant\\n", "assistant\\n<think></think>"),
    # Closes a finished chat with EOS.
    "phi3": "{% for m in messages %}{{ '<h>' + m.role + '\\n' + m.content + '<eot>\\n' }}"
    "{% endfor %}{{ '<h>assistant\\n' if add_generation_prompt else eos_token }}",
    # Its prompt ends with a space, which the tokenizer would merge with the answer.
    "spaced": "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}",
    # Has no token that ends a turn.
    "endless": "{% for m in messages %}{{ '<h>' + m.role + '\\n' + m.content }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<h>assistant\\n' }}{% endif %}",
}
# How each writes an answer, and the token that ends it.
ANSWERS = {
    "chatml": ("{}", "<|im_end|>"),
    "llama3": ("{}", "<eot>"),
    "gemma": ("{}", "<eot>"),
    "mistral": (" {}", "</s>"),
    "qwen3": ("<think></think>{}", "<|im_end|>"),
    "no_thinking": ("{}", "<|im_end|>"),
    "phi3": ("{}", "<eot>"),
    "spaced": ("{}", "</s>"),
    "endless": ("{}", "</s>"),
}
SYSTEM = {"role": "system", "content": "Be brief."}


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


def byte_level(template):
    return tiny_tokenizer(template, adds_bos=True, eos="</s>", special=["<h>", "<eot>"])


def sentencepiece_like(template):
    """Puts a space before the start of a text, as Llama 2's and Mistral's tokenizers do."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<h>", "<eot>"],
        initial_alphabet=[*map(chr, range(33, 127)), "\n", "é"],
        show_progress=False,
    )
    backend.train_from_iterator(["the answer is yes, assistant: Paris"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.fixture
def make(tmp_path):
    def make(data, tokenizer, max_length=512, **options):
        rows = read(data, folder=tmp_path)
        return tokenize(rows, tokenizer, max_length=max_length, folder=tmp_path, **options)

    return make


def answers(examples, tokenizer):
    """Each run of trained tokens as text, with the tokens before it."""
    found = []
    for tokens, trained in examples:
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2)
        found += [(tokens[:a].tolist(), tokenizer.decode(tokens[a:b].tolist())) for a, b in edges]
    return found


def learned(examples, tokenizer):
    return [text for _, text in answers(examples, tokenizer)]


def prompt_for(messages, tokenizer, **options):
    options |= {"add_generation_prompt": True, "return_dict": True}
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("maker", [byte_level, sentencepiece_like])
@pytest.mark.parametrize("family", TEMPLATES)
def test_each_answer_follows_its_generation_prompt(make, family, maker):
    tokenizer = maker(TEMPLATES[family])
    turns = chat("yes", "yes", "Capital?\n", "Paris is the answer", "assistant", "é\n\nyes")
    chats = [turns, [SYSTEM, *turns], turns[:2]]
    examples = make([{"messages": each} for each in chats], tokenizer)
    form, end = ANSWERS[family]
    assert answers(examples, tokenizer) == [
        (prompt_for(each[:index], tokenizer), form.format(message["content"]) + end)
        for each in chats
        for index, message in enumerate(each)
        if message["role"] == "assistant"
    ]
    assert examples.end_of_turn == tokenizer.convert_tokens_to_ids(end)
    assert examples.lengths.tolist() == [len(tokens) for tokens, _ in examples]
    assert examples.targets.tolist() == [trained.sum() for _, trained in examples]
    assert examples.prompt_length(0) == len(prompt_for(turns[:1], tokenizer))
    each_turn_alone = [0, 0, 0, 1, 1, 1, 2]
    groups = dict.fromkeys(["qwen3", "no_thinking", "spaced", "endless"], each_turn_alone)
    groups["mistral"] = [0, 1, 1, 1, 2]
    if (
        maker is byte_level
    ):  # GPT-2's rules make "\n\n" one token at the end, and two before a word.
        groups["llama3"] = each_turn_alone
    assert examples.groups.tolist() == groups.get(family, [0, 1, 2])
    assert any("split into several" in note for note in examples.notes) == (family in groups)


def test_an_answer_that_would_merge_with_its_header(make):
    tokenizer = byte_level(CHATML)
    turns = chat("a", "\n\n  yes", "b", "c")
    assert answers(make([{"messages": turns}], tokenizer), tokenizer) == [
        (prompt_for(turns[:1], tokenizer), "\n\n  yes<|im_end|>"),
        (prompt_for(turns[:3], tokenizer), "c<|im_end|>"),
    ]


def test_reasoning_is_learned_in_every_turn_or_said_to_be_left_out(make):
    turns = chat("a", "b", "c", "d")
    turns[1]["reasoning_content"], turns[3]["reasoning_content"] = "one", "two"
    tokenizer = byte_level(TEMPLATES["qwen3"])
    assert learned(make([{"messages": turns}], tokenizer), tokenizer) == [
        "<think>one</think>b<|im_end|>",
        "<think>two</think>d<|im_end|>",
    ]
    assert "leaves out reasoning" in make([{"messages": turns}], tiny_tokenizer()).notes[0]


def test_turns_that_are_not_learned_are_said(make):
    turns = [{"role": "assistant", "content": "Hello"}, *chat("a", "b", "c", "d<|im_end|>", "e")]
    turns[2]["weight"] = 0
    tokenizer = tiny_tokenizer()
    examples = make([{"messages": turns}], tokenizer)
    assert learned(examples, tokenizer) == ["d<|im_end|><|im_end|>"]
    starts = ["Opening turns", "Chats whose turns after", "Rows with <|im_end|>"]
    assert all(map(str.startswith, examples.notes, starts)) and len(examples.notes) == 3


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL_CHAT = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "Done"},
]


def test_tool_calls_are_learned_and_their_results_are_not(make):
    call = "m.tool_calls[0].function | tojson + '<h>' if m.tool_calls else m.content + '<eot>'"
    tokenizer = byte_level(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role + '\\n' }}{{ " + call + " }}"
        "{% endfor %}{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
    )
    tools = [{"name": "add"}]
    examples = make([{"messages": TOOL_CHAT, "tools": tools}], tokenizer)
    assert len(examples) == 1
    assert answers(examples, tokenizer) == [
        (
            prompt_for(TOOL_CHAT[:1], tokenizer, tools=tools),
            '{"name": "add", "arguments": {"a": 1}}<h>',
        ),
        (prompt_for(TOOL_CHAT[:3], tokenizer, tools=tools), "Done<eot>"),
    ]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHATML, {"messages": TOOL_CHAT}, "leaves out the tool calls of the list, row 1"),
        (CHATML, {"messages": chat("a", "b"), "tools": [{"name": "f"}]}, "leaves out the tools"),
        (
            CHATML.replace("in messages", "in messages if message.role != 'system'"),
            {"messages": [SYSTEM, *chat("a", "b")]},
            "leaves out the system messages",
        ),
        (
            "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + CHATML,
            {"messages": [SYSTEM, *chat("a", "b")]},
            "fails on the list, row 1: No system role",
        ),
        (CHATML.replace("assistant\\n", "assistant\\n<think>"), {}, "a prompt that it never gets"),
        ("{% for m in messages %}", {}, "fails on a trial chat"),
        ("{{ messages[0].content }}", {}, "leaves out the content"),
        ("template.jinja", {}, "must be the text of a Jinja template"),
    ],
    ids=range(8),
)
def test_a_template_that_cannot_serve_is_refused(make, template, row, message):
    with pytest.raises(DataError, match=message):
        make([{"messages": chat("a", "b")}, row], tiny_tokenizer(), chat_template=template)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_model_without_a_template(make, adds_bos):
    tokenizer = tiny_tokenizer(None, adds_bos=adds_bos, eos="</s>")
    bos = "<s>" if adds_bos else ""
    pairs = [("The capital is", " Paris"), (bos + "The capital is", " Paris</s>")]
    examples = make([{"prompt": a, "completion": b} for a, b in pairs], tokenizer)
    assert answers(examples, tokenizer) == [(tokenizer.encode("The capital is"), " Paris</s>")] * 2
    assert tokenizer.chat_template is None

    examples = make([{"instruction": "Capital?", "output": "Paris"}], tokenizer)
    spans = [(bos + "User:\nCapital?\nAssistant:\n", False), ("Paris</s>", True)]
    assert examples.spans(0, tokenizer) == spans
    assert answers(examples, tokenizer)[0][0] == prompt_for(chat("Capital?"), tokenizer)
    assert "gets a simple one" in examples.notes[0]


def test_a_given_template_replaces_the_models(make):
    tokenizer, template = byte_level(CHATML), TEMPLATES["llama3"]
    examples = make([{"prompt": "a", "completion": "b"}], tokenizer, chat_template=template)
    assert tokenizer.chat_template == template
    assert examples.spans(0, tokenizer) == [
        ("<s><|im_start|>user<h>\n\na<eot><|im_start|>assistant<h>\n\n", False),
        ("b<eot>", True),
    ]


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("max_length", [2, 3, 7, 512])
def test_every_token_of_a_text_is_a_target_once(make, tmp_path, monkeypatch, adds_bos, max_length):
    tokenizer = tiny_tokenizer(adds_bos=adds_bos, eos="</s>")
    text = "Hello there, how are you?\n\nThe capital is Paris. " * 3
    (tmp_path / "a.txt").write_text(text)
    monkeypatch.setattr(files, "_PIECE_LENGTH", 32)
    examples = make(tmp_path / "a.txt", tokenizer, max_length)
    whole = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert [token for tokens, trained in examples for token in tokens[trained]] == whole[1:]
    starts = [0] * len(examples) if adds_bos else whole[: -1 : max_length - 1]
    assert [tokens[0] for tokens, _ in examples] == starts
    assert set(examples.lengths[:-1]) <= {max_length} and examples.lengths[-1] <= max_length
    assert 0 < examples.prompt_length(0) < examples.lengths[0]
    marked = ("<s>" if adds_bos else "") + text + "</s>"
    assert examples.digest == make([{"text": marked}], tokenizer, max_length).digest


def test_chats_that_are_too_long(make):
    tokenizer = tiny_tokenizer()
    chats = [
        chat("a", "b"),
        chat("a", "x" * 50),
        chat("x" * 90, "b"),
        chat("a", "b", "x" * 50, "c"),
    ]
    data = [{"messages": each} for each in chats]
    whole = make(data, tokenizer)
    lengths = whole.lengths
    with pytest.raises(DataError) as caught:
        make(data, tokenizer, 40)
    assert str(caught.value).startswith(
        "3 of 4 rows are longer than max_length=40. The first is the list, row 1, with "
        f"{lengths[1]} tokens, and the longest is the list, row 2, with {lengths[2]}. Raise"
    )
    assert make(data, tokenizer, int(lengths[2])).digest == whole.digest

    dropped = make(data, tokenizer, 40, overlong="drop")
    assert dropped.digest == make(data[:1], tokenizer).digest
    assert dropped.notes == (
        "Rows dropped for being longer than max_length=40: 3 (the first is at the list, row 1).",
    )
    cut = make(data, tokenizer, 40, overlong="truncate")
    kept = [whole[0][0], whole[1][0][:40], whole[0][0]]
    assert [tokens.tolist() for tokens, _ in cut] == [tokens.tolist() for tokens in kept]
    assert cut.notes == (
        "Rows cut short for being longer than max_length=40: 2 (the first is at the list, row 1).",
        "Rows dropped, as no answer starts within 40 tokens: 1 (at the list, row 2).",
    )
    with pytest.raises(DataError, match="Nothing of the list is left"):
        make(data, tokenizer, 4, overlong="drop")
    with pytest.raises(DataError, match="overlong is 'cut'"):
        make(data, tokenizer, overlong="cut")


def test_spans_keep_characters_whole(make):
    tokenizer = tiny_tokenizer()
    assert make([{"text": "éa"}], tokenizer).spans(0, tokenizer) == [
        ("", False),
        ("éa<|im_end|>", True),
    ]


def test_examples_open_elsewhere_with_no_heavy_import(make, tmp_path):
    examples = make([{"prompt": "a", "completion": "b" * 400}] * 50, tiny_tokenizer())
    expected = f"50 {examples[-1][0].sum()} int32 bool set()"
    moved = dataclasses.replace(examples, folder=tmp_path / "elsewhere")
    shutil.move(examples.folder, moved.folder)
    assert len(pickle.dumps(examples)) < 1000
    code = (
        "import pickle, sys; e = pickle.load(sys.stdin.buffer); tokens, trained = e[49]; "
        "heavy = {'datasets', 'pandas', 'pyarrow', 'torch', 'transformers'} & set(sys.modules); "
        "print(len(e), tokens.sum(), tokens.dtype, trained.dtype, heavy)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(moved))
    assert output.decode().strip() == expected
