"""Train a tiny nowcaster on the CPU: `python scripts/train_nowcaster.py [STORE]`.

The default store is the one that `vstore demo` writes.
"""

import sys

import torch
from torch.utils.data import DataLoader

import vstore
from vstore.torch import MapDataset, ShuffledDataset

FRAMES, EPOCHS = 3, 4


def loss_of(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean squared error over the cells that the radar covers."""
    forecast = model(batch["input"].flatten(1, 2).nan_to_num())
    target = batch["target"].flatten(1, 2)
    return (forecast - target.nan_to_num())[target.isfinite()].square().mean()


def main(store: str = "vstore-demo/radklim.icechunk") -> None:
    times = vstore.Reader(store).times
    boundary = times[len(times) * 4 // 5]
    reader = vstore.Reader(store, ["RR"], normalize=(None, boundary))
    samples = reader.samples(FRAMES, 1, crop={"y": 48, "x": 48}, min_valid=0.9, weight_by="RR")
    training, validation = samples.split(boundary)
    dataset = ShuffledDataset(training, seed=0)
    loader = DataLoader(dataset, batch_size=8, num_workers=1, persistent_workers=True)

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(FRAMES, 8, 7, padding="same"),
        torch.nn.ReLU(),
        torch.nn.Conv2d(8, 1, 3, padding="same"),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(EPOCHS):
        dataset.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        with torch.no_grad():
            losses = [loss_of(model, batch) for batch in DataLoader(MapDataset(validation), 16)]
        print(f"epoch {epoch}: validation loss {torch.stack(losses).mean():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
