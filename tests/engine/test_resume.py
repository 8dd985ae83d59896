import shutil
import subprocess

import pytest
from support.training import curve, plain_loss, run

from kfp_finetune.engine import loop
from kfp_finetune.errors import StoppedError, TrainingError
from kfp_finetune.launch.control import Control, Failure
from kfp_finetune.storage import FolderStore

# 7 steps make an epoch, so every interruption here falls inside one.
RUN = {"max_steps": 20, "eval_steps": 6, "checkpoint_steps": 4, "lora_dropout": 0.2}


def checkpoints(store):
    return {int(path.name[5:]): path for path in store.root.glob("trainings/*/checkpoints/step-*")}


def crash(interrupt, model, data, at_step, **settings):
    interrupt(at_step, RuntimeError("power cut"))
    with pytest.raises(RuntimeError, match="power cut"):
        run(model, data, **RUN | settings)


@pytest.fixture
def assert_undisturbed(model, data, session_store):
    def check(resumed):
        plain = run(model, data, session_store, **RUN)  # The store trains this once for all tests.
        assert resumed.folder != plain.folder
        assert curve(resumed, "loss") == curve(plain, "loss")
        assert curve(resumed, "eval_loss") == curve(plain, "eval_loss")
        assert resumed.record.base_loss == plain.record.base_loss
        assert plain_loss(data, resumed.model) == plain_loss(data, plain.model)
        assert not (resumed.folder / "checkpoints").exists()

    return check


@pytest.mark.parametrize("step", [9, 12], ids=["between-steps", "before-an-evaluation"])
def test_sigterm_saves_first_and_the_same_run_ends_as_if_undisturbed(
    model, data, interrupt, assert_undisturbed, step
):
    interrupt(step)
    with pytest.raises(StoppedError):
        run(model, data, **RUN)

    resumed = run(model, data, **RUN)

    assert resumed.record.resumed_from_step == step
    assert_undisturbed(resumed)


@pytest.mark.integration
def test_a_crash_costs_only_the_steps_since_the_last_checkpoint(
    model, data, store, interrupt, assert_undisturbed
):
    crash(interrupt, model, data, 17)
    assert sorted(checkpoints(store)) == [12, 16]

    resumed = run(model, data, **RUN | {"checkpoint_steps": 5})

    assert resumed.record.resumed_from_step == 16
    assert_undisturbed(resumed)


def test_without_checkpoint_steps_time_decides(model, data, store, interrupt, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)

    crash(interrupt, model, data, 4, checkpoint_steps=None)

    assert sorted(checkpoints(store)) == [2, 3]


@pytest.mark.integration
def test_patience_and_an_old_best_checkpoint_survive_a_restart(
    model, overfitting, store, other_store, interrupt
):
    settings = {"max_steps": 300, "eval_steps": 4, "patience": 4, "lora_dropout": 0}
    plain = run(model, overfitting, other_store, **RUN | settings).record
    crash(interrupt, model, overfitting, plain.steps - 1, **settings)
    assert sorted(checkpoints(store)) == [plain.best_step, plain.steps - 8, plain.steps - 4]

    resumed = run(model, overfitting, **RUN | settings)

    assert (resumed.record.steps, resumed.record.best_step) == (plain.steps, plain.best_step)
    assert plain_loss(overfitting, resumed.model) == pytest.approx(plain.best_loss, rel=1e-4)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip_a_bit),
        (".metadata", lambda path: path.unlink()),
        ("state.json", lambda path: path.write_text("{")),
        ("state.json", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    model, data, store, interrupt, assert_undisturbed, messages, name, harm
):
    crash(interrupt, model, data, 17)
    harm(checkpoints(store)[16] / name)

    resumed = run(model, data, **RUN)

    assert resumed.record.resumed_from_step == 12
    assert "The checkpoint of step 16 is damaged or unfinished; going back further." in messages
    assert_undisturbed(resumed)


def test_a_best_checkpoint_that_is_damaged_during_the_run_is_never_exported(
    model, data, store, monkeypatch
):
    real = loop.Loop.run

    def run_then_damage(self):
        real(self)
        flip_a_bit(checkpoints(store)[self.stopper.best_step] / "__0_0.distcp")

    monkeypatch.setattr(loop.Loop, "run", run_then_damage)

    with pytest.raises(TrainingError, match="damaged after it was written"):
        run(model, data, **RUN)
    assert list(store.root.glob("trainings/*/model")) == []


@pytest.mark.integration
def test_changed_settings_or_data_start_anew(model, data, overfitting, interrupt):
    crash(interrupt, model, data, 9)

    for rows, changed in ((data, {"seed": 1}), (overfitting, {})):
        assert run(model, rows, **RUN | changed).record.resumed_from_step is None
    assert run(model, data, **RUN).record.resumed_from_step == 8


@pytest.fixture
def small_disk(tmp_path):
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path], capture_output=True
    )
    if mounted.returncode:
        pytest.skip("mounting a small file system needs root")
    yield FolderStore(root=tmp_path)
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_rank_can_still_say_that_the_disk_is_full(small_disk):
    control = Control(small_disk.root)
    control.reset()
    (small_disk.root / "filler").write_bytes(bytes(shutil.disk_usage(small_disk.root).free))

    control.record_failure(Failure(message="The disk is full"))

    assert control.failure().message == "The disk is full"


@pytest.mark.integration
def test_a_full_disk_is_named_and_loses_no_checkpoint(
    model, data, small_disk, interrupt, assert_undisturbed
):
    crash(interrupt, model, data, 9, store=small_disk)
    filler = small_disk.root / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(small_disk.root).free - 50_000))

    with pytest.raises(TrainingError, match=r"the disk is full.*unharmed"):
        run(model, data, small_disk, **RUN)

    assert sorted(checkpoints(small_disk)) == [6, 8]
    filler.unlink()
    assert_undisturbed(run(model, data, small_disk, **RUN))
