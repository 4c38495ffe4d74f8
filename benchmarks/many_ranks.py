"""What one host does for a model of Llama 3 405B's shapes, as rank 0 of 4,096: a projection.

python -m benchmarks.many_ranks [steps] [save] [--ranks N] [--layers N]

The process group is a fake one, so the figures are CPU time, and leave out all time on the network.
`steps` has the model's tensors and buckets with every side shortened, so that nearly all of its
time is the engine's own. `save` has the true sizes, and writes only indexes and the manifest.
"""

import argparse
import os
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import mylib
from mylib import torch_versions
from mylib.checkpoint import parts, writer
from mylib.checkpoint.folder import data_file
from mylib.checkpoint.manifest import (
    Contents,
    Manifest,
    Piece,
    Slicing,
    StoredFile,
    StoredTensor,
    Summary,
    checksum,
)
from mylib.comm import Machines, group, topology
from mylib.comm.nccl import NcclTransport
from mylib.config import Config
from mylib.zero.plan.inventory import take_inventory
from mylib.zero.plan.layout import PARAMETER_ALIGNMENT, lay_out
from mylib.zero.plan.settings import largest_bucket
from tests.gpu.scale import Llama, Shape

LLAMA_405B = Shape(126, 16384, 1024, 53248, shrink=512, vocabulary=128256)
RANKS_OF_A_MACHINE = 8
GPU_BUCKET = largest_bucket(torch.device("cuda"))
KEYS = ("weight", "optimizer.exp_avg", "optimizer.exp_avg_sq")
ZEROPP = {
    "zero_hpz_partition_size": RANKS_OF_A_MACHINE,
    "zero_quantized_weights": True,
    "zero_quantized_gradients": True,
}
FINISHED = mock.NonCallableMock(wait=lambda *_: None, is_completed=lambda: True)


class FakeNccl(NcclTransport):
    """The calls that a GPU's rank makes, on CPU tensors."""

    sums_in_transit = True

    def __init__(self, device: torch.device, split: Any) -> None:
        super().__init__(device, split, always=False)

    def is_busy(self) -> bool:
        return False


