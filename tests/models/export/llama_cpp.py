"""Run llama.cpp's programs on a GGUF file. conda-forge's llama.cpp package provides them."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp's llama-perplexity is not on PATH"
)


def run_program(*command):
    """Return the program's standard output."""
    process = subprocess.run(list(map(str, command)), capture_output=True)
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-2000:]
    return process.stdout


def _run_on_text(program, path, text, *options):
    text_path = path.with_suffix(".txt")
    text_path.write_text(text, encoding="utf-8")
    return run_program(program, "-m", path, "-f", text_path, "--no-escape", *options)


def tokenize_text(path, text):
    return json.loads(_run_on_text("llama-tokenize", path, text, "--ids", "--log-disable"))


def read_stop_token_ids(path):
    """Return the end-of-generation tokens that llama.cpp logs when it loads the file."""
    process = subprocess.run(["llama-tokenize", "-m", path, "-p", "a"], capture_output=True, check=True)
    return set(map(int, re.findall(rb"EOG token += (\d+)", process.stderr)))


def compute_log_probabilities(path, text, window, windows=1):
    """Return the token windows, and the log-probabilities of each window's second half, from index 1."""
    logits_path = path.with_suffix(".logits")
    options = [
        "-c",
        str(window),
        "-b",
        str(window),
        "--chunks",
        str(windows),
        "--save-all-logits",
        logits_path,
    ]
    _run_on_text("llama-perplexity", path, text, *options, "--threads", "1", "--no-warmup")
    _, vocabulary_size, _ = np.fromfile(logits_path, np.int32, 3, offset=8)
    tokens = np.fromfile(logits_path, np.int32, windows * window, offset=20).reshape(windows, window)
    row_dtype = np.dtype(
        [("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary_size + vocabulary_size % 2)]
    )
    rows = np.fromfile(logits_path, row_dtype, offset=20 + tokens.nbytes).reshape(windows, -1)
    values = rows["codes"][..., :vocabulary_size] * rows["step"][..., None] + rows["least"][..., None]
    return torch.from_numpy(tokens).long(), torch.from_numpy(values).log_softmax(-1)


@torch.no_grad()
def compute_kl(model, tokens, actual):
    """Return KL(model || actual) in nats per token, for the results of `compute_log_probabilities`."""
    expected = model(tokens).logits[:, tokens.shape[1] // 2 : -1].log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()
