"""The settings of experiment trackers."""

from dataclasses import dataclass

from genk8s_trainers.config.settings import setting


@dataclass
class TrackConfig:
    wandb: bool = setting(False, "Send the config, scalars and previews to Weights & Biases.")
    wandb_project: str | None = setting(None, "The W&B project; by default WANDB_PROJECT, or else `genk8s`.")
    wandb_entity: str | None = setting(None, "The W&B team; by default WANDB_ENTITY, or else the key's own.")
    wandb_group: str | None = setting(None, "The W&B group; by default WANDB_RUN_GROUP. A sweep gives its name.")
    tensorboard: bool = setting(False, "Keep TensorBoard event files in the run.")
    close_seconds: float = setting(30.0, "How long the end of an attempt waits for the trackers.", minimum=0)
