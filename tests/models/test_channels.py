from hypothesis import given
from hypothesis import strategies as st
from torchvision.models._utils import _make_divisible

from visgraft.models import make_divisible


@given(st.floats(0, 4096), st.integers(1, 64), st.none() | st.integers(1, 64))
def test_it_rounds_as_torchvision_does(value, divisor, minimum):
    assert make_divisible(value, divisor, minimum) == _make_divisible(value, divisor, minimum)
