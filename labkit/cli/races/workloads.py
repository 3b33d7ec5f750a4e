"""The races. Each has a line without labkit's CPU kernels, so that a technique's gain can be read apart."""

from functools import partial
from typing import Any

import torch
from PIL import Image, ImageDraw

from labkit.cli.races import peers
from labkit.cli.races.inputs import Inputs
from labkit.cli.races.race import Contender, Race
from labkit.data import builtin
from labkit.data.task import Task
from labkit.errors import LabkitError
from labkit.foundation.inputs.adapter import token_ids
from labkit.foundation.inputs.whisper import SAMPLE_RATE
from labkit.foundation.models.model import Model
from labkit.foundation.models.names import CPU_MODEL, IMAGE_MODEL, WHISPER, WHISPER_DRAFT
from labkit.foundation.request.generate import generate
from labkit.simulation.shapes import find_shape
from labkit.teaching.images import ask, with_crops
from labkit.textbook.device import free_gpu_bytes


class Entries:
    """Contenders for one model and one list of prompts. All get token ids, so tokenizing is timed for none."""

    def __init__(self, model: Model, task: Task, new_tokens: int | None = None, eos: bool = True) -> None:
        self.model, self.task, self.new_tokens = model, task, new_tokens or task.max_new_tokens
        self.prompts = [token_ids(model, prompt) for prompt in task.prompts]
        self.own: dict[str, Any] = {"max_new_tokens": self.new_tokens, "stop": list(task.stop)}
        self.peer = peers.greedy(model, self.new_tokens, eos)
        if not eos:
            self.own["eos_token_id"] = None
        if task.stop:
            self.peer |= {"stop_strings": list(task.stop), "tokenizer": model.tokenizer}

    def labkit(self, name: str, **options: Any) -> Contender:
        return Contender(name, {"": partial(generate, self.model, self.prompts, **self.own | options)})

    def drafting(self, name: str, draft: Model, **options: Any) -> Contender:
        """With as many schedules to choose from as transformers' speculation gets."""
        run = partial(generate, self.model, self.prompts, draft=draft, **self.own | options)
        schedules = {f"constant {k}": partial(run, draft_tokens=k) for k in (5, 10)}
        return Contender(name, schedules | {s: partial(run, draft_schedule=s) for s in ("heuristic", "adaptive")})

    def with_and_without_kernels(self, name: str, **options: Any) -> list[Contender]:
        plain = [self.labkit(f"{name}, kernel='torch'", kernel="torch", **options)]
        return [self.labkit(name, **options), *(plain if self.model.device.type == "cpu" else [])]

    def batched(self, sizes: tuple[int, ...]) -> Contender:
        if self.model.device.type != "cpu":
            sizes = tuple(fitting_sizes(len(self.prompts), self.rows_that_fit()))
        run = partial(peers.generate, self.model, self.prompts, **self.peer)
        fitting = sorted({min(size, len(self.prompts)) for size in sizes})
        return Contender("generate()", {f"sorted, batches of {size}": partial(run, size) for size in fitting})

    def compiled(self) -> Contender:
        """On a GPU, transformers compiles its static cache into CUDA graphs. Even batches need only one compilation."""
        rows, longest = len(self.prompts), max(map(len, self.prompts)) + self.new_tokens
        size = max(size for size in range(1, max(self.rows_that_fit(), 1) + 1) if rows % size == 0)
        run = partial(peers.generate, self.model, self.prompts, size, **self.peer, **peers.static_cache(longest))
        return Contender("generate(), compiled static cache", {f"batches of {size}": run})

    def rows_that_fit(self) -> int:
        """Half as much again as a row's cache is for its activations."""
        if self.model.device.type != "cuda":
            return 512
        per_token = find_shape(self.model).cache.numbers_per_token * self.model.dtype.itemsize
        per_row = 1.5 * per_token * (max(map(len, self.prompts)) + self.new_tokens)
        return int(free_gpu_bytes(self.model.device) / max(per_row, 1))

    def generate_alone(self, **settings: Any) -> peers.Tokens:
        """One row at a time, which is all that transformers' speculation takes."""
        return peers.generate(self.model, self.prompts, 1, **self.peer, **settings)

    def race(self, contenders: list[Contender], show_limit: bool = False) -> Race:
        title = f"{self.task.describe()}; {self.new_tokens} new tokens; {self.model}"
        return Race(title, self.model, contenders, show_limit)


