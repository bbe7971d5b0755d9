"""Publishers' chat templates, as the trl package ships them, and a model that has another template."""

import functools
import shutil

import tokenizers

from tests.support.programs import clients


@functools.cache
def published_templates():
    """Each one's text, by name. Those for training are trl's own rewrites."""
    paths = sorted(clients().glob("lib/*/site-packages/trl/chat_templates/*.jinja"))
    found = {path.stem: path.read_text() for path in paths if not path.stem.endswith("_training")}
    assert len(found) > 100
    return found


def copy_with_template(model, folder, template, markers):
    """Copy a model, with this template and these special tokens. Return its tokenizer."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(markers)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return backend
