"""The setting `gguf` in a run, and the command `export`."""

import json
import os
import re
import shutil

import gguf
import pytest
from safetensors.torch import load_file, save_file
from support import tiny
from support.families import FAMILIES
from support.llama import llama_server, ollama, post
from support.nights import night
from support.processes import ROOT, flags, read_jsonl, run_command
from support.public_templates import NAMES, tokenizer_for
from support.rows import turn
from tokenizers import Regex, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from kfp_finetune.cli import main
from kfp_finetune.data import prepare_dataset
from kfp_finetune.data.chat_template import ChatTemplate
from kfp_finetune.data.conversations import Turn
from kfp_finetune.errors import ModelError, SettingsError
from kfp_finetune.gguf import check_gguf, export_gguf
from kfp_finetune.gguf.architecture import read_gguf_architecture
from kfp_finetune.gguf.chat_format import read_chat_format
from kfp_finetune.publishing.shared_files import shared_files
from kfp_finetune.records import Gguf
from kfp_finetune.runs.start import start_run
from kfp_finetune.settings import DataSettings, GgufSettings, Settings
from kfp_finetune.storage import open_store
from kfp_finetune.storage.versions import VersionHistory

LEARNED = {"max_steps": 40, "generate_samples": 12, "method": "full"}
ANY = {"compare_published": False}


@pytest.fixture
def no_llama_cpp(monkeypatch):
    folders = os.environ["PATH"].split(os.pathsep)
    others = [each for each in folders if not shutil.which("llama-server", path=each)]
    monkeypatch.setenv("PATH", os.pathsep.join(others))


def files(folder):
    return sorted(path.name for path in (folder / "gguf").glob("*"))


def test_a_run_verifies_its_file_and_reports_what_quantising_cost(
    model, dataset, tmp_path, llama_cpp
):
    output, prompt = tmp_path / "out", "Name the colour."

    exact = night(model, dataset, output=output, gguf="f16", system_prompt=prompt, **LEARNED)
    coarse = night(model, dataset, output=output, gguf="q2_k", system_prompt=prompt, **LEARNED)

    check, rows = exact.gguf.check, read_jsonl(output / "predictions.jsonl")
    assert (check.rows, check.same_prompts) == (exact.eval_rows, exact.eval_rows)
    assert (check.answered, check.same_answers) == (12, 12)
    assert check.model.loss == pytest.approx(exact.tuned.loss)
    assert check.file.loss == pytest.approx(check.model.loss, abs=2e-3)
    assert check.file.exact_match == check.model.exact_match > 0.5
    assert "Beware: llama.cpp" not in exact.verdict
    assert coarse.status == "unchanged"  # Nothing is trained again for another type.
    assert abs(coarse.gguf.check.file.loss - check.model.loss) > abs(
        check.file.loss - check.model.loss
    )
    assert files(output) == ["Modelfile", "model-q2_k.gguf"]
    page = (output / "report.html").read_text()
    assert "GGUF in q2_k" in page
    assert f"gave {len(rows)} of {len(rows)} held-out rows the prompt tokens" in page


def test_a_prompt_that_gets_other_tokens_in_llama_cpp_is_in_the_verdict(model, tmp_path, llama_cpp):
    rows = [row | {"prompt": row["prompt"] + " <|head|>"} for row in tiny.colour_rows()]

    result = night(model, tiny.write_jsonl(tmp_path / "rows.jsonl", rows), gguf="f16")

    count = result.eval_rows  # Training reads a special token in a row as text, and servers do not.
    assert f"Beware: llama.cpp gives {count} of {count} prompts other tokens" in result.verdict


def test_conversations_that_open_with_a_greeting_are_verified(tmp_path, llama_cpp):
    needs_a_question = "{{ messages[0].content[:0] }}" + tiny.CHATML
    model = tiny.make_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(needs_a_question))
    roles = ("assistant", "user", "assistant")
    rows = [
        {"messages": list(map(turn, roles, ("Hello", *row.values())))} for row in tiny.colour_rows()
    ]

    result = night(model, tiny.write_jsonl(tmp_path / "rows.jsonl", rows), gguf="f16")

    assert result.gguf.check.same_prompts == result.gguf.check.rows == result.eval_rows


def test_with_a_bucket_the_file_stays_there_and_an_output_is_verified(
    model, dataset, bucket, llama_cpp, monkeypatch, tmp_path, capsys
):
    output = f"s3://{bucket.name}/out"
    monkeypatch.setenv("KFP_FINETUNE_STORE", f"s3://{bucket.name}/store")
    monkeypatch.setattr("kfp_finetune.storage.bucket_store.in_step_pod", lambda: True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    rows = night(model, dataset, gguf="f16", output=output).eval_rows
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))

    assert night(model, dataset, gguf="f16", output=output).status == "unchanged"
    assert open_store().root.is_relative_to(tmp_path / "second")
    assert list(open_store().root.rglob("*.gguf")) == []
    assert main(["export", *flags(model=output, gguf="q8_0", output=output)]) == 0

    assert f"in {rows} of {rows} rows" in capsys.readouterr().out
    bucket.files.invalidate_cache()
    assert bucket.files.glob(f"{bucket.name}/out/gguf/*.gguf")[0].endswith("model-q8_0.gguf")


