"""Blocks leave the card for pinned memory and come back, with graphs and two steps in flight."""

import torch

from tests.support.checkpoints import write_checkpoint
from tests.worker.backends.cuda.test_models import SMALL, load_on_gpu
from tests.worker.cache.test_host_tier import TIER, check_it_comes_back


def test_an_evicted_prefix_comes_back_with_the_same_bits(gpu, tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", torch.float16, **SMALL | {"num_hidden_layers": 1})
    check_it_comes_back(load_on_gpu(folder, num_gpu_blocks_override=16, max_num_seqs=2, **TIER))
