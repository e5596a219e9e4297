import json
from typing import NamedTuple

import pytest

from anchorcore.cli import main
from anchorcore.files import write_sample


class CliResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run the command line in a directory that holds harbor.json, on 80 columns."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    write_sample("harbor.json")

    def invoke_main(line, *extra_arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*line.split(), *map(str, extra_arguments)])
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return invoke_main
