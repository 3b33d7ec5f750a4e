"""Stored keys are used again only when nothing that made them can have changed, and they outlive an interrupt."""

import functools
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from transformers import DynamicCache

import labkit
from labkit import LabkitError, Prefix, PrefixCache
from labkit.textbook import prefix_cache, prefix_tree, scheduler
from tests.support.tiny import FAMILIES, SLOT, assert_exact, build, ids, tiny

START = ids(10)
PROMPT = START + ids(3, 1)


def a_prefix(model):
    return labkit.prefill(model, START)


def a_cache(model):
    labkit.generate(model, [START], max_new_tokens=1, prefix=(kept := PrefixCache(model)))
    return kept


def an_import(model):
    return Prefix.from_transformers(START, model.hf(torch.tensor([START]), None, None, DynamicCache())[1])


def fed(model, stored):
    return assert_exact(model, [PROMPT], 8, prefix=stored).trace[0].tokens_computed


def a_hook(model, strength=(-3.0,)):
    """It changes one token, far from the first."""

    def steer(module, inputs, output):
        return torch.where((inputs[0] == START[7])[..., None], output * strength[0], output)

    return model.hf.model.embed_tokens.register_forward_hook(steer)


@contextmanager
def a_function(model):
    code = sys.modules[type(model.hf).__module__]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(code, "rotate_half", functools.wraps(code.rotate_half)(lambda x: x))
        yield


@contextmanager
def an_activation(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "silu", lambda x, inplace=False: x.relu())
        yield


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"git"}))
@pytest.mark.parametrize("store", [a_prefix, a_cache])
def test_a_model_as_it_came_reuses_them(family, store):
    assert fed(tiny(family), store(tiny(family))) == 3


@pytest.mark.parametrize("store", [a_prefix, a_cache])
@pytest.mark.parametrize("change", [a_hook, a_function, an_activation])
@pytest.mark.parametrize("when", ["stored", "used"])
def test_never_across_a_change_of_hooks_or_code(store, change, when):
    model = labkit.Model(build("llama"))
    with change(model) if when == "stored" else nullcontext():
        stored = store(model)
    with change(model) if when == "used" else nullcontext():
        assert fed(model, stored) == len(PROMPT)


@pytest.mark.parametrize("store", [a_prefix, a_cache, an_import])
def test_a_hook_that_stays_may_read_anything(store):
    model, strength = labkit.Model(build("llama")), [1.0]
    with a_hook(model, strength):
        stored, strength[0] = store(model), -3.0
        assert "has hooks" in assert_exact(model, [PROMPT], 8, prefix=stored).notes[0]


def test_a_cache_is_as_good_as_before_once_the_hook_has_gone():
    model = labkit.Model(build("llama"))
    kept = a_cache(model)
    with a_hook(model):
        assert fed(model, kept) == len(PROMPT)
    assert fed(model, kept) == 3


@pytest.mark.parametrize("store", [a_prefix, a_cache])
def test_an_adapter_counts_only_when_it_is_switched(store):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(build("llama"), peft.LoraConfig(init_lora_weights=False)).eval()
    model = labkit.Model(adapted)
    stored = store(model)
    assert fed(model, stored) == 3
    with adapted.disable_adapter():
        assert fed(model, stored) == len(PROMPT)


@pytest.mark.parametrize("store", [a_prefix, a_cache])
def test_never_across_a_change_of_precision(store):
    model = labkit.Model(build("llama"))
    torch.set_float32_matmul_precision("medium")
    try:
        stored = store(model)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert fed(model, stored) == len(PROMPT)


@pytest.mark.parametrize("used_before", [False, True])
def test_an_import_is_checked_in_full_and_only_once(used_before, monkeypatch):
    model = labkit.Model(build("llama"))
    stored = an_import(model)
    if used_before:
        assert fed(model, stored) == 3
        with monkeypatch.context() as patch:
            patch.delattr("labkit.foundation.request.reuse.compute_keys")
            assert fed(model, stored) == 3
    model.hf.model.embed_tokens.weight.data[START[-1]] *= -1
    with pytest.raises(LabkitError, match="before an edit"):
        fed(model, stored)


@torch.no_grad()
def in_place(model):
    model.hf.model.layers[0].self_attn.v_proj.weight.neg_()
    return lambda: in_place(model)


def through_data(model):
    model.hf.model.layers[0].self_attn.v_proj.weight.data.neg_()
    return lambda: through_data(model)


def a_setting(model):
    attention = model.hf.model.layers[0].self_attn
    before, attention.scaling = attention.scaling, 3.0
    return lambda: setattr(attention, "scaling", before)


