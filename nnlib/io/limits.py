"""The limits of a description. Writer and reader count alike, so whatever is written can be read."""

from collections.abc import Callable
from typing import Any

MAX_DEPTH = 64
MAX_MODULES = 100_000
MAX_VALUES = 1_000_000
MAX_PATH_CHARACTERS = 100_000_000


class Budget:
    """Counts a tree as if nothing in it were shared, since that is how many paths it has.

    Thirty modules that each hold the next one twice take a few lines to describe, and have a billion paths.
    """

    def __init__(self) -> None:
        self.values = self.characters = self.deepest = 0
        self._modules: dict[Any, tuple[Any, int, int, int] | None] = {}

    def spend(self, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if depth > self.deepest:
            self.deepest = depth
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if self.values > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values, counting a shared one once per path")
        if self.characters > MAX_PATH_CHARACTERS:
            raise ValueError(f"its paths have more than {MAX_PATH_CHARACTERS:,} characters in all")

    def module(self, key: Any, path: str, depth: int, make: Callable[[], Any]) -> Any:
        """`make()` the first time that `key` is met. Later visits get the same result, at the same cost."""
        if key not in self._modules:
            check_module_count(len(self._modules) + 1)
            self._modules[key] = None
            values, characters, deepest, self.deepest = self.values, self.characters, self.deepest, depth
            result = make()
            values = self.values - values
            below = self.characters - characters - values * len(path)
            self._modules[key] = result, values, below, self.deepest - depth
            self.deepest = max(self.deepest, deepest)
            return result
        if (known := self._modules[key]) is None:
            raise ValueError("a module holds itself")
        result, values, below, height = known
        self.spend(values, below + values * len(path), depth + height)
        return result


def check_module_count(count: int) -> None:
    if count > MAX_MODULES:
        raise ValueError(f"it has more than {MAX_MODULES:,} modules")
