"""The text that `mylib demo` trains on."""
