"""Programs, commands and files of each release keep working."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import commands, examples, names, stored

RECORDS = {
    file.parent.name: json.loads(file.read_text(encoding="utf-8"))
    for file in Path(__file__).parent.glob("*/record.json")
}


every_release = pytest.mark.parametrize("old", RECORDS, indirect=True)
# A release that kept its version number has a record of its stored files alone.
every_version = pytest.mark.parametrize(
    "old", [release for release, old in RECORDS.items() if "names" in old], indirect=True
)


def each(section):
    cases = [(release, name) for release, old in RECORDS.items() for name in old.get(section, ())]
    return pytest.mark.parametrize(("old", "name"), cases, indirect=["old"])


@pytest.fixture
def old(request, tmp_path, monkeypatch):
    """A release's record. The test runs in a copy of its files."""
    files = Path(__file__).parent / request.param / "files"
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    return RECORDS[request.param]


def missing(before, now):
    return [(label, name) for label in before for name in before[label] if name not in now[label]]


def test_there_is_a_record():
    assert RECORDS


@every_version
def test_names_and_signatures(old):
    assert list(names.name_breaks(old["names"])) == []


@every_version
def test_attributes_of_instances(old):
    assert missing(old["attributes"], names.live_attributes()) == []


@every_version
def test_flags(old):
    found = {name: list(commands.flag_breaks(name, f)) for name, f in old["commands"].items()}
    assert {name: breaks for name, breaks in found.items() if breaks} == {}


@every_version
def test_keys_printed_as_json(old):
    assert missing(old["printed"], commands.printed_keys()) == []


@each("algorithms")
def test_algorithm_fields(old, name):
    stored.check_algorithm(name, old["algorithms"][name])


@each("targets")
def test_targets(old, name):
    stored.check_target(name)


@each("files")
def test_stored_files(old, name):
    kind = name.removesuffix(Path(name).suffix).rpartition(".")[2]
    getattr(stored, f"check_{kind}")(name, old["files"][name])


@every_release
def test_a_stored_search_resumes(old):
    stored.check_tuning_state()


@every_version
def test_the_manuals_examples(old):
    done = examples.run(old["examples"])
    assert done.returncode == 0, done.stderr
