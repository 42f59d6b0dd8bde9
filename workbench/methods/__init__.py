"""Calibration methods, each of which processes one weight matrix. `registry` explains how to add one."""