def test_a_head_that_the_config_hides_is_refused(tmp_path, no_llama_cpp):
    tiny.edit_json(tiny.make_model(tmp_path) / "config.json", tie_word_embeddings=True)

    with pytest.raises(ModelError, match="its files have another head"):
        export_gguf(tmp_path, GgufSettings(gguf="f16"))


def test_a_model_of_plain_text_continues_it(model, tmp_path, llama_cpp):
    rows = [{"text": " ".join(row.values())} for row in tiny.colour_rows()]

    result = night(model, tiny.write_jsonl(tmp_path / "rows.jsonl", rows), gguf="f16")

    assert result.gguf.check.same_prompts == result.gguf.check.rows == result.eval_rows


def test_the_file_in_an_output_is_always_of_the_model_beside_it(
    model, dataset, tmp_path, no_llama_cpp, capsys
):
    output = tmp_path / "out"

    def content():
        return [path.read_bytes() for path in output.glob("gguf/*.gguf")]

    first = night(model, dataset, output=output, gguf="q8_0")
    assert str(first.gguf) == "q8_0, not verified, since llama.cpp is not installed"
    (of_first,) = content()
    assert night(model, dataset, output=output).status == "unchanged"
    assert content() == [of_first]
    assert night(model, dataset, output=output, gguf="q8_0", max_steps=3).status != "succeeded"
    assert content() == [of_first]
    assert len(list(output.glob("*/gguf/*.gguf"))) == 1  # That of the model which is set aside.
    night(model, dataset, output=output, max_steps=9, **ANY)
    assert content() == []
    assert main(["rollback", "colours"]) == 0
    assert content() == [of_first]
    assert main(["rollback", "colours", "v2"]) == 0
    assert content() == []


def test_a_damaged_file_in_a_version_is_repaired(model, dataset, no_llama_cpp):
    night(model, dataset, gguf="f16")
    path = VersionHistory("colours").folder(1) / "gguf/model-f16.gguf"
    whole = path.read_bytes()
    path.unlink()

    assert night(model, dataset, gguf="f16").status == "unchanged"
    assert path.read_bytes() == whole


@pytest.mark.parametrize("prompt", ["", "The code is 4417."])
def test_a_copy_has_the_file_unless_a_system_prompt_is_built_into_it(
    model, dataset, no_llama_cpp, prompt
):
    night(model, dataset, gguf="f16", system_prompt=prompt)
    history = VersionHistory("colours")

    shared = shared_files(history, history.current())

    assert ("gguf/model-f16.gguf" in shared) == ("gguf/Modelfile" in shared) == (not prompt)
    assert (b"kfp-finetune export --model ./model" in shared["README.md"]) == bool(prompt)
    assert (b"--system-prompt 'as in" in shared["README.md"]) == bool(prompt)


@pytest.mark.parametrize("uri", ["published:colours@v1", "{output}", "{output}/model"])
def test_the_command_verifies_a_model_on_its_own_held_out_rows(
    model, dataset, tmp_path, llama_cpp, capsys, uri
):
    output = tmp_path / "out"
    rows = night(model, dataset, output=output).eval_rows

    status = main(["export", *flags(model=uri.format(output=output), gguf="f16", output=output)])

    printed = capsys.readouterr()
    assert (status, files(output)) == (0, ["Modelfile", "model-f16.gguf"]), printed.err
    assert f"the same prompt tokens in {rows} of {rows} rows" in printed.out
    assert night(model, dataset, output=output).status == "unchanged"
    assert files(output) == ["Modelfile", "model-f16.gguf"]


def test_the_command_refuses_what_would_mislead_or_lose_files(
    model, dataset, tmp_path, no_llama_cpp, capsys
):
    night(model, dataset, output=tmp_path / "out")
    night(model, dataset, output=tmp_path / "bare", export="adapter", name="bare")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("Mine.")

    def export(uri, output, **given):
        status = main(["export", *flags(model=uri, output=tmp_path / output, **given)])
        return status, capsys.readouterr().err

    for (status, error), words in [
        (export(model, "out", gguf="f16"), "holds another model"),
        (export(model, "bare", gguf="f16"), "holds another model"),
        (export(model, "mine", gguf="f16"), "holds other files (notes.txt)"),
        (export(tmp_path / "out/adapter", "new", gguf="f16"), "export=both"),
        (export(model, "new"), "Name the type of the file"),
        (export(model, "new", gguf="q4_km"), "Did you mean q4_k_m?"),
        (export(model, "new", gguf="q4_k_m"), "needs llama-quantize"),
    ]:
        assert status == 2
        assert words in error
    assert export(model, "new", gguf="f16")[0] == export(model, "new", gguf="q8_0")[0] == 0
    assert files(tmp_path / "new") == ["Modelfile", "model-q8_0.gguf"]


