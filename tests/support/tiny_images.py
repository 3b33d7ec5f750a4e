"""Tiny random image models with real processors, and the reference that their runs are held to."""

from functools import cache

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.idefics.image_processing_pil_idefics import IdeficsImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import labkit
from tests.support.tiny import GROUPED, LLAMA, byte_tokenizer, randomised

KINDS = ("llava", "idefics3", "smolvlm", "git", "git_clip", "idefics", "idefics_resampled")
VISION = dict(intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=8)
ADDED = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
ADDED += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def build(kind, seed=0):
    tokenizer = byte_tokenizer(bos=True)
    tokenizer.chat_template, plain = None, len(tokenizer)
    tokenizer.add_special_tokens({"additional_special_tokens": ADDED, "pad_token": "<|end|>"})
    text = dict(vocab_size=len(tokenizer), pad_token_id=1, bos_token_id=0, eos_token_id=None, tie_word_embeddings=False)
    vision, image_id = dict(VISION, hidden_size=16), tokenizer.convert_tokens_to_ids("<image>")
    clip = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    if kind == "llava":
        config = hf.LlavaConfig(vision_config=vision, text_config=GROUPED | text, image_token_index=image_id)
        processor = hf.LlavaProcessor(clip, tokenizer, 8, "default", TEMPLATE, num_additional_image_tokens=1)
    elif kind in ("idefics3", "smolvlm"):
        sizes = dict(vision_config=vision | {"patch_size": 4}, text_config=GROUPED | text, scale_factor=2)
        config = hf.AutoConfig.for_model(kind, **sizes, image_token_id=image_id, pad_token_id=1)
        tiles = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = hf.Idefics3Processor(tiles, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    elif kind.startswith("git"):
        frames = 2 if kind == "git_clip" else None
        config = hf.GitConfig(vision_config=vision, num_image_with_embedding=frames, **LLAMA | text)
        processor = hf.GitProcessor(clip, tokenizer)
    else:
        config = hf.IdeficsConfig(
            **LLAMA | text | dict(vocab_size=plain, additional_vocab_size=len(ADDED), cross_layer_interval=1),
            vision_config=dict(VISION, embed_dim=32),
            perceiver_config=dict(resampler_n_latents=3, resampler_depth=1, resampler_n_heads=2, resampler_head_dim=8),
            use_resampler=kind == "idefics_resampled",
            alpha_initializer="ones",
        )
        processor = hf.IdeficsProcessor(IdeficsImageProcessorPil(image_size=16), tokenizer)
    torch.manual_seed(seed)
    return labkit.Model(randomised(hf.AutoModelForImageTextToText.from_config(config), seed), processor)


seeing = cache(build)


@cache
def photo(seed):
    """Odd seeds are wide, so that they split into fewer tiles."""
    shape = (12 if seed % 2 else 24, 24, 3)
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8))


def chat(*pieces):
    """A number stands for that photo."""
    pieces = [photo(piece) if isinstance(piece, int) else piece for piece in pieces]
    parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in pieces]
    return [{"role": "user", "content": parts}]


def own_inputs(model, messages):
    """Made by the model's processor alone."""
    processor, kind = model.processor, model.hf.config.model_type
    pieces = [part.get("text", part.get("image")) for part in messages[0]["content"]]
    if kind == "idefics":
        return dict(processor(text=[pieces], return_tensors="pt"))
    if kind != "git":
        options = dict(add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")
        return dict(processor.apply_chat_template(messages, **options))
    texts, images = ([piece for piece in pieces if isinstance(piece, str) == wanted] for wanted in (True, False))
    inputs = dict(processor(text=" ".join(texts), images=images or None, return_tensors="pt"))
    if images and model.hf.config.num_image_with_embedding:
        inputs["pixel_values"] = inputs["pixel_values"][None]
    return inputs


@torch.no_grad()
def alone(model, messages, new_tokens, process=lambda history, scores: scores):
    """The row by itself, uncached, in the plain transformers model: its prompt, tokens and their log-probabilities."""
    inputs = own_inputs(model, messages)
    ids, logprobs = inputs.pop("input_ids"), []
    length = ids.shape[1]
    del inputs["attention_mask"]
    for _ in range(new_tokens):
        logits = model.hf(input_ids=ids, **inputs, use_cache=False).logits[:, -1]
        token = process(ids, logits.clone()).argmax()
        logprobs.append(float(logits[0].log_softmax(-1)[token]))
        ids = torch.cat([ids, token.view(1, 1)], 1)
        if (mask := inputs.get("image_attention_mask")) is not None:
            inputs["image_attention_mask"] = torch.cat([mask, mask[:, -1:]], 1)
    return ids[0, :length].tolist(), ids[0, length:].tolist(), logprobs


def no_placeholder(model):
    """A random model may say the placeholder, which the plain one then takes for a missing image."""
    return hf.SuppressTokensLogitsProcessor([model.tokenizer.convert_tokens_to_ids("<image>")])


def assert_exact(model, chats, new_tokens=4, **options):
    run = labkit.generate(model, chats, max_new_tokens=new_tokens, logits_processors=[no_placeholder(model)], **options)
    for row, messages in enumerate(chats):
        prompt, output, logprobs = alone(model, messages, new_tokens, no_placeholder(model))
        assert (run.prompt_ids[row], run.token_ids[row]) == (prompt, output)
        assert np.allclose(run.logprobs[row], logprobs, atol=1e-3)
    assert not run.lossy
    return run
