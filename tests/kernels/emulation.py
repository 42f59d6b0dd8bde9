"""Emulation of other CPUs: kernels take the target's code paths, with its intrinsics in portable IR."""

import contextlib
from unittest.mock import patch

from llvmlite import binding, ir

from workbench_kernels.cpu import compiler
from workbench_kernels.cpu.dense import to_bfloat16
from workbench_kernels.lanes import primitives, target
from workbench_kernels.lanes.values import (
    F32,
    I8,
    I16,
    I32,
    Value,
    call_function,
    clamp,
    concatenate,
    constant,
    get_builder,
    select,
)


def _sum_pairs(products):
    return products[::2] + products[1::2]


def _gather_lanes(entries, indices, span):
    """Select an entry for each lane from the lane's own group of `span` entries."""
    result = constant(0, entries.element_type, entries.lane_count)
    for lane in range(indices.lane_count):
        result = result.insert_lane(
            lane, entries.extract_lane((indices[lane] & span - 1) + lane // span * span)
        )
    return result


def _emulate_tbl(*registers):
    """Emulate NEON's tbl, where an out-of-range index gives zero."""
    entries, indices = concatenate(registers[:-1]), registers[-1]
    result = _gather_lanes(entries, indices, entries.lane_count)[: indices.lane_count]
    return select((indices & -entries.lane_count).equals(0), result, 0)


def _emulate_byte_dot(accumulator, a, b, unsigned=True):
    return accumulator + _sum_pairs(_sum_pairs(a.view(I8).to(I32, unsigned) * b.view(I8).to(I32)))


def _emulate_bf16_dot(accumulator, a, b):
    a, b = ((halves.view(I16).to(I32) << 16).view(F32) for halves in (a, b))
    return accumulator + _sum_pairs(a * b)


def _emulate_pmaddubsw(unsigned, signed):
    return clamp(_sum_pairs(unsigned.to(I32, unsigned=True) * signed.to(I32)), -32768, 32767).to(I16)


# Keyed by the intrinsic's name, without the width suffix.
_INSTRUCTIONS = {
    "permvar": lambda entries, indices: _gather_lanes(entries, indices, entries.lane_count),
    "permps": lambda entries, indices: _gather_lanes(entries, indices, 8),
    "vpermilvar": lambda entries, indices: _gather_lanes(entries, indices, 4),
    "pshuf": lambda entries, indices: _gather_lanes(entries, indices, 16),
    **dict.fromkeys(("pmaddw", "pmadd.wd"), lambda a, b: _sum_pairs(a.to(I32) * b.to(I32))),
    **dict.fromkeys(("pmaddubs", "pmadd.ub"), _emulate_pmaddubsw),
    "vpdpbusd": _emulate_byte_dot,
    "dpbf16ps": _emulate_bf16_dot,
    "cvtne2ps2bf16": lambda high, low: to_bfloat16(concatenate([low, high])).to(I16),
    "sdot": lambda *operands: _emulate_byte_dot(*operands, unsigned=False),
    "addp": lambda *halves: _sum_pairs(concatenate(halves)),
    "uaddlp": lambda lanes: _sum_pairs(lanes.to(I16 if lanes.element_type == I8 else I32, unsigned=True)),
    "tbl": _emulate_tbl,
}


def _emulate_call(name, result, *arguments):
    emulations = [emulate for key, emulate in _INSTRUCTIONS.items() if name.split(".", 3)[3].startswith(key)]
    if not emulations:  # AVX2's pack instructions, which the host supports
        return call_function(name, result, *arguments)
    value = emulations[0](*map(Value, arguments))
    assert value.ir.type == result
    return value.ir


def _emulate_inline_assembly(_, signature, template, constraints, arguments, side_effect):
    if not template:
        return arguments[0] if arguments else None
    element_type = {"vpaddb": I8, "vpaddw": I16, "vpaddd": I32}[template.split()[0]]
    return get_builder().bitcast(
        (Value(arguments[0]).view(element_type) + Value(arguments[1]).view(element_type)).ir,
        arguments[0].type,
    )


@contextlib.contextmanager
def _patch_target(*identity):
    """Override the target's triple, CPU name and features."""
    target._get_features.cache_clear()
    with patch.object(target, "get_identity", lambda: identity):
        yield
    target._get_features.cache_clear()


@contextlib.contextmanager
def emulate_target(*identity):
    """Emulate a target. This requires a separate process with a separate kernel cache."""
    with (
        _patch_target(*identity),
        patch.object(primitives, "call_function", _emulate_call),
        patch.object(ir.IRBuilder, "asm", _emulate_inline_assembly),
    ):
        yield


def compile_to_assembly(identity, body, *options):
    """Compile a kernel for the target with its native instructions, and return the assembly."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(identity[0]).create_target_machine(*identity[1:], opt=3)
    module = ir.Module()
    module.triple, module.data_layout = identity[0], str(machine.target_data)
    with _patch_target(*identity):
        compiler.trace_kernel(module, "kernel", body, options)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)
