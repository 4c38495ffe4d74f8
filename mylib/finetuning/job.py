"""What each rank of a fine-tuning run does, from the rows to the saved model."""

import logging
import math
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mylib import comm, tracking
from mylib.comm.objects import all_gather_objects
from mylib.config.fitting import open_keys
from mylib.config.memory import Machine
from mylib.engine.initialize import survey_machines
from mylib.errors import MylibError
from mylib.finetuning import models, saving
from mylib.finetuning.data import Rows
from mylib.finetuning.output import Output, Record
from mylib.finetuning.preparing import Job, prepare
from mylib.finetuning.recipe import Recipe
from mylib.finetuning.results import Preview, Sample, Tuned
from mylib.finetuning.training import Trainer
from mylib.planner.options import Cluster
from mylib.processes import restart_count

_log = logging.getLogger("mylib")

_POLL_SECONDS = 0.05
# After more training than this, a checkpoint comes first, in case the export runs out of memory.
_WORTH_A_SAVE_SECONDS = 300
_SAMPLE_TOKENS = 48


def run(recipe: Recipe, rows: Rows, output: Output, scratch: Path) -> Tuned | None:
    """Rank 0 gets the result."""
    models.quieten()
    _limit_kernel_caches()
    comm.join()
    world = comm.current_topology().world
    with ExitStack() as stack:
        if world.rank == 0:
            stack.enter_context(output.claimed())
        job, record = _prepare_on_rank_0(recipe, rows, output, scratch, world)
        model = _load(job, world.rank)
        trainer = Trainer(job, model)
        engine = trainer.engine
        if engine.global_steps == 0:
            record = {"began": job.began, "call_digest": job.call_digest, "settings": job.settings}
            record["loss_before"] = _finite_loss(trainer, job, is_trained=False)
            if world.rank == 0:
                output.begin(record)

        began = time.monotonic()
        trainer.train()
        is_long = time.monotonic() - began > _WORTH_A_SAVE_SECONDS
        if world.exchange("the end of training", bytes([is_long]))[0][0]:
            engine.save_checkpoint(exclude_frozen_parameters=True)
        engine.checkpointer.wait()
        record["loss_after"] = _finite_loss(trainer, job, is_trained=True)

        saving.save(engine, job, output.new_draft() if world.rank == 0 else None, scratch)
        if world.rank == 0:
            output.publish(record)
        samples = _generate_samples(trainer, job, model)
        engine.destroy()
    if world.rank > 0:
        return None
    output.finish()
    losses = record["loss_before"], record["loss_after"]
    return Tuned(output.folder, job.method, job.saves_adapter, *losses, samples)


def _limit_kernel_caches() -> None:
    """On a CPU, oneDNN and torch keep about a megabyte for each shape that they have multiplied.

    Every packed row brings new shapes, and needs fewer than this many.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")


def _load(job: Job, rank: int) -> Any:
    torch.manual_seed(job.recipe.seed)
    model = models.load(job.recipe, job.method, job.config)
    saving.stop_at_end_of_turn(model, job)
    if (names := ", ".join(saving.drop_invalid_generation_settings(model))) and rank == 0:
        _log.warning("These generation settings are left out, as they are invalid: %s.", names)
    torch.manual_seed(job.recipe.seed + 1 + rank)  # For dropout. A checkpoint replaces it.
    return model


def _finite_loss(trainer: Trainer, job: Job, *, is_trained: bool) -> float | None:
    """The held-out loss. A ruined or untrained model must not pass for a result, or replace one."""
    loss = trainer.evaluate()
    if loss is not None and not math.isfinite(loss):
        problem = f"The held-out loss is {loss} {'after' if is_trained else 'before'} training"
    elif trainer.engine.skipped_steps >= job.steps:
        problem = "Every step was skipped, as its gradients weren't finite"
    else:
        return loss
    fix = "Lower learning_rate." if is_trained else "Check the model's weights."
    if job.config.fp16.enabled:
        fix = f'If the model overflows fp16, pass config={{"fp16": {{"enabled": False}}}}. {fix}'
    raise MylibError(f"{problem}, so no model is saved. {fix}")


def _prepare_on_rank_0(
    recipe: Recipe, rows: Rows, output: Output, scratch: Path, world: comm.Group
) -> tuple[Job, Record]:
    if not scratch.is_dir():
        raise MylibError(
            f"Rank {world.rank} can't see {output.folder}. The output must be in a folder that all "
            "machines share, such as /Volumes/... or /dbfs/... on Databricks."
        )
    cluster = _survey(recipe)
    # A file, as tokenizing much data may take longer than a collective is allowed to.
    is_prepared, prepared = scratch / f"prepared-{restart_count()}", None
    if world.rank == 0:
        job = prepare(recipe, rows, output, scratch, cluster)
        if recipe.register_as and not tracking.is_on(job.config):
            raise MylibError("register_as needs MLflow tracking, which is turned off. Turn it on.")
        prepared = job, output.resume(job.settings)
        print(job.preview, end="\n\n", flush=True)
        is_prepared.touch()
    elif recipe.method in ("lora", "qlora"):
        models.import_peft()  # It takes seconds, and this rank has nothing else to do.
    while not is_prepared.exists():
        time.sleep(_POLL_SECONDS)
    prepared = all_gather_objects(world, "the plan of the run", prepared)[0]
    assert prepared is not None
    return prepared


def preview(recipe: Recipe, rows: Rows, output: Output, scratch: Path, ranks: int) -> Preview:
    """In one process, for so many ranks on its machine."""
    models.quieten()
    cluster = Cluster(ranks, Machine.here(ranks, _free_on_gpu()), machine_ranks=ranks)
    return prepare(recipe, rows, output, scratch, cluster).preview


def _survey(recipe: Recipe) -> Cluster:
    """A collective."""
    topology = comm.current_topology()
    keys = open_keys(recipe.config, unset_too=True)
    machine, keys = survey_machines(topology.world, _free_on_gpu(), keys)
    return Cluster(topology.world.size, machine, topology.machines.ranks_each, keys)


def _free_on_gpu() -> int | None:
    """Not all of its memory, as a notebook may hold a model there."""
    device = comm.local_device()
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def _generate_samples(trainer: Trainer, job: Job, model: Any) -> tuple[Sample, ...]:
    """Greedy answers to held-out prompts. In stage 3 all ranks are needed, for their shards."""
    engine, tokenizer, samples = trainer.engine, job.tokenizer, []
    if engine.topology.world.rank > 0 and job.config.zero_optimization.stage < 3:
        return ()
    model.eval()
    chosen = trainer.held_out if len(trainer.held_out) else trainer.training
    for index in chosen[: job.recipe.samples].tolist():
        tokens, length = job.examples[index][0], job.examples.prompt_length(index)
        prompt = torch.tensor(tokens[None, :length], dtype=torch.long, device=engine.device)
        generated = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(_SAMPLE_TOKENS, int(job.examples.lengths.max()) - length),
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            pad_token_id=tokenizer.eos_token_id,
        )[0]
        parts = generated[:length], generated[length:]
        samples.append(Sample(*(tokenizer.decode(p, skip_special_tokens=True) for p in parts)))
    return tuple(samples)
