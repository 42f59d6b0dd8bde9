"""Sample text from the model itself, so that no dataset is needed."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file

from workbench.jobs.code_hash import compute_code_hash
from workbench.jobs.hashing import hash_content
from workbench.models.loading.batches import Batch
from workbench.models.loading.layers import prefix_errors_with_layer
from workbench.models.loading.pretrained import import_optional
from workbench.models.loading.reference_model import ReferenceModel
from workbench.ops.matmul.linear import linear
from workbench.ops.quantize import quantize
from workbench.ops.runtime import get_cache_directory
from workbench.progress import create_progress_bar
from workbench.sources.roles import Role
from workbench.storage import write_file

_PROBE_TOKEN_COUNT = 8
_WINDOWS_PER_BATCH = 64
_CODE_HASH = compute_code_hash(__name__)


def sample_tokens(
    reference_model: ReferenceModel, purpose: str, shape: tuple[int, int], seed: int, progress: bool
) -> torch.Tensor:
    """Sample a windows x tokens tensor at temperature 1, or read it from the disk cache.

    Each window starts with a random token. Each `purpose` has a separate random stream.
    """
    start_tokens, vocabulary_size = get_start_tokens(reference_model), reference_model.vocabulary_size
    key = hash_content(_compute_model_key(reference_model), purpose, repr((shape, seed, start_tokens)))
    path = get_text_cache_directory() / f"{key}.safetensors"
    with contextlib.suppress(OSError, SafetensorError, KeyError):
        entry = load(path.read_bytes())
        if hash_content(entry["ids"]) == bytes(entry["digest"].tolist()).decode("latin-1"):
            return entry["ids"].clone()
    generator = torch.Generator().manual_seed(int(hash_content(purpose, str(seed))[:15], 16))
    first_tokens = torch.randint(vocabulary_size, (shape[0], 1), generator=generator)
    prompts = torch.cat(
        [torch.tensor(start_tokens, dtype=torch.int64).expand(shape[0], -1), first_tokens], dim=1
    )
    with (
        create_progress_bar(f"Sampling {purpose} text", shape[0] * shape[1], progress) as bar,
        _use_int8_weights(reference_model),
    ):
        parts = torch.split(prompts, _WINDOWS_PER_BATCH)
        token_ids = torch.cat(
            [
                _generate_continuations(reference_model.base_model, part, shape[1], generator, bar.update)
                for part in parts
            ]
        )
    _write_cache_entry(token_ids, path)
    return token_ids


def _compute_model_key(reference_model: ReferenceModel) -> str:
    """Hash the model and the code that samples from it. The generation config is not used for sampling.

    The logits of a fixed input cover what a fingerprint cannot read, such as the state of a hook.
    """
    token_ids = torch.linspace(0, reference_model.vocabulary_size - 1, _PROBE_TOKEN_COUNT).long()[None]
    logits = reference_model.compute_output(Batch((), {"input_ids": token_ids}, "a fixed input")).values
    versions = _CODE_HASH, torch.__version__, import_optional("transformers").__version__
    return hash_content(*versions, reference_model.fingerprint, logits.detach())


def get_text_cache_directory() -> Path:
    """Return the sibling of the kernel cache directory that holds sampled text. It is safe to delete."""
    return get_cache_directory().parent / "text"


def get_start_tokens(reference_model: ReferenceModel) -> list[int]:
    """Return the BOS token in a list, or an empty list if the model's texts do not start with one."""
    try:
        tokenizer = reference_model.tokenizer
    except ValueError:
        bos_token_id = getattr(reference_model.model.config, "bos_token_id", None)
        is_valid = isinstance(bos_token_id, int) and 0 <= bos_token_id < reference_model.vocabulary_size
        return [bos_token_id] if bos_token_id is not None and is_valid else []
    leading_ids: list[int] = tokenizer("a")["input_ids"][:1]
    return leading_ids if leading_ids == [tokenizer.bos_token_id] else []


@contextlib.contextmanager
def _use_int8_weights(reference_model: ReferenceModel) -> Iterator[None]:
    """Temporarily run the linear layers on int8 weights, which gives equally good text 1.5 times as fast."""
    layers = [
        layer
        for layer in reference_model.layers.values()
        if not layer.skip_reason and layer.role is not Role.CONVOLUTION
    ]
    with contextlib.ExitStack() as cleanup:
        for layer in layers:
            with prefix_errors_with_layer(layer.name):
                quantized = quantize(layer.weight, "int8-g32")
            vars(layer.module)["forward"] = partial(
                linear, q=quantized, bias=getattr(layer.module, "bias", None)
            )
            cleanup.callback(vars(layer.module).pop, "forward")
        yield


def _generate_continuations(
    model: Any,
    prompts: torch.Tensor,
    length: int,
    generator: torch.Generator,
    update_progress: Callable[[int], Any],
) -> torch.Tensor:
    if prompts.shape[1] >= length:
        return prompts[:, -length:]

    def sample_next_token(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Return one-hot scores for a sampled token. Sampling in `generate` would use torch's global seed."""
        cumulative_probabilities = logits.softmax(-1).cumsum_(-1)
        if not cumulative_probabilities[:, -1].isfinite().all():
            raise ValueError(
                "The unquantized model's logits are not finite, so no text can be sampled from it."
            )
        tokens = torch.searchsorted(
            cumulative_probabilities,
            torch.rand(len(cumulative_probabilities), 1, generator=generator)
            * cumulative_probabilities[:, -1:],
        )
        update_progress(len(tokens))
        return cumulative_probabilities.zero_().scatter_(1, tokens, 1.0)

    # Without the checkpoint's penalties and end token, every window is plain text of full length.
    original_config, model.generation_config = (
        model.generation_config,
        import_optional("transformers").GenerationConfig(),
    )
    try:
        token_ids: torch.Tensor = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_length=length,
            do_sample=False,
            use_cache=True,
            logits_processor=[sample_next_token],
        )
    finally:
        model.generation_config = original_config
    return token_ids


def _write_cache_entry(token_ids: torch.Tensor, path: Path) -> None:
    with contextlib.suppress(OSError, SafetensorError):  # a read-only or full disk only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_file(path, None) as temporary_path:
            save_file(
                {
                    "ids": token_ids,
                    "digest": torch.tensor(list(hash_content(token_ids).encode()), dtype=torch.uint8),
                },
                temporary_path,
            )
