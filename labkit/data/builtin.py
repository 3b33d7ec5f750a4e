"""Tasks of our own, made from a seed, so that no lesson needs a data set."""

import random

from labkit.data.task import Task

SOURCE = "built into labkit, seed {seed}"
PLACES = ("barn", "shed", "attic", "cellar", "van", "shop", "boat", "tent", "garage", "kitchen")
THINGS = ("apples", "nails", "books", "eggs", "coins", "ropes", "lamps", "cups", "maps", "hats", "keys", "bells")
INSTRUCTIONS = (
    "Read each stock list and answer with a number.",
    "You keep the books of a farm. Give the figure that is asked for.",
    "Below are some notes. Every question is answered by one number from its note.",
)
SHORT_QUESTIONS = (
    "What is the capital of France?",
    "Which colour is a ripe banana?",
    "What is the capital of Japan?",
    "How many days does a week have?",
    "What is the opposite of hot?",
    "What is the capital of Italy?",
    "How many legs does a dog have?",
    "What is two plus two?",
    *(
        f"What is the capital of {country}?"
        for country in ("Spain", "Egypt", "Peru", "Kenya", "Norway", "Greece", "Cuba", "Poland")
    ),
    "How many months does a year have?",
    "Which planet do we live on?",
    "What is the opposite of tall?",
    "Which colour is fresh grass?",
    "How many sides does a square have?",
    "What is the largest ocean?",
    "Which language is spoken in Brazil?",
    "What is the first letter of the alphabet?",
)
LONG_TOPICS = ("a lighthouse", "a lost glove", "the first snow", "a slow train", "an old map", "a paper boat")
FUNCTIONS = (
    """def total_price({name}, tax_rate):
    total = 0
    for item in {name}:
        if item.in_stock and item.quantity > 0:
            total += item.price * item.quantity
    discount = 0.1 if len({name}) > 10 else 0.0
    return round(total * (1 - discount) * (1 + tax_rate), 2)""",
    """def count_words({name}, min_length):
    counts = dict()
    for line in {name}:
        for word in line.lower().split():
            if len(word) >= min_length:
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda pair: -pair[1])""",
    """def moving_average({name}, window):
    if window <= 0:
        raise ValueError("window must be positive")
    averages = []
    for start in range(len({name}) - window + 1):
        averages.append(sum({name}[start:start + window]) / window)
    return averages""",
    """def merge_ranges({name}):
    merged = []
    for low, high in sorted({name}):
        if merged and low <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return merged""",
)
RENAMES = (("data", "values"), ("xs", "entries"))


def stock_questions(rows: int = 24, seed: int = 0, instructions: int = 1) -> Task:
    """Look a number up in a list of one to eight things, after three worked examples that all prompts share.

    With `instructions` of 2 or 3, the prompts take turns among that many different prefixes.
    """
    examples = "".join(f"{text} {answer}\n\n" for text, answer in (_stock(random.Random(n), n) for n in (2, 3, 4)))
    generator = random.Random(f"stock {seed}")
    problems = [_stock(generator, generator.choice((1, 2, 2, 3, 4, 6, 8))) for _ in range(rows)]
    openings = INSTRUCTIONS[:instructions]
    prompts = [f"{openings[i % len(openings)]}\n\n{examples}{text}" for i, (text, _) in enumerate(problems)]
    answers = [answer for _, answer in problems]
    return Task("Stock questions", prompts, answers, SOURCE.format(seed=seed), max_new_tokens=5, stop=("\n",))


def _stock(generator: random.Random, size: int) -> tuple[str, str]:
    counts = {thing: generator.randint(2, 99) for thing in generator.sample(THINGS, size)}
    asked = generator.choice(list(counts))
    listed = ", ".join(f"{count} {thing}" for thing, count in counts.items())
    return f"The {generator.choice(PLACES)} has {listed}.\nQ: How many {asked}?\nA:", str(counts[asked])


def uneven_requests(rows: int = 8, long_share: float = 0.25, seed: int = 0) -> Task:
    """Chats whose answers are a few words, or a whole story for `long_share` of them."""
    generator = random.Random(f"uneven {seed}")
    stories = set(generator.sample(range(rows), round(rows * long_share)))
    requests = [
        f"Write a long story about {LONG_TOPICS[i % len(LONG_TOPICS)]}."
        if i in stories
        else f"{SHORT_QUESTIONS[i % len(SHORT_QUESTIONS)]} Answer in one short sentence."
        for i in range(rows)
    ]
    return Task("Uneven requests", requests, source=SOURCE.format(seed=seed), max_new_tokens=32).as_chats()


def stories(rows: int = 1) -> Task:
    """Open-ended text, which is hard to guess."""
    requests = [f"Write a long story about {LONG_TOPICS[i % len(LONG_TOPICS)]}." for i in range(rows)]
    return Task("Stories", requests, source="built into labkit", max_new_tokens=64).as_chats()


def code_edits(rows: int = 1) -> Task:
    """Rename a variable: most of the answer is already in the prompt. There are eight different rows.

    The prompt holds the new first line. Merely asked to rename, a small model copies the code unchanged.
    """
    prompts = []
    for i in range(rows):
        old, new = RENAMES[i // len(FUNCTIONS) % len(RENAMES)]
        before, after = (FUNCTIONS[i % len(FUNCTIONS)].format(name=name) for name in (old, new))
        prompts.append(f"{before}\n\n# The same function, with `{old}` renamed to `{new}`:\n{after.splitlines()[0]}")
    return Task("Code edits", prompts, source="built into labkit", max_new_tokens=64)


def tiny_prompts(prefix: bool = False) -> Task:
    """Three prompts so short that a picture can show every token."""
    opening = "Quick facts for children:" if prefix else ""
    endings = ("The capital of France is", "One, two,", "The opposite of very hot is very")
    prompts = [f"{opening} {ending}".strip() for ending in endings]
    return Task("Tiny prompts", prompts, source="built into labkit", max_new_tokens=3)
