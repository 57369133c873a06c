"""Tokens, corpus files, batches and scores."""

import csv
import io
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_spec.impl.demo import corpus
from transformer_spec.impl.demo.corpus import Pair, read_pairs
from transformer_spec.impl.demo.errors import InputError
from transformer_spec.impl.demo.examples import Example, endless_batches, prepare
from transformer_spec.impl.demo.scores import score
from transformer_spec.impl.demo.text import clean, commonest, join, source_tokens, target_tokens

PAIRS = [("Hi.", "你好。"), ('"Run," he said.', '他说："跑"'), ('"No."', "不。")]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
CSV = 'Hi.,你好。\n"""Run,"" he said.","他说：""跑"""\n"""No.""",不。\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [pair[1:] for pair in read_pairs(tmp_path / name, **options)]

    return read


@pytest.mark.parametrize(
    ("sentence", "tokens"),
    [
        ("I don't, Tom.", [" I", " don", "'", "t", ",", " Tom", "."]),
        ("我有30个iPad。", ["我", "有", "30", "个", "iPad", "。"]),
        ("ねこが好き", ["ね", "こ", "が", "好", "き"]),
        ("กินข้าว", ["กิ", "น", "ข้", "า", "ว"]),
        ("मैं ठीक हूँ", [" मैं", " ठीक", " हूँ"]),
        ("나는 간다", [" 나는", " 간다"]),
        ("<eos>", ["<", "eos", ">"]),
    ],
)
def test_words_are_tokens_and_so_are_unspaced_characters(sentence, tokens):
    assert target_tokens(sentence) == tokens
    assert source_tokens(sentence) == [token.strip().lower() for token in tokens]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.text("aZé\u0301 \t\u200b\x1b我ね,'<1_", max_size=12))
def test_target_tokens_join_to_the_sentence(sentence):
    assert join(target_tokens(sentence)) == clean(sentence)


def test_text_that_looks_the_same_is_the_same():
    assert source_tokens("Cafe\u0301\u00a0 DON’T\u200b") == source_tokens("café don't")
    assert clean("a\x1b[2Jb\r\n") == "a [2Jb"


def test_the_dictionary_keeps_the_commonest_tokens():
    dictionary = commonest([["a", "b", "c"], ["c", "b", "c"]], 2)
    assert list(dictionary.w2i) == ["<bos>", "<eos>", "<pad>", "<unk>", "c", "b"]
    assert join([" an", "<unk>", "."]) == "an <unk>."


