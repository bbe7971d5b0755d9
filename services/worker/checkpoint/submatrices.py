"""Which of a matrix's sources can share a kernel: those in one format, with their columns in one order."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..backends.composite import Packing, SubmatrixForm
from .parameters import Kind, Parameter, Source
from .quantized.scheme import Scheme


class Submatrix(NamedTuple):
    form: SubmatrixForm
    sources: list[list[Source]]  # For each place in its stack.


def submatrices_of(parameter: Parameter, schemes: Mapping[str, Scheme]) -> list[Submatrix]:
    """There are none for a vector or a plain matrix."""

    def packing(source: Source) -> Packing | None:
        scheme = schemes.get(source.tensor)
        return scheme.packing(source.shape[1], source.kept[1]) if scheme else None

    if parameter.head_rows:
        rows, inputs = parameter.shape
        return [Submatrix(SubmatrixForm(rows, inputs, 0, False, None, tuple(range(parameter.head_rows.heads))), [])]
    sources, packings = parameter.sources, [packing(source) for source in parameter.sources]
    if not (parameter.experts or parameter.kind is Kind.FLOAT_MATRIX or any(packings)):
        return []
    each = len(sources) // (len(parameter.experts) or 1)
    starts = range(0, len(sources), each)
    fused = all(len(set(packings[start : start + each])) == 1 for start in starts)
    span = each if fused and not any(own and own.reordered for own in packings) else 1
    submatrices, column, gated = [], 0, parameter.kind is Kind.GATED_MATRIX and span == each
    for first in range(0, each, span):
        rows, alike = sum(len(source.kept[0]) for source in sources[first : first + span]), defaultdict(list)
        for start in starts:
            alike[packings[start + first]].append(start)
        for own, members in alike.items():
            experts = tuple(parameter.experts[start // each] for start in members) if parameter.experts else ()
            form = SubmatrixForm(rows, len(sources[0].kept[1]), column, gated, own, experts)
            submatrices.append(
                Submatrix(form, [list(sources[start + first : start + first + span]) for start in members])
            )
        column += rows
    return submatrices
