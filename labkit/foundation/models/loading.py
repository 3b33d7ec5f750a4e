"""Choosing a device and a dtype, and loading a model there from the Hugging Face Hub or a folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import transformers
from transformers.integrations import hub_kernels

from labkit.errors import LabkitError, describe, unknown
from labkit.foundation.models.hub import check_reachable, explain, fetch_weights, fetching
from labkit.foundation.models.model import Model, can_flash
from labkit.foundation.models.names import text_model
from labkit.foundation.models.traits import READ_IMAGES
from labkit.textbook.device import is_ampere, is_out_of_memory

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
KINDS = ("cuda", "mps", "cpu")
SMALLEST_CARD = 3.5e9  # bytes: the speculation lesson holds 2 GB of weights, beside its caches and CUDA's own


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """The one asked for, else LABKIT_DEVICE, else the best there is."""
    wanted = device or os.environ.get("LABKIT_DEVICE")
    if not wanted:
        return best_device(SMALLEST_CARD)
    if wanted == "auto":  # the model is spread over every device, so a small card helps too
        return best_device(0)
    kind, _, number = str(wanted).partition(":")
    if kind not in KINDS or not (number or "0").isdigit():
        raise unknown("device" if device else "LABKIT_DEVICE", wanted, [*KINDS, "auto"])
    way_out = "Leave device out, or use 'cpu'." if device else "Unset LABKIT_DEVICE, or set it to 'cpu'."
    if kind not in (*gpus_found(), "cpu") or (kind == "cuda" and int(number or 0) >= torch.cuda.device_count()):
        raise LabkitError(f"This machine has no {wanted} device that torch can use. {way_out}")
    if fault := fault_of(torch.device(wanted)):
        raise LabkitError(f"{fault}. {way_out}")
    return torch.device(wanted)


@cache  # so that the reason is given once
def best_device(least_memory: float) -> torch.device:
    """CUDA, then MPS, then the CPU. A GPU that cannot do the work is passed over."""
    device = torch.device(next(iter(gpus_found()), "cpu"))
    if fault := fault_of(device):
        reason = f"{fault}. Another build of torch may work. Set LABKIT_DEVICE=cpu to skip this check."
    elif device.type == "cuda" and (memory := torch.cuda.mem_get_info()[1]) < least_memory:
        reason = f"The GPU has only {memory / 1e9:.1f} GB. Set LABKIT_DEVICE=cuda to use it anyway."
    else:
        return device
    print(f"labkit is using the CPU. {reason}", file=sys.stderr)
    return torch.device("cpu")


def fault_of(device: torch.device) -> str | None:
    """torch calls a card available even if it was built without kernels for it. Only running one shows that."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot compute on the {device} device: {describe(error)}"
    return None


def pick_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """A checkpoint's own dtype is often bfloat16, which most CPUs and older GPUs only emulate."""
    if dtype is not None:
        name = str(dtype).removeprefix("torch.")
        if name not in DTYPES:
            raise unknown("dtype", name, DTYPES)
        return DTYPES[name]
    if is_ampere(device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


def gpus_found() -> list[str]:
    """The kinds that torch reports, best first, whether they work or not."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return [kind for kind in found if found[kind]]


ATTENTIONS = ("eager", "sdpa", "flash_attention_2")


def load(
    name: str | Path | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    attention: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a model by Hub name or folder. `device="auto"` spreads a large one over every device."""
    if not isinstance(name, str | os.PathLike | None):
        raise LabkitError(f"load takes a Hub name or a folder, not {name!r:.80}. Wrap a model with labkit.Model.")
    place = pick_device(device)
    # accelerate would also spread it to a card that has just been passed over.
    spreads = device == "auto" and (place.type != "cpu" or not gpus_found())
    number_type = pick_dtype(dtype, place)
    if attention not in (None, *ATTENTIONS):
        raise unknown("attention", attention, ATTENTIONS)
    if attention == "flash_attention_2" and not can_flash(place, number_type):
        raise LabkitError(
            "flash_attention_2 needs the flash-attn package, half precision and an Ampere or newer GPU. Use 'sdpa'."
        )
    source = os.path.expanduser(name) if name is not None else text_model()
    offline = not check_reachable(source)
    common = {"trust_remote_code": trust_remote_code, "local_files_only": offline}
    try:
        with fetching(), nullcontext() if trust_remote_code else _without_hub_kernels(source):
            config = transformers.AutoConfig.from_pretrained(source, **common)
            # transformers would call a failed download a missing file. A model that it will refuse is not fetched.
            if not offline and type(config) in _auto_class(config)._model_mapping:
                fetch_weights(source, offline=False)
            hf_model = _auto_class(config).from_pretrained(
                source,
                dtype=number_type,
                # Straight to the device: converting a large model in the host's memory first would outgrow Colab's.
                device_map="auto" if spreads else None if place.type == "cpu" else place,
                # Left to itself, transformers runs kernels from the Hub on a GPU, and any that the config names.
                use_kernels=False,
                attn_implementation=attention,
                experts_implementation=None,
                adapter_kwargs={"local_files_only": offline},  # or it retries a dead network, in search of an adapter
                **common,
            )
            return Model(hf_model, _processor(source, config, common) or _tokenizer(source, common))
    except LabkitError:
        raise
    except Exception as error:  # transformers, the Hub client and safetensors each raise their own
        if is_out_of_memory(error):
            raise LabkitError(
                f"{source} does not fit on the {place.type} device. Try device='auto', float16 or a smaller model"
                + ("." if place.type == "cpu" else ", or set LABKIT_DEVICE=cpu.")
            ) from None
        raise explain(source, error) from error


@contextmanager
def _without_hub_kernels(source: str) -> Iterator[None]:
    """Some models and quantized formats fetch a kernel's code as they are built, whatever `use_kernels` says."""

    def refuse(kernel: str, **_: Any) -> NoReturn:
        raise LabkitError(
            f"{source} needs the code of {kernel} from the Hub. Read it, then pass trust_remote_code=True."
        )

    # The variable makes those that can do without a kernel do so.
    with patch.dict(os.environ, USE_HUB_KERNELS="NO"), patch.object(hub_kernels, "get_kernel_hub", refuse, create=True):
        yield


def _auto_class(config: Any) -> Any:
    if config.model_type == "whisper" and config.is_encoder_decoder:
        return transformers.AutoModelForSpeechSeq2Seq
    if config.model_type in READ_IMAGES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _processor(source: str, config: Any, common: dict[str, Any]) -> Any:
    folder = Path(source)
    if config.model_type not in READ_IMAGES or (folder.is_dir() and not any(folder.glob("*processor_config.json"))):
        return None
    return transformers.AutoProcessor.from_pretrained(source, **common)


def _tokenizer(source: str, common: dict[str, Any]) -> Any:
    folder = Path(source)
    if folder.is_dir() and not any(any(folder.glob(files)) for files in ("tokenizer*", "vocab*", "*.model")):
        return None
    return transformers.AutoTokenizer.from_pretrained(source, **common)


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' advice, such as which GPU kernels to install. It is of no use for a toy or a part."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
