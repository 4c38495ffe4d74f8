"""Every private torch call, and everything that differs between the supported versions."""

import ctypes
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils import dlpack
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Before 2.8 a collective's tensors stay reserved until the GPU has got that far, however far ahead
# the host is. With this, which a group reads as it is made, they are free once it is waited for.
NCCL_VARIABLES = {"TORCH_NCCL_AVOID_RECORD_STREAMS": "1"} if torch.__version__ < "2.8" else {}


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> dict[Any, Any]:
    """Every group of this process, with its store."""
    return dict(dist.distributed_c10d._world.pg_map)


def own_connection(store: dist.Store) -> dist.Store:
    """One that isn't held up while another thread waits for a key. Older versions have none."""
    with suppress(AttributeError, RuntimeError):
        return cast(dist.Store, cast(Any, store).clone())
    return store


def collectives_started() -> dict[str, int]:
    """By the name of each group that this rank is in."""
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # Only gloo and NCCL count them.
            counts[str(name)] = int(cast(Any, group)._get_sequence_number_for_group())
    return counts


def start_all_gather(whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> Any:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(whole, part, group=group, async_op=True)


def start_reduce_scatter(part: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup) -> Any:
    reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return reduce(part, whole, group=group, async_op=True)


def abort_nccl(group: dist.ProcessGroup, device: torch.device) -> None:
    backend: Any = group._get_backend(device)
    (getattr(backend, "abort", None) or backend._shutdown)()  # Its name before 2.6.


def after_loader_sets_handlers(setup: Callable[[], None]) -> None:
    """In a DataLoader's worker: calls `setup` once torch has set its own signal handlers."""

    def set_handlers() -> None:
        torch._C._set_worker_signal_handlers()
        setup()

    loading: Any = torch.utils.data._utils
    loading.signal_handling._set_worker_signal_handlers = set_handlers


@dataclass(frozen=True)
class AutogradCall:
    """One `backward` or `autograd.grad`, with the arguments that autograd's engine takes."""

    roots: Sequence[Any]
    grads: Sequence[torch.Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    allow_unreachable: bool
    accumulate_grad: bool  # False for `autograd.grad`.

    def run(self) -> Any:
        return _autograd_engine.run_backward(*vars(self).values())


_autograd_engine: Any = torch.autograd.Variable._execution_engine


def route_autograd(through: Callable[[AutogradCall], Any]) -> None:
    """Hand every backward pass to `through`, under whichever name the script started it."""

    def run_backward(_engine: Any, *args: Any, **kwargs: Any) -> Any:
        return through(AutogradCall(*args, **kwargs))

    members = {"run_backward": never_compiled(run_backward, "mylib follows each backward pass")}
    engine = type("RoutedEngine", (type(_autograd_engine),), members)
    torch.autograd.Variable._execution_engine = engine()


def in_backward() -> bool:
    """Whether autograd is running, which makes a forward call a checkpoint's recomputation."""
    return bool(torch._C._current_graph_task_id() != -1)


def backward_reaches(node: Any) -> bool:
    """Whether the running backward pass executes `node`."""
    return bool(cast(Any, torch._C)._will_engine_execute_node(node))


def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them."""
    return int(cast(Any, torch.autograd)._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def root_nodes(roots: Iterable[Any]) -> list[Any]:
    """Where a backward pass starts. A root is a tensor or, in newer versions, a graph's edge."""
    nodes = (root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots)
    return [node for node in nodes if node is not None]


def consumers_behind(roots: Iterable[Any]) -> dict[Any, list[Any]]:
    """Each node behind the roots of a backward pass, with the nodes that pass it a gradient."""
    consumers: dict[Any, list[Any]] = {node: [] for node in root_nodes(roots)}
    waiting = list(consumers)
    while waiting:
        node = waiting.pop()
        for earlier, _ in node.next_functions:
            if earlier is not None:
                if earlier not in consumers:
                    waiting.append(earlier)
                consumers.setdefault(earlier, []).append(node)
    return consumers


def leaves_behind(roots: Iterable[Any]) -> list[Any]:
    """The nodes that put a gradient into the `.grad` of their `variable`."""
    return [node for node in consumers_behind(roots) if hasattr(node, "variable")]


def saved_lookup(node: Any) -> tuple[torch.Tensor, int] | None:
    """The indices and the padding index of a plain embedding's node, if reading them is harmless.

    Under a checkpoint it would start a recomputation, and older versions don't tell.
    """
    if node.name() != "EmbeddingBackward0" or node._saved_sparse or node._saved_scale_grad_by_freq:
        return None
    if getattr(node._raw_saved_indices, "unpack_hook", "unknown") is not None:
        return None
    padding = node._saved_padding_idx  # None is -1, which may be read as unsigned.
    return node._saved_indices, padding if padding < 1 << 63 else -1


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """torch's own switch would turn gradients on too."""
    is_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_enabled):
        yield


def outside_transforms() -> AbstractContextManager[None]:
    """Hides operations from a surrounding `vmap` or `torch.func.grad`."""
    return cast(AbstractContextManager[None], torch._C._DisableFuncTorch())


def under_transforms() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work around this call."""
    has_duals = cast(Any, torch.autograd.forward_ad)._current_level >= 0
    return has_duals or torch._C._are_functorch_transforms_active()


def ignoring_subclasses() -> AbstractContextManager[None]:
    """Switches `__torch_function__` off for tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def storage_is_shared(tensor: torch.Tensor) -> bool:
    """Whether another tensor, such as a view, uses this tensor's memory."""
    return storage_users(tensor) > 1


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors, this one and its views among them, use this tensor's memory."""
    storage = tensor.untyped_storage()
    return int(cast(Any, torch._C)._storage_Use_Count(storage._cdata)) - 1  # `storage` is none.


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """What it was sliced from. `.data` and `detach` start afresh."""
    return tensor._base


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own, whose users are counted apart."""
    return dlpack.from_dlpack(torch._C._to_dlpack(tensor))


def edit_count(tensor: torch.Tensor) -> int:
    """Grows with each in-place operation, except those made through `.data`."""
    return tensor._version


def count_as_edited(tensors: Sequence[torch.Tensor]) -> None:
    """As an in-place operation would, so that autograd refuses a graph that saved them before."""
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)


def accumulation_hooks(parameter: torch.Tensor) -> dict[int, Any]:
    """Those that run after its gradient is accumulated, in order, by their handles' ids."""
    return cast(dict[int, Any], parameter._post_accumulate_grad_hooks)


@contextmanager
def without_gradient_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Those of `register_hook`, which `autograd.grad` runs too."""
    tables = [(table, dict(table)) for each in tensors if (table := each._backward_hooks)]
    try:
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None if autocast is off for that kind of device."""
    if hasattr(torch, "get_autocast_dtype"):  # From 2.4 on.
        is_on = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if is_on else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def step_hook_tables(optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
    """The hooks that run before its step, and those that run after it, by their handles' ids."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def global_step_pre_hooks() -> Any:
    return import_module("torch.optim.optimizer")._global_optimizer_pre_hooks


def forget_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    optimizer._optimizer_step_pre_hooks = OrderedDict()
    optimizer._optimizer_step_post_hooks = OrderedDict()


def unscale_before_step(optimizer: torch.optim.Optimizer) -> None:
    """Have a GradScaler unscale the gradients itself, and not leave that to a fused step."""
    vars(optimizer)["_step_supports_amp_scaling"] = False


def allow_foreach(kind: type) -> None:
    """Let torch's gradient clipping take a whole list of such tensors in one call."""
    getattr(import_module("torch.utils._foreach_utils"), "_foreach_supported_types", []).append(
        kind
    )


def wrapper_tensor(
    kind: type, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """An instance of a tensor subclass that has no memory of its own."""
    make: Any = torch.Tensor._make_wrapper_subclass
    with torch.inference_mode(False):
        return cast(torch.Tensor, make(kind, shape, dtype=dtype, device=device))


def before_setting_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Have `a.data = b` call it if either is a `wrapper_tensor`, while the result is kept.

    That assignment tells no subclass of `b`, but first asks an operator whether the two fit.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def fit(target: torch.Tensor, source: torch.Tensor) -> Any:
        check(target, source)
        return operator.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, fit, "PythonTLSSnapshot")
    return library


def writes_to_arguments(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The hooks that run before its forward, and those that run after it, by their handles' ids."""
    return module._forward_pre_hooks, module._forward_hooks


def storage_id(storage: torch.UntypedStorage) -> int:
    """Tells storages apart even if they are fake, and so have no address."""
    return int(storage._cdata)


def saved_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    """Its own buffers that go into a `state_dict`."""
    unsaved = module._non_persistent_buffers_set
    return [
        each for name, each in module._buffers.items() if each is not None and name not in unsaved
    ]


def keeps_running_statistics(module: torch.nn.Module) -> bool:
    """As BatchNorm does, and InstanceNorm may."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase) and module.track_running_stats


def spectral_norm_vectors(module: torch.nn.Module) -> list[str]:
    """The names of its own buffers that either of torch's two `spectral_norm`s has added."""
    if isinstance(module, torch.nn.utils.parametrizations._SpectralNorm):
        return list(module._buffers)
    hooks = [each for each in module._forward_pre_hooks.values() if isinstance(each, SpectralNorm)]
    return [f"{hook.name}_{vector}" for hook in hooks for vector in "uv"]


def tensor_users(tensor: torch.Tensor) -> int:
    """How many references torch's C++ has to this very tensor."""
    return int(cast(Any, tensor)._use_count())


def belongs_to_cpp(address: int) -> bool:
    """Whether the tensor with this `id` is one that Python has let go of, before torch 2.10.

    The collector and weak references still find it. But another thread, such as gloo's, may be in
    the middle of destroying it, and then any call into torch on it crashes.
    """
    return _CPP_MAY_OWN_TENSORS and _ownership_flag(address).value


def _ownership_flag(address: int) -> ctypes.c_bool:
    """A tensor's object begins with a `MaybeOwned`, and that with whether it is only borrowed."""
    return ctypes.c_bool.from_address(address + object.__basicsize__)


def _cpp_may_own_tensors() -> bool:
    holder, tensor = torch.empty(0, device="cpu"), torch.empty(0, device="cpu")
    holder.grad, flag = tensor, _ownership_flag(id(tensor))
    before = flag.value
    del tensor
    return flag.value and not before


def python_refers_to_any(tensors: list[torch.Tensor]) -> bool:
    """Whether Python does, other than by this list, to any of some tensors that existed without it.

    torch keeps a tensor's Python object alive for as long as its C++ refers to the tensor.
    """
    if COUNTS_TENSOR_USERS and 1 in map(tensor_users, tensors):
        return True
    return any(count > _REFERENCES_FROM_CPP for count in _python_references(tensors))


def _python_references(tensors: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, tensors))


def _references_from_cpp() -> int:
    holder = torch.empty(0, device="cpu")
    holder.grad = torch.empty(0, device="cpu")
    return _python_references([holder.grad])[0]


def before_clipping(callback: Callable[[Sequence[torch.Tensor]], None]) -> None:
    """Have torch's functions for clipping call it with the gradients, before they read them.

    Scripts import those functions by name, so this replaces the helper that they all begin with.
    """
    clipping: Any = import_module("torch.nn.utils.clip_grad")
    group = clipping._group_tensors_by_device_and_dtype

    def call_and_group(lists: Sequence[Sequence[torch.Tensor]], *args: Any, **kwargs: Any) -> Any:
        callback(lists[0])
        return group(lists, *args, **kwargs)

    clipping._group_tensors_by_device_and_dtype = call_and_group


def never_compiled(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
    """`torch.compiler.disable`, without its import of the compiler, which doubles start-up.

    Newer versions put `reason` into the error that `fullgraph=True` gives.
    """
    if _compiler_is_loaded():
        disable: Callable[..., Callable[..., Any]] = torch.compiler.disable
        explains = "reason" in inspect.signature(disable).parameters
        return disable(function, reason=reason) if explains else disable(function)
    disabled = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if disabled is None and _compiler_is_loaded():
            compiler = import_module("torch._dynamo")  # Waits, if another thread is still at it.
            # Or the compiler would trace this frame again for every function and argument.
            compiler.eval_frame.skip_code(call.__code__)
            disabled = torch.compiler.disable(function)
        return (disabled or function)(*args, **kwargs)

    # The marks that `disable` leaves, for a program that compiles later.
    vars(call).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    return call


def before_compiling(callback: Callable[..., None]) -> None:
    """Have it called as each compilation starts, in the versions that can."""
    handler = getattr(import_module("torch._dynamo"), "callback_handler", None)
    if handler is not None and callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def sparing_compiler(method: Callable[..., Any]) -> Callable[..., Any]:
    """One of torch's own methods that import the compiler only to stay out of its way."""
    return method if _compiler_is_loaded() else inspect.unwrap(method)


def _compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
# Exchanges the memory of two storages, one of them empty.
swap_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
# The attribute with a module's own parameters. Every way of getting one goes through it.
PARAMETER_TABLE = "_parameters"
COUNTS_TENSOR_USERS = hasattr(torch.Tensor, "_use_count")  # From 2.3 on.
_REFERENCES_FROM_CPP = _references_from_cpp()
_CPP_MAY_OWN_TENSORS = _cpp_may_own_tensors()
# torch's own `.grad`, whatever a subclass has put in its place.
grad_of: Callable[[torch.Tensor], torch.Tensor | None] = cast(Any, torch.Tensor).grad.__get__
set_grad: Callable[[torch.Tensor, torch.Tensor | None], None] = cast(Any, torch.Tensor).grad.__set__
has_storage = torch._C._has_storage
storage_id_of: Callable[[torch.Tensor], int] = cast(Any, torch._C)._storage_id
no_torch_function = torch._C._disabled_torch_function_impl
copy_each = torch._foreach_copy_
add_each = torch._foreach_add_
multiply_each = torch._foreach_mul_
zero_each = torch._foreach_zero_
