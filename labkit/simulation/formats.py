"""How many bits a checkpoint's weights are stored in, by the `quantization_config` in its config."""

import re
from dataclasses import dataclass
from typing import Any

LEFT_ALONE = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")


@dataclass(frozen=True)
class Bits:
    """Of one weight, on average and with its share of the scales."""

    body: float
    experts: float
    tables: float  # the embeddings and the LM head
    is_fp8: bool = False  # activations are rounded too, so that the products run in FP8


FP8 = Bits(8, 8, 16, is_fp8=True)


def stored_bits(settings: dict[str, Any], body: dict[str, int], experts: dict[str, int]) -> Bits | None:
    """`body` and `experts` give the size of each weight by its path. None for a format that is not understood."""
    if (found := _format(settings)) is None:
        return None
    bits, is_fp8 = found
    left_alone = re.compile("|".join(map(_pattern, (name for key in LEFT_ALONE for name in settings.get(key) or ()))))

    def average(sizes: dict[str, int]) -> float:
        whole = sum(size for path, size in sizes.items() if left_alone.pattern and left_alone.search(path))
        return bits + (16 - bits) * whole / max(sum(sizes.values()), 1)

    return Bits(average(body), average(experts), 16, is_fp8)


def _format(settings: dict[str, Any]) -> tuple[float, bool] | None:
    """The bits of a quantized weight, and whether it is multiplied in FP8."""
    match settings:
        case {"quant_method": "fp8" | "fbgemm_fp8"} | {"quant_algo": "FP8"}:
            return 8, True
        case {"quant_method": "mxfp4"}:
            return 4 + 8 / 32, False
        case {"quant_algo": "NVFP4"} | {"load_in_4bit": True}:
            return 4.5, False
        case {"load_in_8bit": True}:
            return 8, False
        case {"quant_method": "awq" | "gptq", "bits": int(bits), "group_size": int(group)}:
            return bits + ((16 + bits) / group if group > 0 else 0), False
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)} if len(groups) == 1:
            (group,) = groups.values()
            if weights := group.get("weights"):
                is_fp8 = (weights["num_bits"], weights["type"]) == (8, "float") and bool(group.get("input_activations"))
                return weights["num_bits"] + (16 / size if (size := weights.get("group_size")) else 0), is_fp8
    return None


def _pattern(module: str) -> str:
    """For the paths of a module's weights. It is named in full, with `*` for any part, or as "re:" and a pattern."""
    name = module.replace("language_model.", "")  # only the text model is counted
    if name.startswith("re:"):
        return name[3:].removesuffix("$") + r"\."
    return r"(^|\.)" + re.escape(name).replace(r"\*", ".*") + r"(\.|$)"
