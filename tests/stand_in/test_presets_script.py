"""scripts/stand_in_presets.py, short of its launches, which take a minute each."""

import pytest

from scripts.stand_in_presets import gpu_presets, offline_overrides
from titan.data.precheck import check_inputs
from titan.spec.check import check_job
from titan.spec.load import load_config
from titan.spec.model import flavor_shape
from titan.spec.toml import presets_folder

FOR_A_CPU = {
    "converge_small",
    "debug_model",
    "debug_moe",
    "finetune_135m",
    "lora_135m",
    "word_lstm",
    "word_transformer",
}


def test_every_preset_states_its_gpus_or_is_for_a_cpu():
    assert gpu_presets().keys() == {path.stem for path in presets_folder().glob("*.toml")} - FOR_A_CPU


@pytest.mark.parametrize(("preset", "ranks"), gpu_presets().items())
def test_the_overrides_leave_nothing_to_download_and_keep_the_size(preset, ranks):
    own, offline = load_config(preset), load_config(preset, offline_overrides(preset))
    assert offline.training.dataset == "synthetic" and not offline.checkpoint.initial_load_path
    check_inputs(offline)
    assert flavor_shape(offline.model) == flavor_shape(own.model)
    assert check_job(offline, ranks) == check_job(own, ranks)
