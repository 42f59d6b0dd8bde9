"""Compare the KL of our GGUF files with `llama-quantize` and an imatrix, both scored by llama.cpp."""

import re
import tempfile
from pathlib import Path

import gguf

import workbench as wb
from tests.benchmarks.tables import format_markdown_row
from tests.models.export.llama_cpp import run_program
from workbench.models.export import gguf_file
from workbench.models.loading.pretrained import load_model

PEER_TYPES = ("Q4_K_M", "Q3_K_M", "IQ4_XS")
HEAD_SCHEME, HEAD_BITS = "q8_0", 8.5
WINDOW = 512
IMATRIX_CHARACTERS = 60_000  # from the end of each text, whose beginning is scored


def build_imatrix(dense_path, texts):
    calibration_path, imatrix_path = (dense_path.with_name(name) for name in ("tails.txt", "imatrix.gguf"))
    tails = [path.read_text(encoding="utf-8")[-IMATRIX_CHARACTERS:] for path, _ in texts]
    calibration_path.write_text("\n\n".join(tails), encoding="utf-8")
    run_program("llama-imatrix", "-m", dense_path, "-f", calibration_path, "-o", imatrix_path, "--no-ppl")
    return imatrix_path


def compute_bit_budget(dense_path, file_size):
    """Return the bits per decoder-layer weight at which our file has `file_size` bytes."""
    matrices = [tensor for tensor in gguf.GGUFReader(dense_path).tensors if len(tensor.shape) == 2]
    names = {tensor.name for tensor in matrices}
    head_name = "output.weight" if "output.weight" in names else "token_embd.weight"
    fixed_size, element_count = dense_path.stat().st_size, 0
    for tensor in matrices:
        if tensor.name == head_name:
            fixed_size += tensor.n_elements * HEAD_BITS / 8 - tensor.n_bytes
        elif tensor.name.startswith("blk."):
            fixed_size -= tensor.n_bytes
            element_count += tensor.n_elements
    return 8 * (file_size - fixed_size) / element_count


def build_scorer(dense_path, text_path, token_count):
    """Return a function that measures a GGUF file's mean KL from the dense file, and its standard error."""
    scored_path, logits_path = (dense_path.with_name(text_path.name + suffix) for suffix in ("", ".logits"))
    scored_path.write_text(text_path.read_text(encoding="utf-8")[:-IMATRIX_CHARACTERS], encoding="utf-8")
    options = ["-c", WINDOW, "-b", WINDOW, "--chunks", token_count // WINDOW]
    options += ["--kl-divergence-base", logits_path]
    run_program("llama-perplexity", "-m", dense_path, "-f", scored_path, *options)

    def measure_kl(path):
        output = run_program("llama-perplexity", "-m", path, *options, "--kl-divergence").decode()
        return tuple(map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", output).groups()))

    return measure_kl


def measure_gguf(model_name, texts):
    """`texts` holds (path, token count) pairs. Our plans are calibrated on sampled text."""
    model = load_model(model_name)
    with tempfile.TemporaryDirectory() as directory:
        dense_path, peer_path, our_path = (
            Path(directory, f"{name}.gguf") for name in ("dense", "peer", "ours")
        )
        gguf_file.write_model(model, dense_path, None)
        scorers = [build_scorer(dense_path, *text) for text in texts]
        imatrix_path = build_imatrix(dense_path, texts)
        print(
            format_markdown_row(["File", "MB", *(f"KL on {path.name}" for path, _ in texts), "Ours / peer"])
        )
        for peer_type in PEER_TYPES:
            run_program("llama-quantize", "--imatrix", imatrix_path, dense_path, peer_path, peer_type)
            bits = compute_bit_budget(dense_path, peer_path.stat().st_size)
            plan = wb.recommend(model, bits, target="gguf", compare=[], progress=False)
            wb.export(wb.quantize_model(model, plan, head=HEAD_SCHEME), our_path)
            assert our_path.stat().st_size <= peer_path.stat().st_size
            peer_kls, our_kls = ([measure(path) for measure in scorers] for path in (peer_path, our_path))
            ratios = ", ".join(
                f"{ours[0] / peer[0]:.2f}" for ours, peer in zip(our_kls, peer_kls, strict=True)
            )
            for label, path, kls, ratio in (
                (f"`llama-quantize` {peer_type}", peer_path, peer_kls, ""),
                (f"ours, {plan.bits_per_value:.2f} bits", our_path, our_kls, ratios),
            ):
                cells = [f"{kl:.4f} ± {standard_error:.4f}" for kl, standard_error in kls]
                print(
                    format_markdown_row([label, f"{path.stat().st_size / 1e6:.1f}", *cells, ratio]),
                    flush=True,
                )
