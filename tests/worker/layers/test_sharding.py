"""Who holds what, and which layouts are refused."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.parallel import ParallelSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.cache.manager import NewBlocks
from tokenyard.worker.checkpoint.config import Config
from tokenyard.worker.engine.step import Admission, NewTokens, Step
from tokenyard.worker.layers.base import all_parameters
from tokenyard.worker.layers.sharding import Heads, Shard, Sharded
from tokenyard.worker.models.builtin import describe_builtin
from tokenyard.worker.parallel.layout import split_layers
from tokenyard.worker.parallel.steps import decode, encode


def llama(heads=9, kv_heads=3, layers=30, mlp=1536, vocab=49152, tied=True):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers, "head_dim": 2}
    sizes |= {"intermediate_size": mlp, "vocab_size": vocab, "hidden_size": 3, "tie_word_embeddings": tied}
    return describe_builtin(Config({"architectures": ["LlamaForCausalLM"], "mlp_bias": True, **sizes}))


def check(model=None, gpus=None, **settings):
    (model or llama()).check_layout(ParallelSettings(master_addr="here", **settings).resolved(), gpus)


@given(st.data(), st.integers(1, 5), st.integers(1, 5), st.lists(st.integers(1, 2), min_size=1, max_size=3))
def test_the_ranks_hold_every_weight_and_each_query_head_finds_its_kv_head(data, kv_heads, group, partition):
    tp_size = data.draw(st.integers(1, kv_heads * group))
    mlp, vocab = (data.draw(st.integers(tp_size, 300) | st.just(1100 * tp_size)) for _ in range(2))
    heads, bounds = Heads(kv_heads * group, kv_heads, 2), [0, *itertools.accumulate(partition)]
    decoder = llama(heads.queries, kv_heads, sum(partition), mlp, vocab, tied=False).architecture.decoder
    holders = {
        s.tensor: np.zeros(s.shape, int) for each in all_parameters(decoder.stage(), Shard()) for s in each.sources
    }
    for layers, shard in itertools.product(
        itertools.pairwise(bounds), (Shard(rank, tp_size) for rank in range(tp_size))
    ):
        queries, keys = heads.own_queries(shard), heads.own_kv(shard)
        served = [
            kv for kv, ends in zip(keys, itertools.pairwise(heads.starts(shard)), strict=True) for _ in range(*ends)
        ]
        assert served == [head // group for head in queries] and set(served) == set(keys)
        assert 0 <= len(queries) - heads.queries // tp_size <= 1
        assert mlp % 8 or mlp < 8 * tp_size or len(Sharded(mlp, "rows").kept(shard)) % 8 == 0
        for source in (
            source for each in all_parameters(decoder.stage(range(*layers)), shard) for source in each.sources
        ):
            assert all(source.kept)
            holders[source.tensor][np.ix_(*source.kept)] += 1
    for name, counts in holders.items():
        assert counts.min() >= 1 and (counts.max() == 1 or re.search("norm|[kv]_proj", name)), name


@given(st.lists(st.integers(1, 100), min_size=1, max_size=4), st.integers(0, 8))
def test_no_other_split_of_the_layers_leaves_the_tightest_stage_more_room(rooms, more):
    def tightest(counts):
        return min(room / count for room, count in zip(rooms, counts, strict=True))

    counts = split_layers(layers := len(rooms) + more, rooms)
    every = [each for each in itertools.product(range(1, more + 2), repeat=len(rooms)) if sum(each) == layers]
    assert tuple(counts) in every and tightest(counts) == max(map(tightest, every))


def test_a_larger_card_gets_more_layers():
    assert split_layers(62, [24, 24, 96, 24, 24, 24, 24]) == [6, 6, 26, 6, 6, 6, 6]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"tensor_parallel_size": 10}, "the model has 9\n  fix: use -tp 5 -pp 2, or -tp 2 -pp 5, or -pp 10$"),
        ({"pipeline_parallel_size": 31}, "the model has 30\n  fix: use -tp 6 -pp 5, or "),
        ({"tensor_parallel_size": 3, "nnodes": 2}, "cannot share equally\n  fix: use -tp 4, or -tp 2 -pp 2, or -pp 4$"),
        ({"tensor_parallel_size": 4, "gpus": 2}, "needs 4 GPUs on this machine, and 2 are visible\n.*-tp 2, or -pp 2;"),
        ({"tensor_parallel_size": 2, "data_parallel_size": 2, "gpus": 3}, "needs 4 GPUs.*\n  fix: use -tp 1;"),
        ({"data_parallel_size": 4, "gpus": 3}, "lower -dp to 3"),
        ({"pipeline_parallel_size": 3, "pp_layer_partition": "4,19,8"}, "31 layers in 3 stages.*\n.* 10,10,10"),
        ({"pipeline_parallel_size": 2, "pp_layer_partition": "4,19,7"}, "-pp is 2"),
        ({"nnodes": 2, "node_rank": 2}, "--node-rank 2 is out of range"),
        ({"headless": True}, "--node-rank above 0"),
        ({"nnodes": 2, "data_parallel_size": 2}, "-dp divides one machine"),
    ],
    ids=str,
)
def test_an_impossible_layout_is_refused_with_what_would_work(settings, said):
    with pytest.raises(Diagnosis, match=said):
        check(**settings)


@given(*[st.integers(1, 12)] * 4, st.integers(1, 3), st.none() | st.integers(1, 8))
def test_every_layout_that_is_suggested_works(heads, layers, tp_size, stages, machines, gpus):
    model = llama(heads, 1, layers)
    try:
        check(model, gpus, tensor_parallel_size=tp_size, pipeline_parallel_size=stages, nnodes=machines)
    except Diagnosis as refusal:
        suggested = [dict(re.findall(r"-(.)p (\d+)", each)) for each in refusal.message.fix.split(";")[0].split(", or")]
        for flags in filter(None, suggested):
            tp_size, stages = (int(flags.get(letter, 1)) for letter in "tp")
            check(model, gpus, tensor_parallel_size=tp_size, pipeline_parallel_size=stages, nnodes=machines)
        assert any(suggested) or "fewer machines" in refusal.message.fix
    else:
        assert tp_size <= heads and stages <= layers and tp_size * stages <= machines * (gpus or 999)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        (["-tp", "7"], {}, "use -tp 6, or -tp 3 -pp 2"),
        (["-pp", "2"], {"VLLM_PP_LAYER_PARTITION": "1,x"}, "cannot use VLLM_PP_LAYER_PARTITION='1,x'"),
        (["-tp", "2", "--nnodes=2"], {}, "needs --master-addr"),
    ],
)
def test_serve_refuses_a_layout_before_it_starts_a_rank(processes, tiny, flags, env, said):
    assert said in processes.diagnosis("serve", tiny, "--port=0", "--grpc-port=0", *flags, env=env)


def test_a_step_reaches_the_other_ranks_unchanged():
    sampling = Sampling(temperature=0, seed=-3, logit_bias={5: 0.25}, allowed_token_ids=[1, 5])
    step = Step(
        [Admission(3, 2, 50, sampling)],
        [NewTokens(3, 0, [7, 0])],
        [NewBlocks(3, 1, [9], 2)],
        [3, 0],
        [0, 8],
        [2, 1],
        [1, 0],
    )
    assert decode(encode(step)) == step
