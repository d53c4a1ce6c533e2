"""Weights that pass from a published model or an earlier run to a new run, a teacher or an export."""

from tests import toys
from tests.pretrained import tiny
from tests.running import assert_close, on_ranks

DISTILLATION = {"_target_": "harness.tasks.distillation.Distillation", "_recursive_": False}


def test_a_tied_model_starts_from_a_runs_moving_average():
    tiny.language_model(tie_word_embeddings=True)

    def run():
        job = tiny.trainer("fsdp2", trainer={"ema_decay": 0.5, "batch_size": 4})
        job.step(next(job.batches(toys.Tokens())))
        with job.evaluating():
            average = job.state_dict()
        path = job.save("run")
        for options in ({}, {"tie_word_embeddings": False}):
            assert_close(tiny.trainer("fsdp2", options=options, init={"weights": str(path)}).state_dict(), average)

    on_ranks(1, run)
