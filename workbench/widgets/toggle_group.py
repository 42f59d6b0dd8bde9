"""A multi-select row of toggle buttons."""

from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets

from workbench.widgets.components import add_css_class, create_row


class ToggleGroup:
    """`value` lists the selected options. Assigning an unknown option adds a button for it."""

    def __init__(self, label: str, options: Iterable[Any], on_change: Callable[[], None]) -> None:
        self._label, self._on_change, self._is_setting = ipywidgets.Label(label), on_change, False
        self.buttons = {value: self._create_button(value) for value in options}
        self.widget = add_css_class(create_row(self._label, *self.buttons.values()), "wb-toggle-group")

    @property
    def value(self) -> list[Any]:
        return [value for value, button in self.buttons.items() if button.value]

    @value.setter
    def value(self, values: Iterable[Any]) -> None:
        selected = list(values)
        self.buttons |= {value: self._create_button(value) for value in selected if value not in self.buttons}
        self.widget.children = [self._label, *self.buttons.values()]
        self._is_setting = True
        for value, button in self.buttons.items():
            button.value = value in selected
        self._is_setting = False
        self._on_change()

    def _create_button(self, value: Any) -> Any:
        text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
        button = ipywidgets.ToggleButton(description=text)
        button.observe(lambda _: None if self._is_setting else self._on_change(), names="value")
        return button
