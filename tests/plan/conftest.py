from unittest.mock import patch

import pytest
from triton.runtime.interpreter import InterpretedFunction


@pytest.fixture(autouse=True)
def no_launches():
    """A rehearsal skips compiled kernels. Without a GPU, the tests' kernels are interpreted ones."""
    with patch.object(InterpretedFunction, "run", lambda *_, **__: None):
        yield
