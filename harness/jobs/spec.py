"""What the command layer hands to the ranks."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from harness.config.schema import Config
from harness.training.run_folder import RunSpec


@dataclass(frozen=True)
class JobSpec:
    """One job's config, and its folder."""

    config: Config
    run: RunSpec

    def trainer_arguments(self) -> dict[str, Any]:
        """The config as arguments of `harness.Trainer`, less the sections that belong to other commands."""
        sections = {key: it for key, it in dataclasses.asdict(self.config).items() if key not in ("verify", "plan")}
        # A Trainer with a folder has the default loggers unless it is told otherwise.
        return sections | {"loggers": dict.fromkeys(Config().loggers) | sections["loggers"]}
