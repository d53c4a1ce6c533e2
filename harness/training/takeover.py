"""Continuing a run that another training script began, as the setting `init.progress` asks.

The new run starts with the step, the fp16 loss scale and the position in the data that the script had reached.
"""

import itertools

from harness import liveness
from harness.config.schema import Config
from harness.data.loading.batches import MapBatches
from harness.data.loading.order import Position
from harness.data.loading.source import DataSource
from harness.errors import Refusal
from harness.optim.loss_scale import restore_scale
from harness.pretrained import script_progress
from harness.training.state.progress import Progress
from harness.training.step import Updater

_START_ANEW = "init.data_position=false begins a new epoch instead."


class Takeover:
    """Takes over the state of the other script, from the checkpoint that `config.init.progress` names.

    The constructor sets the step in `progress`, and the loss scale in `updater`. `place_in` sets the data's position.

    Attributes:
        summary: What was taken over, for the start-up lines.

    Raises:
        Refusal: The script's checkpoint does not show its step.
    """

    def __init__(self, config: Config, progress: Progress, updater: Updater) -> None:
        self._config, self._progress = config, progress
        self._saved = saved = script_progress.read(str(config.init.progress))
        progress.step = progress.first_step = saved.step
        progress.updates, progress.tokens = saved.updates, None
        liveness.set_step(saved.step)
        self.summary = f"step {saved.step} from {config.init.progress}"
        if saved.lr is not None:
            self.summary += f", where the learning rate was {saved.lr:.6g}"
        if saved.scaler and updater.scalers:
            for scaler in updater.scalers.values():
                restore_scale(scaler, saved.scaler)
            self.summary += f"; loss scale {float(saved.scaler['scale']):g}"

    def place_in(self, data: DataSource) -> None:
        """Set the run's epoch and offset to the position in the training `data` that the script had reached.

        Raises:
            Refusal: The run's next samples might not be the ones that the script would have used next.
        """
        config, saved = self._config, self._saved
        if self._progress.step != saved.step:  # This run has made steps since the takeover, and keeps its own position.
            return
        if not config.init.data_position:
            self._progress.epoch = saved.epoch or 0
            return
        batches = data.for_training()
        if type(batches) is not MapBatches or config.loader.sampler is not None:
            raise Refusal("a script's place in a stream, a mixture or a sampler's draws cannot be known.", _START_ANEW)
        self._require_same_epochs(batches, data.split.length or 0)
        epoch = next(
            count for count in itertools.count() if (batches.steps_until(Position(), count + 1) or 0) > saved.step
        )
        steps = range((batches.steps_until(Position(), epoch) or 0) + 1, saved.step + 1)  # in the present epoch
        offset = sum(map(config.trainer.batch_sizes.at, steps))
        if saved.epoch is not None and abs(saved.epoch - epoch) > 1:
            raise Refusal(
                f"the script was in epoch {saved.epoch}, but {saved.step} steps of this run reach epoch {epoch}.",
                f"Give it the script's data, global batch size and trainer.drop_last. Or {_START_ANEW}",
            )
        if offset and config.trainer.shuffle and config.loader.sampler_seed is None:
            raise Refusal(
                f"step {saved.step} lies inside an epoch, whose remaining samples depend on how the script shuffled.",
                "Set loader.sampler_seed to the seed of its DistributedSampler, which is 0 by default; or "
                f"trainer.shuffle=false if it did not shuffle. Or {_START_ANEW}",
            )
        self._progress.epoch, self._progress.offset = epoch, offset

    def _require_same_epochs(self, batches: MapBatches, length: int) -> None:
        """Refuse to go on if the script's epochs may have had another number of steps than this run's epochs.

        `batches` are this run's training batches, and `length` is the number of training samples.

        By default the harness drops an epoch's short last batch. The script may have trained on that batch, since a
        DataLoader keeps it by default, and a DistributedSampler's padding can fill it up. The script's checkpoint does
        not show whether that happened, so the user has to say it with `init.steps_per_epoch`.
        """
        trainer, theirs = self._config.trainer, self._config.init.steps_per_epoch
        ours = batches.steps_until(Position(), 1) or 0
        if theirs is not None and theirs != ours:
            raise Refusal(
                f"the script made {theirs} steps in an epoch, but this run makes {ours}.",
                f"Give it the script's data and global batch size, and trainer.drop_last={str(theirs < ours).lower()}. "
                f"Or {_START_ANEW}",
            )
        is_short = length % trainer.batch_size
        if theirs is None and trainer.drop_last and is_short and self._saved.step >= ours:
            raise Refusal(
                f"the script may have made {ours} or {ours + 1} steps in an epoch, since the last batch is short.",
                f"Set init.steps_per_epoch to the script's len(loader). Or {_START_ANEW}",
            )
