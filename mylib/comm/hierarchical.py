"""Collectives in two hops, so that each element crosses to another machine only once.

A bucket has a slice for each rank of a `Grid`. A rank's *column* is the slices of its `across`
group. Columns cross between the machines, and the ranks of one machine then share them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mylib import ops
from mylib.comm.topology import Grid
from mylib.comm.transport import Pending, Work, followed_by


def column_of(grid: Grid, whole: Tensor) -> Tensor:
    """This rank's, as a strided view with a row for each slice."""
    return whole.view(grid.across.size, grid.within.size, -1)[:, grid.within.rank]


def start_gathering_columns(grid: Grid, whole: Tensor, column: Tensor) -> Work:
    """Fill `whole` from each neighbour's `column`. Nothing crosses between machines."""
    # They arrive column by column. Gathering row by row would take a collective for each machine.
    columns = torch.empty_like(whole)
    rows, width = grid.across.size, grid.within.size

    def reorder() -> None:
        whole.view(rows, width, -1).copy_(columns.view(width, rows, -1).transpose(0, 1))

    return followed_by(grid.within.start_all_gather(columns, column), reorder)


def gather_columns_after(across: Work, grid: Grid, whole: Tensor, column: Tensor) -> Work:
    """`across` fills `column`. That is the slow hop, so it is the one that overlaps compute."""

    def finish() -> None:
        across.wait()  # The second hop sends what the first brings.
        start_gathering_columns(grid, whole, column).wait()

    return Pending(finish)


def sum_columns(grid: Grid, whole: Tensor) -> Tensor:
    """This rank's column of the sum of its neighbours' `whole`, in float32."""
    rows, width = grid.across.size, grid.within.size
    if width == 1:
        return whole.to(torch.float32, copy=True)
    columns = grid.within.transport.allocate(len(whole), whole.dtype)
    columns.view(width, rows, -1).copy_(whole.view(rows, width, -1).transpose(0, 1))
    total = torch.empty(len(whole) // width, dtype=torch.float32, device=whole.device)

    def add_up(sources: Sequence[Tensor]) -> None:
        ops.reduce(sources, total)

    grid.within.start_reduce_scatter(columns, add_up).wait()
    return total
