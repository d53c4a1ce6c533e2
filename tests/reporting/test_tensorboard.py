import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from torch.utils.data import default_collate
from torchvision.utils import make_grid

from harness.training import argument_checks
from tests import reference, toys
from tests.running import TOY, cli, free_port, logged, summary, train, until
from tests.training.test_validation import CNN


def events(run):
    return EventAccumulator(str(Path(run, "tensorboard")), {"histograms": 0}).Reload()  # 0 keeps all of them.


def text_of(found, tag):
    return found.Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0].decode()


def test_scalars_pictures_config_and_hyperparameters():
    cli("train", *TOY, *CNN, "-m", "hydra.sweep.dir=sweep", "optimizer.weight_decay=0.0,0.5")
    (run,) = Path("sweep").glob("weight_decay-0.5_*")
    found = events(run)
    assert {tag.split("/")[0] for tag in found.Tags()["scalars"]} == {"train", "val", "val_by_class", "perf"}
    for tag in ("train/loss", "val/accuracy"):
        assert [(event.step, pytest.approx(event.value)) for event in found.Scalars(tag)] == logged(run, tag)
    assert set(found.Tags()["images"]) == {"train/inputs", "val/confusion", "val/worst_mistakes"}
    assert "      weight_decay: 0.5" in text_of(found, "config")
    content = found.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert parse_session_start_info_plugin_data(content).hparams["optimizer.weight_decay"].number_value == 0.5


def test_accuracy_epochs_classes_histograms_and_charts_of_related_curves():
    start = reference.fresh(toys.Cnn)
    flags = ["+callbacks=histograms", "callbacks.histograms.every=1", "trainer.ema_decay=0.5", "trainer.shuffle=false"]
    flags += ["model.dropout=0", "data.train.noise=0", "trainer.batch_size=5"]
    train("run", *CNN, *flags, "trainer.sync_batchnorm=true", f"init.weights={reference.start_weights(start)}")
    images, labels = default_collate(list(toys.Images())[:5])
    logits, found = start(images), events("run")
    torch.nn.functional.cross_entropy(logits, labels).backward()
    assert logged("run", "train/accuracy")[0][1] == pytest.approx(float((logits.argmax(1) == labels).float().mean()))
    assert [epoch for _, epoch in logged("run", "train/epoch")][2:5] == pytest.approx([15 / 23, 1, 1 + 5 / 23])
    recalls = [logged("run", f"val_by_class/recall/{name}")[-1][1] for name in toys.Images.classes]
    assert sum(recalls) / 3 == pytest.approx(summary("run")["metrics"]["val/accuracy"])

    for tag, values in (("weights", start.head.weight.detach()), ("gradients", start.head.weight.grad)):
        histogram = found.Histograms(f"{tag}/head.weight")[0].histogram_value
        assert (histogram.min, histogram.max) == pytest.approx((values.min().item(), values.max().item()), abs=1e-6)
        assert histogram.bucket == values.histc(64).tolist()
    layout = layout_pb2.Layout.FromString(found.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    (pattern,) = next(chart for chart in layout.category[0].chart if chart.title == "accuracy").multiline.tag
    together = {tag for tag in found.Tags()["scalars"] if re.match(pattern, tag)}
    assert together == {"train/accuracy", "val/accuracy", "val_raw/accuracy"}


@pytest.mark.parametrize("channels", [1, 3])
def test_log_image_takes_a_grid(channels):
    images = torch.rand(4, channels, 5, 7)
    expected = (make_grid(images) * 255).round().permute(1, 2, 0).numpy()
    assert (argument_checks.image("grid", make_grid(images)) == expected).all()
    assert argument_checks.image("one", images[0]).shape == (5, 7, 3)


@pytest.mark.exhaustive
def test_the_report_has_each_metrics_spread_over_seeds():
    cli("train", *TOY, *CNN, "-m", "hydra.sweep.dir=sweep", "seed=0,1,2")
    losses = [summary(run)["metrics"]["val/loss"] for run in Path("sweep").glob("seed*")]
    section = cli("report", "sweep").partition("Each metric's last value")[2]
    count, mean, std = next(line for line in section.splitlines() if "val/loss" in line).split()[-3:]
    assert (int(count), float(mean), float(std)) == pytest.approx((3, fmean(losses), stdev(losses)), rel=1e-3)


@pytest.mark.exhaustive
def test_generated_text_is_shown_as_code():
    Path("a.txt").write_text("<b>*hi*</b>\n" * 200)
    data = ["data=text", "data.path=a.txt", "data.seq_len=48", "data.val_fraction=0.05", "trainer.batch_size=8"]
    cli(
        "train",
        "+experiment=gpt_bytes",
        *data,
        "model.width=32",
        "trainer.max_steps=100",
        "optimizer.lr=0.01",
        "launch.nproc=2",
        "hydra.run.dir=run",
    )
    text = text_of(events("run"), "val/generated")
    assert all(line.startswith("    ") for line in text.splitlines()) and "<b>*hi*</b>" in text.partition("»")[2]


@pytest.mark.browser
def test_a_sweep_in_a_real_browser():
    """Leaves screenshots in the test's folder."""
    from selenium import webdriver

    grid = ["engine=fairscale,fsdp2", "optimizer.lr=3e-4,5e-3", "trainer.max_epochs=4", "trainer.log_every=4"]
    cli("train", "+experiment=cnn_digits", "-m", *grid, "hydra.sweep.dir=sweep")
    port = free_port()
    server = subprocess.Popen(
        [sys.executable, "-m", "tensorboard.main", "--logdir=sweep", "--host=127.0.0.1", f"--port={port}"]
    )
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    for flag in ["--headless", "--window-size=1500,900", *quiet, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    all_text = "const all = n => (n.shadowRoot ? all(n.shadowRoot) : '')"
    all_text += " + [...n.childNodes].map(c => c.data ?? all(c)).join(' ');"

    def serving():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/data/runs").read().count(b"engine-") == 4
        except OSError:
            return False

    try:
        until(serving)
        with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
            best = f"{logged(next(Path('sweep').glob('engine-fsdp2_lr-0.005*')), 'val/accuracy')[-1][1]:.5f}"[:-1]
            pages = {
                "scalars&tagFilter=%5E(train%2Floss%7Cval%2Faccuracy)": ["engine-fairscale_lr-0.005", "val/accuracy"],
                "hparams": ["optimizer.lr", "fairscale", "fsdp2", "val/best", best],
                "images&tagFilter=val": ["val/confusion", "val/worst_mistakes"],
            }
            for page, words in pages.items():
                browser.get("about:blank")
                browser.get(f"http://127.0.0.1:{port}/#{page}")
                until(
                    lambda words=words: all(
                        word in browser.execute_script(all_text + "return all(document.body)") for word in words
                    )
                )
                time.sleep(2)  # for the charts to be drawn
                browser.save_screenshot(page.partition("&")[0] + ".png")
    finally:
        server.kill()
