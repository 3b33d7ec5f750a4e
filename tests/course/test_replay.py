"""The replay in Chromium: what it shows is held to the tensors, and its controls are driven."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import labkit
from labkit import LabkitError
from labkit.foundation.results.trace import Trace
from labkit.replay import export
from labkit.textbook.passes import ModelRunner
from tests.support import tiny_images
from tests.support.browser import CHROMIUM, chromium, expect
from tests.support.driving import NASTY
from tests.support.saved_runs import FIRST_FORMAT
from tests.support.strategies import rows, switches, tokens
from tests.support.tiny import VOCAB, ids, talking, tiny, with_prefix
from tests.support.transparent import PLACES, transparent

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")]

MODELS = {family: transparent(family) for family in ("llama", "mistral")}
# Steps through a run, and reads every frame off the page.
FRAMES = """(player, count) => {
  const all = (node, selector, read) => [...node.querySelectorAll(selector)].map(read);
  const text = (node, selector) => node.querySelector(selector)?.textContent;
  return Array.from({ length: count }, () => {
    const frame = {
      heading: text(player, ".pass .heading"),
      fed: all(player, ".feed", (feed) => all(feed, ".box", (box) => (
        { key: box.dataset.token, id: +text(box, ".id"), position: +text(box, ".position") }))),
      masks: all(player, ".mask", (mask) => ({
        keys: all(mask, ".keys > i", (key) => ({ key: key.dataset.token, digit: key.textContent })),
        lines: all(mask, ".query", (line) => (
          { key: line.dataset.token, sees: all(line, "i", (i) => i.matches(".sees")) })),
      })),
      slots: all(player, "[data-slot]", (slot) => (
        { keys: slot.dataset.token?.split(" ") ?? [], word: text(slot, ".word"), owner: text(slot, ".owner") })),
      tables: all(player, ".table", (table) => [...table.children].map((each) => each.textContent)),
      texts: all(player, ".text", (row) => all(row, ".token", (token) => [token.classList[1], +token.dataset.id])),
    };
    player.querySelector("[aria-label='Next pass']").click();
    return frame;
  });
}"""


@pytest.fixture(scope="module")
def new_page():
    with chromium() as opener:
        yield opener


@pytest.fixture(scope="module")
def page(new_page):
    return new_page()


@pytest.fixture(autouse=True)
def no_faults(page):
    yield
    faults, page.faults[:] = page.faults.copy(), []
    assert not faults


def shown(page, replay):
    """In the page that is open, as in a notebook. The still picture is tested apart, since it is slow."""
    page.set_content(replay._html(""))
    return page.locator(".player")


def frames_of(page, run):
    return shown(page, run.replay()).evaluate(FRAMES, len(run.trace))


def evenly_timed(run, seconds=0.01):
    trace = Trace(replace(pass_, started=n * seconds, seconds=seconds) for n, pass_ in enumerate(run.trace))
    return replace(run, trace=trace, seconds=len(trace) * seconds)


def index_of(key):
    return int(key.split(":")[1])


def value_of(token, position):
    value = torch.zeros(VOCAB + PLACES)
    value[[token, VOCAB + position]] = 1
    return value


def check_pass(frame, pass_, call):
    boxes = [box for feed in frame["fed"] for box in feed]
    assert [box["id"] for box in boxes] == call.inputs["input_ids"].flatten().tolist()
    assert [box["position"] for box in boxes] == call.inputs["position_ids"].flatten().tolist()
    read = dict(zip([box["key"] for box in boxes], call.read.flatten(0, 1), strict=True))
    for number, (feed, mask) in enumerate(zip(pass_.feeds, frame["masks"], strict=True)):
        if not pass_.packed and call.inputs["attention_mask"].ndim == 2:
            assert [int(key["digit"]) for key in mask["keys"]] == call.inputs["attention_mask"][number].tolist()
        assert len(mask["lines"]) == feed.count
        # A finished row's result is thrown away, and a sliding cache has dropped a key of its repeated pass.
        for line in () if feed.wasted and pass_.window else mask["lines"]:
            seen = [index_of(key["key"]) for key, sees in zip(mask["keys"], line["sees"], strict=True) if sees]
            mean = torch.stack([value_of(feed.tokens()[index], index) for index in seen]).mean(0)
            torch.testing.assert_close(read[line["key"]], mean, rtol=0, atol=1e-4)


def check_slots(frame, values):
    """Every slot that is shown with a token holds that token's value."""
    fed = {box["key"] for feed in frame["fed"] for box in feed} - {None}
    assert fed <= {key for slot in frame["slots"] for key in slot["keys"]}
    for slot, value in zip(frame["slots"], values, strict=False):
        for key in slot["keys"]:
            assert value[VOCAB + index_of(key)] == 1 and slot["owner"]
            assert slot["word"] is None or value[int(slot["word"])] == 1


