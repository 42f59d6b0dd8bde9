"""Write a Llama-family model as a GGUF file that llama.cpp loads."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.models.export import gguf_blocks
from workbench.models.export.architecture import find_architecture_mismatch, get_architecture_class
from workbench.models.export.contents import (
    downcast_losslessly,
    find_quantized_layers,
    find_tokenizer,
    get_cpu_quantized_tensor,
    get_dense_state,
)
from workbench.models.export.gguf_vocabulary import add_stop_tokens, add_vocabulary
from workbench.models.loading.pretrained import get_model_name, import_optional
from workbench.storage import FileType, PathLike, check_output_file, read_prefix, write_file

_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
_DENSE_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_FILE_TYPES = {"F32": "ALL_F32", "Q4_K": "MOSTLY_Q4_K_S", "MXFP4": "MOSTLY_MXFP4_MOE"}
_FIRST_KEYS = (
    b"architecture name vocab_size context_length embedding_length block_count feed_forward_length "
    b"attention.head_count "
)
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_SUPPORTED_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def explain_unsupported_model(model: Any, _: object) -> str | None:
    class_name = get_architecture_class(model).__name__
    if (class_name in _ARCHITECTURES or hasattr(model, "peft_config")) and (
        mismatch := find_architecture_mismatch(model)
    ):
        return mismatch
    if class_name not in _ARCHITECTURES:
        return f"export is implemented for {', '.join(_ARCHITECTURES)}, not for {type(model).__name__}"
    config, rope = model.config, model.config.rope_parameters
    if config.hidden_act not in ("silu", "swish"):
        return f"hidden_act must be SiLU for llama.cpp, got {config.hidden_act}"
    rope_types = ("default", "linear", "yarn", *["llama3"] * (_ARCHITECTURES[class_name] == "llama"))
    if rope["rope_type"] not in rope_types or (
        rope["rope_type"] == "yarn" and rope.keys() - _SUPPORTED_YARN_KEYS
    ):
        return f"llama.cpp does not support the rotary embedding with rope_parameters={rope}"
    if getattr(config, "attention_bias", False) and class_name == "Qwen3ForCausalLM":
        return "llama.cpp's Qwen3 has no attention biases"
    return None


def write_model(model: Any, path: Path, tokenizer: Any) -> None:
    gguf, architecture = import_optional("gguf"), _ARCHITECTURES[get_architecture_class(model).__name__]
    writer = gguf.GGUFWriter(None, architecture)
    _add_hyperparameters(writer, model)
    _add_sampling_defaults(writer, model.generation_config)
    if (tokenizer := find_tokenizer(model, tokenizer)) is None:
        writer.add_tokenizer_model("none")
        warnings.warn(
            f"{get_model_name(model)} has no tokenizer, so llama.cpp will accept only token IDs; "
            "pass tokenizer=.",
            stacklevel=3,
        )
    else:
        add_vocabulary(writer, tokenizer, model)
    add_stop_tokens(writer, tokenizer, model)
    bytes_by_type, arrays = Counter[str](), []
    for name, ggml_type, rows in _iter_gguf_tensors(model, architecture):
        data = rows.contiguous().view(torch.uint8).numpy()
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[ggml_type])
        arrays.append(data)
        bytes_by_type[ggml_type] += data.nbytes * (ggml_type not in _DENSE_TYPES.values())
    dominant_type = bytes_by_type.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(dominant_type, f"MOSTLY_{dominant_type}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    with write_file(path, _FILE_TYPE) as temporary_path:
        try:
            writer.write_header_to_file(temporary_path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            # write_tensors_to_file uses ndarray.tofile, which can ignore a failed flush on a full disk.
            (file,) = writer.fout
            for data in arrays:
                writer.write_padding(file, file.tell())
                file.write(data.data)
            writer.write_padding(file, file.tell())
        finally:
            writer.close()


def validate_path(path: Path, sources: Iterable[PathLike]) -> None:
    check_output_file(path, _FILE_TYPE, sources=sources)


def _is_own_export(path: Path) -> bool:
    """Recognize an export by the order of its first keys, which differs in llama.cpp's converters."""
    prefix = read_prefix(path, 1024)
    keys = re.findall(rb"\0(?:general|llama|qwen\d)\.([a-z_.]+)[\4\10]\0\0\0", prefix)
    return prefix.startswith(b"GGUF") and b" ".join(keys).startswith(_FIRST_KEYS)


_FILE_TYPE = FileType("an earlier GGUF export", _is_own_export)


def _add_sampling_defaults(writer: Any, generation_config: Any) -> None:
    for attribute, key in _SAMPLING_KEYS.items():
        if (value := getattr(generation_config, attribute, None)) is not None:
            add_value = writer.add_int32 if key == "top_k" else writer.add_float32
            add_value(f"general.sampling.{key}", value)


def _add_hyperparameters(writer: Any, model: Any) -> None:
    config, rope = model.config, model.config.rope_parameters
    head_dim = model.model.layers[0].self_attn.head_dim
    # These architectures have no sliding window in llama.cpp, so outputs match only within one window.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_name(Path(get_model_name(model)).name)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(min(window, config.max_position_embeddings))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(import_optional("gguf").RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _iter_gguf_tensors(model: Any, architecture: str) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yield the GGUF name, the ggml type and the rows of each tensor."""
    gguf, config = import_optional("gguf"), model.config
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    head_counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for key, (ggml_type, rows) in _collect_tensors(model).items():
        if (name := name_map.get_name(key, try_suffixes=(".weight", ".bias"))) is None:
            raise ValueError(f"gguf cannot hold this model: llama.cpp has no tensor name for {key}.")
        if architecture == "llama" and (head_count := head_counts.get(key.split(".")[-2])):
            # RoPE pairs element i with i + head_dim / 2 in transformers, and adjacent elements in llama.cpp.
            rows = torch.unflatten(rows, 0, (head_count, 2, -1)).transpose(1, 2).flatten(0, 2)
        yield name, ggml_type, rows
    if config.rope_parameters["rope_type"] == "llama3":
        rotary_class = type(model.model.rotary_emb)
        unscaled_frequencies, _ = rotary_class.compute_default_rope_parameters(config)
        yield "rope_freqs.weight", "F32", unscaled_frequencies / rotary_class(config).inv_freq


def _collect_tensors(model: nn.Module) -> dict[str, tuple[str, torch.Tensor]]:
    """Return (ggml type, rows) by state dict key. A tied head is omitted: llama.cpp uses the embedding."""
    tensors, seen_ids = {}, set()
    for key, tensor in get_dense_state(model).items():
        if not (key == "lm_head.weight" and id(tensor) in seen_ids):
            values = (
                downcast_losslessly(tensor if tensor.dtype in _DENSE_TYPES else tensor.float(), model)
                if tensor.ndim > 1
                else tensor.detach().float().cpu()
            )
            tensors[key] = _DENSE_TYPES[values.dtype], values
        seen_ids.add(id(tensor))
    for name, layer in find_quantized_layers(model).items():
        if not (name == "lm_head" and id(layer.quantized_weight) in seen_ids):
            q = get_cpu_quantized_tensor(layer)
            ggml_type = str(gguf_blocks.get_ggml_type_name(q.scheme)).upper()
            try:
                tensors[f"{name}.weight"] = ggml_type, gguf_blocks.encode_blocks(q)
            except ValueError as error:
                raise ValueError(f"gguf cannot hold {name}: {error}.") from None
        seen_ids.add(id(layer.quantized_weight))
    return tensors
