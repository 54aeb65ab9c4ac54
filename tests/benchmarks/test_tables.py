"""The docs' tables say what the benchmark's results do."""

import pytest

from benchmarks import page, tables, truth
from benchmarks.findings import Findings
from benchmarks.losses import losses


def stored(figures, processor="Zen"):
    return {"figures": figures, "depends": {"processor": processor}}


def row(recipe, error, speed, size=25, seconds=4, **made):
    made |= {"bytes": size, "seconds": seconds, "peak_mb": 300}
    return {
        f"make/resnet18/{recipe}": stored(made),
        f"score/resnet18/{recipe}": stored({"error": error, "harm": error}),
        f"speed/resnet18/{recipe}": stored({"one input": speed}),
    }


def results(error=0.003, speed=1.5, **made):
    """The rival runs at twice float's speed, and NNCF's model at 1.25 times the rival's."""
    return {
        "answer/resnet18/float": stored({"bytes": 100}),
        **row("default", error, speed, verdict="accurate", **made),
        **row("ort-static", 0.05, 2.0),
        **row("nncf", 0.0156, 1.25),
        "make/resnet18/quark": stored({"failure": "KeyError: 'a|b'"}),
    }


def test_the_default_stands_beside_the_closest_and_the_fastest_peer():
    line = "| resnet18 | KL | 0.003 | 0.016 (NNCF) | 4.00 | 3.00 | 1.20 | accurate |"
    assert tables.defaults(Findings(results())).splitlines()[2:] == [line]


def test_failed_and_missing_rows_say_so():
    text = tables.tools(Findings(results()))
    assert "| resnet18 | onnxruntime, static | 0.05 | 4.00 | 2.00 | 4 | 300 |" in text
    assert "| resnet18 | Quark, default | fails (`KeyError`) |" in text
    assert "| resnet18 | AIMET, default | not measured |" in text


def test_losses_come_from_the_results():
    assert losses(Findings(results())) == ""
    assert losses(Findings(results(error=0.2, speed=1.0, size=50, seconds=10))).splitlines() == [
        "- **A peer has less error:** resnet18 (0.2 against 0.016 by NNCF).",
        "- **A peer's model is faster:** resnet18 (one input: 0.80).",
        "- **A peer's model is smaller:** resnet18 (by 50%).",
        "- **The default takes longer than the quickest peer:** resnet18 (2.5 times).",
        "- **The verdict is wrong:** resnet18 by nc_onnx, default (accurate).",
    ]


@pytest.mark.parametrize(
    ("harm", "verdict", "is_upheld"),
    [
        (1 - 0.98, "inaccurate", False),
        (0.05, "inaccurate", True),
        (0.05, "accurate", True),
        (0.1, "accurate", False),
        (0.05, "unverified", False),
    ],
)
def test_a_verdict_is_held_to_the_task(harm, verdict, is_upheld):
    assert truth.is_upheld([truth.Case("resnet18", "static", harm, verdict)]) == is_upheld


def test_results_of_two_machines_are_refused():
    mixed = results() | {"answer/vit/float": stored({"bytes": 1}, "Xeon")}
    with pytest.raises(ValueError, match="differ in processor"):
        tables.setting(Findings(mixed))


def test_only_the_marked_parts_are_written():
    text = "Before\n<!-- results: defaults -->\nold\n<!-- end of results -->\nAfter\n"
    findings = Findings(results())
    written = page.filled(text, findings)
    assert written == text.replace("old\n", f"\n{tables.defaults(findings)}\n\n")
    assert page.filled(written, findings) == written


def test_every_section_has_its_place_in_the_docs():
    text = "".join(each.read_text("utf-8") for each in page.PAGES)
    assert [name for name in page.SECTIONS if f"<!-- results: {name} -->" not in text] == []
    assert page.filled(text, Findings(results())).count("| resnet18 | KL | 0.003 |") == 2
