"""From a config to a scored forecast: `python scripts/train_nowcaster.py [STORE] [OUT]`.

It runs on the CPU, by default on the store that `vstore demo` writes. The checkpoint and the
forecasts go into the folder OUT, by default `nowcaster` beside the store.
"""

import sys
from pathlib import Path

import torch
import xarray as xr

import vstore
from vstore.torch import Loader

PAST, FUTURE = ["-2h", "-1h", "0h"], ["1h", "2h", "3h"]
EPOCHS = 6


class Nowcaster(torch.nn.Module):
    """Learns the change from the last frame. Frames are (batch, step, 1, y, x)."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(len(PAST), 16, 7, padding="same", padding_mode="replicate"),
            torch.nn.ReLU(),
            torch.nn.Conv2d(16, len(FUTURE), 5, padding="same", dilation=2),
        )

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        frames = past.nan_to_num()
        # Adding the last frame also keeps NaN where the radar sees nothing.
        return past[:, -1:] + self.layers(frames.flatten(1, 2)).unsqueeze(2)


def loss_of(model: Nowcaster, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean squared error over the cells that the radar covers."""
    error = model(batch["past"]) - batch["future"]
    return error[error.isfinite()].square().mean()


def config_of(store: str, boundary: str) -> dict:
    """It could as well be a YAML file, or come from Hydra."""
    rain = {"store": store, "variables": ["RR"], "normalize": [None, boundary]}
    streams = {"past": rain | {"at": PAST}, "future": rain | {"at": FUTURE}}
    return {"streams": streams, "crop": {"y": 64, "x": 64}}


def train(samples: vstore.Samples, boundary: str, checkpoint: Path) -> None:
    training, validation = samples.split(boundary)
    loader = Loader(training.replace(min_valid=0.9, weight_by="RR", crops_per_window=2), 8)
    checker = Loader(validation.replace(min_valid=0.9), 16, shuffle=False)
    torch.manual_seed(0)
    model = Nowcaster()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        checker.set_epoch(0)  # The same crops each time.
        with torch.no_grad():
            losses = [loss_of(model, batch) for batch in checker]
        print(f"epoch {epoch}: validation loss {torch.stack(losses).mean():.4f}")
    # The config of the unsplit samples also serves the days that are yet to come.
    torch.save({"model": model.state_dict(), "samples": samples.to_config()}, checkpoint)


def forecast(checkpoint: Path, path: Path, anchors: int) -> None:
    """For the store's newest anchors. It needs nothing but the checkpoint."""
    saved, model = torch.load(checkpoint), Nowcaster()
    model.load_state_dict(saved["model"])
    newest = vstore.from_config(saved["samples"], ref="main").without("future")[-anchors:]
    tiles = newest.tiles(overlap=16)
    with torch.no_grad(), tiles.writer("future", path, overwrite=True) as writer:
        for batch in Loader(tiles, 8, shuffle=False):
            writer.add(batch, model(batch["past"]))


def score(path: Path, store: str) -> None:
    """Of the anchors whose future has been observed, beside the forecast that nothing changes."""
    observed, predicted = vstore.open_dataset(store)["RR"], xr.load_dataset(path)["RR"]
    predicted = predicted.isel(time=(predicted.valid_time <= observed.time[-1]).all("step"))
    truth = observed.sel(time=predicted.valid_time.variable).variable
    persistence = observed.sel(time=predicted.time).variable
    ours, theirs = (
        ((guess - truth) ** 2).mean(["time", "y", "x"]).values ** 0.5
        for guess in (predicted.variable, persistence)
    )
    print(f"RMSE in {observed.units} of {predicted.sizes['time']} forecasts for unseen hours:")
    for lead, own, other in zip(FUTURE, ours, theirs, strict=True):
        print(f"+{lead}: model {own:.4f}, persistence {other:.4f}")


def main(store: str = "vstore-demo/radklim.icechunk", out: str | None = None) -> None:
    folder = Path(out) if out else Path(store).parent / "nowcaster"
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, path = folder / "checkpoint.pt", folder / "forecast.nc"
    times = vstore.Reader(store).times
    boundary = str(times[len(times) * 4 // 5].astype("M8[s]"))
    samples = vstore.from_config(config_of(store, boundary))
    train(samples, boundary, checkpoint)
    forecast(checkpoint, path, anchors=min(24, len(times) // 5))
    print(f"Wrote {checkpoint} and {path}")
    score(path, store)


if __name__ == "__main__":
    main(*sys.argv[1:])
