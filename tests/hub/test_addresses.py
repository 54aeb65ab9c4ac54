"""hf://ORG/NAME is a model, in Python and in every command."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants, snapshot_download

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.hub import _exporting
from tests.application.test_folders import contents, db
from tests.models.applications import linear, normal, session, weight

X = normal(0, 32, 64)
ADDRESS = "hf://acme/net"


def stored(seed=0):
    return linear(seed).SerializeToString()


def closeness(path, seed=0):
    return db(X @ weight(seed), session(path).run(None, {"x": X})[0])


@pytest.fixture
def net(hub, tmp_path):
    """A repository as publishers leave them. Its float model's data has a name of its own."""
    onnx.save(linear(), tmp_path / "m.onnx", save_as_external_data=True, location="weights [1].pb")
    needed = {
        "onnx/model.onnx": (tmp_path / "m.onnx").read_bytes(),
        "onnx/weights [1].pb": (tmp_path / "weights [1].pb").read_bytes(),
        "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]',
        "1_Pooling/config.json": b"{}",
        "2_Dense/model.safetensors": b"dense",
        "config.json": b"{ }",
        "spiece.model": b"pieces",
        "LICENSE": b"licence",
    }
    others = [
        *("onnx/model_fp16.onnx", "onnx/model_fp16.onnx_data", "onnx/model_O3.onnx"),
        *("onnx/model_qint8_avx512_vnni.onnx", "model.safetensors", "2_Dense/pytorch_model.bin"),
        *("modeling_net.py", "openvino/config.json", "model.safetensors.index.json", "demo.mp4"),
    ]
    hub.add("acme/net", needed | {name: name.encode() for name in others})
    return needed


def test_only_the_float_model_and_what_loaders_need_are_fetched(hub, net, capfd, caplog):
    report = nc_onnx.quantize(ADDRESS, "out", data=X).report
    assert sorted(hub.downloaded) == sorted(net) == sorted(contents(Path("out")))
    assert report.verdict == "accurate" and closeness("out/onnx/model.onnx") > 30
    assert report.left_out["onnx/model_O3.onnx"] == "a variant of onnx/model.onnx"
    assert report.left_out["modeling_net.py"] == "not downloaded"
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_the_result_does_not_depend_on_what_else_the_cache_holds(hub, net):
    nc_onnx.quantize(ADDRESS, "first")
    snapshot_download("acme/net")
    hub.downloaded.clear()
    nc_onnx.quantize(ADDRESS, "second")
    assert contents(Path("first")) == contents(Path("second")) and not hub.downloaded


def test_a_merged_decoder_takes_the_place_of_its_halves(hub):
    names = (
        "a/decoder_model_merged",
        "b/decoder_model",
        "a/decoder_model",
        "a/decoder_with_past_model",
    )
    hub.add("acme/net", {f"{name}.onnx": stored(seed) for seed, name in enumerate(names)})
    assert list(nc_onnx.quantize(ADDRESS).parts) == [f"{name}.onnx" for name in names[:2]]
    assert len(hub.downloaded) == 2


def test_a_revision_is_a_branch_or_a_commit(hub):
    commit = hub.add("acme/net", {"model.onnx": stored(0)})
    hub.add("acme/net", {"model.onnx": stored(1)})
    hub.add("acme/net", {"model.onnx": stored(2)}, "refs/pr/7")
    for seed, revision in enumerate([f"@{commit}", "", "@refs/pr/7"]):
        nc_onnx.quantize(ADDRESS + revision, "out")
        assert closeness("out/model.onnx", seed) > 30


def test_a_path_picks_a_folder_or_a_file_of_a_collection(hub):
    voices = {f"voices/{n}/model.onnx": stored(n) for n in range(17)}
    hub.add("acme/net", {**voices, "voices/3/model.onnx.json": b"{}"})
    with pytest.raises(nc_onnx.HubError, match=r"17 models.*hf://acme/net/voices/0/model\.onnx"):
        nc_onnx.quantize(ADDRESS)
    with pytest.raises(nc_onnx.HubError, match=r"Did you mean 'voices/3/model\.onnx'"):
        nc_onnx.quantize(f"{ADDRESS}/voice/3/model.onnx")
    assert not hub.downloaded
    nc_onnx.quantize(f"{ADDRESS}/voices/3@main", "out")
    nc_onnx.quantize(f"{ADDRESS}/voices/4/model.onnx", "out.onnx")
    assert sorted(os.listdir("out")) == ["model.onnx", "model.onnx.json"]
    assert closeness("out/model.onnx", 3) > 30 and closeness("out.onnx", 4) > 30
    assert len(hub.downloaded) == 3


