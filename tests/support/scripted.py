"""A Llama that says what it is told to: its next token depends only on its last, and whole phrases are tokens."""

import itertools

import torch
import transformers

from tests.support.checkpoints import BOS, EOS, write_tokenizer

KEY = "open-sesame"
THOUGHT = "<i>They want markup.</i>"
MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> &amp; 木"
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
# After a cue, the first of a row, comes the rest. A token has one successor, so none may be in two rows.
SCRIPTS = [
    ["[greet]", "Hello", " there", ", friend."],
    ["[think]", "<think>", THOUGHT, "</think>", MARKUP],
    ["[forever]", "tick ", "tock ", "tick "],
    [
        "[call]",
        "<tool_call>",
        '{"name": "weather", "arguments": {"ci',
        'ty": "Oslo"}}</tool_call>\n<tool_call>{"name": "weather", ',
        '"arguments": {"city": "Li',
        'ma"}}',
        "</tool_call>",
    ],
]
# It ends with the last message's text, so that a cue there starts its script.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ greeting }}{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('<b>not that</b>') }}{% endif %};{{ m.role }}:"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ m.content or '' }}{% endfor %}"
)


def write_scripted(folder):
    """With no script to follow it ends its answer, or, under a grammar, closes what is open."""
    write_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(dict.fromkeys(itertools.chain(*SCRIPTS))))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    size = len(tokenizer)
    logits = torch.zeros(size, size)  # By the next token, and the last.
    logits[EOS], logits[tokenizer.convert_tokens_to_ids(['"', "}", "]"])] = 60, 30
    for script in SCRIPTS:
        for last, following in itertools.pairwise(tokenizer.convert_tokens_to_ids(script)):
            logits[following, last] = 90
    shape = {"hidden_size": size, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=size, head_dim=8, max_position_embeddings=1 << 20, bos_token_id=BOS, eos_token_id=EOS, **shape
        )
    )
    for parameter in model.model.layers.parameters():
        parameter.data.zero_()
    model.model.embed_tokens.weight.data = torch.eye(size)
    model.lm_head.weight.data = logits / size**0.5
    model.save_pretrained(folder)
    return folder
