"""The functions of device.cpp, and the stand-in for the driver. Importing this loads both."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

_folder = Path(os.environ["SIMULATED_GPU_BUILD"])
device = ctypes.PyDLL(str(_folder / "device.so"), mode=ctypes.RTLD_GLOBAL)
# Whoever asks for libcuda.so.1 from now on gets this one.
driver = ctypes.CDLL(str(_folder / "libcuda.so.1"))

OnCopy = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
OnStream = ctypes.CFUNCTYPE(None)

for _name, _result, *_arguments in [
    ("install", None, OnCopy, OnStream, OnStream, c_void_p),
    ("fail", None, c_char_p),
    ("device_count", c_int),
    ("get_device", c_int),
    ("set_device", None, c_int),
    ("get_stream", c_int64),
    ("set_stream", None, c_int64),
    ("block_at", c_int64, c_void_p),
    ("stream_at", c_int64, c_void_p),
    ("is_pinned", c_bool, c_void_p),
    ("is_in_use", c_bool, c_void_p, c_int64, c_bool, c_int64),
    ("resize", c_char_p, c_void_p, c_int64),
    ("reset_peak", None, c_int),
    ("allocated_bytes", c_int64, c_int),
    ("peak_bytes", c_int64, c_int),
]:
    getattr(device, _name).restype, getattr(device, _name).argtypes = _result, _arguments


class Counters(ctypes.Structure):
    _fields_ = [
        (name, c_int64)
        for name in ("ticks", "launches", "products", "uploaded", "downloaded", "pinned")
    ]


counters = Counters.in_dll(device, "counters")
capacity = c_int64.in_dll(device, "capacity")
kernel_launches = c_int64.in_dll(driver, "standin_launches")
