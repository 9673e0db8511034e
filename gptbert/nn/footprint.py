"""Estimates of the bytes that a model takes on one device, from its shapes alone.

They choose the number of micro-batches and the batch sizes of inference, and stand in for a compiler in `plan`.
"""

import math
from typing import NamedTuple

from gptbert.devices.chips import memory_of
from gptbert.devices.mesh import device_of
from gptbert.nn.config import Config, Execution
from gptbert.nn.network import count_parameters

STATE_BYTES = 16  # for a parameter: its value, its gradient and two moments

_MARGIN = 2  # on what grows with the batch, since running out of memory costs more than a smaller batch does


class Footprint(NamedTuple):
    fixed: float
    per_example: float

    def examples_that_fit(self, execution: Execution) -> int:
        return max(0, int((memory_of(device_of(execution.mesh)) - self.fixed) / (_MARGIN * self.per_example)))


def _axes(execution: Execution) -> tuple[int, int]:
    return (execution.mesh.shape["fsdp"], execution.mesh.shape["tensor"]) if execution.mesh else (1, 1)


def _layer_bytes(config: Config, execution: Execution) -> float:
    """What a block keeps of one token for the backward pass, apart from attention matrices."""
    inner = config.inner_width * (3 if config.is_gated else 2)
    whole = 4 * config.width + 16 * (config.cells or 0)  # each norm's input and output; an LSTM's gates
    heads = (2 + config.qk_norm) * (config.heads + config.key_heads) * config.head_size  # Q, K, V and their mix
    return execution.dtype.itemsize * (whole + (heads + inner) / _axes(execution)[1])


def _matrix_bytes(config: Config, execution: Execution, keys: int) -> float:
    """One query's softmax in float32, and its weights as they are multiplied."""
    return (4 + execution.dtype.itemsize) * config.heads * keys * config.attends / _axes(execution)[1]


def training(config: Config, execution: Execution, shape: tuple[int, int], accumulates: bool) -> Footprint:
    """Of a step on examples of `shape`: their sequences, and the tokens in each. The logits are counted apart."""
    size, (fsdp, tensor), length = execution.dtype.itemsize, _axes(execution), shape[1]
    table = config.vocab_size * config.token_width
    blocks = max(0, count_parameters(config) - table)
    # A second set of gradients holds their sum; scanning stacks a copy of the blocks' weights and of their gradients.
    fixed = (STATE_BYTES + 4 * accumulates) * (blocks / tensor + table) / fsdp
    fixed += 8 * execution.scan * blocks / (fsdp * tensor)
    if size < 4 or fsdp > 1:  # the weights as they are multiplied, kept for the backward pass unless it recomputes
        fixed += size * blocks / tensor * (min(1, 2 / config.layers) if execution.remat else 1)
    fixed += (size + 4) * table  # every device holds the whole output table, and its gradient

    layer, matrix = _layer_bytes(config, execution), _matrix_bytes(config, execution, length)
    working = 0.0  # in the backward pass through one layer: a matrix, and its gradient
    if execution.query_chunk and not execution.is_fused:
        working = 2 * matrix * min(1, execution.query_chunk / length)
    elif not execution.is_fused:
        layer += matrix
    token = 2 * layer + working + config.layers * (size * config.width if execution.remat else layer)
    token += size * config.word_bytes * sum(config.filters)
    return Footprint(fixed, token * math.prod(shape))


def logits_bytes(config: Config, execution: Execution, positions: int) -> float:
    """One chunk of a device's logits in float32, and their gradient."""
    chunk = min(execution.logits_bytes, 4 * config.vocab_size * positions / _axes(execution)[1])
    return chunk * (1 + execution.dtype.itemsize / 4)


def batch_bytes(examples: int, shape: tuple[int, int]) -> int:
    """Two integers for each token: its target, or its place in the next batch, which is made during the step."""
    return 8 * examples * math.prod(shape)


def of_step(config: Config, execution: Execution, shape: tuple[int, int], predicted: int, microbatches: int) -> int:
    """`shape` is one device's micro-batch, in which each sequence has `predicted` positions with logits."""
    step = sum(training(config, execution, shape, microbatches > 1))
    return int(step + logits_bytes(config, execution, shape[0] * predicted))


def inference(config: Config, execution: Execution, length: int, cached: bool = False) -> Footprint:
    """Of one sequence: a layer at work, the outputs of all layers, and any key-value cache."""
    size, (fsdp, tensor) = execution.dtype.itemsize, _axes(execution)
    token = _layer_bytes(config, execution) + size * config.width * (config.layers + 1)
    queries = min(1, (execution.query_chunk or length) / length) * (cached or not execution.is_fused)
    token += 2 * _matrix_bytes(config, execution, length) * queries
    token += size * config.word_bytes * sum(config.filters)
    cache_parts = 1 if config.key_heads % tensor else tensor
    token += cached * 2 * config.layers * size * config.key_heads * config.head_size / cache_parts
    weights = (4 + size * (size < 4)) * count_parameters(config) / (fsdp * tensor)
    return Footprint(weights + size * config.vocab_size * config.token_width, token * length + 16 * config.vocab_size)
