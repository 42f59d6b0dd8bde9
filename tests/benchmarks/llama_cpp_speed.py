"""llama.cpp's throughput on a GGUF file, measured as the workbench's `measure_throughput` does.

serving.py runs this in its own process, so that torch's thread pool is never loaded beside ggml's.
llama-cpp-python compiles llama.cpp for this processor. Only its C API is timed.
"""

import json
import statistics
import sys
import time

import llama_cpp
import numpy as np

PREFILL_COUNT, DECODE_COUNT = 3, 24


def measure_median_seconds(step, count):
    seconds = []
    for _ in range(1 + count):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def measure_throughput(path, thread_count, prompt, flash_attention):
    """Return the decode and prefill tokens per second, and the logits that follow `prompt`."""
    threads = {"n_threads": thread_count, "n_threads_batch": thread_count}
    model = llama_cpp.Llama(path, n_ctx=512, flash_attn=flash_attention, verbose=False, **threads)
    vocabulary_size, logits = model.n_vocab(), None

    def evaluate(tokens):
        nonlocal logits
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert llama_cpp.llama_decode(model.ctx, llama_cpp.llama_batch_get_one(array, len(tokens))) == 0
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (vocabulary_size,))

    def prefill():
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), False)
        evaluate(prompt)

    prefill_seconds, prompt_logits = measure_median_seconds(prefill, PREFILL_COUNT), logits.tolist()
    decode_seconds = measure_median_seconds(lambda: evaluate([int(logits.argmax())]), DECODE_COUNT)
    model.close()
    return 1 / decode_seconds, len(prompt) / prefill_seconds, prompt_logits


if __name__ == "__main__":
    json.dump(measure_throughput(**json.load(sys.stdin)), sys.stdout)
