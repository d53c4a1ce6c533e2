"""No command writes over a file that a run reads or consists of."""

from pathlib import Path

import pytest
import torch

from harness import Refusal
from harness.checkpoint import inputs
from tests import toys
from tests.checkpoint.test_history import QUICK, files_of
from tests.running import cli, refused, train


class FromFile(toys.Tokens):
    """The second file is one that no setting names."""

    def __init__(self, path):
        super().__init__(len(Path(path).read_text() + Path("hidden.csv").read_text()))


def test_outputs_spare_the_runs_inputs_and_its_own_files():
    Path("val.csv").write_text("index,x\n"), Path("hidden.csv").write_text("a,b\n")
    torch.save(toys.Lm().state_dict(), "start.pt")
    Path("link.csv").symlink_to("val.csv")
    data = [f"data.val._target_={__name__}.FromFile", "+data.val.path=val.csv", "~data.val.length", "~data.val.seed"]
    train("run", *QUICK, *data, "init.weights=start.pt")
    before = files_of(".")
    for target in ("val.csv", "link.csv", "hidden.csv", "start.pt", "run/metrics.jsonl"):
        assert target in refused("eval", "checkpoint=run", f"predictions={target}")
    for target in ("start.pt", "run/checkpoints/step-00000006/weights.pt"):
        assert target in refused("export", "run", target)
    assert "summary.json" in refused("report", "run", "--json", "run/summary.json")
    assert "val.csv" in refused("report", "run", "--csv", "val.csv")
    assert before.items() <= files_of(".").items()


@pytest.mark.usually("out.csv")
@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.pt"])
def test_earlier_outputs_are_replaced(name):
    train("run", *QUICK)
    for _ in range(2):
        cli("eval", "checkpoint=run", f"predictions={name}")
        cli("export", "run", "run/model.pt")
    assert Path(name).stat().st_size and Path("run/model.pt").exists()


@pytest.mark.parametrize("named", ["data", "data/*.csv", "data/part-{0..9}.csv", ["other", "data/part-3.csv"]], ids=str)
def test_a_file_is_named_by_its_folder_or_a_pattern_too(named):
    Path("data").mkdir(), Path("data/part-3.csv").touch(), Path("out.csv").touch()
    settings = {"data": {"path": named, "root": "."}, "freeze": ["*"]}
    inputs.require_safe_output(Path("out.csv"), settings)
    with pytest.raises(Refusal, match=r"data\.path"):
        inputs.require_safe_output(Path("data/part-3.csv"), settings)


def test_a_file_url_names_an_input_and_a_header_does_not_make_predictions():
    torch.save(toys.Lm().state_dict(), "base.pt")
    train("run", *QUICK, f"init.weights=file://{Path('base.pt').absolute()}")
    Path("val.csv").write_text(rows := "index,x,label\n0,1,2\n")
    assert "an input of the run" in refused("export", "run", "base.pt")
    refused("eval", "checkpoint=run", "predictions=val.csv")
    assert Path("val.csv").read_text() == rows
