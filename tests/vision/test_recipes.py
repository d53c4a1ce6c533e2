"""`data.augment`, `data.transform`, timm's schedulers, and the shipped recipes against the published ones."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import timm
import timm.scheduler
import torch
from omegaconf import OmegaConf
from PIL import Image
from torchvision.transforms import v2

from harness import Refusal
from harness.data.augment import Pipeline
from tests.data.shards import picture
from tests.running import TOY, cli, engine_flags, logged, refused, resume, summary, train

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FINISH = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((64, 48))
CROP = {"scale": [0.2, 0.9], "ratio": [0.5, 2]}
BICUBIC = v2.InterpolationMode.BICUBIC


def seeded(transform, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return transform(PHOTO).as_subclass(torch.Tensor)


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [
        ({"hflip": 0.3, "vflip": 0.6}, [v2.RandomHorizontalFlip(0.3), v2.RandomVerticalFlip(0.6)], []),
        ({"color_jitter": 0.4}, [v2.ColorJitter(0.4, 0.4, 0.4)], []),
        ({"color_jitter": [0.1, 0.2, 0.3, 0.1]}, [v2.ColorJitter(0.1, 0.2, 0.3, 0.1)], []),
        ({"auto_augment": "randaugment", "magnitude": 20, "num_ops": 3}, [v2.RandAugment(3, 20)], []),
        ({"auto_augment": "imagenet"}, [v2.AutoAugment()], []),
        ({"auto_augment": "trivial"}, [v2.TrivialAugmentWide()], []),
        ({"re_prob": 0.7, "re_mode": "const"}, [], [v2.RandomErasing(0.7)]),
        ({"re_prob": 0.7}, [], [v2.RandomErasing(0.7, value="random")]),
    ],
)
def test_each_setting_is_torchvisions_transform(settings, before, after):
    pipeline = Pipeline(32, CROP | settings, MEAN, STD, resize_with="pillow", interpolation="bicubic")
    expected = v2.Compose([v2.RandomResizedCrop(32, **CROP, interpolation=BICUBIC), *before, *FINISH, *after])
    for seed in range(8):
        torch.testing.assert_close(seeded(pipeline, seed), seeded(expected, seed), atol=1e-5, rtol=0)


def test_timms_policy_is_timms():
    policy = "rand-m9-mstd0.5-inc1"
    pipeline = Pipeline(48, {"auto_augment": policy}, MEAN, STD, interpolation="bicubic")
    stages = timm.data.create_transform(
        48, is_training=True, auto_augment=policy, interpolation="bicubic", separate=True
    )
    expected = v2.Compose([v2.CenterCrop(48), stages[1], stages[2]])
    for seed in range(8):
        torch.testing.assert_close(seeded(pipeline, seed), seeded(expected, seed), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"reprob": 0.2},
        {"scale": [1, 0.1]},
        {"scale": 0.5},
        {"hflip": 2},
        {"magnitude": 9},
        {"auto_augment": "rnad-m9"},
        {"color_jitter": [1, 2]},
        {"sizes": [128]},
        {"preset": "flop"},
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused(settings):
    with pytest.raises(Refusal, match=r"data\.augment"):
        Pipeline(32, settings, MEAN, STD)


def test_a_transform_that_normalises_otherwise_than_validation_stops_the_run():
    assert not Pipeline(32, "none", MEAN, STD, transform=[v2.RandomResizedCrop(32), *FINISH], is_training=True).notes
    (note,) = Pipeline(32, "none", MEAN, STD, transform=[v2.Resize((32, 32)), *FINISH[:2]], is_training=True).notes
    assert "normalises otherwise than validation" in str(note)


def write_photos(count=24, root="photos"):
    for number in range(count):
        Path(root, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Path(root, "ab"[number % 2], f"{number}.png").write_bytes(picture(number))
    return f"data.root={root}"


class RecordsInputs(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, images):
        if self.training:
            with open("seen.txt", "a") as file:
                print(images.shape[-1], bool(images.mean((2, 3)).std(1).max() < 1e-6), file=file)
        return super().forward(images.mean((2, 3)))


def test_progressive_resizing_and_a_named_transform_reach_the_workers_across_a_resume():
    flags = ["data=image_folder", write_photos(), "data.train_size=16", "data.mean=[0,0,0]", "data.std=[1,1,1]"]
    flags += ["data.augment=crop", "data.augment.sizes={0:8,2:12}", "loader.workers=1", "trainer.batch_size=20"]
    flags += ["data.transform._target_=torchvision.transforms.v2.Grayscale", "data.transform.num_output_channels=3"]
    cli("train", *flags, f"model._target_={__name__}.RecordsInputs", "trainer.max_epochs=2", "hydra.run.dir=run")
    assert set(Path("seen.txt").read_text().splitlines()) == {"8 True"}
    Path("seen.txt").unlink()
    resume("run", "trainer.max_epochs=3")
    assert set(Path("seen.txt").read_text().splitlines()) == {"12 True"}


def rates_by_timm(settings, steps, steps_in_epoch):
    """Steps the scheduler as timm's own train.py does."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.01)
    scheduler, rates = timm.scheduler.CosineLRScheduler(optimizer, **settings), []
    for step in range(1, steps + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step_update(step)
        if step % steps_in_epoch == 0:
            scheduler.step(step // steps_in_epoch)
    return rates


@pytest.mark.usually("True-16")
@pytest.mark.parametrize(("in_epochs", "max_steps"), [(True, "null"), (True, 16), (False, "null")])
def test_timms_scheduler_and_a_weight_decay_schedule_across_a_resume(in_epochs, max_steps):
    settings = {"warmup_t": 2, "warmup_lr_init": 1e-4, "lr_min": 1e-3, "t_in_epochs": in_epochs}
    flags = ["scheduler._target_=timm.scheduler.CosineLRScheduler", "+scheduler.t_initial=auto"]
    flags += [f"+scheduler.{key}={value}" for key, value in settings.items()]
    flags += ["scheduler.final_weight_decay=0.5", f"trainer.max_steps={max_steps}", "trainer.max_epochs=4"]
    train("run", *flags, f"+callbacks.stop._target_={__name__}.StopsAt6")
    resume("run", "callbacks.stop=null")
    expected = rates_by_timm(settings | {"t_initial": 4 if in_epochs else 16}, 16, 4)
    assert [rate for _, rate in logged("run", "train/lr")] == pytest.approx(expected)
    decays = [0.5 - 0.4 * (1 + math.cos(math.pi * step / 16)) / 2 for step in range(16)]
    assert [decay for _, decay in logged("run", "train/weight_decay")] == pytest.approx(decays)


def test_auto_counts_a_partial_last_epoch_when_max_steps_ends_the_run():
    flags = ["scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR", "+scheduler.T_max=auto"]
    train("run", *flags, "scheduler.interval=epoch", "trainer.max_steps=10", "optimizer.lr=0.1")
    expected = [0.1 * (1 + math.cos(math.pi * (step // 4) / 3)) / 2 for step in range(10)]
    assert [rate for _, rate in logged("run", "train/lr")] == pytest.approx(expected)


class StopsAt6:
    def on_step_end(self, trainer, stats):
        if trainer.steps == 6:
            trainer.request_stop()


@pytest.mark.exhaustive
def test_a_weight_decay_schedule_needs_weight_decay():
    assert "no group has" in refused("train", *TOY, "optimizer.weight_decay=0", "scheduler.final_weight_decay=0.5")


# The defaults of main.py in facebookresearch/deit, and the flags of torchvision's IMAGENET1K_V2 run.
PUBLISHED = {
    "deit_imagenet": {
        "optimizer._target_": "torch.optim.AdamW",
        "optimizer.lr": 5e-4 * 1024 / 512,
        "optimizer.weight_decay": 0.05,
        "scheduler.warmup_t": 5,
        "scheduler.warmup_lr_init": 1e-6,
        "scheduler.lr_min": 1e-5,
        "trainer.max_epochs": 300,
        "trainer.ema_decay": 0.99996,
        "model.drop_path_rate": 0.1,
        "data.train.augment.auto_augment": "rand-m9-mstd0.5-inc1",
        "data.train.augment.re_prob": 0.25,
        "data.train.interpolation": "bicubic",
        "data.train.mixup": 0.8,
        "data.train.cutmix": 1.0,
        "data.val.crop_fraction": 0.875,
        "loader.repeats": 3,
        "task.label_smoothing": 0.1,
    },
    "resnet50_imagenet": {
        "optimizer._target_": "torch.optim.SGD",
        "optimizer.lr": 0.5,
        "optimizer.weight_decay": 2e-5,
        "scheduler.warmup_ratio": 5 / 600,
        "trainer.batch_size": 8 * 128,
        "trainer.max_epochs": 600,
        "trainer.ema_decay": (1 - 2e-5 * 1024 * 32 / 600) ** (1 / 32),
        "data.train.size": 176,
        "data.train.augment.auto_augment": "trivial",
        "data.train.augment.re_prob": 0.1,
        "data.train.mixup": 0.2,
        "data.train.cutmix": 1.0,
        "data.val.size": 224,
        "data.val.crop_fraction": 224 / 232,
        "loader.repeats": 4,
        "task.label_smoothing": 0.1,
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_recipe_has_the_published_settings(name):
    config = OmegaConf.create(cli("train", f"+experiment={name}", "data.root=photos", "--cfg", "job", "--resolve"))
    for key, value in PUBLISHED[name].items():
        assert OmegaConf.select(config, key) == (value if isinstance(value, str) else pytest.approx(value, 1e-7)), key


SMALL = {
    "deit_imagenet": ["model.name=deit_tiny_patch16_224", "+model.depth=2", "+model.img_size=32", "data.train_size=32"],
    "resnet50_imagenet": ["model.name=resnet18", "data.train_size=32", "data.val_size=40"],
}


@pytest.mark.usually("deit_imagenet-fairscale-fp16")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("engine", ["fsdp2", "fairscale"])
@pytest.mark.parametrize("name", SMALL)
def test_a_recipe_runs_and_resumes(name, engine, precision):
    flags = [f"+experiment={name}", *SMALL[name], write_photos(), *engine_flags(engine), f"precision={precision}"]
    flags += ["launch.nproc=2", "launch.threads=1", "loader.workers=0", "trainer.batch_size=8", "trainer.log_every=1"]
    cli("train", *flags, "trainer.max_epochs=1", "hydra.run.dir=run")
    resume("run", "trainer.max_epochs=2")
    assert summary("run")["step"] == 4 and {"val/accuracy", "val_raw/accuracy"} <= summary("run")["metrics"].keys()
    assert all(math.isfinite(loss) for _, loss in logged("run", "train/loss"))


def test_progressive_resizing_needs_a_transformer_that_takes_any_size():
    flags = ["+experiment=deit_imagenet", *SMALL["deit_imagenet"], write_photos(), "data.augment.sizes={0:32,1:16}"]
    flags += ["trainer.batch_size=8", "trainer.max_epochs=2", "loader.workers=0", "hydra.run.dir=run"]
    assert "+model.dynamic_img_size=true" in cli("train", *flags, status=2)
    cli("train", *flags, "+model.dynamic_img_size=true")
    assert summary("run")["step"] == 4
