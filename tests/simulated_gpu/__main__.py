import os
import sys

from tests.simulated_gpu import build

if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
    sys.exit(
        "usage: python -m tests.simulated_gpu (SCRIPT | -m MODULE | -c CODE) [ARG ...]\n"
        "SIMULATED_GPUS sets how many GPUs there are (2), and SIMULATED_GPU_BYTES their memory."
    )
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | build.variables())
