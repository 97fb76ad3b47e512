"""SWAG with Lightning's Trainer. It needs the extra `lightning`.

python examples/with_lightning.py
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from swag_dist import Predictor
from swag_dist.integrations.lightning import SWAGCallback


class Digits(lightning.LightningModule):
    """It has BatchNorm, which the callback refreshes from the training loader."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(64, 100), nn.BatchNorm1d(100), nn.ReLU(), nn.Linear(100, 10)
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)]


lightning.seed_everything(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
splits = random_split(TensorDataset(x.float() / 16, y), [0.5, 0.25, 0.25])
train = DataLoader(splits[0], 32, shuffle=True, drop_last=True)
validation, test = (DataLoader(split, 256) for split in splits[1:])

model = Digits()
swag = SWAGCallback("lightning-swag", start_epoch=10, lr=0.05, validation=validation, test=test)
lightning.Trainer(max_epochs=30, callbacks=[swag], logger=False).fit(model, train)

predictor = Predictor("lightning-swag", model=model)
print(predictor.predict(splits[2][:5][0])[["label", "confidence", "model_uncertainty"]])
