from timm.data import Mixup

import swag_dist


class Mixed(swag_dist.Classification):
    def __init__(self, spec, alpha):
        super().__init__(spec)
        self.mixup = Mixup(alpha, num_classes=len(self.classes))

    def forward(self, model, batch):
        if self.training:
            batch["x"], batch["y"] = self.mixup(batch["x"], batch["y"])
        return super().forward(model, batch)
