import json

import pytest

from stepwise.trace import readers
from tests.support.foreign import WRITERS


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


@pytest.fixture
def read(tmp_path):
    """The runs in a file that holds these bytes, this text, or this value as JSON."""

    def runs(data):
        data = data if isinstance(data, bytes | str) else json.dumps(data)
        path = tmp_path / "export.txt"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return readers.read(path)

    return runs
