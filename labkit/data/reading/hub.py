"""Data sets on the Hugging Face Hub, through the `datasets` library and its cache."""

import re
from typing import Any

import huggingface_hub

from labkit.data.reading.arrow import BATCH_ROWS, arrow_table
from labkit.data.reading.limits import check_bytes, check_rows
from labkit.data.reading.options import ReadOptions
from labkit.data.reading.table import Table, listed
from labkit.errors import LabkitError
from labkit.foundation.models.hub import BLOCKED, LIMITED, is_from_a_proxy, patiently, raised_to, waited_for


def read_hub(name: str, options: ReadOptions) -> Table:
    import datasets

    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise LabkitError(f"{name!r} is not the name of a Hub data set. Write it as hf:owner/name.")
    repository_bytes, problem = _look_up(name)
    try:
        with patiently(), raised_to(datasets.config, "HF_HUB_OFFLINE", problem is not None):
            dataset = _load(datasets.load_dataset_builder(name, options.config), name, options, repository_bytes)
    except LabkitError:
        raise
    except Exception as error:  # datasets passes on the errors of HTTP, Arrow and the file system
        cause = " ".join(str(error).split())[:300].rstrip(".")
        failure = f"Cannot load {name}: {cause}. Check --config and --split"
        raise LabkitError(f"{problem or failure}, or give a local file.") from error
    check_rows(name, len(dataset))
    # As Arrow, so that no column of audio or images is decoded.
    return arrow_table(name, dataset.column_names, dataset.with_format("arrow").iter(BATCH_ROWS), options)


def _look_up(name: str) -> tuple[int, str | None]:
    """The size of the data set's files, or what is wrong. `datasets` would go on retrying a dead network."""
    try:
        info = waited_for(lambda seconds: huggingface_hub.dataset_info(name, files_metadata=True, timeout=seconds))
    except Exception as error:  # the HTTP library, and so the errors, differ between versions
        status = getattr(getattr(error, "response", None), "status_code", None)
        if is_from_a_proxy(error):
            return 0, BLOCKED.format(name)
        if status == 429:
            return 0, LIMITED.format(name)
        if status in (401, 403, 404):
            return 0, f"The Hub has no data set {name} that you may read. Check the name, run `hf auth login`"
        return 0, f"Cannot reach the Hugging Face Hub for {name}. Check the network"
    return sum(file.size or 0 for file in info.siblings or []), None


def _load(builder: Any, name: str, options: ReadOptions, repository_bytes: int) -> Any:
    check_bytes(name, builder.info.download_size or repository_bytes, options.max_megabytes)
    builder.download_and_prepare()
    splits = list(builder.info.splits)
    if options.split is None and len(splits) > 1:
        raise LabkitError(f"{name} has several splits: {listed(splits)}. Choose one with --split.")
    return builder.as_dataset(split=options.split or splits[0])
