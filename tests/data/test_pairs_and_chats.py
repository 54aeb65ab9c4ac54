"""Pairs reach a cross-encoder as pairs, and chats go through the model's template."""

import json

import onnx_ir as ir
import pytest
from onnx import TensorProto as T

from nc_onnx.data import TextFile, load_samples, sample_files
from nc_onnx.errors import ConfigError, DataError
from tests.data.test_data import DECODER, model_of
from tests.data.test_token_files import beside

WORDS = ["?", "[CLS]", "[SEP]", "a", "b", "c", "d", "<s>", "user", "assistant", "</s>"]
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "model": {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(WORDS)}, "unk_token": "?"},
}
TEMPLATE = (
    "{{ bos_token }} {% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} "
    "{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)
SPECIAL = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
CHAT = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
WRITTEN = "<s> user a b </s> assistant c </s>"


def encoder(*output_shape):
    names = ("input_ids", "attention_mask", "token_type_ids")
    model = model_of(dict.fromkeys(names, (T.INT64, ["N", "T"])))
    model.graph.outputs[0].shape = ir.Shape(output_shape)
    return model


def read(folder, name, content, model, config=None, **options):
    (folder / name).write_text(content)
    source = beside(folder, tokenizer=TOKENIZER, tokenizer_config=config or {})
    data = TextFile(folder / name, **options) if options else folder / name
    return load_samples(data, model, source=source)


def texts(samples):
    return [" ".join(WORDS[id] for id in row) for feed in samples for row in feed["input_ids"]]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", '{"text": "a", "text_pair": "b c", "id": "x"}', {}),
        ("a.jsonl", '{"Passage": " b c", "Query": "a", "label": 1}', {}),
        ("a.jsonl", '["a", "b c"]', {}),
        ("a.json", '[\n["a", "b c"]\n]', {}),
        ("a.jsonl", '{"p": "b c", "q": "a"}', {"field": "q", "pair_field": "p"}),
        ("a.csv", "Pairs\n\nid;Sentence 2;Sentence 1\n7;b c;a\n", {}),
        ("a.tsv", "premise\thypothesis\tlabel\na\tb c\tneutral\n", {}),
        ("a.tsv", "a\tb c\n", {"field": 1, "pair_field": "2"}),
        ("a.csv", "p,q\nb c,a\n", {"field": "Q", "pair_field": 1}),
    ],
)
def test_a_pair_reaches_a_cross_encoder_whole(tmp_path, name, content, options):
    samples = read(tmp_path, name, content, encoder("N", 1), **options)
    assert texts(samples) == ["[CLS] a [SEP] b c [SEP]"] and not samples.notices
    assert samples[0]["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize("shape", [("N", "T", "W"), ("N", 384)])
def test_an_embedding_model_gets_each_text_by_itself_unless_told(tmp_path, shape):
    table = "sentence1,sentence2\na,b c\n"
    samples = read(tmp_path, "a.csv", table, encoder(*shape))
    assert texts(samples) == ["[CLS] a [SEP]", "[CLS] b c [SEP]"]
    assert "--pair-field" in samples.notices[0]
    told = read(tmp_path, "a.csv", table, encoder(*shape), field="sentence1", pair_field=2)
    assert texts(told) == ["[CLS] a [SEP] b c [SEP]"]
    joined = read(tmp_path, "a.csv", "text,text_pair\na,b c\nd,\n", encoder(*shape))
    assert texts(joined) == ["[CLS] a [SEP] b c [SEP]", "[CLS] d [SEP]"]


def test_a_long_pair_loses_the_end_of_its_longer_text(tmp_path):
    lines = '["a b", "c d c d c d"]\n["a", "b"]'
    samples = read(tmp_path, "a.jsonl", lines, encoder("N", 1), max_length=8, batch_size=2)
    assert texts(samples) == ["[CLS] a b [SEP] c d c [SEP]", "[CLS] a [SEP] b [SEP] ? ? ?"]
    assert samples[0]["token_type_ids"][1].tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
    assert "cut short" in samples.notices[0]
    with pytest.raises(DataError, match="adds 3 tokens"):
        read(tmp_path, "a.jsonl", lines, encoder("N", 1), max_length=4)


def test_the_fields_of_a_pair_are_checked(tmp_path):
    with pytest.raises(DataError, match=r"no column 'pasage'. Did you mean 'passage'"):
        read(tmp_path, "a.csv", "q,passage\na,b", encoder("N"), field="q", pair_field="pasage")
    with pytest.raises(DataError, match=r"columns q, p.*--pair-field"):
        read(tmp_path, "a.csv", "q,p\na,b", encoder("N"))
    with pytest.raises(ConfigError, match="Name the first"):
        TextFile("a.csv", pair_field="p")


@pytest.mark.parametrize(
    "record",
    [
        {"id": "7", "messages": CHAT},
        CHAT,
        {"dialog": [{**CHAT[0], "role": "User ", "tool_calls": None}, CHAT[1]]},
        {"conversations": [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "a b"}]}, CHAT[1]]},
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_chat_is_written_by_the_template(tmp_path, record, name):
    content = f"{json.dumps(record)}\n" * 2 if "l" in name else json.dumps([record] * 2, indent=1)
    samples = read(tmp_path, name, content, DECODER, {**SPECIAL, "chat_template": TEMPLATE})
    assert texts(samples) == [WRITTEN] * 2 and not samples.notices


