"""Single-token attention over the KV cache. Each work item is one query head."""

import math
import operator
from functools import reduce
from typing import NamedTuple

from workbench_kernels.codecs.scales import FLOAT32_MAX
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.decoder_ops import exp2
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.lanes.argument_structs import Address, Float32, Int64, pack_structs
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import (
    F32,
    I32,
    WIDTH,
    Value,
    constant,
    maximum,
    multiply_add,
    reduce_lanes,
    select,
)

_VALUES_PER_THREAD = 1 << 15
_MASKED_SCORE = -FLOAT32_MAX


class AttentionArguments(NamedTuple):
    """Keys and values have the layout [head][token][head_dim]."""

    queries: Address
    keys: Address
    values: Address
    mask: Address  # one byte per token, zero if masked; address 0 for no mask
    output: Address
    token_count: Int64
    queries_per_kv_head: Int64
    scale: Float32


def compute_attention(attention: AttentionArguments, dtype: str, head_count: int, head_dim: int) -> None:
    """Write the attention output of every head. `head_dim` must be a multiple of 16."""
    jobs = pack_job(
        get_kernel_address(_compute_attention, dtype, head_dim), head_count, pack_structs(attention)
    )
    thread_count = 1 + head_count * attention.token_count * head_dim // _VALUES_PER_THREAD
    launch_jobs(jobs, head_count, 4 * (attention.token_count + WIDTH), max_threads=thread_count)


def _compute_attention(task: Task, dtype: str, head_dim: int) -> None:
    arguments, head, scores = task.arguments.read(AttentionArguments), task.work_item, task.scratch.view(F32)
    first_token = head // arguments.queries_per_kv_head * arguments.token_count
    offsets = range(0, head_dim, WIDTH)

    def load_row(array: Pointer, start: Value) -> list[Value]:
        return [DenseArray(array, dtype, start).load(start + offset) for offset in offsets]

    query = [
        part * (arguments.scale * math.log2(math.e)) for part in load_row(arguments.queries, head * head_dim)
    ]
    max_score = Variable(_MASKED_SCORE)
    for token in loop(0, arguments.token_count):
        is_unmasked = Variable(arguments.mask.address.equals(0))
        with if_then(~is_unmasked.value):
            is_unmasked.value = arguments.mask[token].not_equals(0)
        scores[token] = _MASKED_SCORE
        with if_then(is_unmasked.value):
            key = load_row(arguments.keys, (first_token + token) * head_dim)
            scores[token] = score = reduce_lanes(
                reduce(operator.add, map(operator.mul, query, key)), operator.add
            )
            max_score.value = maximum(score, max_score.value)

    scores.store(arguments.token_count, constant(_MASKED_SCORE, F32, WIDTH))
    weight_sum = Variable(constant(0.0, F32, WIDTH))
    for token in loop(0, arguments.token_count, WIDTH):
        score_vector = scores.load(token)
        scores.store(
            token,
            weights := select(score_vector.equals(_MASKED_SCORE), 0.0, exp2(score_vector - max_score.value)),
        )
        weight_sum.value += weights

    accumulators = [Variable(constant(0.0, F32, WIDTH)) for _ in offsets]
    for token in loop(0, arguments.token_count):
        with if_then(scores.view(I32)[token].not_equals(0)):
            value = load_row(arguments.values, (first_token + token) * head_dim)
            for accumulator, part in zip(accumulators, value, strict=True):
                accumulator.value = multiply_add(part, scores[token], accumulator.value)
    # The maximum score has weight 1.
    factor = 1.0 / maximum(1.0, reduce_lanes(weight_sum.value, operator.add))
    for offset, accumulator in zip(offsets, accumulators, strict=True):
        DenseArray(arguments.output, dtype, head).store(head * head_dim + offset, accumulator.value * factor)
