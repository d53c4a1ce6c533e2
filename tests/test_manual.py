"""The commands of the tutorial and the recipes, as they stand in the pages."""

import re
import shlex
from pathlib import Path

import pytest

from tests.data.shards import picture, sentences
from tests.running import ROOT, cli, logged, summary
from tests.vision import shapes
from tests.vision.test_recipes import write_photos


def commands_in(page, downloads=False):
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).replace("\\\n", " ").splitlines()
    wanted = [line for line in lines if line.startswith("harness ") and (downloads or "model.name=" not in line)]
    return [shlex.split(line)[1:] for line in wanted]


def commands_under(name, heading):
    section = (ROOT / "docs" / name).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return commands_in(section, downloads=True)


def test_the_tutorial():
    page = (ROOT / "docs" / "tutorial.md").read_text()
    for name, content in re.findall(r"Save this as\s+`(\S+)`:\n\n```\w+\n(.*?)```", page, re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    first, resumed, *_, swept = (cli(*it) for it in commands_in(page))
    assert float(re.findall(r"val/accuracy (\S+)", first)[-1]) > 0.8 and "engine.name: fsdp2 -> ddp" in resumed
    assert len(Path("digits.csv").read_text().splitlines()) == 1 + summary("runs/digits")["metrics"]["val/samples"]
    assert Path("digits.safetensors").exists() and "model.width" in swept
    assert max(summary(it)["best"]["value"] for it in Path("runs/widths").glob("width*")) > 0.9


@pytest.mark.exhaustive
def test_the_vision_page():
    write_photos(60, "pets")
    shapes.write_coco()
    shapes.write_coco(split="val", first=50)
    shapes.write_masks("scenes")
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "vision.md").read_text(), re.S))
    for line in blocks.replace("\\\n", " ").splitlines():
        if "=imagenet" not in line:
            command = shlex.split(line)[1:]
            cli(*command, *(["trainer.max_steps=1", "trainer.max_val_samples=4"] if command[0] == "train" else []))
    assert all(summary(f"runs/{name}")["step"] == 1 for name in ("deit", "boxes", "scenes", "gan", "diffusion"))
    assert Path("found.json").exists() and Path("masks.pt").exists()


@pytest.mark.exhaustive
def test_the_recipes_that_need_no_download():
    for number in range(60):
        for folder in (Path("pets", "ab"[number % 2]), Path("new_photos")):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.png").write_bytes(picture(number))
    Path("corpus").mkdir()
    Path("corpus/a.txt").write_text("\n".join(sentences(2000)))
    for command in commands_in((ROOT / "docs" / "recipes.md").read_text()):
        cli(*command, *(["+debug=step", "trainer.max_steps=1"] if command[0] == "train" else []))
    assert summary("runs/lm")["step"] == 1 and len(Path("new.csv").read_text().splitlines()) == 61


@pytest.mark.exhaustive
def test_a_budget_of_tokens_and_its_cool_down():
    Path("corpus").mkdir()
    Path("corpus/a.txt").write_text("\n".join(sentences(2000)))
    for heading in ("A budget of tokens", "Milestones and cool-downs"):
        (command,) = commands_under("language-models.md", heading)
        cli(*command, "model.layers=1", "model.width=16", "trainer.max_val_samples=4", "trainer.log_every=1")
    tokens, rates = (dict(logged("runs/cooled", tag)) for tag in ("train/tokens", "train/lr"))
    assert tokens[200] == pytest.approx(6e5, rel=0.1) and 0 <= max(tokens.values()) - 8e5 < 32 * 128
    assert rates[200] == pytest.approx(3e-3) and rates[max(rates)] < 1e-4 and summary("runs/budget")["step"] > 500