def chat_by(folder, template, record=None, **options):
    config = {**SPECIAL, "chat_template": template}
    return texts(
        read(folder, "a.jsonl", json.dumps(record or {"m": CHAT}), DECODER, config, **options)
    )


def test_a_question_ends_in_the_opening_of_its_answer(tmp_path):
    assert chat_by(tmp_path, TEMPLATE, {"m": CHAT[:1]}) == ["<s> user a b </s> assistant"]


def test_each_window_of_a_long_chat_has_the_start_token(tmp_path):
    windows = chat_by(tmp_path, TEMPLATE, max_length=5)
    assert windows == ["<s> user a b </s>", "<s> assistant c </s>"]


def test_the_template_is_found_wherever_transformers_keeps_it(tmp_path):
    named = [
        {"name": "tool_use", "template": "{{ tools[0] }}"},
        {"name": "default", "template": "a"},
    ]
    assert chat_by(tmp_path, named) == ["a"]
    assert chat_by(tmp_path, named, {"m": CHAT, "tools": ["d"]}) == ["d"]
    (tmp_path / "chat_template.json").write_text('{"chat_template": "b"}')
    assert chat_by(tmp_path, None) == ["b"]
    (tmp_path / "chat_template.jinja").write_text("{% generation %}c{% endgeneration %}")
    assert chat_by(tmp_path, "a") == ["c"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template.*field 'text'"),
        ("{% if %}", r"tokenizer_config\.json is not valid"),
        ("{{ raise_exception('Roles must alternate') }}", "line 1.*Roles must alternate.*Mend"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_refused(tmp_path, template, message):
    with pytest.raises(DataError, match=message):
        chat_by(tmp_path, template)


def test_one_of_several_chats_has_to_be_named(tmp_path):
    record = {"chosen": CHAT, "rejected": CHAT[:1]}
    with pytest.raises(DataError, match=r"chosen, rejected.*--field"):
        chat_by(tmp_path, TEMPLATE, record)
    assert chat_by(tmp_path, TEMPLATE, record, field="chosen") == [WRITTEN]


@pytest.mark.parametrize(
    ("suffix", "line"), [("txt", "{}"), ("jsonl", '"{}"'), ("csv", "text\n{}")]
)
def test_a_folder_of_text_files_is_read_in_order(tmp_path, suffix, line):
    (folder := tmp_path / "texts").mkdir()
    for number, word in ((9, "a"), (10, "b")):
        (folder / f"{number}.{suffix}").write_text(line.format(word))
    (folder / "README.txt").write_text("d")
    source = beside(tmp_path, tokenizer=TOKENIZER)
    for data in (folder, TextFile(folder, max_length=9)):
        assert texts(load_samples(data, DECODER, source=source)) == [
            "[CLS] a [SEP]",
            "[CLS] b [SEP]",
        ]
        assert sample_files(data) == [folder, folder / f"9.{suffix}", folder / f"10.{suffix}"]


@pytest.mark.parametrize(
    ("content", "fields"),
    [("a\tb c\n", (1, 2)), ('{"p": "a", "q": "b c"}\n', ("p", "q"))],
    ids=["table", "records"],
)
def test_columns_or_records_in_a_text_file_are_pointed_out_and_can_be_named(
    tmp_path, content, fields
):
    (notice,) = read(tmp_path, "a.txt", content, encoder("N", 1)).notices
    assert "was read as one text" in notice and "--pair-field" in notice
    samples = read(
        tmp_path, "a.txt", content, encoder("N", 1), field=fields[0], pair_field=fields[1]
    )
    assert texts(samples) == ["[CLS] a [SEP] b c [SEP]"] and not samples.notices


def test_one_json_object_may_span_lines(tmp_path):
    config = {"chat_template": TEMPLATE, **SPECIAL}
    chat = json.dumps({"messages": CHAT}, indent=2)
    assert texts(read(tmp_path, "a.json", chat, DECODER, config)) == [WRITTEN]
    nested = json.dumps({"data": [{"text": "a"}]}, indent=2)
    with pytest.raises(DataError, match="has the fields data"):
        read(tmp_path, "a.json", nested, encoder("N", 1))


def test_the_model_is_run_for_its_length_only_once_a_text_nears_that(tmp_path, monkeypatch):
    tried = []

    def six_positions(length, *arguments):
        tried.append(length)
        return 6

    monkeypatch.setattr("nc_onnx.data._text._longest_that_runs", six_positions)
    config = {"model_max_length": 8}
    assert len(read(tmp_path, "a.txt", "a b\nc", encoder("N", 1), config)) == 2 and not tried
    samples = read(tmp_path, "a.txt", "a\na b c d a b\na b c d", encoder("N", 1), config)
    assert [feed["input_ids"].size for feed in samples] == [3, 5, 5, 6] and tried == [8]
