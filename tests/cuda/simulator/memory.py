"""Global and shared memory that raise on accesses whose behaviour is undefined on a GPU."""

import bisect
import ctypes

import numpy as np

POISON = 0x55


class KernelFault(AssertionError):
    """An operation of the kernel has undefined behaviour."""


def _check(condition, message):
    if not np.all(condition):
        raise KernelFault(message)


class GlobalMemory:
    def __init__(self, allocations):
        """Each allocation is (device address, host address, size)."""
        self._allocations = sorted(allocations)

    def _locate(self, addresses, size):
        """Return the allocation as items, and the item indices. All `addresses` must be in one allocation."""
        _check(addresses % size == 0, "misaligned access to global memory")
        index = bisect.bisect(self._allocations, (int(addresses.min()), 1 << 64)) - 1
        _check(index >= 0, "access outside every array of the GPU")
        start, host, length = self._allocations[index]
        _check(int(addresses.max()) + size <= start + length, "access outside every array of the GPU")
        data = np.frombuffer((ctypes.c_char * length).from_address(host), np.uint8)
        return data[: length - length % size].reshape(-1, size), (addresses - start) // size

    def load(self, threads, addresses, size):
        items, index = self._locate(addresses, size)
        return items[index]

    def store(self, threads, addresses, data):
        items, index = self._locate(addresses, data.shape[1])
        items[index] = data
        _check(items[index] == data, "two threads store different values at one address")

    def atomic_max(self, threads, addresses, values):
        items, index = self._locate(addresses, values.itemsize)
        np.maximum.at(items.view(values.dtype)[:, 0], index, values)


class SharedMemory:
    """Shared memory with race detection: between barriers, a written word belongs to its writer."""

    _NO_THREAD, _MULTIPLE_THREADS, _ATOMICS = -1, -2, -3

    def __init__(self, blocks, threads, size):
        self._threads, self._size, self._uses_tma = threads, size, False
        self._data = np.full(blocks * size, POISON, np.uint8).view(np.uint32)
        self._writer, self._reader = np.full((2, len(self._data)), self._NO_THREAD, np.int32)
        self._written, self._in_flight = np.zeros((2, len(self._data)), bool)
        # Warp bitmasks for TMA: the warps that have not waited for a word's copy, or not released a read.
        self._unsynchronized_warps, self._reading_warps = np.zeros((2, len(self._data)), np.uint32)
        self._copies, self._committed_group_counts = [], np.zeros(blocks * threads, int)

    def _get_word_indices(self, threads, addresses, size):
        _check(addresses % max(4, size) == 0, "misaligned access to shared memory")
        _check(addresses + size <= self._size, "access outside shared memory")
        words = ((threads // self._threads * self._size + addresses) // 4)[:, None] + np.arange(size // 4)
        _check(~self._in_flight[words], "access to a copy that has not been waited for")
        return words, np.broadcast_to(threads[:, None], words.shape)

    def load(self, threads, addresses, size):
        words, accessors = self._get_word_indices(threads, addresses, size)
        _check(self._written[words], "read of shared memory that nothing wrote")
        warp_bits = self._get_warp_bits(accessors)
        _check(
            self._unsynchronized_warps[words] & warp_bits == 0,
            "access to a copy that has not been waited for",
        )
        if self._uses_tma:
            np.bitwise_or.at(self._reading_warps, words, warp_bits)
        writer, reader = self._writer[words], self._reader[words]
        _check(
            (writer == self._NO_THREAD) | (writer == accessors), "race: a read after a write, with no barrier"
        )
        self._reader[words] = accessors
        self._reader[
            words[(self._reader[words] != accessors) | ((reader != self._NO_THREAD) & (reader != accessors))]
        ] = self._MULTIPLE_THREADS
        return self._data[words].view(np.uint8)

    def _record_write(self, words, accessors):
        for earlier in (self._writer[words], self._reader[words]):
            _check(
                (earlier == self._NO_THREAD) | (earlier == accessors),
                "race: a write after an access, with no barrier",
            )
        self._writer[words] = accessors
        _check(self._writer[words] == accessors, "race: two threads write one word")

    def store(self, threads, addresses, data):
        words, accessors = self._get_word_indices(threads, addresses, data.shape[1])
        self._record_write(words, accessors)
        self._data[words], self._written[words] = data.view(np.uint32), True

    def atomic_max(self, threads, addresses, values):
        words, _ = self._get_word_indices(threads, addresses, values.itemsize)
        _check(self._written[words], "read of shared memory that nothing wrote")
        self._record_write(words, self._ATOMICS)
        np.maximum.at(self._data.view(values.dtype), words[:, 0] // words.shape[1], values)

    def start_copy(self, threads, addresses, data):
        self.store(threads, addresses, data)
        words, _ = self._get_word_indices(threads, addresses, data.shape[1])
        self._in_flight[words] = True
        self._copies.append((threads, self._committed_group_counts[threads], words))

    def commit_group(self, threads):
        self._committed_group_counts[threads] += 1

    def wait(self, active, pending_group_count):
        """A copy counts as written when its thread has waited for it."""
        unfinished = []
        for threads, group, words in self._copies:
            done = active[threads] & (group < self._committed_group_counts[threads] - pending_group_count)
            self._in_flight[words[done]], self._writer[words[done]] = False, threads[done, None]
            if not done.all():
                unfinished.append((threads[~done], group[~done], words[~done]))
        self._copies = unfinished

    def _get_warp_bits(self, threads):
        return (1 << threads % self._threads // 32).astype(np.uint32)

    def copy_box(self, thread, addresses, vectors):
        """Write a TMA copy, which no warp may read before `make_copy_visible`. Return its words."""
        words, _ = self._get_word_indices(np.full(len(addresses), thread), addresses, 16)
        _check(self._reading_warps[words] == 0, "race: a copy into a stage that a warp has not released")
        self._data[words], self._written[words], self._uses_tma = vectors.view(np.uint32), True, True
        self._unsynchronized_warps[words] = 0xFFFFFFFF
        return words

    def make_copy_visible(self, threads, words):
        self._unsynchronized_warps[words] &= ~np.bitwise_or.reduce(self._get_warp_bits(threads))

    def release_reads(self, threads):
        """`threads` are of one thread block."""
        block_words = self._reading_warps.reshape(-1, self._size // 4)[threads[0] // self._threads]
        block_words &= ~np.bitwise_or.reduce(self._get_warp_bits(threads))

    def synchronize_group(self, is_member):
        for table in (self._writer, self._reader):
            table[(table >= 0) & is_member[np.maximum(table, 0)]] = self._NO_THREAD

    def barrier(self, blocks):
        for table in (self._writer, self._reader):
            table.reshape(len(blocks), -1)[blocks] = self._NO_THREAD
