"""The config's section `distill`."""

from swag_dist.training.config.sections.base import Natural, Positive, Section


class DistillConfig(Section):
    """Teaching the averaged prediction to one network, for serving at the cost of one pass."""

    epochs: Natural = 0
    """Adds the method `swag_distilled`, trained for this many epochs; 0 is off. A quarter of
    `train.epochs` is a good start."""
    lr: Positive | None = None
    """The student's first learning rate, which falls to 0; by default `swag.lr`. Lower it if the
    student is worse than `swa_temperature`."""
