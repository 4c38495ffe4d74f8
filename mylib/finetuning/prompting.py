"""Tries prompts on a tuned model, in a process of its own, so that the caller never loads torch.

The process loads the model once, with stock transformers or peft. It reads a line of JSON for each
prompt, and writes one for each piece of the answer. It ends with its caller, whose pipe closes.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mylib import events
from mylib.errors import MylibError
from mylib.finetuning.output import RECORD
from mylib.processes import python_command

MOST_NEW_TOKENS = 256
_LOG_BYTES = 1000


class Prompter:
    """A model that stays loaded until `close`, or until this process launches a run."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self._folder = folder
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._answering = threading.RLock()
        self._process = subprocess.Popen(
            [*python_command(__name__), str(folder), json.dumps(trust_remote_code)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Jupyter's Interrupt goes to the kernel's whole group.
        )
        _open.add(self)

    @property
    def is_open(self) -> bool:
        return self in _open

    def answer(self, prompt: str, as_chat: bool = True) -> Iterator[str]:
        """The greedy answer, piece by piece. `close`, from another thread, cuts it short.

        With `as_chat`, a model that has a chat template gets the prompt as a user's message.
        """
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        with self._answering:
            if not self.is_open:
                return
            with suppress(BrokenPipeError):  # Its last reply, or its log, says why it has gone.
                requests.write(json.dumps([prompt, as_chat]).encode() + b"\n")
                requests.flush()
            while (line := replies.readline()).endswith(b"\n"):
                kind, text = json.loads(line)
                if kind == "end":
                    return
                if kind == "piece":
                    yield text
                    continue
                if kind == "unloadable":
                    self.close()
                raise MylibError(text)
            if self.is_open:
                raise self._explain_exit()

    def close(self) -> None:
        """Returns once the model's memory is free."""
        _open.discard(self)
        self._process.kill()
        self._process.wait()
        with self._answering:
            for file in (self._process.stdin, self._process.stdout, self._log):
                assert file is not None
                with suppress(BrokenPipeError):
                    file.close()

    def _explain_exit(self) -> MylibError:
        code = self._process.wait()
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        log = self._log.read().decode(errors="replace")
        self.close()
        how = "was killed, most likely for lack of memory" if code == -9 else f"exited with {code}"
        return MylibError(f"The process that held {self._folder} {how}.\n{log}".strip())


_open: set[Prompter] = set()


def close_all() -> None:
    for prompter in list(_open):
        prompter.close()


events.before_launch.append(close_all)


def main(folder: str, trust_remote_code: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print goes to the log.

    def reply(kind: str, text: str = "") -> None:
        print(json.dumps([kind, text]), file=replies, flush=True)

    try:
        model, tokenizer = _load(Path(folder), json.loads(trust_remote_code))
    except Exception as error:
        reply("unloadable", f"Can't load {folder}. {type(error).__name__}: {error}")
        return
    for line in sys.stdin:
        prompt, as_chat = json.loads(line)
        try:
            _generate(model, tokenizer, prompt, as_chat, lambda text: reply("piece", text))
        except MylibError as error:
            reply("error", str(error))
        except Exception as error:
            reply("error", f"The model couldn't answer. {type(error).__name__}: {error}")
        else:
            reply("end")


def _load(folder: Path, trust_remote_code: bool) -> tuple[Any, Any]:
    import torch
    import transformers

    from mylib.finetuning import models

    models.quieten()
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    if torch.cuda.is_available():
        options |= {"torch_dtype": "auto", "device_map": "auto"}
    else:  # Most CPUs have no 16-bit arithmetic.
        options |= {"torch_dtype": torch.float32}
    load = transformers.AutoModelForCausalLM.from_pretrained
    if not (folder / "adapter_config.json").exists():
        return load(folder, **options), tokenizer

    peft = models.import_peft()
    adapter = peft.PeftConfig.from_pretrained(str(folder))
    if json.loads((folder / RECORD).read_bytes())["settings"]["method"] == "qlora":
        # The base may fit only in 4 bits, and the adapter was trained on those.
        options["quantization_config"] = models.qlora_quantization()
    base = load(adapter.base_model_name_or_path, revision=adapter.revision, **options)
    # The base model's own may lack the token that ends an answer.
    base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(base, str(folder)), tokenizer


def _generate(
    model: Any, tokenizer: Any, prompt: str, as_chat: bool, send: Callable[[str], None]
) -> None:
    import torch
    import transformers

    class Streamer(transformers.TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            send(text)

    is_chat = as_chat and bool(tokenizer.chat_template)
    if is_chat:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    # A template writes its own special tokens.
    tokens = tokenizer(prompt, add_special_tokens=not is_chat, return_tensors="pt").input_ids
    length = tokens.shape[1]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and length >= limit:
        raise MylibError(
            f"The prompt has {length:,} tokens, and the model takes {limit:,} with its answer. "
            "Shorten it."
        )
    tokens = tokens.to(model.device)
    model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=min(MOST_NEW_TOKENS, limit - length) if limit else MOST_NEW_TOKENS,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
        streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )
