"""The topics of --help, and the flags on its first page."""

from typing import NamedTuple

MAIN = "main"
"""The topic of a command's own flags, and of the fields that no other topic names."""


class Topic(NamedTuple):
    title: str
    fields: str
    """Fields and whole sections. Any other section, such as a task's, is a topic of its own."""


TOPICS = {
    "data": Topic(
        "Where the data is, how it is read, and what is held out for validation.",
        "data val_data val_share folds fold val_by_group exclude task layout columns encoding "
        "label_pattern multi_label label_separator categories exclude_categories",
    ),
    "model": Topic(
        "The architecture and its weights.",
        "model model_args weights weights_key probe views unfreeze head_rows calibrate "
        "mask_ratio normalize_targets",
    ),
    "images": Topic(
        "How an image becomes the model's input.",
        "image_size crop_ratio fit interpolation mean std pixel_range bands",
    ),
    "augment": Topic("Augmentation, Mixup and CutMix.", "augment mix"),
    "length": Topic(
        "How long to train, and when to validate.",
        "budget epochs steps patience time_limit extend eval_every",
    ),
    "optimizer": Topic(
        "The optimizer and the EMA. A pattern, such as 'blocks.*.attn', names parameters or "
        "their modules.",
        "optimizer lr lr_batch weight_decay decay_all no_decay betas eps momentum nesterov amsgrad "
        "layer_decay lr_multipliers offset_multiplier backbone_multiplier text_multiplier freeze "
        "train_only attention_only train_mode clip ema",
    ),
    "schedule": Topic("The learning rate's linear warm-up, and then its decay.", "schedule"),
    "loss": Topic(
        "The loss, unbalanced classes, and learning from a teacher.",
        "loss label_smoothing cosub class_weights balance distill",
    ),
    "hardware": Topic(
        "Devices, speed and memory.",
        "device devices batch_size micro_batch precision workers cache compile channels_last "
        "activation_checkpointing deterministic parallel",
    ),
    "run": Topic(
        "The run folder, checkpoints, logging, and what makes a run fail.",
        "out dry_run seed log_every save_every save_minutes keep_checkpoints guard track",
    ),
}

COMMON_IN_TRAINING = (
    *("data", "val_data", "val_share", "columns", "task"),
    *("model", "weights", "image_size", "budget", "epochs", "patience", "batch_size", "lr"),
    *("out", "dry_run", "seed", "device", "devices", "workers", "cache"),
)
COMMON_IN_USE = ("data", "columns", "weights", "image_size", "device", "batch_size")

_TOPIC_OF = {field: name for name, topic in TOPICS.items() for field in topic.fields.split()}


def topic_of(field: str) -> str:
    section, dot, _ = field.partition(".")
    return _TOPIC_OF.get(section, section if dot else MAIN)
