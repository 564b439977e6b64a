"""`vstore.torch.Loader` under Lightning, with no glue. As a script, this is one rank of DDP."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support.files import rain_file
from support.loading import SMALL_CACHE, hourly_rain, own_threads, served
from support.processes import running

import vstore
import vstore.torch

pytestmark = pytest.mark.filterwarnings("ignore")

EPOCHS, BATCH = 3, 8


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(10, 1), [], []

    def training_step(self, batch, _):
        self.trained.append(batch["index"].tolist())
        return self.layer(batch["input"].nan_to_num()).mean()

    def validation_step(self, batch, _):
        self.validated += batch["index"].tolist()

    def predict_step(self, batch, _):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def samples_of(store):
    return vstore.Reader(store, cache_bytes=SMALL_CACHE).samples(3, 1)


def fit(store, *, samples=None, saving=None, resume=None, validate=False, **options):
    samples, model = samples_of(store) if samples is None else samples, Recorder()
    checkpoints = [ModelCheckpoint(filename="{step}", save_top_k=-1, **saving)] if saving else []
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        logger=False,
        callbacks=checkpoints,
        enable_checkpointing=bool(saving),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
    validation = vstore.torch.Loader(samples[:17], BATCH, shuffle=False) if validate else None
    trainer.fit(model, vstore.torch.Loader(samples, BATCH), validation, ckpt_path=resume)
    return model


def epochs_of(store, rank=0, world_size=1):
    loader = vstore.Loader(samples_of(store), BATCH, rank=rank, world_size=world_size)
    return [served([batch]) for _ in range(EPOCHS) for batch in loader]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """45 samples, which make 6 batches."""
    return hourly_rain(tmp_path_factory.mktemp("rain"), days=2).store


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize(
    ("when", "steps"), [({"every_n_train_steps": 2}, [2, 6, 8, 12]), ({}, [6, 12])]
)
def test_any_checkpoint_resumes_with_exactly_the_rest(store, tmp_path, when, steps, validate):
    whole = fit(store, saving={"dirpath": tmp_path, **when}, validate=validate).trained
    assert whole == epochs_of(store)
    for step in steps:
        rest = fit(store, resume=tmp_path / f"step={step}.ckpt", validate=validate).trained
        assert rest == whole[step:], step


def test_a_checkpoint_at_a_validation_amid_an_epoch(store, tmp_path):
    options = {"validate": True, "val_check_interval": 2}
    whole = fit(store, saving={"dirpath": tmp_path}, **options).trained
    for step in (4, 6, 8):
        assert fit(store, resume=tmp_path / f"step={step}.ckpt", **options).trained == whole[step:]


def test_epochs_that_are_cut_short_differ_and_leave_no_thread(store):
    before, whole = own_threads(), epochs_of(store)
    model = fit(store, limit_train_batches=2, validate=True, limit_val_batches=1)
    assert model.trained == whole[0:2] + whole[6:8] + whole[12:14]
    assert own_threads() <= before


@pytest.mark.parametrize("when", [{"every_n_train_steps": 6}, {}])
@pytest.mark.parametrize("change", ["longer rollouts", "a grown store"])
def test_a_finished_epoch_goes_on_with_other_items(tmp_path, change, when):
    rain = hourly_rain(tmp_path, days=2)
    fit(rain.store, saving={"dirpath": tmp_path, **when})
    if change == "a grown store":
        rain_file(rain.source, 2)
        vstore.build(rain.source, rain.store)
    samples = vstore.Reader(rain.store).samples(3, 12 if change == "longer rollouts" else 1)
    rest = fit(rain.store, samples=samples, resume=tmp_path / "step=6.ckpt").trained
    epochs = [samples.shuffled(epoch=epoch).indices for epoch in (1, 2)]
    if when and change == "a grown store":
        # Lightning takes the 6 batches of the checkpoint off the 9 that an epoch has now.
        epochs[0] = epochs[0][: 3 * BATCH]
    assert [index for batch in rest for index in batch] == [*epochs[0], *epochs[1]]


def test_epochs_that_every_rank_cuts_short_are_dealt_anew_despite_a_look(store):
    loaders = [vstore.torch.Loader(samples_of(store), 4, rank=1, world_size=2) for _ in range(2)]
    next(iter(loaders[0]))
    for epoch in range(3):
        share = set(samples_of(store).shuffled(0, epoch, 1, 2).indices)
        for loader in loaders:
            loader.sampler.set_epoch(epoch)
            assert set(served(islice(loader, 4))) < share


def test_prediction(store):
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    loader = vstore.torch.Loader(samples_of(store), BATCH, shuffle=False)
    assert served(trainer.predict(Recorder(), loader)) == list(range(45))


def test_two_ranks_share_each_epoch_and_resume_from_one_checkpoint(store, tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__, store, tmp_path]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                running(command, env=environment | {"LOCAL_RANK": rank}, stderr=subprocess.PIPE)
            )
            for rank in "01"
        ]
        for process in ranks:
            _, errors = process.communicate(timeout=200)
            assert process.returncode == 0, errors
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for rank, own in enumerate(seen):
        assert own["whole"] == epochs_of(store, rank, 2)
        assert own["rest"] == own["whole"][4:]
    first_epoch = [index for own in seen for batch in own["whole"][:3] for index in batch]
    assert len(set(first_epoch)) == len(first_epoch) == 44
    assert seen[0]["validated"][:9] + seen[1]["validated"][:8] == list(range(17))


def _as_a_rank(store, folder):
    # Meeting in a file, since the server that Lightning would start listens on every interface.
    rank = int(os.environ["LOCAL_RANK"])
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", world_size=2, rank=rank
    )
    options = {"strategy": "ddp", "devices": 2, "validate": True}
    whole = fit(store, saving={"dirpath": folder, "every_n_train_steps": 4}, **options)
    rest = fit(store, resume=f"{folder}/step=4.ckpt", **options)
    seen = {"whole": whole.trained, "rest": rest.trained, "validated": whole.validated}
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _as_a_rank(*sys.argv[1:])
