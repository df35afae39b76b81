"""The settings of experiment trackers."""

from dataclasses import dataclass

from genk8s_trainers.config.settings import setting


@dataclass
class TrackConfig:
    wandb: bool = setting(False, "Send scalars and previews to Weights & Biases.")
    tensorboard: bool = setting(False, "Keep TensorBoard event files in the run.")