def a_forward(model):
    model.hf.model.layers[0].mlp.forward = torch.zeros_like
    return lambda: delattr(model.hf.model.layers[0].mlp, "forward")


@pytest.mark.parametrize(
    ("edit", "undone_at"),
    [
        (in_place, 4),
        (in_place, None),
        (through_data, None),
        (a_setting, None),
        (a_forward, 4),
        (lambda model: a_hook(model).remove, 4),
    ],
)
def test_an_edit_in_the_middle_of_a_run_is_lossy_and_leaves_no_keys(edit, undone_at):
    model, tokens, undo = labkit.Model(build("llama")), [], []

    def on_token(row, token, text):
        tokens.append(token)
        if len(tokens) == 1:
            undo.append(edit(model))
        if len(tokens) == undone_at:
            undo.pop()()

    kept = PrefixCache(model)
    options = {"max_new_tokens": 3, "max_rows": 1, "sort": False, "prefix": kept, "on_token": on_token}
    run = labkit.generate(model, [ids(4, 5), START], **options)
    assert "edited during the run" in repr(run) and "exact" not in repr(run)
    for step in undo:
        step()
    assert fed(model, kept) == len(PROMPT)


def test_a_callback_that_edits_nothing_costs_no_keys():
    model = labkit.Model(build("llama"))
    assert_exact(model, [START], 1, prefix=(kept := PrefixCache(model)), on_token=lambda *_: None)
    assert fed(model, kept) == 3


@contextmanager
def on_each_line(modules, action):
    files = {module.__file__ for module in modules}

    def trace(frame, event, _):
        if event == "line":
            action()
        return trace if frame.f_code.co_filename in files else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def lines_run(modules, work):
    lines = []
    with on_each_line(modules, lambda: lines.append(1)):
        work()
    return len(lines)


@pytest.mark.filterwarnings("ignore:Interrupted")
def test_an_interrupt_at_any_line_leaves_a_whole_cache():
    model, splitting = tiny(), [START[:5] + ids(4, 2)]

    def filled():
        labkit.generate(model, [ids(6, 3), START], max_new_tokens=1, max_rows=1, sort=False, prefix=kept)

    def run():
        return labkit.generate(model, splitting, max_new_tokens=1, prefix=kept)

    kept = PrefixCache(model, 17 * SLOT)
    filled()
    lines = lines_run([prefix_cache, prefix_tree], run)
    assert kept.evictions == 6
    for last in range(0, lines, 2):
        kept, left = PrefixCache(model, 17 * SLOT), iter(range(last, -lines, -1))
        filled()

        def interrupt(left=left):
            if next(left) == 0:
                raise KeyboardInterrupt

        try:
            with on_each_line([prefix_cache, prefix_tree], interrupt):
                run()
        except KeyboardInterrupt:  # before the loop had begun
            pass
        assert kept.cached_length(START) == len(START)
        assert kept.nbytes == sum(keys.nbytes for keys in kept.keys.values()) <= 17 * SLOT
        assert_exact(model, [PROMPT, *splitting], 2, prefix=kept)


def test_a_preempted_row_s_hits_count_once():
    model, prompts = tiny(), [ids(12, seed) for seed in range(6)]
    kept = PrefixCache(model)
    labkit.generate(model, [prompt[:10] for prompt in prompts], max_new_tokens=1, prefix=kept)
    run = assert_exact(model, prompts, 12, prefix=kept, cache="dynamic", memory_limit=60 * SLOT)
    assert run.trace.preemptions > 1 and kept.hits == 60


@pytest.mark.parametrize(
    "options", [{}, {"cache": "paged", "memory_limit": 1e9}, {"num_beams": 2}, {"share_prefix": True}]
)
def test_admission_grows_with_the_rows_and_not_with_their_square(options):
    modules = [module for name, module in sys.modules.items() if name.startswith("labkit.textbook.")]
    assert scheduler in modules

    def work(rows):
        prompts = [START[:4] + ids(3, seed) for seed in range(rows)]
        return lambda: labkit.generate(tiny(), prompts, max_new_tokens=2, max_rows=rows, **options)

    work(2)()
    assert lines_run(modules, work(400)) < 4.5 * lines_run(modules, work(100))


def test_an_eviction_costs_the_same_in_a_large_cache():
    def lines(held):
        kept = PrefixCache(tiny(), held * 6 * SLOT)
        labkit.generate(tiny(), [ids(6, seed) for seed in range(held * 2)], max_new_tokens=1, prefix=kept)
        more = [ids(6, 1000 + seed) for seed in range(20)]
        return lines_run([prefix_cache], lambda: labkit.generate(tiny(), more, max_new_tokens=1, prefix=kept))

    assert lines(300) < 2 * lines(20)
