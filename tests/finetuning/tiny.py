"""A tiny chat tokenizer, made without a download."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCABULARY_SIZE = 320  # with the default special tokens
_SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_CORPUS = [
    "system user assistant model\n\n",
    "What is the capital of France? The capital is Paris.",
    "Hello there, how are you? Thanks, and the answer is yes.\n\n",
]


def tiny_tokenizer(chat_template=CHATML, *, adds_bos=False, eos="<|im_end|>", special=()):
    """A byte-level BPE tokenizer, so it spells any text. `special` are further special tokens."""
    backend = Tokenizer.from_str(_trained())
    backend.add_special_tokens(list(special))
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=eos,
        chat_template=chat_template,
        model_input_names=["input_ids", "attention_mask"],
    )


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    return backend.to_str()
