"""Eight questions about one image. `generate()` encodes it for every row, and labkit once."""

from functools import partial
from typing import Any

import torch
from PIL import Image, ImageDraw

from labkit.cli.races import peers
from labkit.cli.races.inputs import Inputs
from labkit.cli.races.race import Contender, Race
from labkit.errors import LabkitError
from labkit.foundation.models.model import Model
from labkit.foundation.models.names import IMAGE_MODEL
from labkit.foundation.request.generate import generate
from labkit.teaching.images import ask, with_tiles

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
        model = with_tiles(model, 1)  # with 17 tiles, one round of generate() takes a CPU many minutes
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
