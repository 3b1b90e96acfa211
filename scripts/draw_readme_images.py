"""Draws the README's two images into docs/images/, from committed records and with titan's own report code.

    python scripts/draw_readme_images.py

The loss curves come from benchmarks/results/loss_curves/. The other image is a screenshot of the HTML report of
benchmarks/readme/qualification.json, in which the host was renamed to "node0". It needs Chromium.
"""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from PIL import Image, ImageChops

from titan.qualify.report import qualification
from titan.report import run_plots
from titan.report.document import Block, Heading, Table, write_document
from titan.report.load import load_report
from titan.report.plots import Plot, draw_svg
from titan.spec.record import read_record

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs/images"
CURVES = ROOT / "benchmarks/results/loss_curves"
QUALIFICATION = ROOT / "benchmarks/readme/qualification.json"
WINDOW = (1000, 1600)  # in pixels; the empty space below the page is cut off
MARGIN = 24


def loss_plot() -> Plot:
    (plot,) = [block for block in run_plots.loss(load_report([CURVES], []).groups) if isinstance(block, Plot)]
    return replace(plot, title="Training loss in three layouts")


def report_top() -> list[Block]:
    """Returns the report from its verdict to the end of its table of checks."""
    blocks = qualification.as_blocks(read_record(QUALIFICATION))
    checks = blocks.index(Heading("Checks"))
    verdict = takewhile(lambda block: not isinstance(block, Heading), blocks)
    return [*verdict, blocks[checks], next(block for block in blocks[checks:] if isinstance(block, Table))]


def screenshot(browser: str, blocks: list[Block], target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        page, shot = Path(folder, "report.html"), Path(folder, "report.png")
        write_document(blocks, qualification.TITLE, page)
        # The page is titan's own and has no scripts. Chromium's sandbox does not start as root or in many containers.
        options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--disable-background-networking"]
        options += [f"--user-data-dir={folder}", f"--window-size={WINDOW[0]},{WINDOW[1]}", f"--screenshot={shot}"]
        subprocess.run([browser, *options, page.as_uri()], check=True, capture_output=True, timeout=300)
        image = Image.open(shot).convert("RGB")
    content = ImageChops.difference(image, Image.new("RGB", image.size, image.getpixel((0, 0)))).getbbox()
    if content is None:
        sys.exit("error: the screenshot is blank")
    image.crop((0, 0, image.width, content[3] + MARGIN)).quantize(128).save(target, optimize=True)


def main() -> None:
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        sys.exit("error: neither chromium nor google-chrome is on the PATH; install one of them")
    IMAGES.mkdir(exist_ok=True)
    (IMAGES / "loss.svg").write_text(draw_svg(loss_plot()))
    screenshot(browser, report_top(), IMAGES / "qualification.png")


if __name__ == "__main__":
    main()
