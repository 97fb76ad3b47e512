"""SWAG inside your own Ray Train function, on two workers.

    python examples/with_ray_train.py

On a cluster, `out` must be a folder or an s3:// URI that all nodes share.
"""

from pathlib import Path

import ray.train.torch
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from swag_dist import SWAG, Predictor, calibrate


def network():
    return nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))


def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    seeded = torch.Generator().manual_seed(0)
    return random_split(TensorDataset(x.float() / 16, y), [0.5, 0.25, 0.25], seeded)


def train_on_each_worker(config):
    loaders = (DataLoader(split, 16, shuffle=True) for split in digits())
    train, validation, test = map(ray.train.torch.prepare_data_loader, loaders)
    model = ray.train.torch.prepare_model(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)
    swag = SWAG(model)
    for epoch in range(30):
        train.sampler.set_epoch(epoch)
        for inputs, targets in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        if epoch >= 15:
            swag.collect()
    calibrate(model, swag.posterior(), validation=validation, test=test, out=config["out"])


if __name__ == "__main__":
    out = Path("ray-swag").absolute()
    ray.init(include_dashboard=False)
    ray.train.torch.TorchTrainer(
        train_on_each_worker,
        train_loop_config={"out": str(out)},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(out / "ray")),
    ).fit()
    predictor = Predictor(out, model=network())
    print(predictor.predict(digits()[2][:5][0])[["label", "confidence", "model_uncertainty"]])
