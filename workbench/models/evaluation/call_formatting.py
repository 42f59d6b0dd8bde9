"""Format the call that reproduces a measurement, as Python source for a report."""

import os
from typing import Any

from workbench.methods.layer_config import LayerConfig
from workbench.schemes import Scheme


def format_call(function: str, model: Any, *schemes: Any, **options: Any) -> str:
    """Format a `wb` call. Default options are omitted, and an object is shown as its parameter's name."""
    arguments = [_format_argument(model, "model"), *(_format_argument(item, "plan") for item in schemes)]
    for name, value in options.items():
        if value is not None and not (name == "seed" and value == 0):
            arguments.append(f"{name}={_format_argument(value, name)}")
    return f"wb.{function}({', '.join(arguments)})"


def _format_argument(value: Any, name: str) -> str:
    if isinstance(value, os.PathLike | Scheme | LayerConfig):
        value = str(value)
    if isinstance(value, list | tuple) and name not in ("text", "inputs", "calibration"):
        return f"[{', '.join(_format_argument(item, name) for item in value)}]"
    if isinstance(value, str) and name in ("text", "calibration") and not os.path.isfile(value):
        return name  # reports are shared, and the text may be private
    return repr(value) if isinstance(value, str | int | float | None) else name
