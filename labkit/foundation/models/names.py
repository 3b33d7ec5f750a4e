"""The models that labkit uses when none is named."""

import os

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the lessons' text model on every device, and their draft
CPU_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPU_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # what the lessons time on a large GPU
GPT2 = "distilbert/distilgpt2"
WHISPER = "openai/whisper-small"
WHISPER_DRAFT = "openai/whisper-tiny"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXPERT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def text_model() -> str:
    """One for all devices, so that a mixed room sees the same tokens. LABKIT_MODEL picks another."""
    return os.environ.get("LABKIT_MODEL") or CPU_MODEL


def for_lessons(large_gpu: bool) -> list[str]:
    return [CPU_MODEL, GPU_MODEL if large_gpu else CPU_TARGET, GPT2, WHISPER, WHISPER_DRAFT, IMAGE_MODEL, EXPERT_MODEL]
