"""The HTML views, in a real browser with a light and a dark theme."""

import json
import os
import re
import shutil
import subprocess
import threading

import jax
import numpy as np
import optax
import pytest

import nnlib as nn

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]

HOSTILE = "</span></script><img src=x onerror=\"window.errors.push('ran')\">'`${window.errors.push('ran')}`"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync "
    "--disable-component-update --window-size=1400,1200 --enable-logging=stderr"
)
THEMES = {"light": "color: #111; background: #fff", "dark": "color: #eee; background: #111"}

# It looks at the page, unfolds the first layer, looks again, and logs what it saw.
PROBE = """
const pause = () => new Promise(done => setTimeout(done, 100));
const brightness = element => +getComputedStyle(element).color.match(/\\d+/)[0];
const inked = canvas => canvas.width > 0 && canvas.checkVisibility()
  && canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(x => x);
addEventListener("load", async () => {
  const trees = () => [...document.querySelectorAll("treescope-container")]
    .map(host => host.shadowRoot.querySelector(".treescope_root"));
  for (let i = 0; i < 3000 && !trees().every(Boolean); i++) await pause();
  const [model, opt] = trees();
  const pictures = () => [...model.querySelectorAll("canvas")].filter(inked).length;
  await pause();
  const seen = {folded: model.innerText, opt: opt.innerText, before: pictures()};
  model.querySelectorAll("label")[1].click();
  for (let i = 0; i < 3000 && !pictures(); i++) await pause();
  Object.assign(seen, {
    unfolded: model.innerText,
    after: pictures(),
    tables: [...document.querySelectorAll("table")].map(table => table.innerText),
    brightness: [model, ...document.querySelectorAll("table")].map(brightness),
    images: [document, model, opt].flatMap(root => [...root.querySelectorAll("img")]).length,
    errors,
  });
  console.log(`SEEN ${JSON.stringify(seen)} END`);
});
"""


class Net(nn.Module):
    def __init__(self):
        self.first = nn.Linear(8, 8, key=0)
        self.again = self.first
        self.heads = {HOSTILE: nn.Linear(8, 8, key=1)}
        self.note = HOSTILE

    def __call__(self, x):
        return self.heads[HOSTILE](self.again(self.first(x)))


@pytest.fixture(scope="module")
def views():
    model = Net()
    split = jax.device_put(
        model.first.weight, jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    )
    shown = [
        nn.with_state(model, {"first.weight": split}),
        nn.Optimizer(model, optax.adam(0.1)),
        nn.summary(model, np.ones(8, np.float32)),
        nn.diff(model, nn.freeze(model, "heads")),
    ]
    return "".join(view._repr_html_() for view in shown)


@pytest.mark.parametrize("theme", THEMES)
def test_the_views_draw_fold_follow_the_theme_and_run_no_name(views, theme, tmp_path):
    page = tmp_path / "page.html"
    page.write_text(
        '<!doctype html><meta charset="utf-8">'
        f"<script>var errors = []; onerror = message => errors.push(message); {PROBE}</script>"
        f'<body style="{THEMES[theme]}">{views}',
        "utf-8",
    )
    flags = FLAGS.split() + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as browser:
        watchdog = threading.Timer(600, browser.terminate)
        watchdog.start()
        found = next(filter(None, (re.search("SEEN (.*) END", line) for line in browser.stderr)), None)
        watchdog.cancel()
        browser.terminate()
    assert found, "the page never reported"
    seen = json.loads(found[1])

    assert seen["errors"] == [] and seen["images"] == 0
    assert "<shared with first>" in seen["folded"] and "opt_state" in seen["opt"]
    assert "Param" not in seen["folded"] and "Param float32[8,8] P('data',) on data=2" in seen["unfolded"]
    assert seen["before"] == 0 < seen["after"]
    assert all(HOSTILE in text for text in [seen["folded"], *seen["tables"]])
    assert [value > 128 for value in seen["brightness"]] == [theme == "dark"] * 3
