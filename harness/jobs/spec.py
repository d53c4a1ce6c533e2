"""`JobSpec`, which `harness.cli` sends to every rank of a job."""

import dataclasses
from typing import Any

from harness.config.schema import Config
from harness.runs.run_folder import RunSpec


@dataclasses.dataclass(frozen=True)
class JobSpec:
    """One job's typed `config`, and its `run`, which says where and how the job writes its output."""

    config: Config
    run: RunSpec

    def trainer_arguments(self) -> dict[str, Any]:
        """Return the config as keyword arguments for `harness.Trainer`, without the sections of other commands."""
        sections = dataclasses.asdict(self.config)
        del sections["verify"], sections["plan"]
        # A Trainer that has a folder adds each default logger that it is not given. So a default logger that the config
        # has deleted must be passed as None.
        sections["loggers"] = dict.fromkeys(Config().loggers) | sections["loggers"]
        return sections
