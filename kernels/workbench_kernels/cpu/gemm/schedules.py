"""The heuristic schedule for a GEMM that has not been tuned."""

from workbench_kernels.cpu.gemm.blocking import PANELS_PER_STRIP, Schedule
from workbench_kernels.cpu.gemm.microkernel import MicrokernelCosts
from workbench_kernels.lanes import target
from workbench_kernels.lanes.values import WIDTH

_BLOCK_BYTES = 16 << 10  # half of a small L1 cache
_LARGE_M, _MAX_WORK_ITEM_ROWS = 64, 256
_MIN_STEPS_PER_THREAD = 20_000  # vector steps that amortize waking another thread
_MIN_STREAMING_WORDS = 32
_UNBLOCKED = 1 << 30


def get_max_accumulators() -> int:
    """Return how many 16-lane accumulators fit in registers together with their operands."""
    return {16: 24, 8: 6}.get(target.get_register_lane_count(), 6 if target.has_features("neon") else 3)


def build_default_schedule(
    m: int, n: int, word_count: int, costs: MicrokernelCosts, threads: int
) -> Schedule:
    panel_count = -(-n // WIDTH)
    # A GEMV is memory-bound, and one long stream is fastest if decoding can sustain its rate.
    is_streaming = (
        m == 1
        and word_count >= _MIN_STREAMING_WORDS
        and get_max_accumulators() == 24
        and not costs.needs_spare_registers
    )
    tile_rows, tile_panels, staged = (1, 1, False) if is_streaming else _select_register_tile(m, costs)
    threads = max(
        1, min(threads, m * panel_count * word_count * costs.operands_per_word // _MIN_STEPS_PER_THREAD)
    )

    tile_count = -(-panel_count // tile_panels)
    # Every thread packs the rows that it uses, so a large m is split first.
    is_uneven = tile_count % threads and tile_count < 8 * threads and m >= _LARGE_M
    row_splits = min(threads, m // tile_rows) if tile_count < 2 * threads or is_uneven else 1
    m_block_count = max(-(-m // _MAX_WORK_ITEM_ROWS), row_splits)
    n_block_count = 1 if threads == 1 else min(tile_count, -(-8 * threads // m_block_count))
    piece_panels = -(-tile_count // n_block_count) * tile_panels
    if panel_count >= PANELS_PER_STRIP * threads:
        piece_panels += -piece_panels % PANELS_PER_STRIP

    # A CPU with enough registers for wide tiles also has a larger L1 cache. With small m, part of that cache
    # is needed for the next block's weights, which are then the bottleneck.
    has_large_l1 = tile_panels == 4 and (m >= _LARGE_M or not staged)
    block_words = _BLOCK_BYTES * (2 if has_large_l1 else 1) // (4 * WIDTH * tile_panels)
    block_words = (
        block_words // costs.operands_per_word
        if staged
        else _UNBLOCKED
        if m == tile_rows
        else 2 * block_words
    )
    unroll = (2 if costs.uses_winograd else 4) if staged else 4 if is_streaming else 1
    piece_rows = -(-m // m_block_count)
    return Schedule(
        tile_rows, tile_panels, unroll, staged, block_words, piece_rows, piece_panels, True, threads
    )


def _select_register_tile(m: int, costs: MicrokernelCosts) -> tuple[int, int, bool]:
    """Return the tile's rows and panels, and whether m is large enough to amortize staging the weights."""
    accumulator_count = get_max_accumulators()
    max_height = min(accumulator_count, 4 if costs.needs_spare_registers else 6)
    staged = m > min(accumulator_count, 8) and not (costs.decodes_cheaply and m <= 16)
    height = m
    if m > min(accumulator_count, 8) or (m > max_height and costs.decodes_cheaply):
        # Each row below `max_height` costs about 3% in additional loads.
        heights = range(max_height, max(max_height - 3, 2), -1)
        height = min(
            heights,
            key=lambda candidate: -(-m // candidate) * candidate * (1 + 0.03 * (max_height - candidate)),
        )
    if accumulator_count <= 6 and not staged:
        accumulator_count = 2  # decoding needs the rest of the 16 registers
    return (
        height,
        next(
            panel_count
            for panel_count in (4, 2, 1)
            if panel_count == 1 or panel_count * height <= accumulator_count
        ),
        staged,
    )
