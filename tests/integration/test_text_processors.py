"""Texts, pairs and chats come out as transformers' own tokenizers prepare them."""

import json

import onnx_ir as ir
import pytest
from huggingface_hub import snapshot_download
from onnx import TensorProto
from transformers import AutoTokenizer

from nc_onnx.data import TextFile, load_samples
from nc_onnx.graph.source import Source
from tests.data.test_data import model_of
from tests.paths import ROOT

SENTENCES = (ROOT / "examples/sentences.txt").read_text(encoding="utf-8").splitlines()[:12]
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = [{"type": "function", "function": {"name": "größe", "description": "a < b"}}]
#: It uses what transformers adds to Jinja, and depends on how white space is trimmed.
ELABORATE_TEMPLATE = """{{- bos_token }}
{% if tools %}
    {{ tools | tojson(indent=2) }}
{% endif %}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ seen.count }} {{ message | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ eos_token }}{% endif %}
"""


def fetched(repository, folder):
    names = ["*token*.json", "config.json", "chat_template.*"]
    snapshot_download(repository, allow_patterns=names, local_dir=folder)
    return AutoTokenizer.from_pretrained(folder)


def assert_same(wanted, records, folder, **options):
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    model = model_of(dict.fromkeys(wanted[0], (TensorProto.INT64, ["N", "T"])))
    model.graph.outputs[0].shape = ir.Shape(["N", "T"])
    source = Source(path=str(folder / "onnx/model.onnx"))
    samples = load_samples(TextFile(folder / "data.jsonl", **options), model, source=source)
    for feed, want in zip(samples, wanted, strict=True):
        assert {name: value.tolist() for name, value in feed.items()} == dict(want)


@pytest.mark.parametrize("repository", [CROSS_ENCODER, "google-t5/t5-small", CHAT_MODEL])
def test_sentences(repository, tmp_path):
    tokenizer = fetched(repository, tmp_path)
    assert_same([tokenizer([text]) for text in SENTENCES], SENTENCES, tmp_path)


@pytest.mark.parametrize("repository", [CROSS_ENCODER, "FacebookAI/roberta-base"])
@pytest.mark.parametrize("max_length", [21, 256])
def test_pairs(repository, max_length, tmp_path):
    tokenizer = fetched(repository, tmp_path)
    queries = ["What is it?", *SENTENCES[:5]]
    passages = SENTENCES[6:]
    wanted = tokenizer(queries, passages, padding=True, truncation=True, max_length=max_length)
    records = [{"query": a, "passage": b} for a, b in zip(queries, passages, strict=True)]
    assert_same([wanted], records, tmp_path, max_length=max_length, batch_size=len(records))


@pytest.mark.parametrize("template", [None, ELABORATE_TEMPLATE], ids=["published", "elaborate"])
def test_chats(template, tmp_path):
    tokenizer = fetched(CHAT_MODEL, tmp_path)
    if template:
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
    roles = ["system", "user", "assistant", "user"]
    chat = [{"content": text, "role": role} for role, text in zip(roles, SENTENCES, strict=False)]
    records = [{"messages": chat[:3]}, {"messages": chat[1:]}, {"messages": chat, "tools": TOOLS}]
    wanted = [
        tokenizer.apply_chat_template(
            [record["messages"]],
            tools=record.get("tools"),
            add_generation_prompt=record["messages"][-1]["role"] != "assistant",
            return_dict=True,
        )
        for record in records
    ]
    assert_same(wanted, records, tmp_path, max_length=1000)
