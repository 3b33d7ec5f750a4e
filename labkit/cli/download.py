"""Fetch every model of the lessons, so that they run without a network."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="fetch the models for this device (default: yours)")


def main(options: argparse.Namespace) -> int:
    from labkit.teaching.course import fetch_models

    fetch_models(options.device, images=True)
    return 0