PLAIN = dict(layout=None, cache="paged", draft=None, eos_token_id=[], share_prefix=True, block_size=2)


@settings(max_examples=30)
@given(st.sampled_from(list(MODELS)), tokens, rows, switches(), st.sampled_from([None, (3, 0), (4, 2)]))
@example("llama", [1, 2, 3], [([4], 5, 5), ([], 6, 5)], PLAIN | {"layout": "gap"}, None)
@example("llama", [1, 2, 3], [([1, 2], 3, 5), ([], 1, 5)], PLAIN | {"draft": "lookup", "draft_tokens": 3}, None)
@example("llama", [1, 2, 3], [([4, 4], 5, 5), ([], 6, 5)], PLAIN | {"layout": "padded", "cache": None}, (4, 2))
def test_every_box_mask_and_slot_is_what_the_model_got_read_and_stored(page, family, prefix, rows, options, forced):
    (model, calls), prompts = MODELS[family], [[*prefix[:5], *middle[:4], last] for middle, last, _ in rows[:3]]
    limits = [min(max(limit, 1), 5) for *_, limit in rows[:3]]
    options = options | {"draft": "lookup" if options["draft"] else None, "max_new_tokens": limits}
    if forced and not model.window and options["cache"] in (None, "sliding"):
        options |= {"window": forced[0], "sink_tokens": forced[1]}
    if (model.window or "window" in options) and options["layout"] == "gap":
        options["layout"] = "padded"
    stored, stop = [], ModelRunner.stop_the_clock

    def stop_and_look(runner):
        stop(runner)
        stored.append(runner.store.pools["target"].layers[0][1][:, 0].clone())  # [slots, head_dim]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelRunner, "stop_the_clock", stop_and_look)
        run = labkit.generate(model, prompts, map_memory=True, **options)
    frames, last = frames_of(page, run), slice(-len(run.trace), None)  # the probe's calls come first
    for number, (frame, call, values) in enumerate(zip(frames, calls[last], stored[last], strict=True)):
        assert frame["heading"].startswith(f"Pass {number}:")
        check_pass(frame, run.trace[number], call)
        if options["cache"] != "none":
            check_slots(frame, values)
    kept = [[token for role, token in text if role != "rejected"] for text in frames[-1]["texts"]]
    assert kept == [prompt + reply for prompt, reply in zip(prompts, run.token_ids, strict=True)]


def test_the_text_grows_with_its_drafts_and_keeps_the_rejected_ones_struck_out(page):
    run = labkit.generate(tiny(), [ids(4)], max_new_tokens=9, draft=tiny(seed=1), draft_tokens=2, eos_token_id=None)
    frames, checks = frames_of(page, run), [n for n, pass_ in enumerate(run.trace) if pass_.kind == "check"]
    for number in checks:
        (feed,) = run.trace[number].feeds
        assert [token for role, token in frames[number - 1]["texts"][0] if role == "draft"] == list(feed.draft)
        assert not any(role == "draft" for role, _ in frames[number]["texts"][0])
    rejected = [token for feed in run.trace.feeds() for token in feed.draft[feed.accepted :]]
    assert [token for role, token in frames[-1]["texts"][0] if role == "rejected"] == rejected != []
    expect(page.locator(".token.rejected").first).to_have_css("text-decoration-line", "line-through")

    run = labkit.generate(tiny(), [ids(4)], max_new_tokens=7, draft=tiny(), draft_tokens=2, eos_token_id=None)
    roles = [role for role, _ in frames_of(page, run)[-1]["texts"][0][4:]]
    assert roles == ["generated", *["accepted", "accepted", "generated"] * 2]


