"""A CUDA device with no GPU: `python -m tests.simulated_gpu SCRIPT [ARG ...]`.

It fills the empty CUDA slot of torch's CPU build with host memory, and stands in for the driver,
NCCL, nvcc and nvidia-smi. docs/gpu.md says what it shows and what it can't.

| File           | Is                                                            |
|----------------|---------------------------------------------------------------|
| build.py       | The build, and the variables that turn it on in a new process |
| startup.py     | What such a process does when it imports torch                |
| device.cpp     | Operators and memory                                          |
| operators.py   | The few operators that have no CPU kernel                     |
| streams.py     | Streams, and transfers that finish late                       |
| collectives.py | NCCL                                                          |
| runtime.py     | torch.cuda                                                    |
| counting.py    | Counts for tests: launches, waits and collectives             |
"""
