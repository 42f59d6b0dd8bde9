"""The instructions of sm_90: dependent launch, mbarriers, TMA copies and `wgmma`."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tests.cuda.simulator import tma, warps
from tests.cuda.simulator.arithmetic import TYPES
from tests.cuda.simulator.memory import KernelFault

U32, U64 = TYPES["u32"], TYPES["u64"]
WARPGROUP = 128


@dataclass
class _Mbarrier:
    arrival_count: int
    pending_arrivals: int
    pending_bytes: int = 0
    phase: int = 0
    copied_words: dict = field(default_factory=lambda: defaultdict(list))  # by phase

    def update(self, arrivals, byte_count):
        self.pending_arrivals -= arrivals
        self.pending_bytes += byte_count
        if self.pending_arrivals < 0:
            raise KernelFault("too many arrivals at an mbarrier")
        if self.pending_arrivals == self.pending_bytes == 0:
            self.phase, self.pending_arrivals = self.phase + 1, self.arrival_count


class HopperInstructions:
    """The sm_90 mixin of `_Blocks`. Copies and MMAs complete at once, and their visibility is tracked."""

    def reset_hopper_state(self, is_dependent):
        self.mbarriers = {}
        self.has_pending_wgmma = np.zeros(self.total_thread_count, bool)
        self.may_access_global = np.full(self.total_thread_count, not is_dependent)

    def do_griddepcontrol(self, instruction):
        self.may_access_global |= self.active & (instruction.suffixes == ("wait",))

    def do_fence(self, instruction, *operands):
        """Do nothing: `fence`, `prefetch` and `setmaxnreg` change no value."""

    do_prefetch = do_setmaxnreg = do_fence

    def _group_by_mbarrier(self, operand, threads):
        """Yield the key of each mbarrier that `threads` name, with its threads."""
        threads, addresses = self._get_addresses(operand, threads)
        keys = threads // self.threads << 32 | addresses
        for key in np.unique(keys):
            yield key, threads[keys == key]

    def find_ended_phases(self, instruction, threads):
        """Return the threads whose `try_wait` succeeds. The others block, so a deadlock is detected."""
        has_ended, parities = np.zeros(self.total_thread_count, bool), self.read(instruction.operands[2], U32)
        for key, waiting in self._group_by_mbarrier(instruction.operands[1], threads):
            if key not in self.mbarriers:
                raise KernelFault("wait on an mbarrier that nothing initialized")
            has_ended[waiting] = parities[waiting] != self.mbarriers[key].phase % 2
        return has_ended

    def do_mbarrier(self, instruction, *operands):
        action, shared = instruction.suffixes[0], self.memories["shared"]
        for key, threads in self._group_by_mbarrier(operands[action != "init"], self.active):
            if action == "init":
                self.mbarriers[key] = _Mbarrier(int(operands[1]), int(operands[1]))
            elif action == "arrive":
                if self.has_pending_wgmma[threads].any():
                    raise KernelFault("a stage is released while wgmma may still read it")
                shared.release_reads(threads)
                self.mbarriers[key].update(len(threads), sum(map(int, operands[2:])) * len(threads))
            else:
                mbarrier = self.mbarriers[key]
                for words in mbarrier.copied_words[mbarrier.phase - 1]:
                    shared.make_copy_visible(threads, words)
        if action == "try_wait":
            self.write(operands[0], np.ones(self.total_thread_count, bool))

    def copy_tensor_box(self, target, source, mbarrier_operand):
        tensor_map, *coordinates = re.findall(r"[^\[\]{},\s]+", source)
        self.check_global_access()
        for key, (thread,) in self._group_by_mbarrier(mbarrier_operand, self.active):
            vectors, is_swizzled = tma.read_box(
                self.parameters[int(self.read(tensor_map, U64)[thread]) :],
                [int(self.read(name, TYPES["s32"])[thread]) for name in coordinates],
                self.memories["global"],
            )
            (start,) = self._get_addresses(target, np.arange(self.total_thread_count) == thread)[1]
            if start % (1024 if is_swizzled else 128):
                raise KernelFault("misaligned target of a TMA copy")
            addresses = start + 16 * np.arange(len(vectors))
            addresses = tma.swizzle(addresses) if is_swizzled else addresses
            mbarrier = self.mbarriers[key]
            mbarrier.copied_words[mbarrier.phase].append(
                self.memories["shared"].copy_box(thread, addresses, vectors)
            )
            mbarrier.update(0, -vectors.nbytes)

    def do_wgmma(self, instruction, *operands):
        action = instruction.suffixes[0]
        if action == "wait_group":
            assert operands == ("0",)
            self.has_pending_wgmma &= ~self.active
        if action != "mma_async":
            return
        targets, a_registers, descriptor, accumulates, *signs_and_transposition = operands
        assert signs_and_transposition in ([], ["1", "1"], ["1", "1", "0"])
        shape, accumulator_type, a_type, b_type, *operation = instruction.suffixes[3:]
        row_count, k = map(int, re.fullmatch(r"m64n(\d+)k(\d+)", shape).groups())
        threads, dtype = np.flatnonzero(self.active), TYPES[accumulator_type]
        b = self._load_b_fragments(threads, self.read(descriptor, U64)[threads].astype(np.int64), row_count)
        a = self._gather(a_registers, U32)[threads].reshape(-1, 1, 32, 4).repeat(row_count // 8, 1)
        results = (
            self._gather(targets, dtype)
            if int(accumulates)
            else np.zeros((self.total_thread_count, len(targets)), dtype)
        )
        accumulators = results[threads].reshape(-1, 32, row_count // 8, 4).swapaxes(1, 2)
        suffixes = "", "", f"m16n8k{k}", "row", "col", accumulator_type, a_type, b_type, "", *operation
        accumulators = warps.multiply(suffixes, a.reshape(-1, 32, 4), b, accumulators.reshape(-1, 32, 4))
        results[threads] = (
            accumulators.reshape(-1, row_count // 8, 32, 4).swapaxes(1, 2).reshape(len(threads), -1)
        )
        self._scatter(targets, results)
        self.has_pending_wgmma |= self.active

    def _load_b_fragments(self, threads, descriptors, row_count):
        """Read b as `mma.sync` would hold it, [warp and tile of eight rows][lane][register].

        CuTe's K-major layout with the 128-byte swizzle is ((8, m), (16 bytes, 2)) with the strides
        ((128 bytes, the descriptor's stride), (1, 16 bytes)).
        """
        if (descriptors.reshape(-1, WARPGROUP) != descriptors[::WARPGROUP, None]).any():
            raise KernelFault("the threads of a warpgroup pass different descriptors")
        assert (descriptors >> 49 == 1 << 13).all(), "only the 128-byte swizzle without a base offset"
        start, stride = ((descriptors >> shift & 0x3FFF) * 16 for shift in (0, 32))
        lane_start = start + threads % 32 // 4 * 128 + threads % 4 * 4
        addresses = (
            lane_start[:, None, None] + (stride[:, None] * np.arange(row_count // 8))[..., None] + [0, 16]
        )
        words = self.memories["shared"].load(
            threads.repeat(row_count // 4), tma.swizzle(addresses).ravel(), 4
        )
        return words.view(U32).reshape(-1, 32, row_count // 8, 2).swapaxes(1, 2).reshape(-1, 32, 2)