@pytest.fixture(scope="module")
def tight():
    """Three rows share five tokens, in blocks of two, and run out of them."""
    options = dict(max_new_tokens=7, eos_token_id=None, cache="paged", block_size=2, share_prefix=True)
    last = labkit.generate(tiny(), [ids(3)], max_new_tokens=2, cache="dynamic").trace[-1]
    limit = 24 * last.cache_bytes // last.cache_tokens
    return evenly_timed(
        labkit.generate(tiny(), with_prefix(5, 1, 1, 1), map_memory=True, memory_limit=limit, **options)
    )


def test_block_tables_show_sharing_a_copy_and_a_preemption(page, tight):
    frames = frames_of(page, tight)
    assert frames[0]["tables"] == [["prefix", "0", "1", "2"]]
    assert frames[1]["tables"][:3] == [[f"row {row}", "0", "1", str(3 + row)] for row in range(3)]
    assert [slot["owner"] for slot in frames[1]["slots"][:12]] == [*"SSSSS", "", *"001122"]
    number = next(n for n, pass_ in enumerate(tight.trace) if pass_.preempted)
    assert "row 2" in [name for name, *_ in frames[number - 1]["tables"]]
    assert "row 2" not in [name for name, *_ in frames[number]["tables"]]
    expect(shown(page, tight.replay(start=number))).to_contain_text("Preempted to make room: row 2")
    assert page.locator(".bar").nth(2).locator(".preempted, .recomputed").count() >= 2


def test_pointing_at_a_token_lights_its_position_its_line_of_the_mask_and_its_slot(page, tight):
    player = shown(page, tight.replay(start=1))
    player.locator(".text").nth(1).locator("[data-index='5']").hover()
    expect(player.locator(".box.lit .position")).to_have_text("5")
    expect(player.locator(".mask", has_text="row 1").locator(".query.lit .sees")).to_have_count(6)
    expect(player.locator("[data-slot].lit")).to_have_attribute("data-slot", "9")
    expect(player.get_by_role("status")).to_contain_text("fed at position 5 · slot 9 in block 4")
    player.locator("[data-slot='0']").hover()
    expect(player.locator(".token.lit")).to_have_count(3)
    expect(player.get_by_role("status")).to_contain_text("shared by row 0, row 1, row 2")
    player.locator(".clock").hover()
    expect(player.locator(".lit")).to_have_count(0)


def test_the_mouse_and_the_keyboard_play_pause_step_and_scrub(new_page, tight):
    page, last = new_page(), len(tight.trace) - 1
    page.clock.install()
    page.clock.pause_at("2100-01-01")
    player = shown(page, tight.replay())
    heading = player.locator(".pass .heading")
    player.get_by_label("Speed").select_option(label="100× slower")  # a second for each pass
    player.get_by_role("button", name="Play").click()
    page.clock.run_for(2500)
    expect(heading).to_contain_text("Pass 2:")
    page.keyboard.press("Space")
    page.clock.run_for(2500)
    expect(heading).to_contain_text("Pass 2:")
    for key, number in (("ArrowRight", 3), ("ArrowLeft", 2), ("End", last), ("ArrowRight", last), ("Home", 0)):
        player.press(key)
        expect(heading).to_contain_text(f"Pass {number}:")
    player.press("ArrowDown")
    player.press("ArrowDown")
    expect(player.locator(".box.lit .position")).to_have_text("1")
    player.get_by_label("Time").fill(str(round(4.5 / (last + 1), 3)))
    expect(heading).to_contain_text("Pass 3:")
    player.press("Space")
    page.clock.run_for(1000 * last)
    expect(player).to_contain_text("done in")
    expect(player.get_by_role("button", name="Play")).to_be_visible()


