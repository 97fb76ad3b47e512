"""Tells three kinds of random graph apart, and also predicts each one's mean degree."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset


@dataclass
class Graphs:
    """Several graphs as one, as graph libraries batch them."""

    nodes: Tensor  # (nodes, 4)
    edges: Tensor  # (2, edges)
    owner: Tensor  # (nodes,): the graph that each belongs to
    y: Tensor  # (graphs,)
    degree: Tensor  # (graphs,)

    def to(self, device: torch.device) -> "Graphs":
        return Graphs(**{name: tensor.to(device) for name, tensor in vars(self).items()})


class RandomGraphs(Dataset):
    def __init__(self, seeds: range, dropped_edges: float = 0.0) -> None:
        self.seeds, self.dropped_edges = seeds, dropped_edges

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> dict:
        generator = torch.Generator().manual_seed(self.seeds[index])
        kind, size = self.seeds[index] % 3, int(torch.randint(6, 20, (), generator=generator))
        nodes = torch.randn(size, 4, generator=generator)
        # Nodes link at random, or if they are alike in their first or their second feature.
        distance = (
            (nodes[:, None, kind] - nodes[None, :, kind]).abs()
            if kind < 2
            else torch.ones(size, size)
        )
        edges = (torch.rand(size, size, generator=generator) < (-1.5 * distance).exp()).nonzero().T
        if self.dropped_edges:
            edges = edges[:, [random.random() > self.dropped_edges for _ in edges.T]]
        return {"nodes": nodes, "edges": edges, "label": kind, "degree": edges.shape[1] / size}


def datasets(size: int = 900) -> dict[str, Dataset]:
    return {
        "train": RandomGraphs(range(size), dropped_edges=0.1),
        "validation": RandomGraphs(range(size, size + size // 3)),
        "test": RandomGraphs(range(2 * size, 2 * size + size // 3)),
    }


def collate(graphs: list[dict]) -> Graphs:
    sizes = torch.tensor([len(graph["nodes"]) for graph in graphs])
    starts = sizes.cumsum(0) - sizes
    return Graphs(
        torch.cat([graph["nodes"] for graph in graphs]),
        torch.cat([graph["edges"] + start for graph, start in zip(graphs, starts, strict=True)], 1),
        torch.arange(len(graphs)).repeat_interleave(sizes),
        torch.tensor([graph["label"] for graph in graphs]),
        torch.tensor([graph["degree"] for graph in graphs]),
    )


class GraphNet(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width))
        self.update = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1))
        self.degree, self.kind = nn.Linear(width, 1), nn.Linear(width, 3)

    def forward(self, graphs: Graphs) -> tuple[Tensor, Tensor]:
        sources, targets = graphs.edges
        messages = self.message(torch.cat([graphs.nodes[sources], graphs.nodes[targets]], 1))
        nodes = self.update(
            messages.new_zeros(len(graphs.nodes), messages.shape[1]).index_add(0, targets, messages)
        )
        sizes = graphs.owner.bincount()
        pooled = (
            nodes.new_zeros(len(sizes), nodes.shape[1]).index_add(0, graphs.owner, nodes)
            / sizes[:, None]
        )
        degree = self.degree(pooled)[:, 0]
        return self.kind(pooled), degree


def train(model: nn.Module, batches: Iterable, steps: int) -> Iterator[Tensor]:
    """Yield each step's loss."""
    optimizer = torch.optim.RMSprop(model.parameters(), 0.003, momentum=0.5)
    for graphs in batches:
        logits, degree = model(graphs)
        loss = functional.cross_entropy(logits, graphs.y) + 0.1 * functional.mse_loss(
            degree, graphs.degree
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


if __name__ == "__main__":
    loader = DataLoader(datasets()["train"], 32, shuffle=True, drop_last=True, collate_fn=collate)
    *_, last = train(GraphNet(), (batch for _ in range(20) for batch in loader), 20 * len(loader))
    print(f"The last loss is {last:.3f}.")
