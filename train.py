"""Train: python train.py +experiment=NAME [overrides]. The same as `harness train`."""

from harness.cli.main import main

if __name__ == "__main__":
    main("train")
