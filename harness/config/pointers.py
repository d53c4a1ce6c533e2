"""Hints for unknown config keys, mainly for keys that users know from Lightning, transformers or fairscale."""

import difflib
from collections.abc import Iterable

_GLOBAL_BATCH = (
    "Set trainer.batch_size to the global batch, and trainer.micro_batch_size to what a rank takes at once; "
    "gradients are then accumulated."
)
# Each hint, with the other libraries' names for the setting. A name with no dot is recognised in any section.
_NAMES_BY_HINT = {
    _GLOBAL_BATCH: "accumulate_grad_batches gradient_accumulation_steps grad_accum_steps per_device_train_batch_size "
    "train_batch_size train_micro_batch_size_per_gpu",
    "Use trainer.batch_size, which is the global batch.": "batch_size global_batch_size",
    "Use trainer.val_batch_size.": "per_device_eval_batch_size eval_batch_size",
    "Use optimizer.lr.": "lr learning_rate",
    "Use optimizer.weight_decay.": "weight_decay",
    "Use optimizer.betas=[B1,B2].": "adam_beta1 adam_beta2",
    "Use optimizer.eps.": "adam_epsilon",
    "Choose optimizer=NAME.": "optim",
    "Choose scheduler=NAME.": "lr_scheduler lr_scheduler_type",
    "Use trainer.clip_norm.": "gradient_clip_val gradient_clip_algorithm max_grad_norm gradient_clipping grad_clip",
    "Use trainer.max_epochs.": "num_train_epochs epochs num_epochs",
    "Use trainer.val_every, in steps; null validates after each epoch.": "val_check_interval check_val_every_n_epoch "
    "eval_steps eval_strategy evaluation_strategy",
    "Use trainer.log_every.": "log_every_n_steps logging_steps logging_strategy",
    "Use trainer.max_train_samples.": "limit_train_batches",
    "Use trainer.max_val_samples.": "limit_val_batches max_eval_samples",
    "Use trainer.monitor.": "metric_for_best_model",
    "Use trainer.monitor_mode.": "greater_is_better",
    "Use trainer.patience.": "early_stopping early_stopping_patience",
    "Use trainer.deterministic.": "full_determinism",
    "Use trainer.drop_last.": "dataloader_drop_last",
    "Use task.label_smoothing.": "label_smoothing_factor",
    "Add +debug=step.": "fast_dev_run num_sanity_val_steps",
    "Add +debug=overfit.": "overfit_batches",
    "Use log.profile_steps.": "profiler",
    "Use launch.nproc.": "devices gpus nproc_per_node num_processes",
    "Use launch.device.": "accelerator use_cpu no_cuda",
    "Start the command on each machine with torchrun or srun.": "num_nodes nnodes num_machines",
    "Use launch.timeout_s.": "ddp_timeout",
    "Choose engine=fsdp2, fsdp1, fairscale or ddp.": "strategy fsdp fsdp_config deepspeed",
    "Choose precision=bf16, fp16 or fp32.": "precision bf16 fp16 mixed_precision compute_dtype",
    "Use engine.sharding: full, grad_op or hybrid.": "reshard_after_forward sharding_strategy",
    "Use engine.cpu_offload.": "move_params_to_cpu move_grads_to_cpu offload_params",
    "Use engine.wrap, with the class names of the units.": "auto_wrap_policy min_num_params "
    "transformer_layer_cls_to_wrap",
    "Use engine.flatten_parameters, with the opposite value.": "use_orig_params",
    "Use engine.activation_checkpointing.": "gradient_checkpointing checkpoint_activations",
    "Use engine.compile.": "torch_compile",
    "Leave it out: unused parameters are always allowed.": "find_unused_parameters ddp_find_unused_parameters",
    "Use loader.workers.": "num_workers dataloader_num_workers",
    "Use loader.prefetch.": "prefetch_factor dataloader_prefetch_factor",
    "Leave it out: batches are always pinned on CUDA.": "pin_memory dataloader_pin_memory",
    "Use checkpoint.every.": "save_steps save_strategy every_n_train_steps",
    "Use checkpoint.keep; the best checkpoint is kept as well.": "save_total_limit save_top_k",
    "Use resume=PATH, or resume=auto.": "ckpt_path resume_from_checkpoint",
    "Use hydra.run.dir.": "output_dir default_root_dir logging_dir",
    "Add +loggers=wandb or +loggers=mlflow; TensorBoard is on by default.": "logger report_to",
    "Use seed.": "seed_everything data_seed",
    "Use data.train and data.val, each with the _target_ of a dataset.": "datamodule",
    "Use model=hf_causal_lm, or another published model, with model.name.": "model_name_or_path",
    "Use data.seq_len.": "max_seq_length block_size",
    "Use data.pack.": "packing",
    "Use lora.rank.": "lora_r r",
    "Use lora.alpha.": "lora_alpha",
    "Use lora.dropout.": "lora_dropout",
    "Use lora.targets.": "target_modules lora_target_modules",
    "Use lora.train.": "modules_to_save",
    "Remove it: the harness has its own trainer, and this section holds its settings.": "trainer._target_",
}
_HINT_OF_NAME = {name: hint for hint, names in _NAMES_BY_HINT.items() for name in names.split()}


def hint_for_foreign_key(key: str) -> str:
    """Return what to use instead of the dotted `key`, if another library has a setting of that name, or else ""."""
    return _HINT_OF_NAME.get(key) or _HINT_OF_NAME.get(key.rpartition(".")[2], "")


def hint_for_unknown_key(key: str, known: Iterable[str]) -> str:
    """Return a hint for the unknown dotted `key`, or "" if there is none.

    The hint names the first of these that exists:

    - one of the `known` keys that differs from `key` by about one letter;
    - the harness's equivalent of another library's setting called `key`;
    - the `known` keys that have the same name in another section.
    """
    known = list(known)
    if near := difflib.get_close_matches(key, known, n=1, cutoff=0.95):  # as for trainr.batch_size
        return f"Did you mean {near[0]}?"
    same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return hint_for_foreign_key(key) or (f"Use {' or '.join(same_name[:4])}." if same_name else "")
