"""Seeded random sequences of what scripts do, in each stage against plain torch."""

import random

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.cases import first_are_quick
from tests.engine.harness import STAGES
from tests.plain.script import Setup, check

PLACES = [("none", "none"), ("cpu", "cpu"), ("nvme", "none"), ("none", "nvme")]


class Loop:
    """Each public method is one thing that a script may do next."""

    def __init__(self, s, seed):
        self.s, self.draw = s, random.Random(seed)
        self.model = s.model()
        self.layers = [self.model.stem, *self.model.blocks, self.model.head]
        self.draw.shuffle(self.layers)
        first, second, self.spare = self.layers[:2], self.layers[2:4], self.layers[4:]
        for layer in self.draw.sample(self.layers, 2):
            layer.requires_grad_(False)
        self.optimizers = [
            s.optimizer([each for layer in first for each in layer.parameters()], weight_decay=0.1),
            s.optimizer(
                [each for layer in second for each in layer.parameters()],
                torch.optim.SGD,
                lr=0.02,
                momentum=0.5,
            ),
        ]
        self.engine = s.shard(self.model, self.optimizers[0])
        self.kept = []

    def backward(self):
        model = self.draw.choice([self.model, self.model, self.model.blocks[1], self.model.stem])
        loss = self.s.loss(model, self.draw.randrange(100))
        if self.draw.random() < 0.2:
            loss = loss + 0.1 * self._parameter().square().sum()
        if loss.requires_grad:
            self.draw.choice([torch.Tensor.backward, self.engine.backward])(loss)

    def backward_without_sync(self):
        with self.engine.no_sync():
            self.backward()

    def step(self):
        self.draw.choice([*self.optimizers, self.engine]).step()

    def zero_grad(self):
        target = self.draw.choice([*self.optimizers, self.model, self.draw.choice(self.layers)])
        target.zero_grad(set_to_none=self.draw.random() < 0.7)

    def clip(self):
        parameters = list(self.draw.choice([self.model, *self.layers]).parameters())
        if self.draw.random() < 0.7:
            self.s.note(clip_grad_norm_(parameters, 0.5, self.draw.choice([2, float("inf")])))
        elif any(each.grad is not None for each in parameters):
            clip_grad_value_(parameters, 0.05)

    def edit_a_gradient(self):
        parameter, way = self._with_gradient(), self.draw.randrange(6)
        if parameter is None:
            return
        grad = parameter.grad
        if way == 0:
            grad.mul_(-0.5)
        elif way == 1:
            grad.add_(self.s.like(parameter), alpha=0.1)
        elif way == 2:
            grad.view(-1)[1::2] = 0.1
        elif way == 3:
            parameter.grad = grad.sin()
        elif way == 4:
            parameter.grad = None
        else:
            self.kept.append(grad)

    def look(self):
        if (parameter := self._with_gradient()) is not None:
            self.s.note(parameter.grad)
        self.s.note(self._parameter(), *self.kept[-3:])

    def edit_a_weight(self):
        parameter, way = self._parameter(), self.draw.randrange(4)
        if way == 0:
            with torch.no_grad():
                parameter.mul_(0.9)
        elif way == 1:
            parameter.data.clamp_(-0.2, 0.2)
        elif way == 2:
            parameter.detach().data[0] = 0.1
        else:
            parameter.data = 0.2 * self.s.like(parameter, self.draw.randrange(9))

    def freeze_or_thaw(self):
        self.draw.choice(self.layers).requires_grad_(self.draw.random() < 0.7)

    def add_a_group(self):
        if self.spare:
            group = {"params": self.spare.pop().parameters(), "lr": 0.01}
            self.draw.choice(self.optimizers).add_param_group(group)

    def edit_the_state(self):
        optimizer, way = self.draw.choice(self.optimizers), self.draw.randrange(3)
        parameter = self.draw.choice(optimizer.param_groups[0]["params"])
        if way == 0:
            optimizer.state.pop(parameter, None)
        elif way == 1:
            optimizer.load_state_dict(optimizer.state_dict())
        else:
            for value in optimizer.state.get(parameter, {}).values():
                value.mul_(0.5 if value.ndim else 1)

    def _parameter(self):
        return self.draw.choice(list(self.model.parameters()))

    def _with_gradient(self):
        parameter = self._parameter()
        if parameter.grad is not None:
            parameter.grad.norm()  # Until the ranks have reduced, a missing gradient reads as zero.
        return None if parameter.grad is None else parameter


ACTIONS = [name for name in vars(Loop) if not name.startswith("_")]
ACTIONS += ["backward", "step"] * 3


@pytest.mark.parametrize("seed", first_are_quick(4, range(20), in_ci=9))
def test_a_random_loop(ranks, tmp_path, seed):
    def script(s):
        loop = Loop(s, seed)
        for _ in range(60):
            getattr(loop, loop.draw.choice(ACTIONS))()

    draw = random.Random(seed)
    optimizer, parameters = draw.choice(PLACES)
    offloads = [("none", "none"), (optimizer, "none"), (optimizer, "none"), (optimizer, parameters)]
    setups = [Setup(stage, offload=offloads[stage]) for stage in STAGES]
    check(ranks, script, setups, tmp_path, size=draw.randint(1, 3))
