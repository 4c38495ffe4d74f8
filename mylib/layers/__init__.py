"""DeepSpeed's layer ops on torch's own kernels. Training never imports this package.

`compat/aliases.py` gives each name its place under `mylib.ops`, as docs/ops.md lists.
"""
