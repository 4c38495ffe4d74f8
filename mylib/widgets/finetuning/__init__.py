"""The panel without a training function: a form for `mylib.finetune`.

`choices` holds what the `form` edits. The `controller` starts the run, between the `preview` of
the data and the `result`, on which prompts can be tried. All slow work is done off the kernel's
main thread, and all that needs torch in other processes.
"""

from mylib.widgets.finetuning.choices import Choices
from mylib.widgets.finetuning.controller import FinetuneController

__all__ = ["Choices", "FinetuneController"]