@pytest.mark.parametrize(("name", "text"), [("a.tsv", TSV), ("a.CSV", CSV)], ids=["tsv", "csv"])
@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(lambda text, separator: text, id="clean"),
        pytest.param(lambda text, separator: "\ufeff" + text, id="byte-order mark"),
        pytest.param(lambda text, separator: text.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(lambda text, separator: text.replace("\n", "\r"), id="CR"),
        pytest.param(lambda text, separator: text.rstrip(), id="no last newline"),
        pytest.param(lambda text, separator: "\n" + text.replace("\n", f"\n \n{separator}\n"), id="blank lines"),
        pytest.param(lambda text, separator: " " + text.replace("\n", "  \n "), id="stray spaces"),
        pytest.param(lambda text, separator: text.replace("\n", f"{separator}credit\n"), id="third column"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name, text, saved):
    assert read(name, saved(text, "\t" if text == TSV else ",")) == PAIRS


def test_a_spreadsheets_quoting_is_undone(read):
    assert read("a.tsv", '"""Run,"" he said."\t"他说：""跑"""\n') == [PAIRS[1]]
    assert read("a.csv", '"two\nlines",两行\n') == [("two lines", "两行")]


def test_quotes_around_every_sentence_of_a_file_are_undone(read):
    quoted = '"Hi."\t"你好。"\t3\n\n"""No."""\t"不。"\n'
    assert read("a.tsv", quoted) == [PAIRS[0], PAIRS[2]]
    assert read("a.tsv", quoted + "Go.\t走。\n")[0] == ('"Hi."', '"你好。"')


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_csv_file_reads_alike_with_any_separator(read, separator, quoting):
    pairs, text = [("Yes, yes, Tom.", "是, 是"), ("Stop; go.", "停"), *PAIRS], io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(pairs)
    assert read("a.csv", text.getvalue()) == pairs


def test_a_doubtful_separator_must_be_named(read):
    with pytest.raises(InputError, match="commas and semicolons both split its rows; pass --separator"):
        read("a.csv", "Hi, Tom.;你好\n")
    assert read("a.csv", "Hi, Tom.;你好\n", separator="semicolon") == [("Hi, Tom.", "你好")]
    assert read("a.csv", "sep=;\r\nHi, Tom.;你好\r\n") == [("Hi, Tom.", "你好")]
    assert read("a.txt", CSV, separator="comma") == PAIRS


def test_a_column_of_ids_is_refused_until_the_columns_are_chosen(read):
    export = "".join(f"{1276 + n}\t{source}\t{n}\t{target}\n" for n, (source, target) in enumerate(PAIRS))
    for text in export, "id\tEnglish\tid\tChinese\n" + export:
        with pytest.raises(InputError, match=r"column 1 holds numbers, .* has 1278.* --columns 2,4"):
            read("a.tsv", text)
    assert read("a.tsv", export, columns=(2, 4)) == PAIRS
    assert read("a.tsv", export, columns=(4, 2), swap=True) == PAIRS
    with pytest.raises(InputError, match="line 1: no target in column 5"):
        read("a.tsv", export, columns=(2, 5))


def test_numbers_may_be_sentences(read):
    assert read("a.tsv", TSV + "42\t四十二\n")[-1] == ("42", "四十二")
    assert read("a.tsv", "42\t四十二\n", columns=(1, 2)) == [("42", "四十二")]


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le", "gb18030"])
def test_a_named_encoding_is_read(read, encoding):
    assert read("a.csv", CSV.encode(encoding), encoding=encoding) == PAIRS


def test_a_title_line_does_not_pass_for_the_header(read):
    with pytest.raises(InputError, match="line 1: no target"):
        read("a.csv", "My sentences,\nEnglish,Chinese\n" + CSV, header=True)


def test_header_and_swap(read):
    assert read("a.tsv", "\nEnglish\tChinese\n" + TSV, header=True, swap=True) == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "a\tb\n\nc\n", "line 3: no target; expected a source, a tab and a target"),
        ("a.tsv", "a\t \tcredit\n", "line 1: no target"),
        ("a.tsv", "\tb\n", "line 1: no source"),
        ("a.csv", "a,b\nc,d\ne;f\n", "line 3: no target; expected a source, a comma and a target, but found a semic"),
        ("a.csv", "a;b\nc\n", "line 2: no target; expected a source, a semicolon and a target"),
        ("a.txt", "a,b\n", "line 1: no target; .* but found a comma"),
        ("a.csv", '"a\nb",c\nHi, Tom.,你好\n', "line 3: 3 columns where the first row has 2; in CSV, put a sentence"),
        ("a.csv", 'a,b\n"Run," he said.,跑\n', "line 2: .* in CSV, put a sentence"),
        ("a.csv", 'a,b\n"open,c\nd,e\n', "line 2: unexpected end of data"),
        ("a.tsv", "a\tb\nHi.\t你好\n".encode("gbk"), "line 2: not UTF-8; .* --encoding gbk"),
        ("a.tsv", TSV.encode("utf-16"), "line 1: not UTF-8"),
        ("a.tsv", "a\tb\n".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.tsv", "", "is empty"),
        ("a.tsv", "\ufeff \n\t\n", "is empty"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause_and_the_line(read, name, content, message):
    with pytest.raises(InputError, match=f"{name},? {message}"):
        read(name, content)


def test_a_file_over_the_size_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_BYTES", 4)
    assert read("a.tsv", "a\tb\n") == [("a", "b")]
    with pytest.raises(InputError, match="over the limit"):
        read("a.tsv", "a\tbc\n")


def test_validation_shares_no_source_with_training_and_no_pair_is_lost():
    pairs = [Pair(n, f"source {n // 2}", f"target {n}") for n in range(200)] + [Pair(200, "a b c", "d")]
    examples = prepare(pairs, max_length=2)
    assert (len(examples.training), len(examples.validation), examples.too_long) == (190, 10, [200])
    assert not {tuple(e.source) for e in examples.training} & {tuple(e.source) for e in examples.validation}


def test_an_epoch_serves_every_example_once_within_the_token_budget():
    examples = [Example(["x"] * (1 + n % 2 * 4), [str(n)]) for n in range(24)]
    served = list(islice(endless_batches(examples, 24, seed=0), 8))
    assert sorted(map(len, served[:4])) == [4, 4, 4, 12]
    assert sorted(sum(served[:4], [])) == sorted(sum(served[4:], [])) == sorted(examples)
    assert served[:4] != served[4:]


@pytest.mark.parametrize(
    ("reference", "translation", "tokenizer"),
    [("a b c d e", "a b c d x", "13a"), ("我是钢铁侠", "我是钢铁人", "zh"), ("あいうえお", "あいうえか", "char")],
)
def test_bleu_counts_words_or_characters_as_the_script_needs(reference, translation, tokenizer):
    bleu, chrf, chosen = score([translation], [reference])
    assert (bleu, chosen) == (pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25), tokenizer)
    assert chrf == pytest.approx(100 * (4 / 5 + 3 / 4 + 2 / 3 + 1 / 2) / 5)
