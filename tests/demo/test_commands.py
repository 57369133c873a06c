"""`transformer-demo train` and `translate`, on a generated corpus that spells digits in English and Chinese."""

import json
import os
import random
import re
import shutil
from itertools import product

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from transformer_spec.impl.demo import checkpoint, cli, trainer
from transformer_spec.impl.demo.examples import Example
from transformer_spec.impl.demo.run import Recipe
from transformer_spec.impl.demo.translating import translate_all

DIGITS = {"one": "一", "two": "二", "three": "三", "four": "四"}
ROWS = [
    f"{' '.join(words).capitalize()}.\t{''.join(map(DIGITS.get, words))}。\n"
    for length in (1, 2, 3)
    for words in product(DIGITS, repeat=length)
]
SMALL = "--width", 32, "--layers", 1, "--max-length", 6


def command(*arguments, stdin=None):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def train(corpus, out, *options, steps=4):
    return command("train", corpus, "--out", out, *SMALL, "--steps", steps, *options)


def assert_error(result, message):
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def saved(directory):
    return (directory / checkpoint.FILE_NAME).read_bytes()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The models are so small that more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "digits.tsv"
    path.write_text("".join(ROWS), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished run, tested on rows that it never saw."""
    folder = tmp_path_factory.mktemp("trained")
    unseen = random.Random(0).sample(ROWS[20:], 6)
    (folder / "train.tsv").write_text("".join(row for row in ROWS if row not in unseen), encoding="utf-8")
    (folder / "test.tsv").write_text("".join(unseen), encoding="utf-8")
    result = train(folder / "train.tsv", folder / "model", "--test", folder / "test.tsv", steps=400)
    return folder / "model", result


@pytest.fixture
def model(trained):
    return trained[0]


def test_training_learns_to_translate_unseen_sentences(trained):
    _, result = trained
    assert (result.exit_code, result.stdout) == (0, "BLEU 100.0  chrF 100.0  (6 pairs, sacrebleu tokenizer zh)\n")
    assert "75 pairs for training, 3 for validation." in result.stderr
    reports = re.findall(r"step (\d+)/400  training loss [\d.]+  validation loss ([\d.]+)", result.stderr)
    assert [step for step, _ in reports] == ["250", "400"]
    assert float(reports[-1][1]) < 0.3


def test_arguments_give_one_line_each(model):
    result = command("translate", "--model", model, "One two three.", "TWO\none.")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "一二三。\n二一。\n", "")


def test_output_stays_aligned_with_standard_input(model, monkeypatch):
    monkeypatch.setattr(cli, "LINES_AT_ONCE", 2)
    lines = ["\ufeffThree two one.", "", "one " * 7, "One \x1b seven.", "Four."]
    result = command("translate", "--model", model, stdin="\r\n".join(lines).encode())
    first, empty, too_long, unknown, last = result.stdout.splitlines()
    assert (first, empty, too_long, last) == ("三二一。", "", "", "四。") and unknown
    assert result.stderr.splitlines() == [
        "line 3: not translated: 7 tokens, over the limit of 6",
        "line 4: unknown to the model: 'seven'",
    ]


def test_output_is_utf8_whatever_the_locale(model):
    result = CliRunner(charset="ascii").invoke(cli.app, ["translate", "--model", str(model), "One two."])
    assert result.stdout_bytes.decode().strip() == "一二。"


def test_standard_input_must_be_utf8(model):
    result = command("translate", "--model", model, stdin="One.\n你好\n".encode("gbk"))
    assert_error(result, "standard input, line 2: not UTF-8")


def test_a_translation_that_hits_the_limit_says_so(model):
    run = checkpoint.load(model)
    run.model.tgt_word_emb.weight.data[1] = 0  # <eos> loses its score
    run.model.tgt_word_emb.weight.data[3] = -run.model.tgt_word_emb.weight.data[4:].sum(0)
    [(text, warnings)] = translate_all(run, ["One two."])
    assert text.startswith("一二。") and warnings == ["translation cut at 6 tokens"]


def test_swap_trains_the_other_direction(corpus, tmp_path):
    assert "First pair: 一。 -> One.\n" in train(corpus, tmp_path, "--swap").stderr
    run = checkpoint.load(tmp_path)
    assert "一" in run.src_dict.w2i and {" One", " one"} <= set(run.tgt_dict.w2i)


def test_an_interrupted_run_resumes_to_the_same_bytes(corpus, tmp_path, monkeypatch):
    train(corpus, tmp_path / "whole", steps=7)
    rate = trainer.learning_rate

    def interrupted(recipe, step):
        if step == 4:
            raise KeyboardInterrupt
        return rate(recipe, step)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "learning_rate", interrupted)
        assert train(corpus, tmp_path / "parts", "--save-every", 3, steps=7).exit_code == 130
    assert "only 3 of its 7 steps" in command("translate", "--model", tmp_path / "parts", "").stderr
    assert "Resuming after step 3 of 7." in train(corpus, tmp_path / "parts", steps=7).stderr
    assert saved(tmp_path / "parts") == saved(tmp_path / "whole")
    assert "Already trained." in train(corpus, tmp_path / "parts", steps=7).stderr
    assert saved(tmp_path / "parts") == saved(tmp_path / "whole")


def test_another_run_is_replaced_only_on_request(corpus, tmp_path):
    train(corpus, tmp_path)
    before = saved(tmp_path)
    assert_error(train(corpus, tmp_path, "--seed", 1), "holds another run (seed 0, not 1)")
    assert_error(train(corpus, tmp_path, "--header"), "holds another run (other sentence pairs)")
    assert saved(tmp_path) == before
    assert train(corpus, tmp_path, "--seed", 1, "--overwrite").exit_code == 0
    assert checkpoint.load(tmp_path).recipe.seed == 1


def test_a_failed_save_keeps_the_last_checkpoint(corpus, model, tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    shutil.copy(model / checkpoint.FILE_NAME, tmp_path)
    monkeypatch.setattr(os, "fsync", disk_full)
    assert_error(train(corpus, tmp_path, "--overwrite"), "No space left on device")
    assert saved(tmp_path) == saved(model)


def test_long_pairs_are_counted_and_reported(tmp_path):
    pairs = tmp_path / "pairs.csv"
    pairs.write_text("a,b\n" + "a b c d e f g,h\n" * 6, encoding="utf-8")
    (tmp_path / "test.csv").write_text("a b c d e f g,h\n", encoding="utf-8")
    result = train(pairs, tmp_path, "--test", tmp_path / "test.csv")
    assert "Left out, over --max-length 6: 6 pairs (lines 2, 3, 4, 5, 6, ...)." in result.stderr
    assert "Scored with an empty translation: 1 pair (line 1)." in result.stderr
    assert_error(train(pairs, tmp_path, "--header"), "every pair is longer than 6 tokens; raise --max-length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--width", 30], "--width is 30, expected a multiple of 4"),
        (["--device", "abacus"], "--device abacus cannot be used"),
        (["--columns", "2"], "--columns is 2, expected two different columns"),
        (["--columns", "0,1"], "--columns is 0,1, expected"),
        (["--columns", "2,2"], "--columns is 2,2, expected"),
        (["--encoding", "morse"], "--encoding is morse, expected"),
        (["--encoding", "ascii"], "line 1: not ASCII"),
        (["--device", "meta"], "--device meta cannot be used"),
        (["--test", "missing\x1b.tsv"], r"missing\x1b.tsv"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(corpus, tmp_path, options, message):
    assert_error(train(corpus, tmp_path / "out", *options), message)
    assert not (tmp_path / "out").exists()


def test_a_missing_damaged_or_newer_checkpoint_is_refused(model, tmp_path):
    path = tmp_path / checkpoint.FILE_NAME
    assert_error(command("translate", "--model", tmp_path / "a\x1b", "One."), r"a\x1b has no checkpoint.safetensors")
    path.write_bytes(saved(model)[:-9])
    assert_error(command("translate", "--model", tmp_path, "One."), "is damaged")
    with safe_open(model / checkpoint.FILE_NAME, "pt") as file:
        description = json.loads(file.metadata()["run"])
    save_file(load_file(model / checkpoint.FILE_NAME), path, {"run": json.dumps(description | {"version": 2})})
    assert_error(command("translate", "--model", tmp_path, "One."), "has format version 2, expected 1")


def rewritten(model, folder, **changes):
    """A copy of the checkpoint with no digest, as format 1 allows, and with changes to its header or its recipe."""
    with safe_open(model / checkpoint.FILE_NAME, "pt") as file:
        description = json.loads(file.metadata()["run"])
    del description["tensor_digest"]
    for name, value in changes.items():
        (description if name in description else description["recipe"])[name] = value
    save_file(load_file(model / checkpoint.FILE_NAME), folder / checkpoint.FILE_NAME, {"run": json.dumps(description)})
    return folder


def test_a_checkpoint_with_no_digest_still_translates(model, tmp_path):
    assert command("translate", "--model", rewritten(model, tmp_path), "One two.").stdout == "一二。\n"


@pytest.mark.parametrize(
    ("has_digest", "tail", "message"),
    [
        (True, bytes(20_000), "its tensors are not the ones that were saved"),
        (True, b"\1\2", "its tensors are not the ones that were saved"),
        (False, bytes(20_000), "has a row of zeros"),
        (False, b"\xff" * 4, "is not finite"),
    ],
    ids=["zeroed", "two bytes", "zeroed, no digest", "NaN, no digest"],
)
def test_an_overwritten_tail_is_refused(model, tmp_path, has_digest, tail, message):
    whole = saved(model if has_digest else rewritten(model, tmp_path))
    (tmp_path / checkpoint.FILE_NAME).write_bytes(whole[: -len(tail)] + tail)
    assert_error(command("translate", "--model", tmp_path, "One."), message)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("step", "400", "its step is '400', expected a whole number"),
        ("step", 401, "its step is 401"),
        ("max_length", "6", "its max_length is '6', expected a whole number from 1"),
        ("max_length", -5, "its max_length is -5"),
        ("steps", None, "its steps is None"),
        ("dropout", "none", "its dropout is 'none'"),
        ("width", 10**6, "its width is 1000000"),
        ("layers", 10**9, "its depth is 1000000000"),
        ("target_tokens", ["<bos>", "<eos>", "<pad>", "<unk>", 7], "its target_tokens is"),
        ("corpus_digest", 0, "its corpus_digest is 0"),
        ("recipe", [], "is damaged"),
    ],
)
def test_a_wrong_value_in_the_header_is_refused_by_name(model, tmp_path, name, value, message):
    assert_error(command("translate", "--model", rewritten(model, tmp_path, **{name: value}), "One."), message)


def test_a_folder_that_cannot_be_written_is_found_before_any_step(corpus, tmp_path, monkeypatch):
    def interrupted(recipe, step):
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "learning_rate", interrupted)
    assert_error(train(corpus, corpus / "out"), "the checkpoint cannot be written to")
    assert train(corpus, tmp_path).exit_code == 130
    (tmp_path / f"{checkpoint.FILE_NAME}.partial").mkdir()  # unlike a permission, this stops root too
    assert_error(train(corpus, tmp_path), "the checkpoint cannot be written to")


def test_columns_encoding_and_separator_apply_to_both_files(tmp_path):
    pairs = tmp_path / "export.txt"
    pairs.write_text("7;One.;8;一。\n9;Two.;10;二。\n", encoding="gbk")
    options = "--columns", "2,4", "--encoding", "gbk", "--separator", "semicolon"
    result = train(pairs, tmp_path, "--test", pairs, *options)
    assert "First pair: One. -> 一。\n" in result.stderr and "(2 pairs," in result.stdout


def test_the_learning_rate_rises_for_a_tenth_then_falls_to_zero():
    rates = [trainer.learning_rate(Recipe(steps=100, learning_rate=9.0), step) for step in (0, 9, 10, 99)]
    assert rates == pytest.approx([0.45, 8.55, 8.95, 0.05])


def test_validation_loss_is_per_token(model):
    run = checkpoint.load(model)
    short, long = Example(["one"], ["二"]), Example(["two"] * 1000, ["一", "二", "三"])  # too long to share a batch
    each = [trainer.validation_loss(run, [example]) for example in (short, long)]
    assert trainer.validation_loss(run, [short, long]) == pytest.approx((2 * each[0] + 4 * each[1]) / 6)
