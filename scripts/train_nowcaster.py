"""Train a tiny nowcaster on the CPU: `python scripts/train_nowcaster.py [STORE]`.

The default store is the one that `vstore demo` writes.
"""

import sys

import torch

import vstore
from vstore.torch import Loader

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
    loader = Loader(training, batch_size=8)
    checker = Loader(validation.replace(weight_by=None), batch_size=16, shuffle=False)

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(FRAMES, 8, 7, padding="same"),
        torch.nn.ReLU(),
        torch.nn.Conv2d(8, 1, 3, padding="same"),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        checker.set_epoch(0)  # The same crops each time.
        with torch.no_grad():
            losses = [loss_of(model, batch) for batch in checker]
        print(f"epoch {epoch}: validation loss {torch.stack(losses).mean():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
