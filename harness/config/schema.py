"""Every setting, with its type, default, bounds and meaning. docs/config.md is generated from this file."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from harness.errors import Refusal

Spec = dict[str, Any]  # a `_target_` and its arguments
# These settings apply to a single command, so a later command does not inherit them from a checkpoint.
PER_COMMAND_KEYS = ("resume", "trust", "data.allow_change", "launch.in_process", "launch.jobs")
# If the `scheduler` section has a `_target_`, the harness still reads these settings itself. It passes all the other
# keys to the target.
BESIDE_A_TORCH_SCHEDULER = ("warmup_steps", "warmup_ratio", "interval", "final_weight_decay")


def setting(default: Any, doc: str, **bounds: float) -> Any:
    """Return the dataclass field for one setting.

    Args:
        default: The value of the setting if the config has none.
        doc: The setting's text in docs/config.md.
        **bounds: Limits on the value. `least` and `most` are inclusive, while `above` and `below` are exclusive.
    """
    metadata = {"doc": doc, **bounds}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def is_size_schedule(value: Any) -> bool:
    """Return whether `value` maps steps or epochs to positive whole numbers, as `{0: 128, 5: 224}` does."""
    return isinstance(value, Mapping) and all(
        str(start).isdecimal() and type(size) is int and size > 0 for start, size in value.items()
    )


@dataclass(frozen=True)
class EngineConfig:
    """How the model is sharded."""

    name: Literal["fsdp2", "fsdp1", "fairscale", "ddp", "auto"] = setting(
        "fsdp2", "Set by `engine=NAME`. `auto` takes the engine that communicates least and fits in memory."
    )
    flatten_parameters: bool | None = setting(
        None, "Flatten each unit's parameters (on fsdp1, `use_orig_params=False`). Null: true, unless fsdp1 compiles."
    )
    sharding: Literal["full", "grad_op", "hybrid"] = setting(
        "full", "`grad_op` does not reshard after forward; `hybrid` shards only within groups of ranks."
    )
    shard_size: int | None = setting(None, "Ranks in each `hybrid` group. Null: one machine's ranks.", least=2)
    wrap: list[str] | None = setting(None, "Class names of the modules to shard as units. Null: the repeated blocks.")
    cpu_offload: bool = setting(False, "Keep shards, gradients and optimizer state in host memory.")
    activation_checkpointing: bool = setting(False, "Recompute each unit's activations in backward.")
    compile: bool = setting(False, "`torch.compile` the units, the layers outside them and the built-in cross-entropy.")
    scaler: Literal["torch", "fairscale"] = setting("torch", "Whose ShardedGradScaler fairscale uses in fp16.")
    recompute_every: int = setting(1, "With activation checkpointing, recompute only every Nth unit.", least=1)
    keep_matmuls: bool = setting(
        False, "With activation checkpointing, keep the outputs of linear layers and recompute only the rest."
    )
    schedule: Literal["auto", "native", "on_demand"] = setting(
        "auto",
        "`native` is torch's own FSDP2 or DDP, which `auto` takes for standard models. `on_demand` runs any model.",
    )
    tp_size: int = setting(1, "Ranks that divide each linear layer among them: tensor parallelism.", least=1)
    cp_size: int = setting(1, "Ranks that divide each sequence among them: context parallelism.", least=1)
    ep_size: int = setting(1, "Ranks that divide each layer's experts among them: expert parallelism.", least=1)
    tp_plan: Spec = setting({}, "For `tp_size`: module names or patterns, each with `colwise` or `rowwise`.")
    offload_activations: bool = setting(False, "Keep what each unit saves for its backward in host memory.")


@dataclass(frozen=True)
class PrecisionConfig:
    """The floating-point format of the forward and backward."""

    name: Literal["auto", "fp32", "bf16", "fp16", "float8"] = setting(
        "auto", "Set by `precision=NAME`. `auto` is fp32 on CPU, and bf16 on CUDA, or fp16 if the GPU lacks bf16."
    )
    init_scale: float = setting(65536.0, "The initial loss scale in fp16.", above=0)
    growth_interval: int = setting(2000, "The fp16 loss scale doubles after this many steps with no overflow.", least=1)
    emulate: bool | None = setting(None, "Emulate half precision on CPU, and float8. Null: if the hardware lacks it.")
    tf32: bool = setting(False, "Let fp32 matrix products and convolutions use TF32 on CUDA.")


@dataclass(frozen=True)
class LaunchConfig:
    """The ranks and their supervision."""

    nproc: int | None = setting(None, "Ranks on this machine. Null: one per GPU, or one on CPU.", least=1)
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "`auto` takes CUDA if there is a GPU.")
    timeout_s: float = setting(300.0, "Seconds without progress after which a rank counts as hung.", above=0)
    max_restarts: int = setting(0, "How often to restart from the last checkpoint after a crash or hang.", least=0)
    threads: int | None = setting(
        None, "Threads per rank. Null: `OMP_NUM_THREADS` if you set it yourself, or else cores per rank.", least=1
    )
    jobs: int = setting(1, "How many jobs of a sweep run at once, each on its own GPUs or cores.", least=1)
    in_process: bool = setting(False, "Run one rank in the calling process, with no watchdog, for a debugger.")


@dataclass(frozen=True)
class SchedulerConfig:
    """The schedule of the learning rate."""

    name: Literal["constant", "cosine", "linear", "step", "wsd", "onecycle", "plateau"] = setting(
        "constant", "Set by `scheduler=NAME`."
    )
    warmup_steps: int = setting(0, "Updates over which the learning rate rises linearly to `optimizer.lr`.", least=0)
    min_ratio: float = setting(0.0, "The rate at which a decay ends, as a fraction of `optimizer.lr`.", least=0)
    step_size: int = setting(1000, "For `step`: updates between drops, counted from the end of warm-up.", least=1)
    gamma: float = setting(0.1, "For `step` and `plateau`: each drop multiplies the rate by this.", above=0)
    warmup_ratio: float | None = setting(
        None, "The warm-up as a fraction of the run. It overrides `warmup_steps`.", least=0, below=1
    )
    warmup_tokens: int | None = setting(None, "The warm-up in tokens. It overrides the two other ways.", least=1)
    decay_ratio: float = setting(0.2, "For `wsd`: the final decay as a fraction of the run.", least=0, most=1)
    decay_steps: int | None = setting(None, "For `wsd`: the decay in updates. It overrides `decay_ratio`.", least=0)
    decay_tokens: int | None = setting(None, "For `wsd` with `trainer.max_tokens`: the decay in tokens.", least=0)
    decay_shape: Literal["linear", "cosine", "sqrt"] = setting("linear", "For `wsd`: the curve of the decay.")
    cycle_momentum: bool = setting(True, "For `onecycle`: lower the momentum as the rate rises, and vice versa.")
    patience: int = setting(10, "For `plateau`: validations with no improvement to tolerate before a drop.", least=0)
    threshold: float = setting(1e-4, "For `plateau`: the relative change that counts as an improvement.", least=0)
    cooldown: int = setting(0, "For `plateau`: validations to ignore after a drop.", least=0)
    final_weight_decay: float | None = setting(
        None, "Move each group's weight decay, unless it is 0, to this value by the run's end, along a cosine.", least=0
    )
    interval: Literal["step", "epoch"] = setting("step", "How often a torch scheduler is stepped.")
    custom: Spec | None = setting(
        None, "A torch scheduler. Set `scheduler._target_` and its arguments, and they are moved here."
    )

    @staticmethod
    def normalized(values: dict[str, Any]) -> dict[str, Any]:
        """Return the section's `values` with a `_target_` and its arguments moved to `custom`."""
        if "_target_" not in values:
            return values
        kept = {key: value for key, value in values.items() if key in BESIDE_A_TORCH_SCHEDULER}
        return kept | {"custom": {key: value for key, value in values.items() if key not in kept}}


