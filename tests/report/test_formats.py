"""Reports of every format version open whole."""

import json

import pytest

from nc_onnx import Report
from tests.paths import ROOT

FIXTURES = ROOT / "tests/fixtures"


def holds(new, old):
    """Whether `new` has every value of `old`. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_report_is_written_again_without_loss(version, tmp_path):
    stored = FIXTURES / f"report_v{version}.json"
    report = Report.load(stored)
    checked = next(iter(report.parts.values()), report)
    assert [check.group for check in checked.checks][:2] == ["all", "held out"]
    assert checked.checks[0].findings[0].figures["loss"].high > 0
    report.save(tmp_path / "again.json")
    written = json.loads((tmp_path / "again.json").read_text())
    assert holds(written, {**json.loads(stored.read_text()), "version": 3})
