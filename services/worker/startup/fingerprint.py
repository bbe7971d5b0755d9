"""What two workers must share to compute the same bits. One goes on with another's answers only if their hashes agree.

The terms are named by hand, and never after a field or a class, so that an upgrade which changes no arithmetic keeps
the hash. A term that is zero or empty is left out, so adding one for a new feature changes no other model's.
"""

import json
from collections.abc import Mapping

import xxhash

# Raise it with any change to the Python model code that can change a bit. The kernels' own changes are seen without it.
ARITHMETIC_REVISION = 1


def digest(terms: Mapping[str, object]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(_stated(terms), sort_keys=True).encode())


def _stated(terms: Mapping[str, object]) -> dict[str, object]:
    return {name: _stated(value) if isinstance(value, Mapping) else value for name, value in terms.items() if value}
