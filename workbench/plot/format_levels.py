"""Plot of the quantization levels of several formats."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes

from workbench.ops.tensors import QuantizedTensor
from workbench.plot.canvas import escape_plot_text, prepare_axes
from workbench.plot.formatting import format_count, truncate_name
from workbench.plot.style import MUTED_COLOR, get_family_style
from workbench.schemes import SchemeLike, scheme
from workbench.sweeps.grid import to_list


def levels(
    schemes: Iterable[SchemeLike | QuantizedTensor], log: bool = False, *, ax: Axes | None = None
) -> Axes:
    """Plot each scheme's levels divided by its largest. With ``log``, plot the positive ones on a log axis.

    For a quantized tensor, the levels are those that were fitted to it.
    """
    entries = [entry if isinstance(entry, QuantizedTensor) else scheme(entry) for entry in to_list(schemes)]
    if not entries:
        raise ValueError(f"schemes must contain at least one scheme, got {schemes!r}")
    resolved_schemes = [entry.scheme if isinstance(entry, QuantizedTensor) else entry for entry in entries]
    ax = prepare_axes(ax, "The levels of each format", height=1.0 + 0.34 * len(entries))
    for index, (entry, entry_scheme) in enumerate(zip(entries, resolved_schemes, strict=True)):
        level_values = entry.levels().astype(float)
        normalized = level_values / np.abs(level_values).max()
        color, width = get_family_style(entry_scheme.family).color, 1.6 if len(level_values) <= 64 else 0.6
        ax.vlines(
            normalized[normalized > 0] if log else normalized,
            index - 0.3,
            index + 0.3,
            color=color,
            linewidth=width,
        )
        count_label = format_count(len(level_values), "level")
        ax.text(
            1.01,
            index,
            count_label,
            transform=ax.get_yaxis_transform(),
            va="center",
            size=8,
            color=MUTED_COLOR,
        )
    ax.set_yticks(
        range(len(resolved_schemes)),
        [escape_plot_text(truncate_name(str(entry), 30)) for entry in resolved_schemes],
    )
    ax.set(ylim=(len(resolved_schemes) - 0.4, -0.6), xlabel="level, as a share of the largest magnitude")
    ax.set_xscale("log" if log else "linear")
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    return ax
