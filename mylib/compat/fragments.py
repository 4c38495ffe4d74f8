"""`safe_get_*` and `safe_set_*`: one parameter's master weights, gradient or optimizer state.

All are collectives, and all work in every stage. A gradient exists between `backward` and `step`;
it is the mean over ranks, with no loss scale in it. A local value is this rank's share of the flat
whole, padded with zeros so that the shares are equal, as DeepSpeed cuts it. A frozen parameter has
no master weights in DeepSpeed, so the getters give None for it.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mylib.errors import MylibError
from mylib.zero import access, registry
from mylib.zero.state import ZeroState
from mylib.zero.storage.shard import GRAD, MASTER
from mylib.zero.views.tensor import ShardedTensor


def _state_of(param: Tensor) -> ZeroState:
    if (state := registry.owner_of(param)) is None:
        raise MylibError("No engine has this parameter. Give its model to initialize first.")
    return state


def _sharded(state: ZeroState, param: Tensor, key: str) -> Tensor | None:
    """The gradient, or one of the optimizer's arrays, as the script sees it."""
    index, binding = state.indices[id(param)], state.binding
    if key == GRAD:
        state.reducer.finish_across_ranks(f"the gradient of '{state.specs[index].name}'")
        return param.grad if state.gradients.used[index] or type(param.grad) is Tensor else None
    if binding is None or key not in binding.state.keys:
        known = ", ".join(state.saved_keys[1:]) or "none yet"
        raise MylibError(f"The optimizer has no state called {key!r}. It has: {known}.")
    binding.refresh()
    return binding.array_of(index, key)


def _get(param: Tensor, key: str) -> Tensor | None:
    if (state := registry.owner_of(param)) is None:
        return param.grad if key == GRAD else None
    if key == MASTER:
        if not param.requires_grad:
            return None
        [(_, whole)] = access.whole_tensors(state, MASTER, [param])
        return whole.to(torch.float32, copy=True)
    value = _sharded(state, param, key)
    if isinstance(value, ShardedTensor) and value.is_sharded:
        return value.source.whole(value.parameter)
    return None if value is None else value.to(torch.float32, copy=True)


def _set(param: Tensor, key: str, value: Tensor) -> None:
    state = _state_of(param)
    name = state.specs[state.indices[id(param)]].name
    if value.shape != param.shape:
        raise MylibError(f"'{name}' has shape {tuple(param.shape)}, not {tuple(value.shape)}.")
    if key == MASTER:
        access.set_master(state, param, value)
    elif (target := _sharded(state, param, key)) is not None:
        target.copy_(value.detach().to(target.device))
    else:
        raise MylibError(
            f"'{name}' has no {key!r} now. A trained parameter has {', '.join(state.saved_keys)}, "
            "and a gradient between engine.backward() and engine.step()."
        )


def _get_local(param: Tensor, key: str) -> Tensor | None:
    group = _state_of(param).topology.world
    if (whole := _get(param, key)) is None:
        return None
    padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % group.size))
    return padded.view(group.size, -1)[group.rank].clone()


def _set_local(param: Tensor, key: str, value: Tensor) -> None:
    group = _state_of(param).topology.world
    share = -(-param.numel() // group.size)
    if value.numel() != share:
        raise MylibError(f"This rank's share has {share} elements, not {value.numel()}.")
    group.exchange(f"the setting of a share of {key}")
    shares = torch.empty(group.size, share, device=group.device)
    shares[group.rank] = value.detach().flatten()
    for rank, each in enumerate(shares):
        group.broadcast(each, rank)
    _set(param, key, shares.flatten()[: param.numel()].view(param.shape))


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    return _get(param, MASTER)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    return _get(param, GRAD)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _get(param, optim_state_key)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _set(param, MASTER, value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _set(param, GRAD, value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _set(param, optim_state_key, value)


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _get_local(param, MASTER)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _get_local(param, GRAD)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _get_local(param, optim_state_key)


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    _set_local(param, MASTER, value)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _set_local(param, GRAD, value)


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _set_local(param, optim_state_key, value)


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replace each gradient that exists by `update_func(whole gradient, parameter)`."""
    for param in param_list:
        if (grad := _get(param, GRAD)) is None:
            continue
        updated = update_func(grad, param)
        if registry.owner_of(param) is None:
            grad.copy_(updated)
        else:
            _set(param, GRAD, updated)
