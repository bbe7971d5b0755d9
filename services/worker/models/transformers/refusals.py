"""How a model that would give wrong answers is turned away."""

import contextlib
from collections.abc import Iterator

from ....common.errors import Diagnosis, brief

WHERE = "trying transformers' model code"


class Unfit(Exception):
    """The model cannot run on a packed batch with our attention."""

    def __init__(self, because: str, fix: str = "serve another model") -> None:
        super().__init__(because)
        self.because, self.fix = because, fix


@contextlib.contextmanager
def failing_as(what: str, fix: str = "serve another model") -> Iterator[None]:
    """Another's model code may raise anything."""
    try:
        yield
    except (Unfit, Diagnosis):
        raise
    except Exception as error:
        raise Unfit(f"{what}: {type(error).__name__}: {brief(error)}", fix) from None


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Unfit as unfit:
        raise Diagnosis(f"cannot serve this {name}", where=WHERE, because=unfit.because, fix=unfit.fix) from None
