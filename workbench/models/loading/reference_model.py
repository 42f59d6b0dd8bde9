"""The unquantized model, as a float32 copy that can be hooked and run without affecting the caller's."""

import copy
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import nn

from workbench.models.loading.adapters import get_base_model
from workbench.models.loading.batches import Batch
from workbench.models.loading.experts import split_experts
from workbench.models.loading.fingerprint import compute_fingerprint
from workbench.models.loading.layers import find_layers, get_own_tensors
from workbench.models.loading.pretrained import (
    ModelSource,
    get_model_name,
    get_pinned_name,
    get_revision,
    load_model,
    load_tokenizer,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
OUTPUT_KINDS = ("logits", "features")


def isolate_grad_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `function` under `no_grad`, without autocast or inference mode, so it can enable gradients."""

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return wrapper


class ModelOutput(NamedTuple):
    values: torch.Tensor  # samples x positions x classes or features
    are_logits: bool


class ReferenceModel:
    """The model that layers are calibrated on and that quantized models are compared with.

    Attributes:
        original: the caller's module, or the checkpoint as it was loaded, with any experts split.
        model: a float32 CPU copy in evaluation mode. It shares the weights that needed no conversion.
    """

    def __init__(self, source: ModelSource, tokenizer: Any = None, outputs: str | None = None) -> None:
        if outputs not in (None, *OUTPUT_KINDS):
            raise ValueError(f"outputs must be 'logits' or 'features', got {outputs!r}.")
        self.name, self._outputs = get_model_name(source), outputs
        self.original = split_experts(load_model(source))
        if getattr(getattr(self.original, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError(
                f"{self.name} has a PEFT adapter that prepends virtual tokens, so its positions do not match "
                "the data's. Calibrate and evaluate model.get_base_model() instead."
            )
        find_layers(self.original)  # raises if the model is quantized or its weights are not loaded
        self.revision = get_revision(self.original)
        # The `model` argument that reproduces a measurement.
        self.source = source if isinstance(source, nn.Module) else get_pinned_name(self.original) or source
        self.model: Any = copy_as_float32(self.original)
        self.layers = {layer.name: layer for layer in find_layers(self.model)}
        self._tokenizer = tokenizer

    @property
    def is_language_model(self) -> bool:
        """Whether the model is a causal language model from transformers."""
        model = self.model
        can_generate = hasattr(model, "can_generate") and model.can_generate()
        return bool(
            can_generate and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
        )

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.original, self._tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.model)

    @property
    def base_model(self) -> Any:
        """`model` without a PEFT wrapper."""
        return get_base_model(self.model)

    @property
    def text_config(self) -> Any:
        config: Any = getattr(self.model, "config", None)
        return config.get_text_config() if hasattr(config, "get_text_config") else config

    @property
    def vocabulary_size(self) -> int:
        """The number of rows in the input embedding, or 0 if the model does not expose one."""
        try:
            return len(self.model.get_input_embeddings().weight)
        except (AttributeError, NotImplementedError):
            return 0

    @property
    def pad_token_id(self) -> int:
        """The config's pad token, or 0. Only sequence classifiers need it, to locate the last token."""
        token_id = getattr(self.text_config, "pad_token_id", None)
        return token_id if isinstance(token_id, int) and 0 <= token_id < self.vocabulary_size else 0

    def find_pad_token_id(self) -> int | None:
        """Return the tokenizer's pad token, or else the EOS token, which users commonly pad with."""
        try:
            sources = self.tokenizer, self.text_config
        except (ImportError, ValueError):
            sources = self.text_config, None
        names = "pad_token_id", "eos_token_id"
        token_ids = (getattr(source, name, None) for name in names for source in sources)
        return next((token_id for token_id in token_ids if isinstance(token_id, int)), None)

    def run_forward(self, batch: Batch, model: nn.Module | None = None) -> Any:
        # A model that begins with an in-place operation would change the batch for the next call.
        args = [x.clone() if torch.is_tensor(x) else x for x in batch.args]
        kwargs = {"use_cache": False} if self.is_language_model else {}
        model = self.model if model is None else model
        reset_position_offsets(model)
        return model(*args, **kwargs | dict(batch.kwargs))

    def compute_output(self, batch: Batch, model: nn.Module | None = None) -> ModelOutput:
        result = self.run_forward(batch, model)
        is_mapping = isinstance(result, Mapping)
        values = _find_first_float_tensor(result["logits"] if is_mapping and "logits" in result else result)
        if values is None:
            raise ValueError(f"{self.name} must return a float tensor, got a {type(result).__name__}.")
        if values.shape[:1] != (len(batch),):
            raise ValueError(
                f"{self.name} returns the shape {tuple(values.shape)} for {len(batch)} samples; "
                "its inputs and its output must have the batch as their first axis."
            )
        has_classes = values.ndim in (2, 3) and values.shape[-1] > 1
        may_be_logits = not is_mapping or any("logits" in name for name in result)
        are_logits = has_classes and may_be_logits if self._outputs is None else self._outputs == "logits"
        if are_logits and not has_classes:
            raise ValueError(
                f"outputs='logits' requires the shape (samples, [positions,] classes), "
                f"got {tuple(values.shape)}."
            )
        return ModelOutput(values if values.ndim == 3 else values.reshape(len(values), 1, -1), are_logits)


def reset_position_offsets(model: nn.Module) -> None:
    """Clear the offsets that Qwen2-VL keeps from its last image batch and would apply to the next text."""
    for module in model.modules():
        if "rope_deltas" in vars(module):
            vars(module)["rope_deltas"] = None


def copy_as_float32(model: nn.Module) -> nn.Module:
    """Copy `model` to float32 on the CPU, in evaluation mode. Tensors that need no conversion are shared."""
    memo: dict[int, Any] = {}  # deepcopy's memo
    copies_by_memory: dict[Hashable, torch.Tensor] = {}
    for module in model.modules():
        for x in get_own_tensors(module):
            memory_key = x.device, x.data_ptr(), x.shape, x.stride(), x.dtype
            if memory_key not in copies_by_memory:
                dtype = torch.float32 if x.is_floating_point() else x.dtype
                copies_by_memory[memory_key] = x.detach().to("cpu", dtype, copy=x.is_inference())
            shared = copies_by_memory[memory_key]
            memo[id(x)] = nn.Parameter(shared, False) if isinstance(x, nn.Parameter) else shared
    return copy.deepcopy(model, memo).eval()


def _find_first_float_tensor(result: Any) -> torch.Tensor | None:
    if isinstance(result, torch.Tensor):
        return result if result.is_floating_point() and result.ndim else None
    parts = (
        result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple | list) else ()
    )
    return next((tensor for tensor in map(_find_first_float_tensor, parts) if tensor is not None), None)
