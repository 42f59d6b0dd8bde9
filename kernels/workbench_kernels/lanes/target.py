"""The target CPU of numba's compiler, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override."""

from functools import cache

from llvmlite import binding
from numba.core.registry import cpu_target

_SUM_OF_SQUARES = """
define i32 @squares(<16 x i8> %bytes) {
  %wide = sext <16 x i8> %bytes to <16 x i32>
  %squares = mul <16 x i32> %wide, %wide
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %squares)
  ret i32 %sum
}
"""


@cache
def get_identity() -> tuple[str, str, str]:
    """Return the target's triple, CPU name and feature list."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


@cache
def _get_features() -> frozenset[str]:
    enabled = {feature[1:] for feature in get_identity()[2].split(",") if feature.startswith("+")}
    if get_identity()[0].startswith(("aarch64", "arm64")):
        enabled |= {"neon", "dotprod"} if _compiles_to_sdot() else {"neon"}
    return frozenset(enabled)


def _compiles_to_sdot() -> bool:
    """Detect Arm's dot product, which LLVM infers from the CPU name and omits from the feature list."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(get_identity()[0]).create_target_machine(*get_identity()[1:])
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_SUM_OF_SQUARES))


def has_features(*features: str) -> bool:
    return _get_features().issuperset(features)


def is_x86() -> bool:
    return get_identity()[0].startswith("x86_64")


def has_avx512() -> bool:
    return has_features("avx512f", "avx512bw", "avx512vl")


def has_float16_conversion() -> bool:
    return has_features("f16c") or has_features("neon")


def get_register_lane_count() -> int:
    """Return the number of 32-bit lanes in one register."""
    return 16 if has_avx512() else 8 if has_features("avx2") else 4


def describe_instruction_set() -> str:
    """Return a display name for the widest instruction set that the kernels use."""
    if has_avx512():
        return "AVX-512" + " VNNI" * has_features("avx512vnni")
    if has_features("avx2"):
        return "AVX2" + " VNNI" * has_features("avxvnni")
    return "NEON" + " with dot products" * has_features("dotprod") if has_features("neon") else "portable"
