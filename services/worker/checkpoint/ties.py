"""Tensors that the config ties together, and that the checkpoint holds apart.

transformers ties them only if they are equal, and a merged fine-tune's often are not. A plan cannot wait for them to be
read, so it goes by their first and last rows, and the other rows are compared before any memory is laid out.
"""

import math
from collections.abc import Callable, Iterator

from .headers import ELEMENT_BYTES, StoredTensor
from .reading import Read, TensorRows

_SAMPLE_BYTES = 16 << 10
_BATCH_BYTES = 8 << 20

# Whether two stored tensors can be held as one.
CanTie = Callable[[StoredTensor, StoredTensor], bool]


def are_one_tensor(first: StoredTensor, second: StoredTensor) -> bool:
    """`torch.save` gives tied tensors one storage."""
    return first == second


def untied_notice(name: str, twin: str) -> str:
    return f"The config ties {name} to {twin}, but the checkpoint's differ, so each is loaded, as in transformers."


class TieCheck:
    def __init__(self, read: Read) -> None:
        self._read = read
        self.unconfirmed: list[tuple[StoredTensor, StoredTensor]] = []

    def seem_equal(self, first: StoredTensor, second: StoredTensor) -> bool:
        """A pair that passes on a sample goes to `unconfirmed`."""
        if are_one_tensor(first, second):
            return True
        if (first.code, first.shape) != (second.code, second.shape) or first.code not in ELEMENT_BYTES:
            return False
        rows, count = _all_rows(first), _rows_in(first, _SAMPLE_BYTES)
        if is_alike := all(self._compare(first, second, [rows[:count], rows[-count:]])):
            self.unconfirmed.append((first, second))
        return is_alike

    def confirm(self, rank: int, ranks: int, progress: Callable[[], None]) -> bool:
        """Whether the unconfirmed pairs are equal, in this rank's share of their rows."""
        for first, second in self.unconfirmed:
            rows, count = _all_rows(first), _rows_in(first, _BATCH_BYTES)
            if first.strides or second.strides:  # Every batch might span all its bytes.
                count = len(rows)
            batches = [rows[start : start + count] for start in rows[::count]]
            for is_equal in self._compare(first, second, batches[rank::ranks]):
                progress()
                if not is_equal:
                    return False
        return True

    def _compare(self, first: StoredTensor, second: StoredTensor, batches: list[range]) -> Iterator[bool]:
        parts = self._read([TensorRows(tensor, rows) for rows in batches for tensor in (first, second)])
        for _ in batches:
            ours, theirs = (b"".join(chunk.tobytes() for chunk in next(parts)) for _ in range(2))
            yield ours == theirs


def _all_rows(tensor: StoredTensor) -> range:
    return range(tensor.shape[0] if tensor.shape else 1)


def _rows_in(tensor: StoredTensor, size: int) -> int:
    return max(1, size // (math.prod(tensor.shape[1:]) * ELEMENT_BYTES[tensor.code] or 1))
