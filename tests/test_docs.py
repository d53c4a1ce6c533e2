"""The docs and the layout stay true to the code. `python -m tests.test_docs` rewrites docs/config.md."""

import dataclasses
import json
import re
import typing

import pytest
from omegaconf import OmegaConf

from harness import Refusal
from harness.config.augment import AugmentConfig
from harness.config.parse import parse
from harness.config.schema import Config, EngineConfig, PredictConfig
from harness.engines import support
from tests.running import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INTRODUCTION = """# Config reference

Set a key with `KEY=VALUE`, add an argument of a model, dataset or optimizer with `+KEY=VALUE`, and choose from a group
with `GROUP=NAME`. `--help` lists the groups, and `--cfg job` prints the result. The keys under `data` are in
[the data page](data.md). This page is generated from `harness/config/schema.py`.
"""


def section(title, kind, prefix):
    rows, values = [f"\n## {title}\n", "| Key | Default | Meaning |", "| --- | --- | --- |"], dataclasses.asdict(kind())
    for field in (field for field in dataclasses.fields(kind) if field.metadata):
        choices = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else ()
        among = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        default = json.dumps(values[field.name]).strip('"')
        shown = "" if default in ("", "{}") else f"`{default}`"
        rows.append(f"| `{prefix}{field.name}` | {shown} | {field.metadata['doc']}{among} |")
    return "\n".join(rows) + "\n"


def reference():
    nested = [section(it.name, it.type, it.name + ".") for it in dataclasses.fields(Config) if not it.metadata]
    return "".join(
        [
            INTRODUCTION,
            section("Top level", Config, ""),
            *nested,
            section("data.augment", AugmentConfig, "data.augment."),
            section("eval.py and predict", PredictConfig, ""),
        ]
    )


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == reference(), "run: python -m tests.test_docs"


def test_the_table_of_engine_options_is_true():
    text = (ROOT / "docs" / "engines.md").read_text().partition("## What each engine can do")[2]
    header, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.split("\n\n")[1].splitlines()
    )
    assert header[1:] == list(support.ENGINES) and rows
    for options, *cells in rows:
        values = OmegaConf.to_container(OmegaConf.from_dotlist(options.split()))
        for name, stated in zip(header[1:], cells, strict=True):
            try:
                actual = "no effect" if support.check(parse(EngineConfig, {"name": name, **values})) else "yes"
            except Refusal:
                actual = "refused"
            assert actual == stated, (name, options)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
        path = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert path.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings),
        ]
    for key in re.findall(r"`((?:trainer|launch|engine|init|checkpoint|loader|log|precision)\.\w+)", page.read_text()):
        assert f"`{key}`" in reference()


if __name__ == "__main__":
    (ROOT / "docs" / "config.md").write_text(reference())
