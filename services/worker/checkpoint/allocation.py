"""Room for a rank's weights on its back end, and random values for when none are read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from ..backends.composite import Composite
from ..backends.interface import Backend
from .matching import MatchedTensors
from .parameters import Kind, Parameter
from .submatrices import submatrices_of


def allocate_weights(matched: MatchedTensors, backend: Backend) -> dict[str, Any]:
    """Room for each parameter, by name."""

    def allocate(parameter: Parameter) -> Any:
        gated = parameter.kind is Kind.GATED_MATRIX
        if parameter.kind is Kind.VECTOR:
            return backend.new_vector(np.full(parameter.shape, parameter.is_optional_scale, np.float32))
        if submatrices := tuple(
            (form, backend.new_submatrix(form)) for form, _ in submatrices_of(parameter, matched.schemes)
        ):
            return Composite(submatrices, parameter.shape[0], gated, parameter.kind is Kind.FLOAT_MATRIX)
        return backend.new_matrix(parameter.shape, gated)

    return {parameter.name: allocate(parameter) for parameter in matched.parameters}


def randomize_weights(matched: MatchedTensors, weights: Mapping[str, Any], backend: Backend) -> None:
    """The same every time, so that two workers agree."""
    for parameter in matched.parameters:
        seed, own = xxhash.xxh32_intdigest(repr(parameter.sources[0]).encode()), weights[parameter.name]
        if parameter.is_optional_scale:
            continue
        if parameter.kind is Kind.VECTOR:
            backend.write_vector(own, np.random.default_rng(seed).uniform(0.5, 1.5, parameter.shape).astype(np.float32))
        elif isinstance(own, Composite):
            for index, (form, submatrix) in enumerate(own.submatrices):
                backend.write_random_submatrix(submatrix, form, seed + index)
        else:
            backend.write_random(own, parameter.shape, seed)
