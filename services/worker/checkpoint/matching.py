"""Match a model's parameters with a checkpoint's tensors, before any is read.

Every parameter has its sources, and every tensor is either read or skipped by a named rule.
"""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ...common.errors import Problems, quoted
from ..backends.dtypes import DType
from . import quantized
from .config import Config
from .headers import DTYPE_OF_CODE, StoredTensor, checkpoint_fault, likewise
from .parameters import Kind, Parameter
from .quantized.declared import DeclaredFormats
from .quantized.scheme import FLOATS, Expected, Module, Scheme, unsupported
from .submatrices import submatrices_of

SAME_MODEL = "check that the config and the weights come from the same model"


@dataclass(frozen=True)
class MatchedTensors:
    parameters: tuple[Parameter, ...]
    tensors: Mapping[str, StoredTensor]  # Those that any rank reads.
    schemes: Mapping[str, Scheme] = field(default_factory=dict)  # Of the sources that are quantized.

    @property
    def stored_dtype(self) -> DType:
        """The type of most of the plain weights. It can differ from what config.json says."""
        elements: Counter[str] = Counter()
        for source in (source for parameter in self.parameters for source in parameter.sources):
            if source.tensor in self.tensors and source.tensor not in self.schemes:
                elements[self.tensors[source.tensor].code] += math.prod(map(len, source.kept))
        return DTYPE_OF_CODE[elements.most_common(1)[0][0]]

    def bytes_in_memory(self, dtype: DType) -> int:
        def size(parameter: Parameter) -> int:
            packed = sum(submatrix.form.size(dtype) for submatrix in submatrices_of(parameter, self.schemes))
            return packed or parameter.elements * (4 if parameter.kind is Kind.VECTOR else dtype.size)

        return sum(map(size, self.parameters))

    def stored_scheme(self, tensor: str) -> Scheme | None:
        """None if the checkpoint has it plain, even if it is quantized as it loads."""
        scheme = self.schemes.get(tensor)
        return None if scheme and scheme.recipe else scheme

    def describe_types(self, dtype: DType) -> str:
        codes = ", ".join(sorted({scheme.code.value for scheme in self.schemes.values()}))
        return f"{codes} and {dtype.name}" if codes else dtype.name


def match_tensors(
    parameters: Iterable[Parameter], stored: Mapping[str, StoredTensor], skip_rules: Iterable[str], quantization: Config
) -> MatchedTensors:
    parameters = tuple(parameters)
    sources = {
        source.tensor: (source, parameter.kind)
        for parameter in parameters
        for source in parameter.sources
        if source.tensor in stored or not parameter.is_optional_scale
    }
    wanted, schemes, detect = {}, {}, _detector(stored)
    for name, (source, kind) in sources.items():
        module = Module(source.module, source.shape[0], source.shape[-1], stored, quantization)
        if kind is Kind.VECTOR or (scheme := detect(module)) is None:
            wanted[name] = Expected(FLOATS, source.shape)
            continue
        if kind is Kind.TABLE:
            raise unsupported("a quantized embedding or vision tower", f"{module.name} must be in 16 or 32 bits")
        if module.has("bias") and f"{module.name}.bias" not in sources:  # Old packers write zeros, which is checked.
            scheme = dataclasses.replace(scheme, tensors={**scheme.tensors, "bias": Expected(FLOATS, source.shape[:1])})
        schemes[name] = scheme
        wanted |= {f"{module.name}.{suffix}": each for suffix, each in scheme.tensors.items()}
    problems = _check_tensors(wanted, stored)
    rules = [*skip_rules, *quantized.SKIP_RULES]
    skipped = re.compile("|".join(f"(?:{rule})" for rule in rules))
    if extra := [name for name in stored if name not in wanted and not skipped.fullmatch(name)]:
        because = "the model that the config describes has no place for it, so its answers would be wrong"
        problems.add(checkpoint_fault(f"the checkpoint also holds {some_tensors(extra)}", because, SAME_MODEL))
    problems.raise_any()
    return MatchedTensors(parameters, {name: stored[name] for name in wanted}, schemes)


def assume_tensors(parameters: Iterable[Parameter], quantization: Config) -> MatchedTensors:
    """With no checkpoint. A quantization_config is taken to cover those of the layers' linears that it names."""
    parameters, scheme_of = tuple(parameters), DeclaredFormats(quantization).scheme_finder()
    matrices = [each for each in parameters if each.kind in (Kind.MATRIX, Kind.GATED_MATRIX)]
    sources = [source for parameter in matrices for source in parameter.sources] if quantization else []
    schemes = {source.tensor: own for source in sources if (own := scheme_of(source.module, source.shape[1]))}
    return MatchedTensors(parameters, {}, schemes)


def _detector(stored: Mapping[str, StoredTensor]) -> Callable[[Module], Scheme | None]:
    """Linears that are stored alike share one scheme. A mixture of experts has some 50,000, of a few kinds."""
    forms: dict[str, list[object]] = defaultdict(list)
    for name, tensor in stored.items():
        module, _, suffix = name.rpartition(".")
        forms[module] += suffix, tensor.code, tensor.shape
    known: dict[object, Scheme | None] = {}

    def detect(module: Module) -> Scheme | None:
        if (key := (module.outputs, module.inputs, *forms[module.name])) not in known:
            known[key] = quantized.detect(module)
        return known[key]

    return detect


def _check_tensors(wanted: Mapping[str, Expected], stored: Mapping[str, StoredTensor]) -> Problems:
    problems, missing, mistyped, misshapen = Problems(), [], [], []
    for name, (codes, shape) in wanted.items():
        if (tensor := stored.get(name)) is None:
            missing.append(name)
        elif tensor.code not in codes:
            mistyped.append(name)
        elif tensor.shape != shape:
            misshapen.append(name)
    if missing:
        problems.add(
            checkpoint_fault(f"the checkpoint lacks {some_tensors(missing)}", "the config calls for it", SAME_MODEL)
        )
    if mistyped:
        name, *others = mistyped
        because = f"it is {quoted(stored[name].code)}, and the supported ones are {', '.join(wanted[name].codes)}"
        fix = "serve a checkpoint that is unquantized, or in a supported format"
        problems.add(checkpoint_fault(f"{name} has an unsupported type", because + likewise(others), fix))
    if misshapen:
        name, *others = misshapen
        tensor = stored[name]
        because = f"the config implies {list(wanted[name].shape)}, and {tensor.path.name} holds {list(tensor.shape)}"
        problems.add(checkpoint_fault(f"{name} has the wrong shape", because + likewise(others), SAME_MODEL))
    return problems


def some_tensors(names: list[str]) -> str:
    return f"the tensor {quoted(names[0])}" + (f", and {len(names) - 1} more" if len(names) > 1 else "")