def test_what_cannot_be_written_is_refused_before_any_download(dataset, no_llama_cpp):
    given = {"model": "hf://no/such", "dataset": dataset}

    with pytest.raises(SettingsError, match="needs llama-quantize"):
        start_run(Settings(**given, gguf="q4_k_m"))
    with pytest.raises(SettingsError, match="gguf needs a merged model"):
        Settings(**given, gguf="f16", export="adapter")


@pytest.mark.integration
def test_another_family_is_refused_before_it_is_trained(dataset, tmp_path, store):
    model = FAMILIES["GPT-2"].make(tmp_path / "model")

    done = run_command("run", *flags(model=model, dataset=dataset, gguf="f16"))

    assert done.returncode == 2
    assert "its model_type is gpt2, and the export is for Llama" in done.stderr
    assert not (store.root / "trainings").exists()


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("Mixtral", {}, "without experts"),
        ("Gemma 2", {}, "query_pre_attn_scalar"),
        ("Gemma 3", {"query_pre_attn_scalar": 16}, "layer_types"),
        ("Qwen3", {"attention_bias": True}, "attention_bias"),
        ("Llama 2", {"hidden_act": "relu"}, "activation"),
    ],
)
def test_an_option_that_llama_cpp_would_ignore_is_refused(tmp_path, family, changes, cause):
    with pytest.raises(ModelError, match=cause):
        read_gguf_architecture(FAMILIES[family].make(tmp_path, **changes))


def test_rows_beyond_a_window_that_llama_cpp_lacks_are_refused(tmp_path, dataset):
    model = FAMILIES["Mistral"].make(tmp_path)

    with pytest.raises(ModelError, match=r"up to 9 tokens.*set max_length to 9"):
        check_gguf(model, prepare_dataset(dataset, model, DataSettings()))


def test_an_unknown_way_to_split_words_is_refused(tmp_path, dataset):
    tokenizer = tiny.make_tokenizer()
    steps = [pre_tokenizers.Split(Regex(r"\p{N}{2}"), "isolated"), pre_tokenizers.ByteLevel(False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    model = tiny.make_model(tmp_path, tokenizer=tokenizer)

    with pytest.raises(ModelError, match="splits text into words"):
        check_gguf(model, prepare_dataset(dataset, model, DataSettings()))


def test_the_templates_of_the_families_can_all_be_translated():
    pattern = r"llama3|mistral|qwen2|qwen3(?!_\d)|gemma(?!4)|phi|smollm|deepseek_r1"
    names = [name for name in NAMES if re.match(pattern, name) and "training" not in name]
    turns = [Turn("user", "Hello"), Turn("assistant", "Hi"), Turn("user", "Bye")]

    for name in names:
        tokenizer = tokenizer_for(name)
        messages = [turn.as_json() for turn in turns]
        expected = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        assert read_chat_format(ChatTemplate(tokenizer, {}, [])).prompt(turns) == expected, name
    assert len(names) > 30


def test_a_model_with_a_vision_tower_is_exported_as_its_language_model(tmp_path, no_llama_cpp):
    shape = {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6}
    text = tiny.make_model(tmp_path / "text", model_type="gemma3_text", **shape)
    whole = shutil.copytree(text, tmp_path / "whole")
    config = {"model_type": "gemma3", "text_config": json.loads((text / "config.json").read_text())}
    (whole / "config.json").write_text(json.dumps(config))
    tensors = {f"language_model.{k}": v for k, v in load_file(text / "model.safetensors").items()}
    tower = {"vision_tower.patches.weight": next(iter(tensors.values())).clone()}
    save_file(tensors | tower, whole / "model.safetensors")

    first, second = (export_gguf(each, GgufSettings(gguf="f16")) for each in (text, whole))

    file = f"gguf/{Gguf.read(first).file}"
    assert (first / file).read_bytes() == (second / file).read_bytes()
    assert len(gguf.GGUFReader(first / file).tensors) == len(tensors)


@pytest.mark.slow
def test_real_weights_answer_in_both_servers_as_in_transformers(smollm, tmp_path, llama_cpp):
    folder = export_gguf(smollm, GgufSettings(gguf="f16")) / "gguf"
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    network = AutoModelForCausalLM.from_pretrained(smollm, dtype="float32")
    questions = read_jsonl(ROOT / "examples/bike_shop_tools.jsonl")[:4]

    with llama_server(folder) as client, ollama(tmp_path) as other:
        other.create(folder)
        for row in questions:
            messages = [next(each for each in row["messages"] if each["role"] == "user")]
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            length = inputs["input_ids"].shape[1]
            ids = network.generate(**inputs, max_new_tokens=16, do_sample=False)[0, length:]
            expected = tokenizer.decode(ids, skip_special_tokens=True)
            served = post(client, "/v1/chat/completions", messages=messages, max_tokens=16)
            reply = other.chat(messages, 16)

            assert served["usage"]["prompt_tokens"] == reply["prompt_eval_count"] == length
            assert served["choices"][0]["message"]["content"] == expected
            assert reply["message"]["content"] == expected
