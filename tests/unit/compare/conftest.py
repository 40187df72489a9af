import pytest

from tests.utils.compare import CompareCommand


@pytest.fixture
def compare(tmp_path, capsys):
    return CompareCommand(tmp_path, capsys)
