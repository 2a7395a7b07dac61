"""Pads the test model to 6.7 billion weights, for timing a GPU: python -m tests.bench.wide_model OUT.gguf [TIMES]

A GPU spends a small model's time launching kernels, and a common one's reading weights. The padded model costs what a
common one does, and still writes the test model's words: each added q8_0 block has random numbers and a scale of zero.
"""

import sys

import gguf
import numpy as np

from tests.gateway import models

Q8_0 = gguf.GGMLQuantizationType.Q8_0
BLOCK_WEIGHTS, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[Q8_0]
HIDDEN, FEED_FORWARD = 576, 1536
WIDE_FEED_FORWARD = 2048  # for each time, so that seven times is the 14,336 of an 8B Llama
WIDENED_KEYS = ("llama.embedding_length", "llama.attention.head_count", "llama.attention.head_count_kv")


def widen(source, path, times):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if key.startswith("GGUF.") or key == "general.architecture":
            continue
        value = field.contents()
        if key in WIDENED_KEYS:
            value *= times
        elif key == "llama.feed_forward_length":
            value = WIDE_FEED_FORWARD * times
        elif key == "llama.attention.layer_norm_rms_epsilon":
            value /= times
        writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        if tensor.tensor_type == Q8_0:
            writer.add_tensor(tensor.name, _padded(tensor, times), raw_dtype=Q8_0)
        else:  # a norm, whose mean now takes in the zeros
            writer.add_tensor(tensor.name, np.pad(tensor.data / times**0.5, (0, HIDDEN * (times - 1))))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _padded(tensor, times):
    columns, rows = (WIDE_FEED_FORWARD * times if n == FEED_FORWARD else int(n) * times for n in tensor.shape)
    if tensor.name == "token_embd.weight":
        rows = len(tensor.data)
    blocks = np.random.default_rng(0).integers(0, 256, (256, columns // BLOCK_WEIGHTS, BLOCK_BYTES), np.uint8)
    blocks[..., :2] = 0
    data = np.resize(blocks, (rows, blocks[0].size))
    data[: tensor.data.shape[0], : tensor.data.shape[1]] = tensor.data
    return data


if __name__ == "__main__":
    widen(models.make(), sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 7)
