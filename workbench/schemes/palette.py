"""The color of each `Scheme.family`, shared by plots and by HTML representations (no matplotlib)."""

# The Okabe-Ito palette, with olive replacing yellow, which has too little contrast on white.
FAMILY_COLORS = {
    "int": "#0072b2",
    "int asym": "#56b4e9",
    "float": "#e69f00",
    "MX": "#d55e00",
    "NVFP4": "#009e73",
    "code book": "#cc79a7",
    "GGUF": "#000000",
    "low-bit": "#999933",
}
OTHER_COLOR = "#7f7f7f"  # for families that are not listed
