"""The interface that every format family implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch

from workbench.ops.backend import Scale
from workbench.ops.blocks import BlockLayout, Cast, Encoded, Matrix
from workbench.ops.codecs import MXINT_UNIT, get_codec, replace_seed
from workbench.ops.seeds import draw_seed
from workbench.schemes import Scheme
from workbench.schemes.elements import ElementFormat

Parts = dict[str, torch.Tensor]  # the stored arrays of a quantized tensor, by name
PartLayout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype of each part


class PreparedCast(NamedTuple):
    cast: Cast
    parts: Parts  # the parts that were computed from the whole tensor, such as a tensor scale


class FormatFamily(ABC):
    """The storage layout and the scale arithmetic of one scheme. `get_format_family` creates instances.

    Attributes:
        rounds_elementwise: given its block's qparams, each code depends on one element only. Methods that
            select codes one at a time (GPTQ, HQQ) require it; a trellis code would not have it.
        has_static_levels: the scheme alone determines the levels; they are not fitted to the tensor.
        has_tensor_scale: a stored float32 scale multiplies every block scale.
        has_nested_scales: the block scales are themselves quantized in blocks. A single scale then has no
            stored value of its own, and a prepared cast holds arrays that grow with the tensor.
    """

    rounds_elementwise: ClassVar[bool]  # no default, so that each family must declare it
    has_static_levels: ClassVar[bool] = True
    has_tensor_scale: ClassVar[bool] = False
    has_nested_scales: ClassVar[bool] = False

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme
        # Multiplies every block scale when no tensor scale is stored.
        self.implied_tensor_scale = MXINT_UNIT if scheme.convention == "mxint" else 1.0

    @property
    def has_independent_blocks(self) -> bool:
        """Whether a block can be quantized without a prior pass over the whole tensor."""
        return self.has_static_levels and not (self.has_tensor_scale or self.has_nested_scales)

    @property
    @abstractmethod
    def unpacked_scale_dtype(self) -> torch.dtype:
        """The dtype of the scales that `unpack_parts` returns."""

    @abstractmethod
    def get_part_layout(self, blocks: BlockLayout) -> PartLayout:
        """Return the shape and dtype of each stored part, in storage order."""

    @abstractmethod
    def prepare_cast(
        self, matrix: Matrix, importance: torch.Tensor | None, shared_amax: float
    ) -> PreparedCast:
        """Compute whatever depends on the whole tensor, and return the cast that quantizes its blocks."""

    @abstractmethod
    def pack_parts(self, encoded: Encoded) -> Parts:
        """Convert the output of a prepared cast to the parts that `prepare_cast` did not return."""

    @abstractmethod
    def unpack_parts(self, parts: Mapping[str, torch.Tensor], blocks: BlockLayout) -> Encoded:
        """Convert stored parts to the kernels' layout: the codes, and one scale and shift per block."""

    @abstractmethod
    def round_qparams(self, values: torch.Tensor, tensor_scale: float) -> torch.Tensor:
        """Round float32 scales or offsets to storable values, if each can be rounded independently."""

    @abstractmethod
    def pack_qparams(
        self, cast: Cast, scales: torch.Tensor, shifts: torch.Tensor, tensor_scale: float
    ) -> Parts:
        """Return the parts that store new float32 qparams. Zero points are not updated.

        `cast` applies `scales` and `shifts` to the weight, and `scales` include `tensor_scale`.
        """

    def _build_cast(
        self,
        matrix: Matrix,
        importance: torch.Tensor | None,
        tensor_scale: Scale,
        fitted_element: ElementFormat | None = None,
    ) -> Cast:
        scheme = self.scheme
        codec = get_codec(scheme, fitted_element)
        if scheme.draws_seed:
            codec = replace_seed(codec, draw_seed(matrix.values))
        return Cast(
            matrix,
            codec,
            scheme.block,
            tensor_scale=tensor_scale,
            search=scheme.effective_search,
            importance=importance,
        )
