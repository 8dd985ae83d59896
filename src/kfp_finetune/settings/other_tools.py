"""What other tools call our settings, for the suggestion in an error message."""

_RENAMED = {
    "model": "base_model model_name model_name_or_path",
    "dataset": "datasets dataset_name train_dataset training_file",
    "eval_dataset": "test_datasets validation_file",
    "eval_fraction": "val_set_size",
    "dataset_subset": "dataset_config",
    "dataset_split": "dataset_train_split",
    "eval_split": "dataset_test_split",
    "text_column": "dataset_text_field",
    "train_on_input": "train_on_inputs",
    "template_args": "chat_template_kwargs",
    "max_length": "sequence_len max_seq_length",
    "output": "output_dir",
    "name": "suffix",
    "method": "adapter use_peft load_in_4bit peft_use_dora use_dora",
    "init_adapter": "lora_model_dir",
    "lora_rank": "lora_r",
    "lora_targets": "lora_target_modules lora_target_linear target_modules",
    "learning_rate": "lr learning_rate_multiplier",
    "lr_schedule": "lr_scheduler lr_scheduler_type",
    "warmup_steps": "warmup_ratio",
    "optimizer": "optim",
    "epochs": "num_epochs num_train_epochs n_epochs",
    "batch_size": "micro_batch_size per_device_train_batch_size gradient_accumulation_steps",
    "patience": "early_stopping_patience",
    "stop_metric": "metric_for_best_model",
    "checkpoint_steps": "save_steps",
    "dtype": "bf16 fp16 torch_dtype",
    "activation_checkpointing": "gradient_checkpointing",
    "parallelism": "fsdp fsdp_config deepspeed",
    "training_objective": "rl loss_type",
    "grader": "reward_funcs",
    "group_size": "num_generations",
    "max_new_tokens": "max_completion_length",
    "publish_to": "hub_model_id push_to_hub",
    "mlflow_uri": "mlflow_tracking_uri report_to",
}
OTHER_NAMES = {theirs: ours for ours, names in _RENAMED.items() for theirs in names.split()}
"""Our setting for each of the names in Axolotl, TRL and OpenAI's fine-tuning API."""
NOT_NEEDED = {
    **dict.fromkeys(("packing", "sample_packing", "pad_to_sequence_len"), "no row is padded"),
    **dict.fromkeys(("flash_attention", "attn_implementation"), "the kernels are chosen for you"),
    **dict.fromkeys(("assistant_only_loss", "completion_only_loss"), "only answers are learned"),
    "resume_from_checkpoint": "the same run again continues from its checkpoint",
    "load_best_model_at_end": "the best checkpoint is always the one that is exported",
}
_OTHER_MEANING = {
    "learning_rate_multiplier": "It is the rate itself, such as 2e-4.",
    "warmup_ratio": "It counts steps.",
    **dict.fromkeys(_RENAMED["batch_size"].split(), "It counts the rows of a step on all GPUs."),
}


def translation(name: str, *, as_flag: bool = False) -> str:
    """Return a sentence, with a space in front, if another tool has a setting of this name."""
    name = name.replace("-", "_")
    if name in NOT_NEEDED:
        return f" Leave it out: {NOT_NEEDED[name]}."
    if not (ours := OTHER_NAMES.get(name)):
        return ""
    spelled = f"--{ours.replace('_', '-')}" if as_flag else ours
    return f" Did you mean {spelled}? {_OTHER_MEANING.get(name, '')}".rstrip()
