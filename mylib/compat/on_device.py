"""`OnDevice`, in which scripts build an empty model for `init_inference` to fill."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mylib.hf.lazy_parameters import meta_parameters


@contextmanager
def OnDevice(
    dtype: torch.dtype, device: torch.device | str = "meta", enabled: bool = True
) -> Iterator[None]:
    """New modules get this dtype and device. On the meta device, buffers keep their values."""
    if not enabled:
        yield
        return
    place, usual = torch.device(device), torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with meta_parameters() if place.type == "meta" else place:
            yield
    finally:
        torch.set_default_dtype(usual)
