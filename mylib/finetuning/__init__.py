"""Fine-tunes a language model on a data file, with no training code."""
