"""Every setting, with its type, default, bounds and meaning. docs/config.md is generated from this file."""

import copy
from dataclasses import dataclass, field
from typing import Any, Literal

Spec = dict[str, Any]  # a `_target_` and its arguments
# These settings say something about one command, and so no later command takes them over from a checkpoint.
OF_ONE_COMMAND = ("resume", "trust", "data.allow_change", "launch.in_process", "launch.jobs")


def setting(default: Any, doc: str, added: bool = False, **bounds: float) -> Any:
    """A field with its documentation and any of the bounds `least`, `most`, `above` and `below`.

    Set `added` on each setting that the first release lacked, so that sweeps still recognise the jobs that it ran.
    """
    metadata = {"doc": doc, "added": added, **bounds}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class EngineConfig:
    """How the model is sharded."""

    name: Literal["fsdp2", "fsdp1", "fairscale", "ddp", "auto"] = setting(
        "fsdp2", "Set by `engine=NAME`. `auto` takes the one that communicates least among those that fit."
    )
    flatten_parameters: bool | None = setting(
        None, "fairscale's own flag; on fsdp1, `use_orig_params` inverted. Null: true, unless fsdp1 compiles."
    )
    sharding: Literal["full", "grad_op", "hybrid"] = setting(
        "full", "`grad_op` keeps gathered weights until backward; `hybrid` shards inside groups of ranks."
    )
    shard_size: int | None = setting(None, "Ranks in a `hybrid` group. Null: the ranks of one machine.", least=2)
    wrap: list[str] | None = setting(None, "Class names of the units. Null finds the repeated blocks.")
    cpu_offload: bool = setting(False, "Keep shards, gradients and optimizer state in host memory.")
    activation_checkpointing: bool = setting(False, "Recompute each unit's activations in backward.")
    compile: bool = setting(False, "`torch.compile` each unit, the layers beside them, and the built-in cross-entropy.")
    scaler: Literal["torch", "fairscale"] = setting("torch", "On fairscale: whose ShardedGradScaler fp16 uses.")
    recompute_every: int = setting(1, "With checkpointing: recompute only every Nth unit.", added=True, least=1)
    keep_matmuls: bool = setting(
        False, "With checkpointing: keep the results of linear layers, and recompute only the rest.", added=True
    )
    schedule: Literal["auto", "native", "on_demand"] = setting(
        "auto",
        "`native` is torch's own FSDP2 or DDP path; `on_demand` runs any model. `auto`: native for standard models.",
        added=True,
    )


@dataclass(frozen=True)
class PrecisionConfig:
    """The number format."""

    name: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "Set by `precision=NAME`. `auto` is fp32 on CPU; on CUDA bf16, or fp16 on cards without it."
    )
    init_scale: float = setting(65536.0, "The first loss scale of fp16.", above=0)
    growth_interval: int = setting(2000, "Good fp16 steps after which the scale doubles.", least=1)
    emulate: bool | None = setting(None, "Emulate heavy half-precision operations on CPU. Null: where that is faster.")
    tf32: bool = setting(False, "Let fp32 matrix products and convolutions use TF32 on CUDA.")


@dataclass(frozen=True)
class LaunchConfig:
    """The ranks and their supervision."""

    nproc: int | None = setting(None, "Ranks on this machine. Null: one a GPU, or one on CPU.", least=1)
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "`auto` takes CUDA if there is a GPU.")
    timeout_s: float = setting(300.0, "How long a rank may make no progress.", above=0)
    max_restarts: int = setting(0, "Restarts from the last checkpoint after a crash or hang.", least=0)
    threads: int | None = setting(
        None, "Threads per rank. Null: your `OMP_NUM_THREADS` (not torchrun's), or its share of the cores.", least=1
    )
    jobs: int = setting(1, "Jobs of a sweep that run at once, each on its own GPUs or cores.", least=1)
    in_process: bool = setting(False, "Run one rank in the calling process, with no watchdog, for a debugger.")


