"""SWAG in a plain PyTorch loop. The six lines that it adds are marked with a plus.

    python examples/plain_loop.py

Stop it at any time and run it again: it resumes from its own checkpoint.
"""

from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from swag_dist import SWAG, Predictor, calibrate  # +

torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
splits = random_split(TensorDataset(x.float() / 16, y), [0.5, 0.25, 0.25])
train, validation, test = (DataLoader(split, 32, shuffle=split is splits[0]) for split in splits)

model = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)
parts = {"model": model, "optimizer": optimizer}
parts["swag"] = swag = SWAG(model, max_rank=20)  # +

file = Path("plain-loop.pt")
saved = torch.load(file, weights_only=True) if file.exists() else {"epochs": 0}
for name in parts.keys() & saved.keys():
    parts[name].load_state_dict(saved[name])

for epoch in range(saved["epochs"], 40):
    torch.manual_seed(epoch)  # so that a resumed run shuffles as an unbroken one
    for inputs, targets in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    if epoch >= 20:  # +
        swag.collect()  # +
    state = {name: part.state_dict() for name, part in parts.items()} | {"epochs": epoch + 1}
    torch.save(state, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)

results = calibrate(model, swag.posterior(), validation=validation, test=test, out="plain")  # +
predictor = Predictor("plain", model=model)  # +

print(predictor.predict(splits[2][:5][0])[["label", "confidence", "model_uncertainty"]])