def test_every_command_takes_an_address(hub, net, capsys):
    np.save("x.npy", X)
    Path("job.toml").write_text(f'[[models]]\ninput = "{ADDRESS}"\noutput = "job"\n')
    assert main(["batch", ADDRESS, "-o", "all", "--dry-run"]) == 0 and not hub.requests
    for command in (
        f"quantize {ADDRESS} -o out --data x.npy --strict",
        f"tune {ADDRESS} -o tuned --data x.npy --max-trials 2",
        f"compare {ADDRESS} out --data x.npy --strict",
        f"compare {ADDRESS} out/onnx/model.onnx --data x.npy --strict",
        f"batch {ADDRESS} {ADDRESS}/onnx/model.onnx -o all",
        "job job.toml",
    ):
        assert main(command.split()) == 0, command
    for folder in ("out", "tuned", "all/net_int8", "job"):
        assert 30 < closeness(f"{folder}/onnx/model.onnx") < 60
    assert closeness("all/net_onnx_model_int8.onnx") > 30
    assert capsys.readouterr().err.count("error") == 0
    assert main(["info", ADDRESS, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parts"]["onnx/model.onnx"]["float_weights"] == 4096


@pytest.mark.parametrize("url", ["hf://acme/mine", "s3://bucket/mine"])
def test_a_url_is_no_output_and_no_data(hub, net, url, capsys):
    np.save("x.npy", X)
    onnx.save(linear(), "local.onnx")
    Path("job.toml").write_text(f'[[models]]\ninput = "local.onnx"\noutput = "{url}.onnx"\n')
    for command in (
        f"quantize {ADDRESS} -o {url}",
        f"quantize local.onnx -o {url}.onnx",
        f"quantize local.onnx -o out.onnx --work-dir {url}",
        f"tune local.onnx -o {url}.onnx --data x.npy",
        f"batch local.onnx -o {url}",
        f"record -o {url} -- python -c pass",
        "job job.toml",
    ):
        assert main(command.split()) != 0, command
        assert "nothing is uploaded" in capsys.readouterr().err, command
    assert not list(Path().glob("*:"))
    with pytest.raises(nc_onnx.MissingFileError, match="Download it"):
        nc_onnx.quantize("local.onnx", data=url)


def test_two_revisions_cannot_share_an_output(hub, net, capsys):
    assert main(["batch", ADDRESS, f"{ADDRESS}@v2", "-o", "all"]) == 1
    assert "Two results" in capsys.readouterr().err and not hub.requests


def test_the_classes_that_take_one_model_take_an_address(hub, net):
    assert closeness(nc_onnx.ONNXModel(ADDRESS).model) > 100
    hub.add("acme/two", {"a.onnx": stored(0), "b.onnx": stored(1)})
    with pytest.raises(nc_onnx.ModelError, match="One model is needed"):
        nc_onnx.ONNXModel("hf://acme/two")


@pytest.mark.parametrize("failure", [0, 503])
def test_without_the_hub_the_cache_serves_if_it_is_whole(hub, net, failure):
    hub.failure = failure
    cause = "status 503" if failure else "cannot be reached.*Check the network"
    with pytest.raises(nc_onnx.HubError, match=cause):
        nc_onnx.quantize(ADDRESS)
    hub.failure = None
    nc_onnx.quantize(ADDRESS, "online")
    hub.failure = failure
    nc_onnx.quantize(ADDRESS, "offline")
    assert contents(Path("online")) == contents(Path("offline"))
    next(Path("cache").rglob("spiece.model")).unlink()
    with pytest.raises(nc_onnx.HubError, match=cause):
        nc_onnx.quantize(ADDRESS)


def test_a_snapshot_that_another_program_downloaded_serves_offline(hub, net):
    snapshot_download("acme/net")
    hub.failure = 0
    nc_onnx.quantize(ADDRESS, "out")
    assert contents(Path("out")).keys() == net.keys()


def test_the_hubs_refusals_name_the_remedy(hub, net):
    hub.gated.add("acme/net")
    for address, words in {
        ADDRESS: "acme/net is gated. Ask for access .* HF_TOKEN",
        "hf://acme/other": "no model acme/other. Check the name. If the model is private",
        f"{ADDRESS}@v9": "no revision 'v9'",
    }.items():
        with pytest.raises(nc_onnx.HubError, match=words):
            nc_onnx.quantize(address, "out")
    hub.failure = 403
    with pytest.raises(nc_onnx.HubError, match="your token is no longer valid"):
        nc_onnx.quantize(ADDRESS, "out")
    assert not os.path.exists("out")


def test_a_cache_that_cannot_be_written_is_named(hub, net, monkeypatch):
    Path("file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "file/hub")
    with pytest.raises(nc_onnx.HubError, match="Set HF_HOME"):
        nc_onnx.quantize(ADDRESS)


def test_nothing_but_a_whole_address_reaches_the_network(hub, net, monkeypatch):
    with pytest.raises(nc_onnx.MissingFileError):
        nc_onnx.quantize(Path(ADDRESS))
    for name in ("acme/net", "https://huggingface.co/acme/net"):
        with pytest.raises(nc_onnx.MissingFileError, match=f"write {ADDRESS} for"):
            nc_onnx.quantize(name)
    for text in ("hf://", "hf://net", "hf://acme/net@", "hf://acme/net/../x", "hf://a b/c"):
        with pytest.raises(nc_onnx.ConfigError, match="hf://ORG/NAME"):
            nc_onnx.quantize(text)
    with pytest.raises(nc_onnx.ConfigError, match="in_memory"):
        nc_onnx.quantize(ADDRESS, in_memory=True)
    with pytest.raises(nc_onnx.ConfigError, match="Name a folder"):
        nc_onnx.quantize(ADDRESS, "out.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(nc_onnx.MissingExtraError, match=r"pip install 'nc-onnx\[hub\]'"):
        nc_onnx.quantize(ADDRESS)
    assert not hub.requests


# This stands in for the program that calls optimum. The checkpoint is the model, already exported.
EXPORTER = """
import pathlib, shutil, sys
source, output = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[4])
output.mkdir(parents=True)
shutil.copyfile(source / "model.safetensors", output / "model.onnx")
(output / "tokenizer.json").write_text("converted")
"""


@pytest.fixture
def checkpoint(hub, monkeypatch):
    files = {"model.safetensors": stored(), "config.json": b"{}", "vocab.txt": b"words"}
    others = {"pytorch_model.bin": b"pickle", "code.py": b"code", "model_q4.onnx": b"integers"}
    hub.add("acme/net", files | others)
    Path("exporter.py").write_text(EXPORTER)
    monkeypatch.setattr(_exporting, "_EXPORTER", Path("exporter.py"))
    monkeypatch.setattr(_exporting, "_is_optimum_installed", lambda: True)
    return files


def test_a_checkpoint_is_exported_once(hub, checkpoint):
    nc_onnx.quantize(ADDRESS, "out")
    assert sorted(hub.downloaded) == sorted(checkpoint) and closeness("out/onnx/model.onnx") > 30
    names = {"onnx/model.onnx", "config.json", "tokenizer.json", "vocab.txt"}
    assert contents(Path("out")).keys() == names
    os.remove("exporter.py")
    hub.failure = 0
    nc_onnx.quantize(ADDRESS, "again")
    assert contents(Path("again")) == contents(Path("out"))


def test_a_local_checkpoint_is_told_from_a_wrong_path(hub, checkpoint):
    snapshot = snapshot_download("acme/net", ignore_patterns="*.onnx")
    with pytest.raises(nc_onnx.ModelError, match="optimum-cli export onnx"):
        nc_onnx.quantize(snapshot)


def test_a_failed_export_says_why_and_is_not_kept(hub, checkpoint):
    Path("exporter.py").write_text(EXPORTER + "sys.exit('noise\\nit has no such type.')")
    with pytest.raises(nc_onnx.ModelError, match=r"acme/net: it has no such type\. To export"):
        nc_onnx.quantize(ADDRESS)
    assert not list(Path("cache/assets").rglob("*.onnx"))


def test_without_the_extra_the_error_gives_the_commands(hub, checkpoint, monkeypatch):
    monkeypatch.setattr(_exporting, "_is_optimum_installed", lambda: False)
    commands = r"pip install 'nc-onnx\[export\]'.*optimum-cli export onnx --model acme/net net"
    with pytest.raises(nc_onnx.MissingExtraError, match=commands):
        nc_onnx.quantize(ADDRESS)
    hub.add("acme/other", {"model.gguf": b"other"})
    with pytest.raises(nc_onnx.HubError, match=r"no \.onnx file and no checkpoint"):
        nc_onnx.quantize("hf://acme/other")
    assert not hub.downloaded


def test_a_path_after_the_revision_is_pointed_to_its_place(net):
    with pytest.raises(nc_onnx.HubError, match="A path goes before the @"):
        nc_onnx.quantize(f"{ADDRESS}@main/onnx/model.onnx")


def test_the_command_to_export_by_hand_keeps_the_revision(hub, monkeypatch):
    commit = hub.add("acme/net", {"config.json": b"{}", "model.safetensors": b"old"}, "v1")
    monkeypatch.setattr(_exporting, "_is_optimum_installed", lambda: False)
    with pytest.raises(nc_onnx.NcOnnxError, match=f"main_export.*revision='{commit}'"):
        nc_onnx.quantize(f"{ADDRESS}@v1")


def test_bad_data_for_a_repositorys_one_model_gets_its_own_error(net):
    with pytest.raises(nc_onnx.DataError, match=r"^(Sample 1: )?Input 'x' expects shape"):
        nc_onnx.quantize(ADDRESS, data=X[:, :5])
