"""Show the instruction set, threads, GPU and kernel cache."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = __doc__


def run(_: argparse.Namespace) -> None:
    from workbench.hardware.machine import describe_kernel_cache, describe_machine

    properties = describe_machine() | describe_kernel_cache()
    width = max(map(len, properties))
    for label, text in properties.items():
        print(f"{label:<{width}}  {text}")
