"""Checkpoints."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from divide_fast import CIMICGAN, DIVIDE
from divide_fast.training.checkpoint import Checkpoint
from divide_fast.training.loop import Trainer
from tests.helpers.estimator_cases import make_estimator, make_multiview_blobs

VIEWS = make_multiview_blobs(300, distance=0.7, missing=0.4)[0]


def count_steps(patch, stop_at=None):
    """Saves after every fourth step, records the steps executed_steps, and interrupts before step `stop_at`."""
    executed_steps, step = [], Trainer._step

    def counted(trainer, *args):
        if trainer.global_step == stop_at:
            raise KeyboardInterrupt
        executed_steps.append(trainer.global_step)
        return step(trainer, *args)

    patch.setattr(Trainer, "_step", counted)
    patch.setattr(Checkpoint, "is_due", lambda _: executed_steps[-1] % 4 == 3)
    return executed_steps


# With 28 steps, CIMIC-GAN's stages start at 0, 12 and 16; with 56, at 0, 24 and 32.
@pytest.mark.parametrize(
    ("method", "steps", "stop_at"),
    [
        (DIVIDE, 28, 9),
        (DIVIDE, 28, 22),
        (DIVIDE, 140, 61),  # in the second block of random numbers
        (CIMICGAN, 28, 6),
        (CIMICGAN, 56, 29),
        (CIMICGAN, 28, 17),
        (CIMICGAN, 28, 25),
    ],
)
def test_resumed_fit_equals_uninterrupted_fit(method, steps, stop_at, tmp_path, monkeypatch):
    model = make_estimator(method, max_steps=steps, checkpoint=tmp_path, random_state=None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_steps(patch, stop_at)
        model.fit(VIEWS)
    executed_steps = count_steps(monkeypatch)
    model.fit(VIEWS)
    assert executed_steps == list(range(stop_at // 4 * 4, steps))
    uninterrupted = make_estimator(
        method, max_steps=steps, random_state=Checkpoint(tmp_path).stored_identity()["random_state"]
    ).fit(VIEWS)
    for name in ("embedding_", "labels_", "loss_curve_"):
        np.testing.assert_array_equal(getattr(model, name), getattr(uninterrupted, name))


def test_a_fit_killed_while_saving_resumes(tmp_path, monkeypatch):
    code = """
import os, signal, sys, tests.training.test_resume as t
t.Checkpoint.is_due = lambda _: True
saves = iter(range(99))
os.fsync = lambda _: next(saves) == 20 and os.kill(os.getpid(), signal.SIGKILL)
t.make_estimator(t.DIVIDE, checkpoint=sys.argv[1]).fit(t.VIEWS)
"""
    assert (
        subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2]).returncode
        == -signal.SIGKILL
    )
    uninterrupted = make_estimator(DIVIDE).fit(VIEWS)
    executed_steps = count_steps(monkeypatch)
    np.testing.assert_array_equal(
        make_estimator(DIVIDE, checkpoint=tmp_path).fit(VIEWS).embedding_, uninterrupted.embedding_
    )
    assert executed_steps[0] == 20
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.safetensors"]


def test_another_fits_checkpoint_is_refused(tmp_path):
    make_estimator(DIVIDE, checkpoint=tmp_path).fit(VIEWS)
    for model, views, message in [
        (make_estimator(DIVIDE, random_state=1), VIEWS, "random_state was 0 and is now 1"),
        (make_estimator(DIVIDE, preset="paper"), VIEWS, "preset was auto and is now paper"),
        (make_estimator(CIMICGAN), VIEWS, "method was DIVIDE and is now CIMICGAN"),
        (make_estimator(DIVIDE), [VIEWS[0], VIEWS[1] + 1], "checksum of view 1"),
        (make_estimator(DIVIDE), [view[1:] for view in VIEWS], "number of samples was 300 and is now 299"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(checkpoint=tmp_path).fit(views)


def test_a_flipped_bit_is_detected(tmp_path):
    model = make_estimator(DIVIDE, max_steps=2, checkpoint=tmp_path).fit(VIEWS)
    path = tmp_path / "checkpoint.safetensors"
    content = path.read_bytes()
    for index in (0, 20, content.index(b"sha256"), content.index(b"data_offsets") + 15, len(content) - 1):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        with pytest.raises(ValueError, match="is damaged"):
            model.fit(VIEWS)


def test_a_checkpoint_of_format_1_is_refused_with_the_reason(tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    save_file({"done": np.array([3])}, path, {"identity": '{"the format version": 1}'})
    with pytest.raises(ValueError, match="another training recipe"):
        make_estimator(DIVIDE, checkpoint=tmp_path).fit(VIEWS)
    assert path.exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def raise_disk_full(_):
        if executed_steps[-1] > 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"cannot write .*checkpoint.*No space left"),
    ):
        executed_steps = count_steps(patch)
        patch.setattr(os, "fsync", raise_disk_full)
        make_estimator(DIVIDE, checkpoint=tmp_path).fit(VIEWS)
    assert len(list(tmp_path.iterdir())) == 1
    executed_steps = count_steps(monkeypatch)
    make_estimator(DIVIDE, checkpoint=tmp_path).fit(VIEWS)
    assert executed_steps[0] == 4