def test_two_runs_share_one_clock(page):
    def run(**options):
        return evenly_timed(
            labkit.generate(tiny(), [ids(3), ids(3, 1)], max_new_tokens=4, eos_token_id=None, **options)
        )

    player = shown(page, run(max_rows=1).replay(run(max_rows=2), start=3))
    slow, fast = (player.locator(".heading", has_text=name) for name in ("A: max_rows=1", "B: max_rows=2"))
    expect(slow).to_contain_text("4 passes, 4 of 8 new tokens")
    expect(fast).to_contain_text("4 passes, 8 of 8 new tokens ✓ done in 40 ms")
    expect(player.locator(".cache").first).to_contain_text("run it with map_memory=True")
    player.press("End")
    expect(slow).to_contain_text("done in 80 ms")


def test_a_saved_file_works_alone_on_a_dark_phone_and_shows_a_picture_without_scripts(new_page, tight, tmp_path):
    tight.replay(start=3).save(path := tmp_path / "run.html")
    assert path.stat().st_size < 300_000
    phone = new_page(360, has_touch=True, is_mobile=True, color_scheme="dark")
    phone.goto(path.as_uri())
    assert phone.evaluate("document.documentElement.scrollWidth") == 360
    expect(phone.locator(".player")).to_have_css("color", "rgb(255, 255, 255)")
    expect(phone.locator("img")).to_be_hidden()
    phone.locator(".text").first.locator("[data-index='6']").tap()  # which goes to the pass that fed it
    expect(phone.locator(".pass .heading")).to_contain_text("Pass 2:")
    expect(phone.locator(".box.lit .position")).to_have_text("6")
    phone.get_by_label("Previous pass").tap()
    expect(phone.locator(".pass .heading")).to_contain_text("Pass 1:")
    plain = new_page(java_script_enabled=False)
    plain.goto(path.as_uri())
    assert plain.locator("img").bounding_box()["width"] > 500


