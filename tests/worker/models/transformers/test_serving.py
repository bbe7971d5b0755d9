"""A model with its own code, for the tokenizer too, through `tokenyard serve`."""

import pytest
import torch
import transformers

from tests.support.checkpoints import TOKENS, edit_json
from tests.support.engines import SILENT
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.tokenizer.loading import load_tokenizer

pytestmark = pytest.mark.slow

OWN_TOKENIZER = {"AutoTokenizer": [None, "tokenization_heron.HeronTokenizer"]}


def test_serve_announces_the_fallback_and_answers_as_transformers_does(heron, processes):
    edit_json(heron / "tokenizer_config.json", auto_map=OWN_TOKENIZER, tokenizer_class="HeronTokenizer")
    (heron / "chat_template.jinja").unlink()
    server = processes.serve(heron, "--trust-remote-code")
    assert "/v1/completions" in server.process.expect(r"curl (\S+)")[1], "a model with no template is offered no chat"
    assert server.process.output.count("HeronForCausalLM runs on its own remote code") == 1
    answer = server.complete(prompt="A heron stands", max_tokens=6, ignore_eos=True)["choices"][0]["token_ids"]
    prompt = load_tokenizer(str(heron), SILENT, TokenizerSettings(trust_remote_code=True)).encode("A heron stands")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        heron, trust_remote_code=True, attn_implementation="eager"
    )
    assert answer == oracle(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1, :TOKENS].argmax(1).tolist()
    assert len(answer) == 6


def test_a_tokenizers_code_runs_only_when_trusted_and_needed(heron):
    def kind(trusted):
        return type(load_tokenizer(str(heron), SILENT, TokenizerSettings(trust_remote_code=trusted))).__name__

    edit_json(heron / "tokenizer_config.json", auto_map=OWN_TOKENIZER)
    assert kind(trusted=True) != "HeronTokenizer"
    edit_json(heron / "tokenizer_config.json", tokenizer_class="HeronTokenizer")
    with pytest.raises(Diagnosis, match=r"(?s)tokenization_heron\.py.*add --trust-remote-code"):
        kind(trusted=False)
    assert kind(trusted=True) == "HeronTokenizer"
