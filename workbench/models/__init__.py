"""Model-level quantization. Each subpackage imports only those before it in this list.

loading, data, plans, calibration, inference, evaluation and export, planning.
"""
