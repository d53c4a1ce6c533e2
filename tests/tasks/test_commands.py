"""Several sets, `predict`, `verify`, and tasks with state, from the command line."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness.models.cnn import CNN
from PIL import Image
from safetensors.torch import load_file

from harness import Trainer
from harness.data.loading import splits
from tests import toys
from tests.data.test_images import make
from tests.running import cli, latest, logged, on_ranks, refused, stored, summary, train
from tests.tasks import recipes
from tests.tasks.recipes import Net, points

HERE = "tests.tasks.recipes"
POINTS = [f"+model={{_target_:{HERE}.Net}}", "task=classification", "launch.threads=1", "loader.workers=0"]
POINTS += [f"+data={{train:{{_target_:{HERE}.points}},val:{{_target_:{HERE}.points,length:11,seed:1}}}}"]
POINTS += ["trainer.batch_size=5", "trainer.max_steps=4", "launch.nproc=2"]


def task(name):
    return [f"task._target_={name if '.' in name else f'{HERE}.{name}'}", "~task.label_smoothing"]


def loaded(model, path):
    model.load_state_dict(stored(path)["model"])
    return model.eval()


def test_several_sets_and_a_test_of_the_best_checkpoint():
    flags = ["+data.val_sets.near.seed=2", "data.test.seed=3", "trainer.val_every=1", "trainer.monitor=near/loss"]
    flags += [
        "trainer.min_delta=9",
        "launch.nproc=3",
        "hydra.run.dir=run",
        "resume=auto",
    ]  # with that min_delta, the first validation stays the best
    assert "monitor    val/near/loss; lower is better" in cli("train", *POINTS, *flags)
    result = summary("run")
    assert result["test"]["step"] == result["best"]["step"] < 4

    def loss(path, seed):
        inputs, labels = points(11, seed).tensors
        return pytest.approx(F.cross_entropy(loaded(Net(), path)(inputs), labels).item(), abs=1e-5)

    assert result["metrics"]["test/loss"] == loss(f"run/checkpoints/step-{result['best']['step']:08d}", 3)
    assert (result["metrics"]["val/loss"], result["metrics"]["val/near/loss"]) == (loss("run", 1), loss("run", 2))
    cli("train", *POINTS, *flags)
    assert len(logged("run", "test/loss")) == 1 and summary("run")["test"] == result["test"]
    cli("eval", "checkpoint=run", "which=best", "split=test", "launch.nproc=2", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == pytest.approx(result["test"]["metrics"], abs=1e-5)
    assert "Did you mean near" in refused("eval", "checkpoint=run", "split=nearer")


def test_fit_keeps_its_last_weights_after_the_test():
    def fit(folder, **sets):
        limits = {"val_every": 1, "monitor": "loss", "min_delta": 9, "ema_decay": 0.5}
        job = recipes.trainer(
            "fsdp1-flat", recipes.Clip(), recipes.with_batchnorm, limits | {"batch_size": 4}, folder=folder
        )
        return job.fit(points(), val_sets={"only": points(8, 1)}, **sets), job.state_dict(), job.task.scale.item()

    (result, *tested), (_, *untested) = on_ranks(2, lambda: (fit("a", test=points(8, 1)), fit("b")))[0]
    torch.testing.assert_close(tested, untested, rtol=0, atol=0)
    assert result["metrics"]["test/loss"] == result["best"]["value"] != result["metrics"]["val/only/loss"]


def test_training_with_no_validation_data():
    output = train("run", "data.val=null", "trainer.patience=2")
    assert "trainer.patience has no effect" in output and summary("run")["step"] == 6 and latest("run")
    assert "no validation or test data" in refused("eval", "checkpoint=run")


def test_a_contrastive_run_evaluates_alike_on_other_ranks_and_exports_only_the_model():
    cli("train", *POINTS, *task("Clip"), "log.peak_tflops=1", "hydra.run.dir=run")
    cli("eval", "checkpoint=run", "launch.nproc=3", "engine=fairscale", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == pytest.approx(summary("run")["metrics"], abs=1e-5)
    assert summary("run")["perf"]["perf/mfu"] > 0
    cli("export", "run", "out.safetensors")
    Net().load_state_dict(load_file("out.safetensors"))


@pytest.mark.usually("synced-batchnorm", "local-negatives", "own-gather-uneven")
@pytest.mark.parametrize(
    ("flags", "status", "expected"),
    [
        (
            [*task("Clip"), f"model._target_={HERE}.with_batchnorm", "trainer.sync_batchnorm=true"],
            0,
            "the unsplit batch",
        ),
        ([*task("Clip"), "launch.nproc=3", "engine=fairscale", "trainer.batch_size=2"], 0, "the unsplit batch"),
        ([*task("Clip"), "trainer.micro_batch_size=2"], 2, "Leave out trainer.micro_batch_size"),
        (task("LocalNegatives"), 1, "depends on how the batch is split"),
        ([*task("Miscounted"), "precision=bf16"], 1, "depends on how the batch is split"),
        ([*task("OwnGather"), "trainer.batch_size=4"], 0, "cannot run in one process"),
        (task("OwnGather"), 2, "Use harness.all_gather"),
        (["task.class_weights=balanced"], 0, "the unsplit batch"),
        (["task=distillation", "task.teacher=ema", "trainer.ema_decay=0.5"], 0, "the unsplit batch"),
    ],
    ids=[
        *("synced-batchnorm", "padding", "micro-batches", "local-negatives", "miscounted", "own-gather"),
        *("own-gather-uneven", "class-weights", "distillation"),
    ],
)
def test_verify_finds_a_loss_that_depends_on_the_split(flags, status, expected):
    shared = [flag for flag in POINTS if flag != "task=classification"]
    assert expected in cli("verify", *shared, *flags, "verify.steps=2", status=status)


class ErrorRate(recipes.Plain):
    def evaluate(self, model, batch):
        return {"wer": (model(batch[0]).argmax(1) != batch[1]).sum()}


def test_an_error_rate_is_minimised_unless_a_stored_run_has_maximised_it():
    def fit(**limits):
        job = recipes.trainer("ddp", ErrorRate(), trainer={"monitor": "wer"} | limits, folder="run", resume="auto")
        return job.fit(points(), points(5))["best"]["mode"]

    assert on_ranks(1, fit) == ["min"]
    shutil.rmtree("run")
    assert on_ranks(1, lambda: fit(monitor_mode="max")) == on_ranks(1, lambda: fit(max_steps=6)) == ["max"]


def test_the_last_of_three_items_is_the_label_that_is_renumbered():
    class Triples(list):
        classes, is_random, targets = ["b", "a"], True, [0]

    renumbered = splits.as_split("val", Triples([(7, 1, 0)]), None, None, ["a", "b"]).dataset
    assert renumbered[0] == (7, 1, 1) and renumbered.is_random and not hasattr(renumbered, "targets")


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_predict_on_a_folder_of_images():
    make("pets")
    flags = ["model=cnn_small", "data=image_folder", "data.root=pets", "data.train_size=8", "trainer.batch_size=4"]
    cli("train", *flags, "trainer.max_steps=2", "launch.nproc=1", "launch.threads=1", "hydra.run.dir=run")
    shutil.rmtree("pets")
    Path("new/inner").mkdir(parents=True)
    names = ["new/=1.png", *(f"new/{letter}.png" for letter in "abcde"), "new/inner/z.png"]
    pixels = torch.randint(256, (7, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for name, image in zip(names, pixels, strict=True):
        Image.fromarray(image.numpy()).save(name)
    Path("new/notes.txt").write_text("no image")
    config, classes = json.loads((latest("run") / "manifest.json").read_text())["config"], summary("run")["classes"]
    model = loaded(CNN(**{key: value for key, value in config["model"].items() if key != "_target_"}), "run")
    inputs = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = on_ranks(1, lambda: model(inputs.permute(0, 3, 1, 2)).softmax(1).detach())[0]
    for ranks, engine in ((1, "ddp"), (2, "fsdp2"), (3, "fairscale")):
        flags = [f"launch.nproc={ranks}", f"engine={engine}", "trainer.val_batch_size=2"]
        assert "notes.txt" in cli("predict", "checkpoint=run", "input=new", "predictions=out.csv", *flags)
        rows = rows_of("out.csv")
        assert [(row["sample"], row["prediction"].lstrip("'")) for row in rows] == [
            (name, classes[scores.argmax()]) for name, scores in zip(names, expected, strict=True)
        ]
        actual = torch.tensor([[float(row[f"class_probability/{label}"]) for label in classes] for row in rows])
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    Path("new/broken.png").write_text("no image")
    assert "broken.png" in refused("predict", "checkpoint=run", "input=new", "predictions=out.csv")
    assert rows_of("out.csv") == rows
    assert "cannot prepare out.csv" in refused("predict", "checkpoint=run", "input=out.csv", "predictions=other.csv")
    assert "predictions=OUT" in refused("predict", "checkpoint=run", "input=new")


def unlabelled(length):
    return list(points(length, 5).tensors[0])


def test_predict_on_a_dataset():
    cli("train", *POINTS, "trainer.max_steps=1", "hydra.run.dir=run")
    expected = loaded(Net(), "run")(points(7, 5).tensors[0]).softmax(1).detach()
    cli("predict", "checkpoint=run", f"input._target_={__name__}.unlabelled", "input.length=7", "predictions=out.pt")
    torch.testing.assert_close(torch.load("out.pt")["class_probability"], expected)
    cli("predict", "checkpoint=run", f"input={{_target_:{HERE}.points,length:7,seed:5}}", "predictions=out.jsonl")
    rows = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [(row["index"], row["prediction"]) for row in rows] == list(enumerate(expected.argmax(1).tolist()))
    cli("predict", "checkpoint=run", f"input={{_target_:{HERE}.points,length:7,seed:5}}", "predictions=out.json")
    assert json.loads(Path("out.json").read_text()) == rows


class FrozenInside(toys.Lm):
    def __init__(self):
        super().__init__()
        self.unused.requires_grad_(False).eval()


def test_a_part_built_frozen_stays_in_eval_mode_after_any_load():
    def modes():
        job = Trainer(FrozenInside, "causal_lm")
        before = job.model.unused.training
        job.load("old")
        job.load(job.save("again"))
        return before, job.model.unused.training

    shutil.copytree(Path(__file__).parents[1] / "checkpoint" / "format-1", "old")
    assert on_ranks(1, modes) == [(False, False)]
