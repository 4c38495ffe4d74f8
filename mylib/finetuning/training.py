"""The training loop: for each step, deal the examples, and average the loss over their tokens."""

import logging
import struct
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mylib.engine.initialize import initialize
from mylib.finetuning import batching
from mylib.finetuning.batching import Dealer, Indices, MicroBatch
from mylib.finetuning.preparing import Job, warm_up_steps
from mylib.sequence.interception import Misfit
from mylib.sequence.packing import Packing

_log = logging.getLogger("mylib")

# Ranks pair their collectives, so one with nothing to do still makes a pass, which counts for 0.
_FILLER = MicroBatch([(np.zeros(2, np.int32), np.array([False, True]))])


class Trainer:
    """It owns the engine, which resumes from the config's checkpoints as it starts."""

    def __init__(self, job: Job, model: Any) -> None:
        self._job = job
        self.training, self.held_out = batching.split(
            job.examples.groups, job.held_out, job.recipe.seed
        )
        schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=partial(_rate, job.steps))
        # The engine would log a pickle, and `saving` writes a transformers model.
        config = job.config.updated({"mlflow.log_model": False})
        self.engine = initialize(
            model=model, config=config, lr_scheduler=None if job.config.scheduler else schedule
        )[0]
        self._group = self.engine.topology.batch
        # Sequence parallelism keeps a row's documents apart by itself.
        self._is_split = self.engine.topology.sequence.size > 1
        self._packing = None if self._is_split else self._try_packing(model)
        head = model.get_output_embeddings().weight.numel()
        embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        self._dealer = Dealer(
            self._group.size,
            job.tokens,
            packs=self._is_split or self._packing is not None,
            shares_prefix=not self._is_split,
            target_cost=head / sum(p.numel() for p in model.parameters() if p not in embeddings),
        )

    def train(self) -> None:
        job, engine = self._job, self.engine
        in_epoch = batching.steps_in_epoch(len(self.training), job.batch_size)
        steps = batching.batches(
            self.training, job.batch_size, job.recipe.seed, engine.global_steps
        )
        while engine.global_steps < job.steps:
            self._step(next(steps))
            if engine.global_steps % in_epoch == 0 and engine.global_steps < job.steps:
                self.evaluate()

    @torch.no_grad()
    def evaluate(self) -> float | None:
        """The mean loss of the held-out tokens."""
        if not len(self.held_out):
            return None
        engine = self.engine
        engine.eval()
        total = torch.zeros((), device=engine.device)
        for batch in self._deal(self.held_out):
            total += self._mean_loss(batch) * batch.targets
        engine.train()
        totals = self._group.exchange("the held-out loss", struct.pack("d", total.item()))
        loss = sum(struct.unpack("d", each)[0] for each in totals) / self._targets(self.held_out)
        engine.log({"eval/loss": loss})
        return float(loss)

    def _step(self, chosen: Indices) -> None:
        engine, began = self.engine, time.perf_counter()
        # The engine averages over the ranks, and the loss is to be a mean over all their targets.
        weight = self._group.size / self._targets(chosen)
        batches = self._deal(chosen)
        for number, batch in enumerate(batches, 1):
            engine.set_gradient_accumulation_boundary(number == len(batches))
            engine.backward(self._mean_loss(batch) * (batch.targets * weight), scale_wrt_gas=False)
            engine.step()
        tokens = self._job.examples.lengths[chosen].sum()
        engine.log({"perf/tokens_per_second": tokens / (time.perf_counter() - began)})

    def _deal(self, chosen: Indices) -> list[MicroBatch]:
        return self._dealer.deal([self._job.examples[i] for i in chosen.tolist()])[self._group.rank]

    def _targets(self, chosen: Indices) -> int:
        return int(self._job.examples.targets[chosen].sum())

    def _mean_loss(self, batch: MicroBatch) -> Tensor:
        batch = batch if batch.examples else _FILLER
        arrays = batch.packed() if self._dealer.packs else batch.padded()
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self._packing is not None:
            output = self._packing(batch.lengths, batch.prefix, **inputs)
        else:
            output = self.engine(**inputs, use_cache=False)
        loss: Tensor = output.loss.float()
        return loss

    def _try_packing(self, model: Any) -> Packing | None:
        language_model = model if self._job.method == "full" else model.get_base_model()
        try:
            return Packing(language_model, self.engine, self.engine.device)
        except Misfit as reason:
            if self.engine.topology.world.rank == 0:
                name = type(language_model).__name__
                _log.warning("Examples are padded, as %s can't take packed ones: %s.", name, reason)
            return None


def _rate(steps: int, step: int) -> float:
    """As a share of the highest: it rises through the warm-up, and then falls to 0 in a line."""
    warm_up = warm_up_steps(steps)
    return min((step + 1) / (warm_up + 1), (steps - step) / (steps - warm_up))
