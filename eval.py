"""Evaluate: python eval.py checkpoint=PATH [overrides]. The same as `harness eval`."""

from harness.cli.main import main

if __name__ == "__main__":
    main("eval")
