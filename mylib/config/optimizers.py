"""The `optimizer` and `scheduler` blocks, whose `params` depend on their `type`."""

from typing import Any, ClassVar, Literal

from pydantic import field_validator

from mylib.config.fields import Block, harmless, key, refused
from mylib.config.problems import nearest

Rates = float | list[float]

# Substituting a similar optimizer for these would silently train with another algorithm.
REFUSED_OPTIMIZERS = {
    "onebitadam": "Use `Adam`, which it approximates.",
    "zerooneadam": "Use `Adam`, which it approximates.",
    "onebitlamb": "Use `Lamb`, which it approximates.",
    "muadam": "Pass mup's optimizer to `initialize`.",
    "muadamw": "Pass mup's optimizer to `initialize`.",
    "musgd": "Pass mup's optimizer to `initialize`.",
}


class _CommonParams(Block):
    weight_decay: float = key(0.0, "Weight decay.", ge=0)
    maximize: bool = key(False, "Climb the loss instead of descending it.")
    max_grad_norm: float = refused(0.0, "Optimizers don't clip. Use `gradient_clipping`.")
    set_grad_none: bool = harmless(True, "How gradients are cleared.")
    fp32_optimizer_states: bool = harmless(True, "Keep state in fp32. mylib always does.")
    foreach: bool | None = harmless(None, "Picks torch's implementation.")
    fused: bool | None = harmless(None, "Picks torch's implementation.")


class _OptimizerParams(_CommonParams):
    lr: float = key(1e-3, "Learning rate.", ge=0)


class _MomentParams(_OptimizerParams):
    betas: tuple[float, float] = key((0.9, 0.999), "Decay rates of the two moments.")
    eps: float = key(1e-8, "Added to the denominator.", ge=0)
    bias_correction: bool = key(True, "Correct the moments for starting at zero.")


class AdamParams(_MomentParams):
    adam_w_mode: bool = key(True, "Decouple weight decay. `AdamW` always does.")
    torch_adam: bool = key(False, "Use torch's class.")
    amsgrad: bool = key(False, "Use AMSGrad, through torch's class.")


class LambParams(_MomentParams):
    max_coeff: float = key(10.0, "Largest trust ratio.", gt=0)
    min_coeff: float = key(0.01, "Smallest trust ratio.", ge=0)
    eps_inside_sqrt: bool = refused(False, "mylib adds `eps` outside the root. Remove the key.")
    amsgrad: bool = refused(False, "Lamb has no AMSGrad variant. Remove the key.")


class LionParams(_OptimizerParams):
    betas: tuple[float, float] = key((0.9, 0.999), "Rates of the update and of the momentum.")


class AdagradParams(_OptimizerParams):
    lr: float = key(1e-2, "Learning rate.", ge=0)
    eps: float = key(1e-10, "Added to the denominator.", ge=0)
    lr_decay: float = key(0.0, "Decay of the learning rate.", ge=0)
    initial_accumulator_value: float = key(0.0, "What the sums start at.", ge=0)


class MuonParams(_CommonParams):
    lr: float | None = key(None, "Learning rate of both Muon and Adam.", ge=0)
    muon_lr: float | None = key(None, "Muon's rate. By default, `lr`, or else 0.02.", ge=0)
    adam_lr: float | None = key(None, "Adam's rate. By default, `lr`, or else 3e-4.", ge=0)
    momentum: float = key(0.95, "Decay rate of Muon's momentum.", ge=0, lt=1)
    ns_method: Literal["gram", "standard"] = key("gram", "Which Newton-Schulz iteration to use.")
    per_head_muon: bool = key(False, "Orthogonalize each attention head on its own.")
    betas: tuple[float, float] = key((0.9, 0.95), "Decay rates of Adam's two moments.")
    eps: float = key(1e-10, "Added to Adam's denominator.", ge=0)
    adam_w_mode: bool = key(True, "Decouple Adam's weight decay. Muon's always is.")
    torch_adam: bool = harmless(False, "Picks Adam's implementation.")


class _ScheduleParams(Block):
    last_batch_iteration: int = key(-1, "The counter to start from.", ge=-1)


class _WarmupParams(_ScheduleParams):
    warmup_num_steps: int = key(1000, "Length of the warm-up. Less than 2 counts as 2.", ge=0)
    warmup_type: Literal["log", "linear"] = key("log", "Shape of the warm-up.")


class WarmupLRParams(_WarmupParams):
    warmup_min_lr: Rates = key(0.0, "First rate, or one for each parameter group.")
    warmup_max_lr: Rates | None = key(None, "Last rate. By default, the optimizer's.")


