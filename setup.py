"""Package metadata. Tool settings are in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

EXTRAS = {
    "digits": ["scikit-learn>=1.3"],
    "hf": ["transformers>=5.0"],
    "lora": ["peft>=0.18"],
    "qlora": ["peft>=0.18", "bitsandbytes>=0.48"],
    "float8": ["torchao>=0.18"],
    "timm": ["timm>=1.0.15"],
    "detection": ["pycocotools>=2.0.8"],
    "text": ["jiwer>=4.0", "regex", "rouge-score>=0.1.2", "sacrebleu>=2.4", "torchmetrics>=1.4"],
    "speech": ["jiwer>=4.0", "soundfile>=0.13", "soxr>=0.5", "transformers>=5.0"],
    "parquet": ["pyarrow>=16"],
    "s3": ["s3fs>=2025.3"],
    "slurm": ["hydra-submitit-launcher>=1.2"],
    "optuna": ["hydra-optuna-sweeper>=1.2"],
    "wandb": ["wandb>=0.20"],
    "mlflow": ["mlflow>=3.0"],
    "rivals": ["lightning>=2.5", "accelerate>=1.0"],
}
EXTRAS["dev"] = [
    *(package for name, packages in EXTRAS.items() if name != "rivals" for package in packages),
    "datasets",
    "flask",
    "flask-cors",
    "hypothesis",
    "moto[s3]>=5.1",
    "mypy",
    "prodigyopt",
    "pytest",
    "pytest-xdist",
    "ruff",
    "schedulefree",
    "selenium",
    "seqeval",
    "trl",
    "types-psutil",
]

setup(
    name="fsdp-harness",
    version="0.2.0",
    description="Train CNNs and transformers under fairscale FSDP, torch FSDP or DDP, configured by Hydra",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    # Users have their own models/ and conf/, so ours install inside the harness package.
    packages=[*find_packages(include=["harness", "harness.*"]), "harness.models", "harness.conf"],
    package_dir={"harness": "harness", "harness.models": "models", "harness.conf": "conf"},
    package_data={"harness": ["py.typed"], "harness.conf": ["*.yaml", "*/*.yaml"]},
    install_requires=[
        "torch>=2.11,<2.15",
        "torchvision>=0.26",
        "filelock>=4.0",
        "fsspec>=2025.3",
        "fairscale==0.4.13",
        "hydra-core>=1.3.2,<1.4",
        "huggingface-hub>=1.0",
        "numpy>=1.26",
        "pillow>=10.0",
        "platformdirs>=4.0",
        "psutil>=5.9",
        "rich>=13.0",
        "safetensors>=0.5",
        "tensorboard>=2.21",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["harness = harness.cli.main:main"]},
)
