"""No GPU test can be skipped whole."""

import re

import pytest

from tests.tiny import run_python

SAMPLES = """
import pytest
gpu = pytest.mark.gpu

@gpu
def test_good_follows_the_device(device): assert device in ("cpu", "cuda")

@gpu
def test_bad_ignores_the_device(): pass

@pytest.mark.parametrize("device", [pytest.param("cuda", marks=gpu)])
def test_bad_fixes_the_device(device): pass

def test_bad_lacks_the_mark(device): pass

@gpu
def test_bad_skips_itself(device): pytest.skip("not here")

@gpu
def test_bad_expects_to_fail(device): pytest.xfail("not here")

@pytest.mark.multi_gpu
@pytest.mark.skip(reason="too few")
def test_bad_is_skipped(): pass

@pytest.mark.skipif(True, reason="needs CUDA")
def test_bad_hides_without_a_mark(): pass

@pytest.mark.skip(reason="needs a package")
def test_good_has_another_reason(): pass
"""


@pytest.mark.slow
def test_every_way_to_skip_a_gpu_test_fails(tmp_path):
    (tmp_path / "test_samples.py").write_text(SAMPLES)
    (tmp_path / "test_whole.py").write_text('import pytest; pytest.skip("no GPU", allow_module_level=True)')
    words = ["-m", "pytest", "-p", "tests.devices", "--continue-on-collection-errors", tmp_path]
    done = run_python(*words, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    refused = re.findall(r"^(?:FAILED|ERROR) \S+::(\w+)", done.stdout, re.MULTILINE)
    assert sorted(refused) == sorted(re.findall(r"test_bad_\w+", SAMPLES)), done.stdout
    assert "1 passed, 1 skipped" in done.stdout and re.search(r"^ERROR \S*test_whole.py", done.stdout, re.MULTILINE)
