"""Match a model's parameters with a checkpoint's tensors, before any is read.

Every parameter has its sources, and every tensor is either read or skipped by a named rule.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ...common.errors import quoted
from ..dtypes import DType
from .headers import DTYPE_OF_CODE, StoredTensor, checkpoint_fault
from .parameters import Kind, Parameter

_SAME_MODEL = "check that config.json and the safetensors files come from the same model"


@dataclass(frozen=True)
class Plan:
    parameters: tuple[Parameter, ...]
    tensors: Mapping[str, StoredTensor]  # Those that any rank reads.

    @property
    def stored_dtype(self) -> DType:
        """The type of most of the weights. It can differ from what config.json says."""
        elements: Counter[str] = Counter()
        for tensor in self.tensors.values():
            elements[tensor.code] += math.prod(tensor.shape)
        return DTYPE_OF_CODE[elements.most_common(1)[0][0]]

    @property
    def bytes_kept(self) -> int:
        """As stored."""
        sources = (source for parameter in self.parameters for source in parameter.sources)
        return sum(math.prod(map(len, s.kept)) * DTYPE_OF_CODE[self.tensors[s.tensor].code].size for s in sources)

    def bytes_in_memory(self, dtype: DType) -> int:
        return sum(each.elements * (4 if each.kind is Kind.VECTOR else dtype.size) for each in self.parameters)


def make_plan(parameters: Iterable[Parameter], stored: Mapping[str, StoredTensor], skip_rules: Iterable[str]) -> Plan:
    parameters = tuple(parameters)
    wanted = {source.tensor: source.shape for parameter in parameters for source in parameter.sources}
    if missing := [name for name in wanted if name not in stored]:
        raise checkpoint_fault(f"the checkpoint lacks {_some(missing)}", "config.json calls for it", _SAME_MODEL)
    for name, shape in wanted.items():
        tensor = stored[name]
        if tensor.code not in DTYPE_OF_CODE:
            because = f"it is {quoted(tensor.code)}, and the supported ones are {', '.join(DTYPE_OF_CODE)}"
            raise checkpoint_fault(f"{name} has an unsupported type", because, "serve an unquantized checkpoint")
        if tensor.shape != shape:
            because = f"config.json implies {list(shape)}, and {tensor.path.name} holds {list(tensor.shape)}"
            raise checkpoint_fault(f"{name} has the wrong shape", because, _SAME_MODEL)
    skipped = re.compile("|".join(f"(?:{rule})" for rule in skip_rules))
    if extra := [name for name in stored if name not in wanted and not skipped.fullmatch(name)]:
        because = "the model that config.json describes has no place for it, so its answers would be wrong"
        raise checkpoint_fault(f"the checkpoint also holds {_some(extra)}", because, _SAME_MODEL)
    return Plan(parameters, {name: stored[name] for name in wanted})


def _some(names: list[str]) -> str:
    return f"the tensor {quoted(names[0])}" + (f", and {len(names) - 1} more" if len(names) > 1 else "")
