"""`finetune`: from a language model's name and a file of examples to a tuned model.

The caller's process checks the `recipe`, reads the `data` and starts the ranks (`starting`). In
`job`, rank 0 then tokenizes and plans (`preparing`, `fitting`), and all ranks load the model
(`models`), train it (`training`, `batching`) and save it (`saving`, `output`).
"""

from mylib.finetuning.recipe import Recipe
from mylib.finetuning.results import Preview, Tuned
from mylib.finetuning.starting import finetune, preview, result_of, start

__all__ = ["Preview", "Recipe", "Tuned", "finetune", "preview", "result_of", "start"]