@dataclass(frozen=True)
class TrainerConfig:
    """Batches, limits and validation."""

    batch_size: int = setting(64, "Samples per update over all ranks. The rank count need not divide it.", least=1)
    batch_ramp: Any = setting(
        None, "A mapping from a step to the batch size from that step on. Before its first step, `batch_size` holds."
    )
    micro_batch_size: int | None = setting(None, "The most samples in one forward on a rank, or `auto`.", least=1)
    val_batch_size: int | None = setting(None, "The micro-batch size in validation. Null: as in training.", least=1)
    max_steps: int | None = setting(None, "Stop after this step, unless another limit is reached first.", least=1)
    max_epochs: int | None = setting(None, "Stop after this many epochs. If all limits are null, after one.", least=1)
    max_tokens: int | None = setting(
        None, "Stop after the step that reaches this many input tokens. The schedule follows the tokens.", least=1
    )
    shuffle: bool = setting(True, "Shuffle the training data anew each epoch.")
    drop_last: bool = setting(True, "Leave out an epoch's last training batch if it is short.")
    clip_norm: float | None = setting(None, "Clip the global gradient norm to this.", above=0)
    clip_norms: Spec = setting({}, "For a task with `phases`: a phase's own `clip_norm`, or null, by its name.")
    val_every: int | None = setting(None, "Steps between validations. Null: after each epoch.", least=1)
    val_every_tokens: int | None = setting(None, "Input tokens between validations.", least=1)
    log_every: int = setting(10, "Steps between logged training metrics.", least=1)
    monitor: str | None = setting(
        None, "The metric for the best checkpoint, early stopping and sweepers. Null: the task's choice."
    )
    monitor_mode: Literal["auto", "min", "max"] = setting(
        "auto",
        "`auto` follows the task's `higher_is_better`, or else minimises metrics named loss, wer, fid and the like.",
    )
    patience: int | None = setting(None, "Stop after this many validations in a row with no new best.", least=1)
    min_delta: float = setting(0.0, "A new best must beat the old one by more than this.", least=0)
    ema_decay: float | None = setting(
        None, "Keep a moving average of the model with this decay, for validation and export.", above=0, below=1
    )
    ema_warmup: bool = setting(False, "Let the moving average's decay rise from 0, as `1 - step ** (-2/3)`.")
    freeze: list[str] = setting([], "Parameters that do not train: module names or patterns such as `blocks.*.mlp`.")
    max_bad_steps: int = setting(10, "Fail after this many steps in a row with a non-finite loss or gradient.", least=1)
    channels_last: bool = setting(False, "Feed images in channels-last layout, which speeds up most CNNs.")
    deterministic: bool = setting(False, "Use only deterministic kernels, as bit-exact resume on CUDA needs.")
    check_first_step: bool | None = setting(
        None, "Check the first step against an unsharded copy and the unsplit batch. Null: only for your own code."
    )
    max_train_samples: int | None = setting(None, "Train on at most this many samples.", least=1)
    max_val_samples: int | None = setting(None, "Validate on at most this many samples.", least=1)
    limits_take: Literal["spread", "first"] = setting(
        "spread", "What `max_train_samples` and `max_val_samples` keep: samples from all over the data, or the first."
    )
    unshard_to_generate: bool | None = setting(
        None, "Generate on a whole copy of the model on each rank. Null: if that takes under half of the free memory."
    )
    layer_decay: float | None = setting(
        None, "Each layer's learning rate is this fraction of the rate of the layer above it.", above=0, most=1
    )
    use_no_weight_decay: bool = setting(False, "Exempt the parameters that the model's `no_weight_decay()` lists.")
    sync_batchnorm: Literal["auto", True, False] = setting(
        "auto", "Compute BatchNorm's statistics over all ranks. `auto` does so below 32 samples per rank."
    )
    freeze_statistics: bool | None = setting(
        None, "Do not update frozen BatchNorm layers' statistics. Null: only for layers that the config freezes."
    )
    optimizer_kind: Literal["auto", "elementwise", "per_parameter", "closure"] = setting(
        "auto", "Declare that an unknown optimizer can work on flat shards, needs whole parameters, or needs a closure."
    )
    auto_micro_batch: bool = setting(False, "Use the largest micro-batch that fits. Set by `micro_batch_size=auto`.")
    memory_gib: float | None = setting(
        None, "The memory per rank that `auto` plans for. Null: the GPU's, or half the RAM split evenly.", above=0
    )

    @staticmethod
    def normalized(values: dict[str, Any]) -> dict[str, Any]:
        """Return the section's `values` with `micro_batch_size: auto` turned into `auto_micro_batch: true`.

        The keys of `batch_ramp` become strings, as they are in a checkpoint's JSON. A malformed ramp is refused.
        """
        if values.get("micro_batch_size") == "auto":
            values = {**values, "micro_batch_size": None, "auto_micro_batch": True}
        if (ramp := values.get("batch_ramp")) is None:
            return values
        if not is_size_schedule(ramp):
            raise Refusal(f"trainer.batch_ramp is {ramp}.", "Map steps to batch sizes, such as {1: 64, 1000: 256}.")
        return {**values, "batch_ramp": {str(step): ramp[step] for step in sorted(ramp, key=int)}}

    @property
    def batch_sizes(self) -> "BatchSizes":
        """The size of the global batch at each step."""
        return BatchSizes(self.batch_size, {int(step): size for step, size in (self.batch_ramp or {}).items()})


