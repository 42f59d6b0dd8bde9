"""Extraction of the text in a plot."""

from matplotlib.text import Text


def get_plot_text(ax):
    ax.figure.draw_without_rendering()
    return "\n".join(text.get_text() for text in ax.figure.findobj(Text))


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]
