"""Small files that unpack to a lot, and cache files that another job still uses."""

import gzip
import json
import os
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from harness import Refusal
from harness.data.formats import cache, image_files, text_files
from harness.files import cache_folder
from tests.running import cli, refused

VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3)), st.sampled_from([None, 2]), st.integers(0, 200))
def test_a_json_list_gives_its_items_wherever_the_window_ends(items, indent, before_the_end):
    items = [{"padding": "x" * (2**16 - before_the_end)}, *items]
    Path("a.json").write_text(json.dumps(items, indent=indent))
    assert [item for _, item in text_files.json_records(Path("a.json"), "utf-8")] == items


@pytest.mark.parametrize("text", ["[{}", "[{},]", "[{} {}]", "[{}] {}", '[{"a": }]', "["])
def test_a_broken_json_list_is_refused(text):
    Path("a.json").write_text(text)
    with pytest.raises(Refusal, match=r"a\.json.* not JSON"):
        list(text_files.json_records(Path("a.json"), None))


def test_a_json_list_is_never_whole_in_memory():
    Path("a.json.gz").write_bytes(gzip.compress(json.dumps([{"text": "word " * 2000}] * 3000).encode(), 1))
    tracemalloc.start()
    count = sum(1 for _ in text_files.json_records(Path("a.json.gz"), "utf-8"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 3000 and peak < 2**21


def test_a_huge_png_is_refused_by_its_header():
    Image.new("1", (15900, 15900)).save("huge.png", compress_level=1)
    with pytest.raises(Refusal, match=r"huge\.png.*15900 x 15900"):
        image_files.decode("huge.png", 32)


def test_an_outdated_cache_file_stays_until_it_is_long_unused():
    def version(number):
        return cache.cached("kind", "name", number, lambda out: out.write_text(str(number)))

    first, second = version(1), version(2)
    assert first.exists()
    for path in (first, second):
        os.utime(path, (time.time() - 31 * 86400,) * 2)
    version(2), version(3)
    assert not first.exists() and second.exists()


def test_the_commands_stream_a_packed_json_list_and_name_a_huge_png():
    texts = [{"text": f"{number} " + "word " * 2000} for number in range(3000)]
    Path("a.json.gz").write_bytes(gzip.compress(json.dumps(texts).encode(), 1))
    quick = ["train", "engine=ddp", "trainer.max_steps=1", "trainer.batch_size=2", "trainer.max_val_samples=2"]
    text = ["model=gpt_tiny", "model.width=16", "task=causal_lm", "data=text", "data.path=a.json.gz", "data.seq_len=8"]
    assert "finished" in cli(*quick, *text, "hydra.run.dir=text")
    for number in range(20):
        Path("images", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(f"images/{'ab'[number % 2]}/{number}.png")
    Image.new("1", (15900, 15900)).save("images/a/huge.png", compress_level=1)
    images = ["model=cnn_small", "data=image_folder", "data.root=images", "data.train_size=8", "loader.workers=0"]
    output = refused(*quick, *images, "trainer.max_steps=20", "trainer.max_val_samples=null")
    assert "huge.png" in output and "15900 x 15900" in output


def test_a_job_leaves_the_cache_files_of_the_earlier_version_of_its_text():
    job = ["train", "engine=ddp", "trainer.max_steps=1", "trainer.batch_size=2", "model=gpt_tiny", "model.width=16"]
    job += ["task=causal_lm", "data=text", "data.path=a.txt", "data.val_fraction=0.3", "data.seq_len=8"]
    versions = []
    for word in ("old ", "newer "):
        Path("a.txt").write_text("".join(f"{word}{number}\n\n" for number in range(2000)))
        cli(*job, f"hydra.run.dir={word.strip()}")
        versions.append({path for path in cache_folder().rglob("*") if path.is_file()})
    assert versions[0] < versions[1]