@dataclass(frozen=True)
class BatchSizes:
    """The size of the global batch over a run.

    Attributes:
        first: The batch size before the first step that `ramp` lists.
        ramp: Maps a step to the batch size from that step on.
    """

    first: int
    ramp: Mapping[int, int] = field(default_factory=dict)

    def at(self, step: int) -> int:
        """Return the batch size of `step`. A run's first step is number 1."""
        begun = [start for start in self.ramp if start <= step]
        return self.ramp[max(begun)] if begun else self.first

    @property
    def all(self) -> list[int]:
        """The sizes that a run goes through, in order."""
        return [self.at(1), *(size for start, size in sorted(self.ramp.items()) if start > 1)]


@dataclass(frozen=True)
class LoaderConfig:
    """How batches are loaded."""

    workers: int | None = setting(None, "Loader processes per rank. Null: the spare cores, up to 8.", least=0)
    prefetch: int = setting(2, "Batches that each worker prepares ahead.", least=1)
    sampler: Any = setting(
        None,
        "`balanced`, `repeated`, or weights: a list by sample, a mapping by class, or `weights` for the dataset's.",
    )
    repeats: int = setting(3, "For `sampler=repeated`: how many augmented copies of a sample are drawn.", least=1)
    sampler_seed: int | None = setting(
        None, "Shuffle as torch's DistributedSampler with this seed does. Null: the harness's own order.", least=0
    )
    stream: Literal["auto", "shared", "per_rank"] = setting(
        "auto", "Whether an iterable dataset gives all ranks the same samples. `auto` compares the first samples."
    )

    @staticmethod
    def normalized(values: dict[str, Any]) -> dict[str, Any]:
        """Return the section's `values` with a tensor or an array of weights as a list, which a config can store."""
        sampler = values.get("sampler")
        return {**values, "sampler": sampler.tolist()} if hasattr(sampler, "tolist") else values  # type: ignore[union-attr]