@contextmanager
def fake_world(ranks: int) -> Iterator[Counter[str]]:
    """Every other rank sends what this one does. Gives counts of the calls that the host makes."""
    calls: Counter[str] = Counter()
    new_group, from_ids, frames = dist.new_group, Machines.from_ids, []

    def make_group(members: list[int], **_: Any) -> Any:
        calls["groups"] += 0 in members
        return new_group(members, backend="fake")

    def gather(frame: torch.Tensor, *_: Any, **__: Any) -> Any:
        frames.append(frame)
        return FINISHED

    def broadcast(tensor: torch.Tensor, *_: Any, **__: Any) -> Any:
        if frames:
            calls.update(exchanges=1, exchanged_bytes=tensor.nbytes)
            tensor.copy_(frames.pop())
        return FINISHED

    def fill(received: torch.Tensor, sent: torch.Tensor, *_: Any) -> Any:
        received.view(-1, sent.numel()).copy_(sent.clone())
        return FINISHED

    def place(members: Any, _ids: Any) -> Machines:
        return from_ids(members, [b"%d" % (rank // RANKS_OF_A_MACHINE) for rank in members])

    replacements = [
        (dist, "new_group", make_group),
        (dist, "gather", gather),
        (dist, "broadcast", broadcast),
        (dist, "all_to_all_single", fill),
        (torch_versions, "start_all_gather", fill),
        (torch_versions, "start_reduce_scatter", lambda *_: FINISHED),
        (group, "GlooTransport", FakeNccl),
        (Machines, "from_ids", place),
    ]
    with ExitStack() as stack:
        # The other machines are imaginary, so nothing should listen for them.
        stack.enter_context(mock.patch.dict(os.environ, MYLIB_MACHINE_TIMEOUT="0"))
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        stack.callback(topology._close_all)
        yield calls


def cpu_seconds(action: Callable[[], Any]) -> tuple[float, Any]:
    began = time.process_time()
    result = action()
    return time.process_time() - began, result


def time_steps(shape: Shape, ranks: int, zero: dict[str, Any]) -> str:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": GPU_BUCKET // shape.shrink**2}
        | zero,
    }
    model, tokens = Llama(shape, shape.shrink), torch.zeros(1, dtype=torch.long)

    def step() -> None:
        engine.backward(engine(tokens) * 0)  # No rank has real gradients to send.
        engine.step()

    with fake_world(ranks) as calls:
        start_up, (engine, *_) = cpu_seconds(lambda: mylib.initialize(model=model, config=config))
        groups = calls["groups"]
        first, _ = cpu_seconds(lambda: (step(), step()))  # They learn the order of the collectives.
        calls.clear()
        settled, _ = cpu_seconds(step)
        assert engine.skipped_steps == 0
        buckets = len(engine.state.buckets)
        engine.destroy()
    return (
        f"start-up {start_up:.1f} s with {groups} process groups, the first two steps "
        f"{first:.1f} s, then {settled:.2f} s a step for {buckets} buckets, with "
        f"{calls['exchanges']} exchange(s) of {calls['exchanged_bytes'] / 1e6:.2f} MB"
    )


def steps(shape: Shape, ranks: int) -> None:
    time_steps(replace(shape, layers=2), 2, {})  # Loads the code and the kernels.
    cases = [
        ("stage 3", 2 * RANKS_OF_A_MACHINE, {}),
        ("stage 3", ranks, {}),
        ("shard_ranks", ranks, {"shard_ranks": max(ranks // 16, RANKS_OF_A_MACHINE)}),
        ("ZeRO++", ranks, ZEROPP),
    ]
    for name, size, zero in cases:
        print(f"{name} on {size:,} ranks: {time_steps(shape, size, zero)}", flush=True)


def stored_tensors(shape: Shape, ranks: int) -> Contents:
    """Those of a save with AdamW, at the model's true size, with no pieces yet."""
    with torch.device("meta"):
        model = Llama(shape, shrink=1)
    zero = Config.load({"zero_optimization": {"stage": 3}}).zero_optimization
    specs = take_inventory(model, torch.optim.SGD(model.parameters()), zero, torch.bfloat16).specs
    named = {
        specs[member.parameter].name: StoredTensor(
            dtype="float32",
            shape=tuple(specs[member.parameter].shape),
            pieces=[],
            slicing=Slicing(member.offset, layout.numel // ranks),
        )
        for layout in lay_out(specs, ranks, GPU_BUCKET, PARAMETER_ALIGNMENT)
        for member in layout.members
    }
    return Contents(files={}, tensors=dict.fromkeys(KEYS, named))


def written_by(rank: int, ranks: int, everything: Contents) -> Contents:
    """What the rank's `Writer` would list."""
    total = sum(4 * tensor.numel for _, _, tensor in everything.each_tensor())
    file_bytes, most = writer.file_bytes_for(total // ranks, ranks), writer.PIECE_BYTES // 4
    header, digest, sizes = 4096, checksum(b""), [4096]
    tensors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key, name, tensor in everything.each_tensor():
        pieces, elements = [], tensor.elements_on(rank)
        for start in elements[::most]:
            length = min(most, elements.stop - start)
            if sizes[-1] + 4 * length > header + file_bytes:
                sizes.append(header)
            pieces.append(Piece(start, length, data_file(rank, len(sizes) - 1), sizes[-1], digest))
            sizes[-1] += 4 * length
        if pieces:
            tensors[key][name] = tensor.model_copy(update={"pieces": pieces})
    files = {
        data_file(rank, number): StoredFile(
            nbytes=size, header_bytes=header, header_checksum=digest
        )
        for number, size in enumerate(sizes)
    }
    return Contents(files=files, tensors=tensors)


def first_lines(everything: Contents, ranks: int) -> list[bytes]:
    """Of each rank's index. It also has the rank's generators, as four tensors of its own."""
    begun: list[dict[str, dict[str, StoredTensor]]] = [defaultdict(dict) for _ in range(ranks)]
    for key, name, tensor in everything.each_tensor():
        begun[tensor.slicing.ranks_with(0, 1).start][key][name] = tensor
    for rank, tensors in enumerate(begun[1:], 1):
        state = StoredTensor(dtype="uint8", shape=(1,), pieces=[], slicing=Slicing(rank, 1))
        tensors["value"] = {f"random.{rank}.{number}": state for number in range(4)}
    return [Contents(files={}, tensors=each).model_dump_json().encode() for each in begun]


def save(shape: Shape, ranks: int) -> None:
    everything = stored_tensors(shape, ranks)
    ours = written_by(0, ranks, everything)
    indexing, (index, report) = cpu_seconds(lambda: parts.make_index(ours, 0))
    numel = sum(tensor.numel for _, _, tensor in everything.each_tensor())
    summary = Summary(step=1, ranks=ranks, created=datetime.now(timezone.utc), written_by="")
    with tempfile.TemporaryDirectory() as name:
        folder, reports = Path(name), [report.model_copy(update={"numel": numel})]
        (folder / parts.index_file(0)).write_bytes(index)
        for rank, line in enumerate(first_lines(everything, ranks)[1:], 1):
            (folder / parts.index_file(rank)).write_bytes(line)
            theirs = {"first_line_bytes": len(line), "first_line_checksum": checksum(line)}
            reports.append(report.model_copy(update=theirs | {"numel": 4}))

        def commit() -> bytes:
            contents = parts.collect_tensors(folder, reports)
            manifest = Manifest(summary=summary, contents=contents, parts=[r.part for r in reports])
            manifest.check()
            return manifest.encode()

        committing, text = cpu_seconds(commit)
        opening, _ = cpu_seconds(lambda: parts.read_index(folder, Manifest.decode(text), 0))
    pieces = [piece for _, _, tensor in ours.each_tensor() for piece in tensor.pieces]
    one_list = ranks * len(str([list(piece) for piece in pieces]).replace(" ", ""))
    print(
        f"A save of {4 * numel / 1e12:.2f} TB on {ranks:,} ranks, {len(ours.files)} files each:\n"
        f"  a rank makes its index of {len(index) / 1e6:.2f} MB in {indexing:.2f} s, and tells the "
        f"others {len(report.model_dump_json())} bytes\n"
        f"  rank 0 makes the manifest of {len(text) / 1e6:.2f} MB in {committing:.1f} s\n"
        f"  a rank that resumes reads the manifest and an index in {opening:.2f} s\n"
        f"  one list of all {ranks * len(pieces):,} pieces would take {one_list / 1e6:,.0f} MB"
    )


def main() -> None:
    cases = {"steps": steps, "save": save}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help="steps or save; by default both")
    parser.add_argument("--ranks", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=LLAMA_405B.layers)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no case is named {unknown.pop()!r}")
    if args.ranks < 16 or args.ranks.bit_count() > 1 or args.layers < 2:
        parser.error("--ranks must be a power of two from 16 up, and --layers at least 2")
    os.environ.update(MYLIB_TRACKING="off", MYLIB_TRANSPORT="torch", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    for name in args.cases or cases:
        cases[name](replace(LLAMA_405B, layers=args.layers), args.ranks)


if __name__ == "__main__":
    main()
