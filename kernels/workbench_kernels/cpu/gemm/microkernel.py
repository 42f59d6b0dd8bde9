"""The interface between the macrokernel and a GEMM's arithmetic.

A word is 32 bits of packed codes of one output column, and a unit is 32 bits of one packed input row.

The macrokernel keeps a tile of partial accumulators in registers. `decode_word` turns each word of a panel
into `operands_per_word` operands, and `accumulate` multiplies each operand by one broadcast unit of every
row. After a span of words that share a scale, `flush_partial` adds the partial accumulators to the tile's
accumulators.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from workbench_kernels.lanes.argument_structs import Address, ArgumentReader, Float32, Int64, SmallTable
from workbench_kernels.lanes.control import Variable, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import F32, ElementType, Value, minimum, select


class Weights(NamedTuple):
    """Packed weights. Groups are padded to full words, and their qparams are laid out [panel][group][16]."""

    panels: Address
    n: Int64
    k: Int64  # without padding
    word_count: Int64  # per output column
    group_size: Int64  # without padding
    group_words: Int64
    group_count: Int64 = 1
    scales: Address = 0
    zero_points: Address = 0  # uint8
    offsets: Address = 0
    zero: Float32 = 0.0  # the zero point of all groups, if `zero_points` is absent
    levels: SmallTable = b""  # the microkernel's lookup table


class Inputs(NamedTuple):
    m: Int64
    stride: Int64  # bytes between rows
    word_count: Int64  # per packed row
    max_span_words: Int64


class Span(NamedTuple):
    """Consecutive words along k that share a scale."""

    first_word: Value  # of the weights
    first_input_word: Value
    word_count: Value
    group: Value


class RowMetadata(NamedTuple):
    """Values computed while packing an input row."""

    epilogue_scalar: Pointer  # one float32 or int32
    winograd_term: Pointer
    group_sums: Pointer


class MicrokernelCosts(NamedTuple):
    """The properties of a microkernel that determine its default schedule."""

    operands_per_word: int
    uses_winograd: bool = False
    needs_spare_registers: bool = False
    decodes_cheaply: bool = False


RowReader = Callable[[Value], Value]


@dataclass(frozen=True)
class Microkernel(ABC):
    """The arithmetic of a GEMM. Its fields are compile-time options."""

    partial_type: ClassVar[ElementType] = F32
    accumulator_type: ClassVar[ElementType] = F32
    # Whether accumulators start from the sum over groups of `compute_group_term` * the group's input sum.
    needs_group_sums: ClassVar[bool] = False
    supports_k_blocking: ClassVar[bool] = True

    @property
    @abstractmethod
    def operands_per_word(self) -> int: ...

    @property
    @abstractmethod
    def words_per_read(self) -> int:
        """The number of weight words that the units from one call of a `RowReader` cover."""

    @property
    def scales_operands(self) -> bool:
        """Whether decoded operands include their group's scale, so that staged operands need no spans."""
        return False

    @property
    def multiplies_words(self) -> bool:
        """Whether `decode_word` is the identity, so that staging is unnecessary."""
        return False

    @property
    def uses_winograd(self) -> bool:
        """Whether staged weights are multiplied with `accumulate_winograd`."""
        return False

    def accumulate_winograd(self, partial_sum: Value, operands: list[Value], units: list[Value]) -> Value:
        """Accumulate two products with one multiplication, by Winograd's inner product.

        The result includes one extra term that depends only on `operands` and one that depends only on
        `units`. The macrokernel computes each by passing zeros for the other argument, and subtracts it.
        """
        raise NotImplementedError

    @property
    def run_words(self) -> int | None:
        """The number of words between flushes within a span, if the partial accumulators overflow quickly."""
        return None

    def start_accumulation(self, operand: Value, unit: Value) -> Value:
        """Return the first product of a run, which initializes the partial accumulator."""
        raise NotImplementedError

    @property
    def costs(self) -> MicrokernelCosts:
        return MicrokernelCosts(
            self.operands_per_word, self.uses_winograd, needs_spare_registers=self.uses_winograd
        )

    def read_arguments(self, arguments: ArgumentReader) -> Any:
        """Read any additional argument struct, which other methods access as `Operands.extra`."""
        return None

    @abstractmethod
    def make_row_reader(
        self, operands: "Operands", row: Pointer, metadata: RowMetadata, row_buffer: Pointer
    ) -> RowReader:
        """Return a function from a word index to its input units. `row_buffer` holds one float per input."""

    def compute_row_term(self, metadata: RowMetadata) -> Value | None:
        """Return the initial value of a row's accumulators, if `decode_word` subtracts a bias from codes."""
        return None

    def load_group_qparams(self, operands: "Operands", index: Value) -> Any:
        """Load one group's qparams for `decode_word` and `flush_partial`. `index` counts qparam vectors."""
        return None

    def compute_group_term(self, operands: "Operands", index: Value) -> Value:
        raise NotImplementedError

    @abstractmethod
    def decode_word(self, operands: "Operands", word: Value, qparams: Any) -> list[Value]: ...

    @abstractmethod
    def accumulate(self, partial_sum: Value, operand: Value, unit: Value) -> Value: ...

    @abstractmethod
    def flush_partial(self, accumulator: Value, partial_sum: Value, qparams: Any, span: Span) -> Value: ...

    def iterate_spans(self, operands: "Operands", first: Value, stop: Value) -> Iterator[Span]:
        group_words = operands.weights.group_words
        group, end = Variable(first // group_words), Variable(first)
        for word in loop(first, stop, next_index=lambda: end.value):
            group_end = (group.value + 1) * group_words
            end.value = minimum(minimum(group_end, stop), word + operands.inputs.max_span_words)
            yield Span(word, word, end.value - word, group.value)
            group.value += select(end.value.equals(group_end), 1, 0)


class Operands(NamedTuple):
    inputs: Inputs
    weights: Weights
    extra: Any
    status: Variable
