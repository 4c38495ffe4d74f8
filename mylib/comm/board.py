"""Texts that ranks post for one another in one of torch's stores, and read without waiting."""

import torch.distributed as dist


class Board:
    """Each call raises RuntimeError if the store has gone, and blocks if its host is frozen."""

    def __init__(self, name: str, store: dist.Store) -> None:
        self._store = dist.PrefixStore(name, store)

    def post(self, key: str, text: str) -> None:
        self._store.set(key, text)
        self._store.add(f"{key}/writes", 1)

    def post_if_first(self, key: str, text: str) -> None:
        if self._store.add(f"{key}/offers", 1) == 1:
            self.post(key, text)

    def read(self, key: str) -> str | None:
        # `get` waits for a missing key. torch 2.2 has no `check`, and `compare_set` can crash.
        return self._store.get(key).decode() if self._store.add(f"{key}/writes", 0) else None
