"""Run a kernel's threads in lockstep. Each register is an array with one entry per thread."""

import numpy as np

from tests.cuda.simulator import warps
from tests.cuda.simulator.arithmetic import OPERATIONS, TYPES, get_source_types
from tests.cuda.simulator.hopper import WARPGROUP, HopperInstructions
from tests.cuda.simulator.memory import POISON, KernelFault, SharedMemory

_MAX_THREADS_PER_BATCH = 1 << 13
_COLLECTIVE_SIZES = dict.fromkeys(("shfl", "redux", "ldmatrix", "mma"), 32) | {
    "wgmma": WARPGROUP,
    "setmaxnreg": WARPGROUP,
}
U32, U64 = TYPES["u32"], TYPES["u64"]


def run(listing, block_count, thread_count, shared_bytes, parameters, memory, is_dependent):
    blocks_per_batch = max(1, _MAX_THREADS_PER_BATCH // thread_count)
    with np.errstate(all="ignore"):
        for first in range(0, block_count, blocks_per_batch):
            block_indices = np.arange(first, min(first + blocks_per_batch, block_count), dtype=U32)
            _Blocks(
                listing, block_indices, thread_count, shared_bytes, parameters, memory, is_dependent
            ).run()


class _Blocks(HopperInstructions):
    def __init__(self, listing, blocks, threads, shared_bytes, parameters, memory, is_dependent):
        self.listing = listing
        self.threads = threads
        self.total_thread_count = len(blocks) * threads
        self.parameters = parameters
        self.memories = {"global": memory, "shared": SharedMemory(len(blocks), threads, shared_bytes)}
        self.registers = {
            "%tid.x": np.tile(np.arange(threads, dtype=U32), len(blocks)),
            "%ntid.x": np.full(self.total_thread_count, threads, U32),
            "%ctaid.x": blocks.repeat(threads),
            "shared_memory": np.zeros(self.total_thread_count, U64),
        }
        self.reset_hopper_state(is_dependent)
        self.reconvergence_points = set(listing.labels.values())
        self.waiting = {
            0: np.ones(self.total_thread_count, bool)
        }  # program counter -> mask of the threads there

    def run(self):
        """Run the threads with the lowest program counter first, so that divergent threads reconverge."""
        while self.waiting:
            for program_counter in sorted(self.waiting):
                if (active := self._get_ready_threads(program_counter, self.waiting[program_counter])).any():
                    break
            else:
                raise KernelFault("deadlock: some threads never reach a barrier or a warp-level instruction")
            self._suspend(program_counter, self.waiting.pop(program_counter) & ~active)
            self._advance(program_counter, active)

    def _get_ready_threads(self, program_counter, threads):
        _, name, suffixes, operands, _ = instruction = self.listing.instructions[program_counter]
        if name == "mbarrier" and suffixes[0] == "try_wait":
            return self.find_ended_phases(instruction, threads)
        if name == "bar" and len(operands) == 2:
            barriers = (
                np.arange(self.total_thread_count) // self.threads * 16 + self.read(operands[0], U32) % 16
            )
            counts = np.bincount(barriers[threads], minlength=barriers.max() + 1)
            return threads & (counts[barriers] == int(operands[1]))
        group_size = (
            (32 if suffixes[0] == "warp" else self.threads)
            if name == "bar"
            else _COLLECTIVE_SIZES.get(name, 1)
        )
        return threads if group_size == 1 else threads.reshape(-1, group_size).all(1).repeat(group_size)

    def _suspend(self, program_counter, threads):
        if threads.any():
            self.waiting[program_counter] = self.waiting.get(program_counter, False) | threads

    def _advance(self, program_counter, threads):
        is_fully_active = threads.all()
        while True:
            instruction, active = self.listing.instructions[program_counter], threads
            if instruction.guard:
                active = threads & (
                    self.read(instruction.guard.lstrip("!"), TYPES["pred"]) ^ ("!" in instruction.guard)
                )
            program_counter += 1
            if instruction.name in ("bra", "ret"):
                if instruction.name == "bra":
                    self._suspend(self.listing.labels[instruction.operands[0]], active)
                return self._suspend(program_counter, threads & ~active)
            self.active, self.is_fully_active = active, is_fully_active and not instruction.guard
            try:
                getattr(self, f"do_{instruction.name}", self.compute)(instruction, *instruction.operands)
            except KernelFault as fault:
                raise KernelFault(f"{fault}, at `{instruction.text}`") from None
            if program_counter in self.reconvergence_points or not (
                is_fully_active or self._get_ready_threads(program_counter, threads) is threads
            ):
                return self._suspend(program_counter, threads)

    def read(self, name, dtype):
        result = self.registers.get(name)
        if result is None:
            result = self.registers[name] = np.full(self.total_thread_count, _parse_literal(name), U64)
        if result.itemsize != dtype.itemsize:
            result = (result.view(f"u{result.itemsize}") if result.dtype.kind == "f" else result).astype(
                f"u{dtype.itemsize}"
            )
        return result != 0 if dtype.kind == "b" != result.dtype.kind else result.view(dtype)

    def write(self, name, value):
        self.registers[name] = (
            value if self.is_fully_active else np.where(self.active, value, self.read(name, value.dtype))
        )

    def compute(self, instruction, target, *sources):
        _, name, suffixes, *_ = instruction
        values = map(self.read, sources, get_source_types(name, suffixes, len(sources)))
        self.write(target, OPERATIONS[name](suffixes, *values))

    def _gather(self, names, dtype):
        """Read registers into a [thread][register] array."""
        return np.stack([self.read(name, dtype) for name in _as_tuple(names)], 1)

    def _scatter(self, names, values):
        for name, value in zip(_as_tuple(names), np.ascontiguousarray(values.T), strict=True):
            self.write(name, value)

    def do_mov(self, instruction, target, source):
        size = TYPES[instruction.suffixes[0]].itemsize
        if isinstance(target, str) and isinstance(source, str):
            return self.write(target, self.read(source, TYPES[instruction.suffixes[0]]))
        words = self._gather(source, np.dtype(f"u{size // len(_as_tuple(source))}"))
        return self._scatter(target, words.view(f"u{size // len(_as_tuple(target))}"))

    def do_cvta(self, instruction, target, source):
        assert instruction.suffixes == ("param", "u64")
        self.write(target, self.read(source, U64))

    def check_global_access(self):
        if not self.may_access_global[self.active].all():
            raise KernelFault(
                "a dependent launch accesses global memory before it waits for the previous kernel"
            )

    def _get_addresses(self, operand, mask=None):
        """Return the threads of `mask`, by default the active ones, and their addresses."""
        base, _, offset = operand.strip("[]").partition("+")
        threads = np.flatnonzero(self.active if mask is None else mask)
        dtype = U64 if base.startswith("%rd") else U32
        return threads, self.read(base, dtype)[threads].astype(np.int64) + int(offset or 0)

    def do_ld(self, instruction, target, address_operand):
        space, dtype = instruction.suffixes[0], TYPES[instruction.suffixes[-1]]
        result = np.zeros((self.total_thread_count, len(_as_tuple(target))), dtype)
        threads, addresses = self._get_addresses(address_operand)
        if space == "param":
            result[:] = np.frombuffer(self.parameters, dtype, result.shape[1], addresses[0])
        else:
            if space == "global":
                self.check_global_access()
            result[threads] = self.memories[space].load(threads, addresses, result[0].nbytes).view(dtype)
        self._scatter(target, result)

    def do_st(self, instruction, address_operand, source):
        threads, addresses = self._get_addresses(address_operand)
        if instruction.suffixes[0] == "global":
            self.check_global_access()
        data = self._gather(source, TYPES[instruction.suffixes[-1]])[threads].view(np.uint8)
        self.memories[instruction.suffixes[0]].store(threads, addresses, data)

    def do_red(self, instruction, address_operand, source):
        (space, operation, dtype) = instruction.suffixes
        (threads, addresses) = self._get_addresses(address_operand)
        assert operation == "max"
        self.memories[space].atomic_max(threads, addresses, self.read(source, TYPES[dtype])[threads])

    def do_cp(self, instruction, *operands):
        shared, action = self.memories["shared"], instruction.suffixes[1]
        if action == "bulk" and instruction.suffixes[2] == "tensor":
            return self.copy_tensor_box(*operands)
        if action == "bulk":  # a prefetch, which only needs a bounds check
            threads, starts = self._get_addresses(operands[0])
            ends = starts + self.read(operands[1], U32)[threads] - 16
            return self.memories["global"].load(threads, np.concatenate([starts, ends]), 16)
        if action == "commit_group":
            return shared.commit_group(self.active)
        if action == "wait_group":
            return shared.wait(self.active, int(operands[0]))
        (threads, targets), (_, sources) = map(self._get_addresses, operands[:2])
        sizes, data = self.read(operands[3], U32)[threads], np.zeros((len(threads), 16), np.uint8)
        assert operands[2] == "16"
        self.check_global_access()
        assert np.isin(sizes, (0, 16)).all()
        if (is_valid := sizes > 0).any():
            data[is_valid] = self.memories["global"].load(threads, sources[is_valid], 16)
        return shared.start_copy(threads, targets, data)

    def do_bar(self, instruction, barrier_index, thread_count=None):
        if thread_count:
            self.memories["shared"].synchronize_group(self.active)
        elif instruction.suffixes[0] != "warp":
            self.memories["shared"].barrier(self.active[:: self.threads])

    def do_shfl(self, instruction, target, source, distance, *clamp_and_mask):
        assert clamp_and_mask == ("31", "-1")
        values, lanes = (self.read(operand, U32).reshape(-1, 32) for operand in (source, distance))
        self.write(target, warps.shuffle(instruction.suffixes[1], values, lanes).ravel())

    def do_redux(self, instruction, target, source, mask):
        assert (instruction.suffixes[2], mask) == ("u32", "-1")
        self.write(
            target, warps.reduce(instruction.suffixes[1], self.read(source, U32).reshape(-1, 32)).ravel()
        )

    def do_ldmatrix(self, instruction, targets, address_operand):
        assert instruction.suffixes == ("sync", "aligned", "m8n8", "x4", "shared", "b16")
        (threads, starts) = self._get_addresses(address_operand)
        result = np.zeros((self.total_thread_count, 4), U32)
        if (starts % 16).any():
            raise KernelFault("misaligned access to shared memory")
        for matrix in range(4):
            addresses = warps.get_matrix_addresses(starts.reshape(-1, 32), matrix).ravel()
            result[threads, matrix] = self.memories["shared"].load(threads, addresses, 4).view(U32)[:, 0]
        self._scatter(targets, result)

    def do_mma(self, instruction, targets, *operands):
        dtypes = U32, U32, TYPES[instruction.suffixes[5]]
        by_warp = (
            self._gather(operand, dtype).reshape(-1, 32, len(operand))
            for operand, dtype in zip(operands, dtypes, strict=True)
        )
        self._scatter(targets, warps.multiply(instruction.suffixes, *by_warp).reshape(-1, 4))


def _as_tuple(names):
    return (names,) if isinstance(names, str) else names


def _parse_literal(text):
    """Return a literal's bits, or the poison pattern for a register that was never written."""
    if text.endswith("_param_0"):
        return 0
    if text[0] not in "-0123456789":
        return POISON * 0x0101010101010101
    return (int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)) % (1 << 64)
