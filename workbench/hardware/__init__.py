"""Timers, measured hardware limits and the machine description."""
