"""Derive the role, the out x in layout and the name of an ONNX constant from the nodes that consume it."""

import re
from math import prod

from workbench.sources.onnx_dataflow import Dataflow, Node, Use
from workbench.sources.roles import Role
from workbench.sources.tensors import TensorEntry
from workbench.sources.weights import permute_entry, reshape_entry, transpose_entry

# Input indices by operator, for ONNX's own operators and onnxruntime's.
_EMBEDDING_INPUTS = {"Gather": (0,), "EmbedLayerNormalization": (2, 3, 4)}
_MATMUL_OPERATORS = ("MatMul", "FusedMatMul", "TransposeMatMul", "Gemm", "FusedGemm", "GemmFastGelu")
_CONVOLUTION_OPERATORS = ("Conv", "FusedConv", "DeformConv", "NhwcConv", "NhwcFusedConv")
_TRANSPOSED_CONVOLUTION_OPERATORS = ("ConvTranspose", "ConvTransposeWithDynamicPads")
_RECURRENT_OPERATORS = ("LSTM", "GRU", "RNN")
_OUT_BY_IN_INPUTS = dict.fromkeys(_RECURRENT_OPERATORS, (1, 2)) | {"MoE": (2, 4, 6)}
_IN_BY_OUT_INPUTS = {
    **dict.fromkeys(("Attention", "PackedAttention", "DecoderMaskedSelfAttention"), (1,)),
    "DecoderAttention": (2, 3),
    "LongformerAttention": (1, 4),
}
_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# The names that torch's two exporters, tf2onnx and graph optimizers generate for computed tensors.
_GENERATED_NAME = re.compile(
    r"onnx::.*|/.*_output_\d+.*|const_fold_opt_.*|(_v_|val_|ortshared_.*)?\d+|(t|permute|transpose)(_\d+)?"
)


def classify_weight(uses: list[Use]) -> tuple[Role, Use | None]:
    """Return the role and, for a weight, the node that applies it with the entry as out x in."""
    uses = [use for use in uses if len(use.entry.shape) > 1]
    lookups = [use for use in uses if use.input_index in _EMBEDDING_INPUTS.get(use.node.operator, ())]
    weight_uses = [use._replace(entry=entry) for use in uses if (entry := _orient_weight(use))]
    # A tied output head counts as its embedding, as in a module.
    if any(_is_token_lookup(use) for use in lookups) or (lookups and not weight_uses):
        return Role.EMBEDDING, None
    return (Role.LINEAR, weight_uses[0]) if weight_uses else (Role.OTHER, None)


def _is_token_lookup(use: Use) -> bool:
    return len(use.entry.shape) == 2 and not use.node.has_constant_inputs


def _orient_weight(use: Use) -> TensorEntry | None:
    """Return the entry as out x in, or None if this input of the operator is not a weight."""
    node, input_index, entry = use
    if node.operator in _MATMUL_OPERATORS and input_index < 2:
        if len(entry.shape) > 2 and max(entry.shape) == prod(entry.shape):  # a vector of rotary frequencies
            return None
        flag = node.get_attribute(f"trans{'AB'[input_index]}")
        return transpose_entry(entry) if (input_index == 1) != bool(flag and flag.i) else entry
    if node.operator in _CONVOLUTION_OPERATORS and input_index == 1:
        return reshape_entry(entry, (entry.shape[0], prod(entry.shape[1:])))
    if node.operator in _TRANSPOSED_CONVOLUTION_OPERATORS and input_index == 1:
        return _orient_transposed_convolution(node, entry)
    if node.operator == "Einsum":
        return _orient_einsum_operand(use)
    if input_index in _IN_BY_OUT_INPUTS.get(node.operator, ()):
        return transpose_entry(entry)
    if input_index in _OUT_BY_IN_INPUTS.get(node.operator, ()) or node.proto.domain not in _KNOWN_DOMAINS:
        return entry  # a custom operator's layout is unknown, so its matrices stay as stored
    return None