@dataclass(frozen=True)
class SchedulerConfig:
    """The schedule of the learning rate."""

    name: Literal["constant", "cosine", "linear", "step", "wsd", "onecycle", "plateau"] = setting(
        "constant", "Set by `scheduler=NAME`."
    )
    warmup_steps: int = setting(0, "Updates over which the rate rises linearly to `optimizer.lr`.", least=0)
    min_ratio: float = setting(0.0, "Where a falling rate ends, as a share of `optimizer.lr`.", least=0)
    step_size: int = setting(1000, "Updates between the drops of `step`, counted after warm-up.", least=1)
    gamma: float = setting(0.1, "The factor of each drop of `step` and `plateau`.", above=0)
    warmup_ratio: float | None = setting(
        None, "The warm-up as a share of the run, in place of `warmup_steps`.", added=True, least=0, below=1
    )
    decay_ratio: float = setting(0.2, "The last share of the run, in which `wsd` decays.", added=True, least=0, most=1)
    decay_steps: int | None = setting(None, "The same in updates, in place of `decay_ratio`.", added=True, least=0)
    decay_shape: Literal["linear", "cosine", "sqrt"] = setting("linear", "How `wsd` decays.", added=True)
    cycle_momentum: bool = setting(True, "Whether `onecycle` moves the momentum against the rate.", added=True)
    patience: int = setting(10, "Validations with no gain that `plateau` lets pass before a drop.", added=True, least=0)
    threshold: float = setting(1e-4, "The relative change that `plateau` counts as a gain.", added=True, least=0)
    cooldown: int = setting(0, "Validations that `plateau` ignores after a drop.", added=True, least=0)
    interval: Literal["step", "epoch"] = setting("step", "How often a torch scheduler is stepped.", added=True)
    custom: Spec | None = setting(
        None, "A torch scheduler. Write `scheduler._target_` and its arguments; they are moved here.", added=True
    )

    @staticmethod
    def arranged(values: dict[str, Any]) -> dict[str, Any]:
        """Move a `_target_` and its arguments to `custom`."""
        if "_target_" not in values:
            return values
        own = {key: it for key, it in values.items() if key in ("warmup_steps", "warmup_ratio", "interval")}
        return own | {"custom": {key: it for key, it in values.items() if key not in own}}


@dataclass(frozen=True)
class TrainerConfig:
    """Batches, limits and validation."""

    batch_size: int = setting(64, "The global batch of one update. It need not divide by the rank count.", least=1)
    micro_batch_size: int | None = setting(None, "The most samples that a rank takes at once, or `auto`.", least=1)
    val_batch_size: int | None = setting(None, "The same for validation. Null: as in training.", least=1)
    max_steps: int | None = setting(None, "The run ends at this step, or at `max_epochs` if that is first.", least=1)
    max_epochs: int | None = setting(None, "Passes over the training data. With both limits null, one.", least=1)
    shuffle: bool = setting(True, "Shuffle the training data anew each epoch.")
    drop_last: bool = setting(True, "Leave out an epoch's last training batch if it is short.")
    clip_norm: float | None = setting(None, "Clip the global gradient norm to this.", above=0)
    val_every: int | None = setting(None, "Steps between validations. Null: after each epoch.", least=1)
    log_every: int = setting(10, "Steps between logged training metrics.", least=1)
    monitor: str | None = setting(
        None, "The metric that picks the best checkpoint, stops early and is returned to sweepers. Null: the task's."
    )
    monitor_mode: Literal["auto", "min", "max"] = setting(
        "auto",
        "`auto` follows the task's `higher_is_better`, or else the name: loss, wer, fid and the like are minimised.",
    )
    patience: int | None = setting(None, "Stop after this many validations in a row with no new best.", least=1)
    min_delta: float = setting(0.0, "A new best must beat the old one by more than this.", least=0)
    ema_decay: float | None = setting(None, "Keep and validate a moving average of the weights.", above=0, below=1)
    freeze: list[str] = setting([], "Parameters that do not train: module names or patterns such as `blocks.*.mlp`.")
    max_bad_steps: int = setting(10, "Steps in a row with a non-finite loss or gradient that end the run.", least=1)
    channels_last: bool = setting(False, "Feed images in channels-last layout, which speeds up most CNNs.")
    deterministic: bool = setting(False, "Use only deterministic kernels, as bit-exact resume on CUDA needs.")
    check_first_step: bool | None = setting(
        None,
        "Compare a fresh run's first step with an unsharded copy. Null: if the model is your own, and fits easily.",
        added=True,
    )
    max_train_samples: int | None = setting(None, "Use only the first samples of the training data.", least=1)
    max_val_samples: int | None = setting(None, "Use only the first samples of the validation data.", least=1)
    layer_decay: float | None = setting(
        None, "Each layer's rate is this share of the next one's, from the head down.", added=True, above=0, most=1
    )
    use_no_weight_decay: bool = setting(
        False, "Give no weight decay to what the model's own `no_weight_decay()` lists.", added=True
    )
    sync_batchnorm: bool = setting(False, "BatchNorm takes its statistics over all ranks' samples.", added=True)
    freeze_statistics: bool = setting(
        False, "Run frozen BatchNorm layers in eval mode, so that their statistics stay as they are.", added=True
    )
    optimizer_kind: Literal["auto", "elementwise", "per_parameter"] = setting(
        "auto", "Declares what an optimizer that the harness does not know needs to see at once.", added=True
    )
    auto_micro_batch: bool = setting(
        False, "Set by `trainer.micro_batch_size=auto`: the largest that fits.", added=True
    )
    memory_gib: float | None = setting(
        None,
        "The memory per rank that `auto` fits. Null: its GPU's, or its share of half the RAM.",
        added=True,
        above=0,
    )

    @staticmethod
    def arranged(values: dict[str, Any]) -> dict[str, Any]:
        """Move `auto` out of the size, which is then always a number or null."""
        is_auto = values.get("micro_batch_size") == "auto"
        return {**values, "micro_batch_size": None, "auto_micro_batch": True} if is_auto else values


