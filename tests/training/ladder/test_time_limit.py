"""Time limits, by a clock that advances only with the work of the model's layers."""

import re
from datetime import timedelta

import detection_support
import pytest
import torch
from ladder_support import EVERY_STAGE, ONE_SIZE, TWO_STAGES, climbed, crashing_after, steered, summary_of
from training_support import assert_same_run, lines_of, train

import visgraft
from visgraft.config.request import gather_request
from visgraft.core.errors import ConfigError
from visgraft.training import clock


class WorkClock:
    """A layer takes `pace` seconds for each value that it gives, and three times as long if it trains."""

    def __init__(self, monkeypatch):
        self.now, self.pace = 0.0, 1e-4
        monkeypatch.setattr(clock, "time", self)
        for kind in (torch.nn.Linear, torch.nn.Conv2d):
            monkeypatch.setattr(kind, "forward", self._timed(kind.forward))

    def monotonic(self):
        return self.now

    def seconds_of(self, work, *arguments, **keywords):
        before = self.now
        work(*arguments, **keywords)
        return self.now - before

    def _timed(self, forward):
        def timed(layer, inputs):
            output = forward(layer, inputs)
            self.now += output.numel() * self.pace * (3 if output.requires_grad else 1)
            return output

        return timed


@pytest.fixture
def time(monkeypatch):
    return WorkClock(monkeypatch)


def rates_of(folder, stage=None):
    return [line["lr"] for line in lines_of(folder) if "lr" in line and line.get("stage") == stage]


def test_without_a_limit_the_clock_has_no_say(job_for, tmp_path, time):
    job = job_for(images=48, side=8).but(*EVERY_STAGE, "model.own_head=true")
    with steered():
        for name, time.pace in (("fast", 0), ("slow", 1e6)):
            job.train(tmp_path / name)
    assert time.now > 1e9
    assert_same_run(tmp_path / "fast", tmp_path / "slow")


@pytest.mark.parametrize(
    ("limit", "stages"),
    [(200, ["head"]), (450, ["head", "last_blocks"]), (2500, ["head", "last_blocks", "resolution"])],
)
def test_a_ladder_ends_in_time_with_the_stages_that_fit(job_for, limit, stages, tmp_path, time):
    job = job_for().but(*EVERY_STAGE, "epochs=4", "model.own_head=true")
    with steered():
        seconds = time.seconds_of(job.train, tmp_path, time_limit=limit)
    assert limit / 2 < seconds <= limit
    assert [name for name, _ in climbed(tmp_path)][: len(stages)] == stages
    assert summary_of(tmp_path)["not_tried"]["all_layers"] == "the time limit leaves too little"


def test_a_shortened_stage_keeps_its_length_in_a_continued_run(job_for, tmp_path, time):
    """The time between the two starts does not count, nor does filling the cache again."""
    job = job_for().but(*TWO_STAGES, "epochs=8", "checkpoint.every_steps=5")
    with steered():
        job.train(tmp_path / "run", time_limit=450)
        with crashing_after(2) as crashed:
            job.train(tmp_path / "broken", time_limit=450)
        time.now += 1e6
        job.train(tmp_path / "broken")
    rates = rates_of(tmp_path / "run", "last_blocks")
    assert crashed and 5 < len(rates) < 24 and rates[-1] < max(rates) / 10
    assert_same_run(tmp_path / "run", tmp_path / "broken")


def test_one_schedule_is_shortened_as_a_whole_and_stays_so(photos, tmp_path, time):
    settings = ["epochs=50", "checkpoint.every_steps=5", "time_limit=1m"]
    assert 40 < time.seconds_of(train, photos, tmp_path / "run", *settings) <= 60
    rates = rates_of(tmp_path / "run")
    assert 10 < len(rates) < 150 and rates[-1] < max(rates) / 20
    with crashing_after(2) as crashed:
        train(photos, tmp_path / "broken", *settings)
    time.now, time.pace = 1e6, time.pace / 10
    train(photos, tmp_path / "broken", *settings)
    assert crashed
    assert_same_run(tmp_path / "run", tmp_path / "broken")


def test_a_shortened_schedule_still_comes_to_the_full_size(photos, tmp_path, time, inputs_seen):
    train(photos, tmp_path, "epochs=40", "early_size=8", "early_epochs=30", "time_limit=30s")
    # The steps that are timed come first, and are of the full size.
    assert len(lines_of(tmp_path)) < 90 and (3, 8, 8) in inputs_seen and inputs_seen[3, 16, 16] > 3


def test_a_run_that_slows_down_still_ends_in_time(photos, tmp_path, time):
    settings = ["epochs=50", "checkpoint.every_steps=5", "time_limit=1m"]
    with crashing_after(2):
        train(photos, tmp_path, *settings)
    time.pace *= 3
    assert time.seconds_of(train, photos, tmp_path, *settings) < 60
    rates = rates_of(tmp_path)
    assert rates[-1] > max(rates) / 5 and "val_accuracy" in lines_of(tmp_path)[-1]


def least_time_named_by(work):
    with pytest.raises(ConfigError, match=r"the time limit is 2\.5s, but .* needs about") as refusal:
        work("2.5s")
    least = re.search(r"--time-limit (\w+) or more", str(refusal.value))[1]
    return least, gather_request(None, {"time_limit": least}, ()).settings.time_limit


@pytest.mark.parametrize("settings", [ONE_SIZE, ["epochs=3"]])
def test_a_limit_too_short_for_the_head_names_one_that_suffices(job_for, settings, tmp_path, time):
    def run(limit):
        job_for().but(*settings, "batch_size=8").train(tmp_path, time_limit=limit)

    with steered():
        least, seconds = least_time_named_by(run)
        assert time.now < seconds / 2
        assert seconds / 2 < time.seconds_of(run, least) <= seconds
    assert (tmp_path / "model.safetensors").exists()


def test_a_detector_names_its_least_time_and_ends_within_it(tmp_path, time):
    detection_support.publish(tmp_path / "detr", "yolos")
    data = detection_support.draw_scenes(tmp_path / "scenes", 3)

    def run(limit):
        detection_support.train(data, tmp_path / "detr", tmp_path / "run", "epochs=30", f"time_limit={limit}")

    least, seconds = least_time_named_by(run)
    assert time.seconds_of(run, least) <= seconds
    assert 0 < summary_of(tmp_path / "run")["steps"] < 30


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (90, 90), ("90", 90), ("90s", 90), ("1.5m", 90), (" 10 Min ", 600), ("10 minutes", 600), ("1h30m", 5400),
        ("1h 30m", 5400), ("1:30:00", 5400), ("2H", 7200), (".5 hours", 1800), ("1d", 86400),
    ],
)  # fmt: skip
def test_spellings_of_a_time(given, seconds):
    assert gather_request(None, {"time_limit": given}, ()).settings.time_limit == seconds
    assert gather_request(None, {}, [f"time_limit={given}"]).settings.time_limit == seconds


@pytest.mark.parametrize("given", ["1:30", "0", "-5m", "10ms", "soon", "1h30", "nan", True, timedelta(0)])
def test_what_is_no_time_or_could_be_two_is_refused(given, tmp_path):
    with pytest.raises(ConfigError, match="time_limit"):
        visgraft.train(tmp_path, out=tmp_path / "run", time_limit=given)
