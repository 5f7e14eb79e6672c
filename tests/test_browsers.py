"""Each kind of page in Chromium and Firefox, from the disk, on a laptop's screen and on a phone's."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from references import make_problem
from test_report import HOSTILE, make_sweep

import sgdstudy
from sgdstudy import schedules
from sgdstudy.experiments import batch_variance
from sgdstudy.experiments.lab import Lab
from sgdstudy.experiments.results import Result, write_results
from sgdstudy.report.sweep_page import write_sweep_report

PAGES = ("good", "diverged", "network", "sweep", "search", "law")
SCREENS = {"wide": (1280, 800), "narrow": (390, 844)}
# Each page lies in a frame of its screen's size, since a headless window cannot be as narrow as a phone.
PROBE = """<script>onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, box = name => page.querySelector(name)?.getBoundingClientRect();
    const images = [...page.images];
    found[frame.id] = {
      title: page.title, lead: box(".lead").bottom, tiles: box(".tiles")?.bottom, row: box("td")?.bottom,
      figure: box("img").bottom, colour: getComputedStyle(page.querySelector(".lead b")).color,
      right: Math.max(...[...page.body.querySelectorAll("*")].map(each => each.getBoundingClientRect().right)),
      scroll: page.documentElement.scrollWidth, drawn: images.every(image => image.naturalWidth > 500),
      narrowest: Math.min(...images.map(image => image.width).filter(width => width)),
    };
  }
  document.body.textContent = "SEEN" + JSON.stringify(found) + "SEEN";
  window.dump?.(document.body.textContent + "\\n");
}</script>"""


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    root, problem = tmp_path_factory.mktemp("pages"), make_problem("binary")
    problem.data_settings = {"name": HOSTILE}
    sgdstudy.train(problem, batch=4, steps=2000, out=root / "good", command="python " + "x" * 200)
    sgdstudy.train(make_problem("ridge"), schedules.Constant(9.0), out=root / "diverged")
    sgdstudy.train(make_problem("mlp"), steps=100, out=root / "network")
    (root / "sweep").mkdir()
    write_sweep_report(make_sweep(root / "sweep", [({"batch": b},) * 2 for b in (2, 8, 32)], steps=200))
    sgdstudy.tune(problem, steps=100, out=root / "search")
    law = batch_variance.run(Lab({"binary": make_problem("binary")}), steps=4, largest_batch=8)
    write_results(root / "law", {"batch_variance": Result(law, "The claim.", "The method.", "command", 0.0)}, "command")
    pages = {name: html.escape((root / name / "report.html").read_text()) for name in PAGES}
    parts = [
        f'<iframe id="{name} {screen}" width={width} height={height} srcdoc="{page}"></iframe>'
        for name, page in pages.items()
        for screen, (width, height) in SCREENS.items()
    ]
    (root / "frames.html").write_text(f'<!doctype html><meta charset="utf-8"><body>{"".join(parts)}{PROBE}')
    return root / "frames.html"


def chromium(profile):
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    program = shutil.which("chromium") or shutil.which("google-chrome")
    return [program, *flags.split(), "--disable-sync", "--dump-dom", *root, f"--user-data-dir={profile}"]


def firefox(profile):
    (profile / "user.js").write_text('user_pref("browser.dom.window.dump.enabled", true);')
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    return [program, "--headless", "--profile", profile, "--screenshot", profile / "screen.png"]


@pytest.fixture(scope="module", params=[chromium, firefox])
def seen(request, frames, tmp_path_factory):
    command = request.param(tmp_path_factory.mktemp("profile"))
    if not command[0]:
        pytest.skip(f"needs {request.param.__name__}")
    printed = subprocess.run([*command, frames.as_uri()], capture_output=True, text=True, timeout=180).stdout
    return json.loads(html.unescape(re.search(r"SEEN(\{.*?\})SEEN", printed)[1]))


@pytest.mark.parametrize("name", PAGES)
def test_the_first_screen_has_the_answer(seen, name):
    page = seen[f"{name} wide"]
    parts = ["lead", "row"] if name in ("sweep", "search") else ["lead", "tiles", "figure"]
    assert all(0 < page[part] <= 800 for part in parts) and page["drawn"], page


@pytest.mark.parametrize("name", PAGES)
def test_nothing_is_cut_off_on_a_phone(seen, name):
    page = seen[f"{name} narrow"]
    assert max(page["right"], page["scroll"]) <= 390 and page["narrowest"] >= 350, page


def test_a_bad_ending_looks_bad_and_text_stays_text(seen):
    (red, green, _), good = (
        map(int, re.findall(r"\d+", seen[f"{name} wide"]["colour"])) for name in ("diverged", "good")
    )
    assert red > 1.5 * green and next(good) < next(good)
    assert HOSTILE in seen["good wide"]["title"]