@dataclass(frozen=True)
class InitConfig:
    """The initial weights and optimizer state."""

    weights: str | None = setting(None, "Starting weights: a file, a folder, a URL or a hub name.")
    mode: Literal["auto", "eager", "meta"] = setting(
        "auto", "`meta` shards the model before it initialises the weights. `auto` does so from 50M parameters up."
    )
    allow_missing: list[str] = setting([], "Names or patterns that `weights` may lack, or hold in another shape.")
    allow_unexpected: list[str] = setting([], "Names or patterns in `weights` that the model may lack.")
    optimizer_state: str | None = setting(
        None, "The optimizer's starting state, from a torch or fairscale script: a file, folder or pattern."
    )
    optimizer_order: Literal["model", "name"] | None = setting(
        None, "The parameter order in an `optimizer_state` with no names, if both fit: the model's, or by name."
    )
    progress: str | None = setting(
        None, "A script's checkpoint whose step, loss scale and position in the data the run takes over."
    )
    data_position: bool = setting(True, "With `progress`: go on inside the script's epoch. False begins a new one.")
    steps_per_epoch: int | None = setting(
        None, "With `progress`: the script's `len(loader)`. Needed if the batch size does not divide the data.", least=1
    )
    ema: bool | None = setting(
        None,
        "If `weights` or a teacher names a run, load its moving average. Null: true, unless `optimizer_state` is set.",
    )


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters, through peft."""

    rank: int | None = setting(None, "The adapters' rank. Null: no LoRA.", least=1)
    alpha: float | None = setting(None, "Adapter outputs are scaled by alpha / rank. Null: the rank.", above=0)
    dropout: float = setting(0.0, "Dropout on the adapters' input.", least=0, below=1)
    targets: list[str] | None = setting(
        None,
        "Names or patterns of the layers to adapt, or `all-linear`. Null: peft's choice, or else all linear layers "
        "(and a CNN's convolutions).",
    )
    train: list[str] = setting([], "Modules that train in full besides the adapters. A new head always does.")
    quantize: Literal["nf4"] | None = setting(None, "Keep the base's linear layers in 4 bits: QLoRA.")


@dataclass(frozen=True)
class CheckpointConfig:
    """When and how to save."""

    every: int | None = setting(1000, "Steps between checkpoints. A new best and the last step are saved too.", least=1)
    every_minutes: float | None = setting(None, "Also save this many minutes after the last checkpoint.", above=0)
    every_tokens: int | None = setting(None, "Also save each time that this many input tokens have passed.", least=1)
    keep: int = setting(2, "How many of the latest checkpoints to keep, besides the best.", least=1)
    keep_every: int | None = setting(None, "Save at each multiple of this step, and never delete those.", least=1)
    asynchronous: bool = setting(True, "Write in the background, from a copy in host memory.")
    mirror: str | None = setting(
        None, "An fsspec URL, such as `s3://bucket/run`, to copy checkpoints to and to resume from."
    )


@dataclass(frozen=True)
class LogConfig:
    """What is logged besides the metrics."""

    pictures: bool = setting(True, "Log sample inputs, predictions, a confusion matrix or generated text.")
    profile_steps: int = setting(0, "Trace this many steps with torch.profiler, after the first three.", least=0)
    max_classes: int = setting(100, "Log each class's metrics if there are at most this many classes.", least=0)
    peak_tflops: float | None = setting(None, "One device's peak, for MFU. Null: looked up for known GPUs.", above=0)


@dataclass(frozen=True)
class VerifyConfig:
    """The settings of `harness verify`."""

    steps: int = setting(3, "Steps that `harness verify` compares.", least=1)
    unsplit: bool = setting(True, "Also check that a batch gives the same loss whole as split into parts.")


@dataclass(frozen=True)
class PlanConfig:
    """The settings of `harness plan`."""

    world_size: int = setting(8, "The rank count that `harness plan` estimates for.", least=1)
    memory_gib: float = setting(80.0, "The memory of the GPU that the job must fit in.", above=0)


@dataclass(frozen=True)
class Config:
    """The whole config of a job."""

    seed: int = setting(0, "Decides initial weights, data order, augmentation and dropout.", least=0)
    resume: str | None = setting(
        None, "A checkpoint, run folder or URL. `auto` takes the newest intact checkpoint of this run or its mirror."
    )
    trust: bool = setting(False, "Let the config in someone else's checkpoint call any `_target_`.")
    model: Spec = setting({}, "A `_target_` that builds an `nn.Module`, and its arguments.")
    data: Spec = setting(
        {},
        "`train` builds a dataset, as do the optional `val`, `val_sets.NAME` and `test`. `collate` optionally forms "
        "the batches. `allow_change=true` permits a resume on changed data.",
    )
    task: Spec = setting(
        {}, "A [built-in task](tasks.md#built-in-tasks), as in `task=classification`, or a `_target_`."
    )
    optimizer: Spec = setting(
        {}, "`optimizer=adamw`, `sgd`, `muon`, `sam`, `adafactor`, `lamb` or `lars`; or a `_target_`."
    )
    callbacks: Spec = setting(
        {}, "Each entry is a `_target_` that builds a callback, or null. `+callbacks=norms` adds one."
    )
    loggers: Spec = setting(
        {"tensorboard": {"_target_": "harness.reporting.loggers.tensorboard.TensorBoard"}},
        "Each entry is a `_target_` that builds a logger, or null. `+loggers=wandb` and `+loggers=mlflow` add one, "
        "and `loggers.tensorboard=null` removes the default.",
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
        [], "Each item selects parameters with `match`, and sets their learning rate or other optimizer settings."
    )
    lora: LoraConfig = field(default_factory=LoraConfig)
    extra: Spec = setting({}, "Keys of your own, for other settings to refer to as `${extra.NAME}`.")

    @property
    def settings_in_tokens(self) -> list[str]:
        """The keys of the settings that this config gives in tokens. If there are any, the run has to count tokens."""
        values = {
            "trainer.max_tokens": self.trainer.max_tokens,
            "trainer.val_every_tokens": self.trainer.val_every_tokens,
            "checkpoint.every_tokens": self.checkpoint.every_tokens,
            "scheduler.warmup_tokens": self.scheduler.warmup_tokens,
        }
        return [key for key, value in values.items() if value]


@dataclass(frozen=True)
class EvalConfig:
    """What `eval.py` takes besides the stored config."""

    checkpoint: str = setting("", "A checkpoint, a run folder, or the URL of a mirror.")
    which: Literal["latest", "best"] = setting("latest", "Which checkpoint of a run folder to take.")
    ema: bool | None = setting(None, "Evaluate the moving average in place of the weights. Null: as the run did.")
    predictions: str | None = setting(None, "Write each sample's prediction to this file: .csv, .json, .jsonl or .pt.")
    split: str | None = setting(None, "`val`, `test`, or a name in `data.val_sets`. Null: all validation sets.")


@dataclass(frozen=True)
class PredictConfig(EvalConfig):
    """What `harness predict` takes besides the stored config."""

    input: Any = setting(None, "Images, a table, prompts, audio, or a `_target_` that builds a dataset.")