@dataclass(frozen=True)
class LoaderConfig:
    """Loading data."""

    workers: int | None = setting(None, "Loader processes per rank. Null: the spare cores, up to 8.", least=0)
    prefetch: int = setting(2, "Batches that each worker prepares ahead.", least=1)
    stream: Literal["auto", "shared", "per_rank"] = setting(
        "auto", "Whether an iterable dataset gives all ranks the same samples. `auto` compares the first ones."
    )


@dataclass(frozen=True)
class InitConfig:
    """The first weights."""

    weights: str | None = setting(None, "Starting weights: a file, a folder, a URL or a hub name.")
    mode: Literal["auto", "eager", "meta"] = setting(
        "auto", "`meta` shards first and fills the shards. `auto` does so from 50M parameters."
    )
    allow_missing: list[str] = setting([], "Names or patterns that `weights` may lack, or hold in another shape.")
    allow_unexpected: list[str] = setting([], "Names or patterns in `weights` that the model may lack.")
    optimizer_state: str | None = setting(
        None, "The optimizer's starting state, from a torch or fairscale script: a file, folder or pattern.", added=True
    )


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters, through peft."""

    rank: int | None = setting(None, "The adapters' rank. Null: no LoRA.", added=True, least=1)
    alpha: float | None = setting(None, "Their output is scaled by alpha / rank. Null: the rank.", added=True, above=0)
    dropout: float = setting(0.0, "Dropout on their input.", added=True, least=0, below=1)
    targets: list[str] | None = setting(
        None,
        "Names or patterns of the layers to adapt, or `all-linear`. Null: peft's choice, or else all linear layers "
        "(and a CNN's convolutions).",
        added=True,
    )
    train: list[str] = setting(
        [], "Modules that train in full beside the adapters. A new head always does.", added=True
    )


@dataclass(frozen=True)
class CheckpointConfig:
    """When and how to save."""

    every: int | None = setting(1000, "Steps between checkpoints. A new best and the end also save.", least=1)
    every_minutes: float | None = setting(
        None, "Also save once this long has passed since the last checkpoint.", added=True, above=0
    )
    keep: int = setting(2, "How many of the latest to keep, besides the best.", least=1)
    asynchronous: bool = setting(True, "Write in the background, from a copy in host memory.")
    mirror: str | None = setting(
        None, "An fsspec URL, such as `s3://bucket/run`, to which checkpoints are copied and resumed from.", added=True
    )


@dataclass(frozen=True)
class LogConfig:
    """What is logged besides the metrics."""

    pictures: bool = setting(True, "Put inputs, mistakes, a confusion matrix or generated text in the loggers.")
    profile_steps: int = setting(0, "Write a torch.profiler trace of this many steps, after three others.", least=0)
    peak_tflops: float | None = setting(None, "One device's peak, for MFU. Null: known cards only.", above=0)


@dataclass(frozen=True)
class VerifyConfig:
    """`harness verify`."""

    steps: int = setting(3, "Steps that `harness verify` compares.", least=1)
    unsplit: bool = setting(True, "Also compare with the whole global batch in one forward.", added=True)


@dataclass(frozen=True)
class PlanConfig:
    """`harness plan`."""

    world_size: int = setting(8, "The rank count that `harness plan` estimates for.", least=1)
    memory_gib: float = setting(80.0, "The memory of the card that it must fit.", above=0)


@dataclass(frozen=True)
class Config:
    """The whole config of a job."""

    seed: int = setting(0, "Decides initial weights, data order, augmentation and dropout.", least=0)
    resume: str | None = setting(
        None, "A checkpoint, a run folder, a URL, or `auto`: the newest undamaged one of this folder and its mirror."
    )
    trust: bool = setting(False, "Let the config in someone else's checkpoint call any `_target_`.", added=True)
    model: Spec = setting({}, "A `_target_` that builds an `nn.Module`, and its arguments.")
    data: Spec = setting(
        {},
        "`train`; optionally `val`, `val_sets.NAME` and `test`: each builds a dataset. Optionally `collate`; and "
        "`allow_change=true`, to resume on changed data.",
    )
    task: Spec = setting(
        {},
        "`task=classification`, another that is [built in](tasks.md#built-in-tasks), or a `_target_`.",
    )
    optimizer: Spec = setting({}, "`optimizer=adamw`, `sgd`, `muon`, `adafactor`, `lamb` or `lars`; or a `_target_`.")
    callbacks: Spec = setting(
        {}, "Each entry is a `_target_` that builds a callback, or null. `+callbacks=norms` adds one.", added=True
    )
    loggers: Spec = setting(
        {"tensorboard": {"_target_": "harness.reporting.loggers.tensorboard.TensorBoard"}},
        "The same for loggers. `+loggers=wandb` and `+loggers=mlflow` add one; `loggers.tensorboard=null` removes it.",
        added=True,
    )
    engine: EngineConfig = field(default_factory=EngineConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    loader: LoaderConfig = field(default_factory=LoaderConfig)
    init: InitConfig = field(default_factory=InitConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    verify: VerifyConfig = field(default_factory=VerifyConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    param_groups: list[Spec] = setting(
        [], "Each item has `match`, and the rate or other settings of the parameters that it matches.", added=True
    )
    lora: LoraConfig = field(default_factory=LoraConfig)
    extra: Spec = setting({}, "Keys of your own, for other settings to refer to as `${extra.NAME}`.", added=True)


@dataclass(frozen=True)
class EvalConfig:
    """What `eval.py` takes besides the stored config."""

    checkpoint: str = setting("", "A checkpoint, a run folder, or the URL of a mirror.")
    which: Literal["latest", "best"] = setting("latest", "Which of a run folder's checkpoints.")
    ema: bool | None = setting(None, "Evaluate the moving average. Null: if the run kept one.")
    predictions: str | None = setting(None, "Write each sample's prediction to this file: .csv, .jsonl or .pt.")
    split: str | None = setting(
        None, "`val`, `test`, or a name in `data.val_sets`. Null: all validation sets.", added=True
    )


@dataclass(frozen=True)
class PredictConfig(EvalConfig):
    """What `harness predict` takes besides the stored config."""

    input: Any = setting(
        None, "A folder of images, an image, a table, or a `_target_` that builds a dataset.", added=True
    )