class WarmupDecayLRParams(_WarmupParams):
    total_num_steps: int | None = key(None, "When decay ends. By default, `total_steps`.", gt=0)
    warmup_min_lr: Rates = key(0.0, "First and last rate, or one for each parameter group.")
    warmup_max_lr: Rates | None = key(
        1e-3, "Peak rate, whatever the optimizer's. `\"auto\"` takes the optimizer's."
    )


class WarmupCosineLRParams(_WarmupParams):
    total_num_steps: int | None = key(None, "When decay ends. By default, `total_steps`.", gt=0)
    warmup_min_ratio: float = key(0.0, "First rate, as a share of the optimizer's.", ge=0)
    cos_min_ratio: float = key(1e-4, "Last rate, as a share of the optimizer's.", ge=0)


class OneCycleParams(_ScheduleParams):
    cycle_min_lr: Rates = key(..., "Rate at both ends of the cycle.")
    cycle_max_lr: Rates = key(..., "Rate at the peak.")
    cycle_first_step_size: int = key(2000, "Steps up.", gt=0)
    cycle_second_step_size: int | None = key(None, "Steps down. By default, as many.", ge=0)
    cycle_first_stair_count: int = key(0, "Stairs on the way up; 0 for a slope.", ge=0)
    cycle_second_stair_count: int | None = key(None, "Stairs down. By default, as many.", ge=0)
    decay_step_size: int = key(0, "Steps in an interval of decay after the cycle.", ge=0)
    decay_lr_rate: float = key(0.0, "Decay of the rate in each interval.")
    cycle_momentum: bool = key(True, "Cycle beta1 against the rate, and set beta2 to 0.99.")
    cycle_min_mom: Rates = key(0.8, "beta1 at the peak.")
    cycle_max_mom: Rates = key(0.9, "beta1 at both ends.")
    decay_mom_rate: float = key(0.0, "Growth of beta1 in each interval.")


class LRRangeTestParams(_ScheduleParams):
    lr_range_test_min_lr: Rates = key(1e-3, "First rate.")
    lr_range_test_step_size: int = key(2000, "Steps in an interval.", gt=0)
    lr_range_test_step_rate: float = key(1.0, "Growth in each interval, in first rates.")
    lr_range_test_staircase: bool = key(False, "Grow in stairs.")


class Typed(Block):
    """A block that names a class and gives its arguments."""

    PARAMS: ClassVar[dict[str, type[Block]]]
    # Types whose `params` only `initialize` can check. Named here so that no torch is needed.
    OTHERS: ClassVar[str]

    type: str
    params: dict[str, Any] = key({}, "The arguments of that class.")

    @field_validator("type")
    @classmethod
    def _known(cls, name: str) -> str:
        known = [*cls.PARAMS, *cls.OTHERS.split()]
        if name.lower() not in map(str.lower, known):
            example = nearest(name, known, 0.3) or known[0]
            raise ValueError(f"should be a known class, such as {example!r}")
        return name

    @classmethod
    def canonical(cls, name: object) -> str | None:
        """mylib's own spelling of a type that it declares; None for any other, such as torch's."""
        return next(
            (known for known in cls.PARAMS if known.lower() == str(name).strip().lower()), None
        )


class Optimizer(Typed):
    PARAMS: ClassVar[dict[str, type[Block]]] = {
        "Adam": AdamParams,
        "AdamW": AdamParams,
        "Lamb": LambParams,
        "Lion": LionParams,
        "Adagrad": AdagradParams,
        "Muon": MuonParams,
    }
    OTHERS: ClassVar[str] = (
        "Adadelta Adafactor Adamax ASGD LBFGS NAdam RAdam RMSprop Rprop SGD SparseAdam "
        + " ".join(REFUSED_OPTIMIZERS)
    )

    type: str = key(..., "Adam, AdamW, Lamb, Lion, Adagrad, Muon, or a class in `torch.optim`.")
    legacy_fusion: bool = harmless(False, "Picks one of DeepSpeed's fp16 wrappers.")


class Scheduler(Typed):
    PARAMS: ClassVar[dict[str, type[Block]]] = {
        "WarmupLR": WarmupLRParams,
        "WarmupDecayLR": WarmupDecayLRParams,
        "WarmupCosineLR": WarmupCosineLRParams,
        "OneCycle": OneCycleParams,
        "LRRangeTest": LRRangeTestParams,
    }
    OTHERS: ClassVar[str] = (
        "ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR LinearLR "
        "MultiStepLR OneCycleLR PolynomialLR ReduceLROnPlateau StepLR"
    )

    type: str = key(
        ...,
        "WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest, or a class in "
        "`torch.optim.lr_scheduler`.",
    )
