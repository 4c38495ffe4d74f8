"""The peer in `benchmarks.finetune`: each rank's script for TRL's SFTTrainer on DeepSpeed."""

import json
import sys

import deepspeed
from datasets import load_dataset
from transformers import AutoTokenizer, Trainer
from trl import SFTConfig, SFTTrainer

_CONTENT = "message['content'] + '<|im_end|>'"
# The model's own layout, with the marks by which TRL finds the answers.
_TEMPLATE = (
    "{{ '<|im_start|>system\\nYou are a helpful AI assistant named SmolLM, trained by Hugging "
    "Face<|im_end|>\\n' }}{% for message in messages %}{{ '<|im_start|>' + message['role'] + "
    f"'\\n' }}}}{{% if message['role'] == 'assistant' %}}{{% generation %}}{{{{ {_CONTENT} }}}}"
    f"{{% endgeneration %}}{{% else %}}{{{{ {_CONTENT} }}}}{{% endif %}}"
    "{{ '\\n' }}{% endfor %}"
)


class WithTheModelsLoss(SFTTrainer):
    """TRL's own loss is made for Triton, and on a CPU takes several times as long as the model."""

    compute_loss = Trainer.compute_loss


def main(model, folder, output, method, batch_size, learning_rate, changes):
    deepspeed.init_distributed("gloo")  # On CPUs, transformers doesn't.
    stage, dtype = changes.pop("stage", 2), changes.pop("dtype", None)
    trainer_class = WithTheModelsLoss if changes.pop("own_loss", False) else SFTTrainer
    micro_batch = changes.get("per_device_train_batch_size", SFTConfig.per_device_train_batch_size)
    auto = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    engine = dict.fromkeys((*auto, "gradient_clipping"), "auto") | {"bf16": {"enabled": "auto"}}
    arguments = SFTConfig(
        output,
        deepspeed=engine | {"zero_optimization": {"stage": stage}},
        model_init_kwargs=dtype and {"dtype": dtype},
        use_cpu=True,
        num_train_epochs=1,
        learning_rate=learning_rate,
        gradient_accumulation_steps=batch_size // (2 * micro_batch),
        assistant_only_loss=True,
        max_length=None,  # By default it would cut the longest chats.
        save_strategy="no",
        **{"train_sampling_strategy": "sequential"} | changes,
    )
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=_TEMPLATE)
    data = load_dataset("json", data_files={k: f"{folder}/{k}.jsonl" for k in ("train", "test")})
    adapter = None
    if method == "lora":
        from peft import LoraConfig

        adapter = LoraConfig(
            task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
        )
    trainer = trainer_class(
        model,
        arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        peft_config=adapter,
    )
    trainer.args.eval_on_start = True
    trainer.train()
    trainer.evaluate()
    trainer.save_model()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
