"""The stream of steps, cut into the epochs that Lightning's loop and callbacks count in."""

from collections.abc import Callable, Iterator
from typing import Any

from lit_dreambooth.data.contract import Step


class Epochs:
    """Each iteration gives the next `length` steps."""

    def __init__(self, length: int, next_number: Callable[[], int], read: Callable[[int], Step]) -> None:
        self._length = length
        self._next_number = next_number
        self._read = read

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Step]:
        first = self._next_number()
        for number in range(first, first + self._length):
            yield self._read(number)

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that it resumes in mid-epoch. Its place follows from the Trainer's, so it has no state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
