"""llama.cpp's engine alone, on a Llama checkpoint. No HTTP, tokenizer or scheduler is in its figures."""

import contextlib
import copy
import ctypes
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tokenyard.common.sources import LocalFile
from tokenyard.worker.backends.dtypes import RawArray
from tokenyard.worker.checkpoint.headers import DTYPE_OF_CODE, read_header

_PLAIN = {"f16": gguf.GGMLQuantizationType.F16, "bf16": gguf.GGMLQuantizationType.BF16}
_QUANTIZED = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
_MICRO_BATCHES = (128, 512)
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)

Step = Callable[[list[list[int]], int], list[int]]  # From each stream's new tokens and their position, to its next.


def write_gguf(folder: Path, target: Path, kind: str) -> None:
    """A quantized type is made by llama.cpp's own quantizer, which also chooses the type of the output layer."""
    if kind in _PLAIN:
        return _write_plain(folder, target, kind)
    _write_plain(folder, plain := target.with_suffix(".plain"), "bf16")
    llama_cpp.llama_log_set(_SILENCE, None)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = _QUANTIZED[kind]
    if llama_cpp.llama_model_quantize(bytes(plain), bytes(target), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp could not quantize to {kind}")
    return plain.unlink()


def _write_plain(folder: Path, target: Path, kind: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # Prompts are token ids.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    path = folder / "model.safetensors"
    for name, stored in read_header(LocalFile(path)).items():
        dtype = DTYPE_OF_CODE[stored.code]
        values = RawArray(np.memmap(path, dtype.bits, "r", stored.offset, stored.shape), dtype).to_float32()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, where transformers rotates halves.
            values = values.reshape(-1, 2, head_size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        type_ = _PLAIN[kind] if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(np.array(values), type_), raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    def __init__(self, path: Path, threads: int) -> None:
        llama_cpp.llama_log_set(_SILENCE, None)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._threads, self._has_flash_attention, self._micro_batch = threads, True, _MICRO_BATCHES[0]
        self.weight_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)

    def close(self) -> None:
        llama_cpp.llama_model_free(self._model)

    def with_each_setting(self, prompt_tokens: int) -> Iterator["Peer"]:
        """Those that can make a difference, with this many tokens in all prompts."""
        for has_flash_attention in (True, False):
            for micro_batch in _MICRO_BATCHES[: 1 + (prompt_tokens > _MICRO_BATCHES[0])]:
                other = copy.copy(self)
                other._has_flash_attention, other._micro_batch = has_flash_attention, micro_batch
                yield other

    def predict(self, tokens: list[int]) -> NDArray[np.float32]:
        """The logits after each of the tokens."""
        with self._context(1, len(tokens), 0, every_row=True) as (context, step):
            step([tokens], 0)
            return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), self._vocab_size)).copy()

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[list[list[int]], float]:
        """Greedy answers to prompts of one length, and the seconds that they took once the context was made."""
        with self._context(len(prompts), len(prompts[0]), tokens) as (_, step):
            start = time.perf_counter()
            columns = _go_on(step, step(prompts, 0), len(prompts[0]), tokens - 1)
            return np.transpose(columns).tolist(), time.perf_counter() - start

    @contextlib.contextmanager
    def after(self, prompt: list[int], tokens: int) -> Iterator[Callable[[], float]]:
        """Read the prompt once. Each call then gives the seconds from an answer's first token to its last."""
        with self._context(1, len(prompt), tokens) as (context, step):
            first = step([prompt], 0)

            def decode() -> float:
                llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, len(prompt), -1)
                start = time.perf_counter()
                _go_on(step, first, len(prompt), tokens - 1)
                return time.perf_counter() - start

            yield decode

    @contextlib.contextmanager
    def _context(self, streams: int, length: int, tokens: int, every_row: bool = False) -> Iterator[tuple[int, Step]]:
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max, options.n_ctx = streams, streams * (length + tokens)
        options.n_batch, options.n_ubatch = streams * length, self._micro_batch
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if self._has_flash_attention
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        context = llama_cpp.llama_init_from_model(self._model, options)
        batch = llama_cpp.llama_batch_init(streams * length, 0, 1)
        try:
            yield context, self._stepper(context, batch, every_row)
        finally:
            llama_cpp.llama_batch_free(batch)
            llama_cpp.llama_free(context)

    def _stepper(self, context: int, batch: llama_cpp.llama_batch, every_row: bool) -> Step:
        def step(rows: list[list[int]], position: int) -> list[int]:
            width = len(rows[0])
            batch.n_tokens = len(rows) * width
            for index in range(batch.n_tokens):
                stream, offset = divmod(index, width)
                batch.token[index], batch.pos[index] = rows[stream][offset], position + offset
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, stream
                batch.logits[index] = every_row or offset == width - 1
            if llama_cpp.llama_decode(context, batch):
                raise SystemExit("llama_decode failed")
            logits = (llama_cpp.llama_get_logits_ith(context, end) for end in range(width - 1, batch.n_tokens, width))
            return [int(np.ctypeslib.as_array(row, (self._vocab_size,)).argmax()) for row in logits]

        return step


def _go_on(step: Step, first: list[int], position: int, steps: int) -> list[list[int]]:
    columns = [first]
    for offset in range(steps):
        columns.append(step([[token] for token in columns[-1]], position + offset))
    return columns
