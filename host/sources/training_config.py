"""The hyperparameters of source training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of one training run."""

    step_count: int
    batch_size: int
    learning_rate: float
    density_scenes_per_label: int
    """The number of scenes whose embeddings the Gaussian mixtures are fitted to."""
    outlier_fraction: float
    """The fraction of each label's training sources that falls below its density threshold."""
    presence_log_prior: float
    """The offset that is added to every label's presence logit."""
    novelty_log_priors: tuple[float, float]
    """The offsets that are added to the detector's logits for a mixture and an unknown source."""
    temperature: float
    """Above 1 it lowers high probabilities, to allow for sources unlike those of training."""


FULL_TRAINING = TrainingConfig(
    step_count=12_000,
    batch_size=256,
    learning_rate=3e-3,
    density_scenes_per_label=1500,
    outlier_fraction=0.001,
    presence_log_prior=0.35,
    novelty_log_priors=(0, -1.5),
    temperature=2.5,
)


def get_fine_tuning_config(label_count: int) -> TrainingConfig:
    """Return the hyperparameters that adapt the starter model to a user's labels."""
    return TrainingConfig(
        step_count=90 * label_count,
        batch_size=64,
        learning_rate=4e-3,
        density_scenes_per_label=700,
        outlier_fraction=0.007,
        presence_log_prior=0,
        novelty_log_priors=(0, -2),
        temperature=1.0,
    )
