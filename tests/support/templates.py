"""Publishers' chat templates, as the trl package ships them."""

import functools

from tests.support.programs import clients


@functools.cache
def published_templates():
    """Each one's text, by name. Those for training are trl's own rewrites."""
    paths = sorted(clients().glob("lib/*/site-packages/trl/chat_templates/*.jinja"))
    found = {path.stem: path.read_text() for path in paths if not path.stem.endswith("_training")}
    assert len(found) > 100
    return found
