"""Small saves made with no engine. Threads stand in for ranks, so thousands take only seconds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timezone

import torch

from mylib.checkpoint import folder, values, verifying
from mylib.checkpoint.distributed import PendingSave
from mylib.checkpoint.manifest import Summary
from mylib.checkpoint.reader import Reader


class ThreadPeers:
    def __init__(self, rank, slots, barrier):
        self.rank, self.size = rank, len(slots)
        self._slots, self._barrier = slots, barrier

    def exchange(self, label, payload=b""):
        self._slots[self.rank] = label, payload
        self._barrier.wait()
        labels, payloads = zip(*self._slots, strict=True)
        self._barrier.wait()
        assert set(labels) == {label}
        return list(payloads)


def on_threads(size, work):
    """The future of `work(peers)` for each rank."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=120)
    with ThreadPoolExecutor(size) as threads:
        return [threads.submit(work, ThreadPeers(rank, slots, barrier)) for rank in range(size)]


def state_at(step):
    generator = torch.Generator().manual_seed(step)
    return {
        ("weight", "big"): torch.randn(70, 50, generator=generator),
        ("buffer", "mask"): torch.rand(7, generator=generator) > 0.5,
        ("weight", "half"): torch.randn(33, generator=generator).bfloat16(),
        ("weight", "empty"): torch.empty(0, 4),
        ("buffer", "count"): torch.tensor(step),
        ("optimizer.exp_avg", "big"): torch.randn(70, 50, generator=generator),
    }


def start_save(peers, top, step, tag=None, latest=True, extra=None, **options):
    def fill(writer):
        for (key, name), tensor in state_at(step).items():
            start, stop = (tensor.numel() * r // peers.size for r in (peers.rank, peers.rank + 1))
            run = tensor.reshape(-1)[start:stop].clone()
            writer.add_run(key, name, tuple(tensor.shape), start, run)
            run.zero_()  # As the next tile of offloaded state would overwrite it.
        if peers.rank == 0:
            writer.add_value("client_state", values.encode({"step": step}, "client_state"))
            writer.add_value("extra", values.encode(extra, "extra"))

    summary = Summary(
        step=step,
        ranks=peers.size,
        created=datetime.now(timezone.utc),
        written_by="tests",
        latest=latest,
        aliases={"tied": "big"},
    )
    saving = PendingSave(peers, top, folder.step_tag(step) if tag is None else tag, **options)
    saving.write(fill, summary, file_bytes=10_000)
    return saving


def try_save(top, step, ranks=1, **options):
    return on_threads(ranks, lambda peers: start_save(peers, top, step, **options).wait())


def save(top, step, ranks=1, **options):
    for outcome in try_save(top, step, ranks, **options):
        outcome.result()
    return folder.saves(top)[0]


def loaded_step(top, tag=None):
    """The step of the save that a load chooses, after checking that all of it is of that step."""
    with closing(Reader(verifying.verify(top, tag))) as reader:
        step = reader.save.step
        assert reader.value("client_state") == {"step": step}
        for place, expected in state_at(step).items():
            found = reader.tensor(*place)
            assert found.dtype == expected.dtype
            assert torch.equal(found, expected)
    return step


def tags(top):
    return [save.tag for save in reversed(folder.saves(top))]


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position // 8] ^= 1 << position % 8
    path.write_bytes(data)
