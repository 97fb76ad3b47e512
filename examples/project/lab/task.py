from sklearn.metrics import f1_score
from torch.nn import functional

import swag_dist


class Smoothed(swag_dist.Classification):
    """Classification with label smoothing, and with the macro-F1 among its metrics."""

    def __init__(self, spec, smoothing=0.1):
        super().__init__(spec)
        self.smoothing = smoothing

    def loss(self, output, batch):
        return functional.cross_entropy(output, batch["y"], label_smoothing=self.smoothing)

    def metrics(self, averaged, targets):
        f1 = f1_score(targets, self.predicted_class(averaged), average="macro")
        return super().metrics(averaged, targets) | {"macro_f1": f1}
