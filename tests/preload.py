"""The fork server imports this, once, so that no rank has to."""

import pytest  # noqa: F401
import sentencepiece  # noqa: F401
import torch._dynamo  # noqa: F401

import titan.train.run
import titan.verify.judge  # noqa: F401
from tests.savings import measure_once, spare_what_exists

measure_once()
spare_what_exists()
