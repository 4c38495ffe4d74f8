"""Under `sequence_parallel_size`, an accelerator counts each group of ranks as one process."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mylib.config import InvalidConfig
from mylib.config.resolving import check_sequence_size
from mylib.errors import ConfigError
from mylib.nested import map_tensors
from mylib.torch_versions import tree_leaves

if TYPE_CHECKING:
    from accelerate import Accelerator as Stock
else:
    Stock = object


class SequenceGroups(Stock):
    """A group's ranks get the same batches and results, so its first rank speaks for it."""

    sequence_parallel_size = 1

    def split_sequences(self, size: int) -> None:
        if problems := check_sequence_size(size, self.state.num_processes):
            raise InvalidConfig(problems)
        self.sequence_parallel_size = size
        if size > 1 and self.dispatch_batches:
            raise ConfigError(
                "dispatch_batches would send each rank a batch of its own, and under "
                "sequence_parallel_size a group's ranks share one. Leave dispatch_batches out."
            )

    @property
    def num_processes(self) -> int:
        return int(super().num_processes // self.sequence_parallel_size)

    @property
    def process_index(self) -> int:
        return int(super().process_index // self.sequence_parallel_size)

    @property
    def dispatch_batches(self) -> Any:
        given = super().dispatch_batches
        return bool(given) if self.sequence_parallel_size > 1 else given

    def gather(self, tensor: Any) -> Any:
        def once_for_each_group(rows: Tensor) -> Tensor:
            return torch.cat(rows.tensor_split(self.state.num_processes)[::size])

        gathered, size = super().gather(tensor), self.sequence_parallel_size
        return gathered if size == 1 else map_tensors(gathered, once_for_each_group)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        has_objects = use_gather_object or not all(
            isinstance(each, Tensor) for each in tree_leaves(input_data)
        )
        if has_objects and self.state.process_index % self.sequence_parallel_size:
            return super().gather_for_metrics([], use_gather_object=True)
        return super().gather_for_metrics(input_data, use_gather_object)