def _orient_transposed_convolution(node: Node, entry: TensorEntry) -> TensorEntry:
    """Convert the stored shape (in, out / groups, *kernel) to out x in."""
    group_count = attribute.i if (attribute := node.get_attribute("group")) else 1
    input_count, group_output_count, *kernel_shape = entry.shape
    if group_count < 1 or input_count % group_count:
        raise ValueError(f"group={group_count} does not divide the {input_count} input channels")
    group_input_count, kernel_size = input_count // group_count, prod(kernel_shape)
    grouped = reshape_entry(entry, (group_count, group_input_count, group_output_count, kernel_size))
    shape = (group_count * group_output_count, group_input_count * kernel_size)
    return reshape_entry(permute_entry(grouped, (0, 2, 1, 3)), shape)


def _orient_einsum_operand(use: Use) -> TensorEntry | None:
    """Merge the axes that are summed over into the last one."""
    equation = use.node.get_attribute("equation").s.decode().replace(" ", "")
    operands, arrow, output = equation.partition("->")
    terms, shape = operands.split(","), use.entry.shape
    term = terms.pop(use.input_index)
    labels = term.replace("...", "." * (len(shape) - len(term.replace("...", ""))))
    if len(labels) != len(shape):  # a slice or a squeeze changed the rank
        return use.entry
    shared_labels = set("".join(terms)) - {"."} - set(output if arrow else "")
    input_axes = [axis for axis, label in enumerate(labels) if label in shared_labels]
    output_axes = [axis for axis in range(len(shape)) if axis not in input_axes]
    if not input_axes:
        return None
    merged_shape = (*([shape[axis] for axis in output_axes] or [1]), prod(shape[axis] for axis in input_axes))
    return reshape_entry(permute_entry(use.entry, (*output_axes, *input_axes)), merged_shape)


def derive_weight_name(stored_name: str, use: Use, dataflow: Dataflow) -> str:
    """Return the source model's name for a weight whose stored name an exporter generated."""
    if not _GENERATED_NAME.fullmatch(stored_name):
        return stored_name
    layer_name, bias_name = get_layer_name(use.node), _find_bias_name(use.node, dataflow)
    if use.node.operator in _RECURRENT_OPERATORS:
        layer_index = re.search(r"/[A-Z]+_(\d+)$", use.node.proto.name)
        parameter = f"weight_{'ih' if use.input_index == 1 else 'hh'}_l{layer_index[1] if layer_index else 0}"
        return f"{layer_name}.{parameter}".removeprefix(".")
    # Exporters merge equal initializers, so a bias may carry another layer's name.
    if bias_name and bias_name.startswith(f"{layer_name}." if layer_name else ""):
        return bias_name.removesuffix("bias") + "weight"
    if layer_name:
        return f"{layer_name}.weight"
    node_name = use.node.proto.name.strip("/")
    return f"{node_name}.weight" if node_name else stored_name


def get_layer_name(node: Node) -> str:
    """Return the path of the module that a node was traced from, or an empty string."""
    for entry in node.proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # the repr of [root, ..., module path, node name]
            return "".join(re.findall(r"'([^']*)'", entry.value)[-2:-1])
    # In "/encoder/layer1/layer1.0/conv/Conv", a scope repeats the name of a container that precedes it.
    scopes = node.proto.name.strip("/").split("/")[:-1]
    return ".".join(
        scope
        for scope, next_scope in zip(scopes, [*scopes[1:], ""], strict=False)
        if not next_scope.startswith(f"{scope}.")
    )


def _find_bias_name(node: Node, dataflow: Dataflow) -> str | None:
    """Return the name of the node's bias, which exporters preserve because they do not transpose it."""
    consumers = [consumer for output in node.outputs for consumer, _ in dataflow.consumers.get(output, ())]
    nodes = [node, *(consumer for consumer in consumers if consumer.operator == "Add")]
    names = (value.name for candidate in nodes for value in candidate.inputs)
    return next((name for name in names if re.search(r"(^|[._])bias$", name)), None)
