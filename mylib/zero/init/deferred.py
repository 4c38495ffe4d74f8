"""Parameters whose values are still in a file, of which each rank will read only its shard."""

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from mylib.zero.storage.filling import RangeReader

_readers: WeakIdKeyDictionary = WeakIdKeyDictionary()


def defer(parameter: nn.Parameter, read: RangeReader) -> None:
    """Have `initialize` take each rank's values from `read(start, stop)`, a flat range."""
    _readers[parameter] = read


def is_deferred(parameter: nn.Parameter) -> bool:
    return parameter in _readers


def undefer(parameter: nn.Parameter) -> RangeReader | None:
    reader: RangeReader | None = _readers.pop(parameter, None)
    return reader