def test_a_users_text_stays_text(page, tmp_path):
    nasty = "</script><img src=x onerror=alert(1)>'\"&amp; <!-- \u2028"
    run = labkit.generate(talking(), ["ab"], max_new_tokens=2, map_memory=True)
    run = replace(run, labels=dict.fromkeys(run.labels, nasty), lossy=[nasty])
    run.replay(run, names=[nasty, " ".join(NASTY)]).save(tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    assert page.locator("img").count() == page.locator("script").count() == 1
    assert page.locator(".token").first.text_content() == nasty.replace(" ", "·")
    assert page.locator(".heading b").first.text_content() == nasty and "</script><img" in page.title()


def without_tables(run):
    """As versions 1 and 2 saved it."""
    return replace(run, trace=Trace(replace(pass_, table_map=[]) for pass_ in run.trace))


OTHERS = {
    "version 1": (lambda: labkit.Run.load(FIRST_FORMAT), "Measured"),
    "version 2": (lambda: labkit.Run.load(FIRST_FORMAT.with_name("run-v2.json")), "Estimated"),
    "a map without tables": (lambda: without_tables(labkit.generate(tiny(), [ids(3)], map_memory=True)), "its tables"),
    "simulated": (
        lambda: labkit.simulate("llama-3-8b", [(3000, 6), (40, 9)], draft="llama-3.2-1b", map_memory=True),
        "Estimated, not measured: llama-3-8b",
    ),
    "priced": (lambda: labkit.simulate("llama-3-8b", labkit.generate(tiny(), [ids(3)], max_new_tokens=3)), "estimated"),
    "beams": (
        lambda: labkit.generate(tiny(), [ids(3), ids(2)], max_new_tokens=4, num_beams=3, map_memory=True),
        "one of its beams",
    ),
    "an encoder": (lambda: labkit.generate(tiny("t5"), [ids(4)], max_new_tokens=3, map_memory=True), "After pass"),
    "a state": (lambda: labkit.generate(tiny("mamba"), [ids(4)], max_new_tokens=3, map_memory=True), "keeps a state"),
    "an image": (
        lambda: labkit.generate(tiny_images.seeing("idefics3"), [tiny_images.chat(0, "a")], max_new_tokens=2),
        "[image]",
    ),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_every_kind_of_run_plays_to_its_end(page, kind):
    make, words = OTHERS[kind]
    frames = frames_of(page, run := make())
    assert [frame["heading"].split(":")[0] for frame in frames] == [f"Pass {n}" for n in range(len(run.trace))]
    total = sum(map(len, run.token_ids))
    for text in (words, f"of {total} new tokens ✓ done"):
        expect(page.locator(".player")).to_contain_text(text)
    assert "undefined" not in page.locator(".player").inner_text()
    if kind != "simulated":
        kept = [[token for role, token in text if role in ("generated", "accepted")] for text in frames[-1]["texts"]]
        assert kept == run.token_ids


def test_beams_go_on_until_their_search_ends_and_a_token_is_linked_only_to_its_own_slot(page):
    options = dict(num_beams=3, max_new_tokens=10, eos_token_id=list(range(5, 15)), cache="dynamic", map_memory=True)
    run = labkit.generate(tiny(), with_prefix(6, 2, 5, 3), **options)
    last = max(n for n, pass_ in enumerate(run.trace) for feed in pass_.feeds if feed.row == 0 and not feed.wasted)
    assert sum(0 in pass_.rows for pass_ in run.trace[:last]) > len(run.token_ids[0])
    replay = run.replay(start=last - 1)
    assert replay.data["runs"][0]["progress"][-1] == sum(map(len, run.token_ids))
    player = shown(page, replay)
    expect(player.locator(".text").first).not_to_contain_text("■")
    player.press("End")
    pairs = player.evaluate(
        """(player) => [...player.querySelectorAll(".token[data-token]")].map((token) => [
          token.textContent,
          player.querySelector(`[data-slot][data-token~="${token.dataset.token}"] .word`)?.textContent,
        ])"""
    )
    assert {word == stored for word, stored in pairs if stored} == {True}


def test_a_row_that_is_never_fed_says_so(page):
    run = labkit.generate(tiny(), [ids(3), ids(2)], max_new_tokens=[0, 2])
    expect(shown(page, run.replay()).locator(".text").first).to_have_text("never fed ■ length")


def test_a_large_run_shows_a_stated_part_and_a_frame_has_a_bounded_size(page, monkeypatch):
    monkeypatch.setattr(export, "MAX_NUMBERS", 40_000)
    run = labkit.simulate("llama-3-8b", [(500, 100)] * 80, map_memory=True)
    replay = run.replay(start=12)
    player, passes = shown(page, replay), len(replay.data["runs"][0]["passes"])
    expect(player).to_contain_text(f"Only the first {passes} of {len(run.trace)} passes are shown")
    expect(player).to_contain_text("The timeline has the first 32 of 80 rows")
    expect(player).to_contain_text("The first 8 of")
    assert passes < len(run.trace) and len(replay._html("")) < 300_000
    assert player.locator(".pass *, .cache *, .text *").count() < 5000
    player.locator(".box").first.hover()  # its cell stands for many slots
    expect(player.locator("[data-slot].lit")).to_have_count(1)
    player.press("End")
    expect(player).not_to_contain_text("done in")


def test_bad_arguments_are_refused_by_name(tight, tmp_path):
    for words, call in {
        "beside must be a Run": lambda: tight.replay("other"),
        "different name for each run": lambda: tight.replay(tight, names=["a", "a"]),
        "names must be a list": lambda: tight.replay(names="a"),
        "start must be the number of a pass": lambda: tight.replay(start=len(tight.trace)),
        "without passes": lambda: replace(tight, trace=Trace()).replay(),
        "name of a file": lambda: tight.replay().save(3),
        "not an ordinary file": lambda: tight.replay().save(tmp_path),
    }.items():
        with pytest.raises(LabkitError, match=words):
            call()
