"""What a piece of code asks of the simulated GPU, in the counts that decide a real one's speed."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Profile:
    launches: int = 0  # Kernels, copies and collectives.
    uploaded: int = 0  # In bytes, as are the next two.
    downloaded: int = 0
    pinned: int = 0
    host_waits: Counter = field(default_factory=Counter)
    collectives: list = field(default_factory=list)

    def bytes_of(self, method):
        return sum(call.nbytes for call in self.collectives if call.method == method)

    @property
    def overlap(self):
        """The share of the collectives' bytes with compute between their start and their wait."""
        hidden = sum(call.nbytes for call in self.collectives if call.overlapped)
        return hidden / sum(call.nbytes for call in self.collectives)


@contextmanager
def profiled():
    """The counts are there once the block ends."""
    from tests.simulated_gpu import collectives, native, streams

    def counts():
        found = {name: getattr(native.counters, name) for name in _COUNTERS}
        found["launches"] += native.kernel_launches.value
        return found | {"host_waits": streams.host_waits.copy()}

    profile, before = Profile(), counts()
    collectives.observers.append(profile.collectives.append)
    try:
        yield profile
    finally:
        collectives.observers.pop()
    vars(profile).update({name: count - before[name] for name, count in counts().items()})


_COUNTERS = ("launches", "uploaded", "downloaded", "pinned")