def fitting_sizes(rows: int, rows_that_fit: int) -> list[int]:
    """The batch sizes to try on a GPU: the largest that fits, the usual ones below it, and half if memory is short."""
    largest = max(min(rows, rows_that_fit), 1)
    half = [max(largest // 2, 1)] if largest < rows else []
    return sorted({largest, *half, *(size for size in (32, 128, 512) if size < largest)})


def word_problems(inputs: Inputs) -> list[Race]:
    entries = Entries(inputs.model(), inputs.word_problems().spread(inputs.rows or 96))
    run = partial(peers.generate_batch, entries.model, entries.prompts, entries.new_tokens, entries.rows_that_fit())
    sizes = ((16, 2048), (256, 8192)) if inputs.on_gpu else ((4, 128), (8, 64), (8, 128), (8, 256), (16, 512))
    paged = {f"pages of {page}, {tokens} a pass": partial(run, page, tokens) for page, tokens in sizes}
    contenders = [
        *entries.with_and_without_kernels("labkit"),
        entries.labkit("labkit, equal lengths, no prefix", layout="equal_length", share_prefix=False),
        entries.batched((4, 8, 16, 32, 96)),
        *([] if entries.task.stop else [Contender("generate_batch()", paged)]),  # it has no stop strings
    ]
    # Compiling can take minutes, so that race comes after the other has been reported.
    compiled = [entries.race([entries.labkit("labkit"), entries.compiled()])] if inputs.on_gpu else []
    return [entries.race(contenders, show_limit=True), *compiled]


def stops(inputs: Inputs) -> list[Race]:
    rows = inputs.rows or 32
    entries = Entries(inputs.model(), inputs.code_prompts().take(3 * rows).spread(rows))
    contenders = [*entries.with_and_without_kernels("labkit"), entries.batched((4, 8, 16, 32))]
    return [entries.race(contenders, show_limit=True)]


def one_row(inputs: Inputs) -> list[Race]:
    task = inputs.random_task(1, 0, (40, 40), 64) if inputs.shape else builtin.stories(1)
    entries = Entries(inputs.model(), task, eos=False)
    if not inputs.on_gpu:
        return [entries.race([*entries.with_and_without_kernels("labkit"), entries.batched((1,))], show_limit=True)]
    graphs = partial(entries.labkit, "labkit, cuda_graphs", cuda_graphs=True)
    plain = entries.race([graphs(), entries.labkit("labkit"), entries.batched((1,))], show_limit=True)
    return [plain, entries.race([graphs(), entries.compiled()])]


def code_edit(inputs: Inputs) -> list[Race]:
    entries, draft = Entries(inputs.target(), builtin.code_edits(1)), inputs.draft(CPU_MODEL)
    lookups = {f"{k} tokens": partial(entries.generate_alone, prompt_lookup_num_tokens=k) for k in (5, 10, 20, 40)}
    by_lookup = [
        *entries.with_and_without_kernels("labkit, lookup", draft="lookup"),
        entries.labkit("labkit, no draft"),
        entries.batched((1,)),
        Contender("generate(), lookup", lookups),
    ]
    by_model = [
        entries.labkit("labkit, draft model", draft=draft),
        entries.drafting("labkit, draft model, kernel='torch'", draft, kernel="torch"),
        entries.labkit("labkit, no draft"),
        entries.batched((1,)),
        Contender("generate(), draft model", _assistants(draft, entries.generate_alone)),
    ]
    return [entries.race(by_lookup), entries.race(by_model)]


def code_edit_batch(inputs: Inputs) -> list[Race]:
    entries = Entries(inputs.target(), builtin.code_edits(inputs.rows or 8))
    ours = entries.with_and_without_kernels("labkit, lookup", draft="lookup")
    return [entries.race([*ours, entries.labkit("labkit, no draft"), entries.batched((len(entries.task),))])]


def whisper(inputs: Inputs) -> list[Race]:
    model, draft, wave = inputs.model(WHISPER), inputs.draft(WHISPER_DRAFT), inputs.speech()
    settings = {"language": "en", "task": "transcribe", "max_new_tokens": 200}
    ours, theirs = partial(generate, model, [wave], **settings), partial(peers.transcribe, model, wave, **settings)
    contenders = [
        Contender("labkit, draft model", {"": partial(ours, draft=draft)}),
        Contender("labkit, draft model, kernel='torch'", {"": partial(ours, draft=draft, kernel="torch")}),
        Contender("labkit, no draft", {"": ours}),
        Contender("generate()", {"": theirs}),
        Contender("generate(), draft model", _assistants(draft, theirs)),
    ]
    return [Race(f"{len(wave) / SAMPLE_RATE:.0f} s of speech; {model}", model, contenders)]


def _assistants(draft: Model, run: Any) -> dict[str, Any]:
    """transformers reads its drafting settings from the draft's generation config."""

    def attempt(tokens: int, schedule: str, confidence: float) -> peers.Tokens:
        config = draft.hf.generation_config
        config.num_assistant_tokens, config.num_assistant_tokens_schedule = tokens, schedule
        config.assistant_confidence_threshold = confidence
        return run(assistant_model=draft.hf)

    return {
        "its defaults": partial(attempt, 20, "constant", 0.4),
        "constant 5": partial(attempt, 5, "constant", 0.0),
        "constant 10": partial(attempt, 10, "constant", 0.0),
        "heuristic": partial(attempt, 5, "heuristic_transient", 0.0),
    }


NEW_TOKENS = 16
QUESTIONS = (
    "What colour is the roof?",
    "Is it day or night?",
    "How many windows does the house have?",
    "What is in the sky?",
    "Is there a tree?",
    "What colour is the door?",
    "Is this a photograph or a drawing?",
    "Describe the picture in one sentence.",
)


def images(inputs: Inputs) -> list[Race]:
    """`generate()` is handed finished tensors. labkit's time includes preparing the image."""
    model = inputs.model(IMAGE_MODEL)
    if not getattr(model.processor, "chat_template", None):
        raise LabkitError(f"This workload needs a model that chats about images, such as {IMAGE_MODEL}.")
    processor = model.processor
    if not inputs.on_gpu and hasattr(processor.image_processor, "do_image_splitting"):
        model = with_crops(model, 1)  # with 17 crops, one round of generate() takes a CPU many minutes
        processor = model.processor
    image, count = scene(), inputs.rows or len(QUESTIONS)
    chats = [ask(image, QUESTIONS[row % len(QUESTIONS)]) for row in range(count)]
    texts = [processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    has_start = bool(model.tokenizer.bos_token) and texts[0].startswith(model.tokenizer.bos_token)
    padding = {"padding": True, "padding_side": "left", "add_special_tokens": not has_start}
    batch = processor(text=texts, images=[[image]] * count, return_tensors="pt", **padding)
    ours = partial(generate, model, chats, max_new_tokens=NEW_TOKENS)
    contenders = [Contender("labkit", {"": ours})]
    if model.device.type == "cpu":
        contenders.append(Contender("labkit, kernel='torch'", {"": partial(ours, kernel="torch")}))
    theirs = partial(_batched, model, batch.to(model.device, model.dtype))
    contenders.append(Contender("generate()", {f"one batch of {count}": theirs}))
    tokens = int((batch["input_ids"][0] == model.image_token_id).sum())
    title = f"{count} questions about one image of {tokens} tokens; {NEW_TOKENS} new tokens; {model}"
    return [Race(title, model, contenders)]


@torch.inference_mode()
def _batched(model: Model, batch: Any) -> peers.Tokens:
    output = model.hf.generate(**batch, **peers.greedy(model, NEW_TOKENS))
    return output[:, batch["input_ids"].shape[1] :].tolist()


def scene() -> Image.Image:
    image = Image.new("RGB", (512, 512), "skyblue")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 380, 512, 512), "green")
    pen.ellipse((390, 30, 480, 120), "yellow")
    pen.rectangle((110, 240, 350, 420), "white")
    pen.polygon([(80, 240), (230, 110), (380, 240)], "red")
    pen.rectangle((205, 320, 255, 420), "saddlebrown")
    for left in (130, 280):
        pen.rectangle((left, 270, left + 50, 320), "navy")
    return image
