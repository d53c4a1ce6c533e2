"""The parts of the config that are needed to build a model and to load data.

The code that builds models takes `ModelSettings`, and the code that loads data takes `DataSettings`.
"""

from dataclasses import dataclass, field

from harness.config.schema import (
    Config,
    EngineConfig,
    InitConfig,
    LoaderConfig,
    LoraConfig,
    PrecisionConfig,
    Spec,
    TrainerConfig,
)


@dataclass(frozen=True)
class DataSettings:
    """The settings that decide which samples a dataset yields, in which order and in which batches."""

    seed: int = 0
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    loader: LoaderConfig = field(default_factory=LoaderConfig)

    @classmethod
    def of(cls, config: Config) -> "DataSettings":
        """Take these settings from the whole `config`."""
        return cls(config.seed, config.trainer, config.loader)


@dataclass(frozen=True)
class ModelSettings:
    """The settings that decide how a model is built, sharded and initialised.

    Attributes:
        spec: The `model` section.
        freeze: The value of `trainer.freeze`.
        sync_batchnorm: The value of `trainer.sync_batchnorm`.
    """

    seed: int
    spec: Spec
    engine: EngineConfig
    precision: PrecisionConfig
    init: InitConfig
    lora: LoraConfig
    freeze: list[str]
    sync_batchnorm: bool | str

    @classmethod
    def of(cls, config: Config) -> "ModelSettings":
        """Take these settings from the whole `config`."""
        sections = config.model, config.engine, config.precision, config.init, config.lora
        return cls(config.seed, *sections, config.trainer.freeze, config.trainer.sync_batchnorm)
