"""A CSV or a TSV gives its column, and no setting about files is ignored."""

import csv
import gzip
import io

import pytest

import relpos_jax as rp
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import refuse_idle_settings
from tests.data.files import documents, load, write
from tests.programs import keep_programs  # noqa: F401

TEXTS = ["plain", 'a "word", and; more', "two\nlines\tand a tab", " café ", "x" * 200_000]


def saved(rows=None, **dialect):
    rows = rows or [["id", "review", "label"], *([i, text, "good"] for i, text in enumerate(TEXTS))]
    csv.writer(content := io.StringIO(), **dialect).writerows(rows)
    return content.getvalue()


def column(folder, name, content, **options):
    corpus = load(write(folder, {name: content}) / name, whole=True, text_field="review", **options)
    return [each.decode() for each in documents(corpus)["all"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", saved()),
        ("a.CSV", saved(quoting=csv.QUOTE_ALL).encode("utf-8-sig")),
        ("a.csv", "sep=;\r\n" + saved(delimiter=";")),
        ("a.csv", "Reviews,,\n,,\n" + saved().replace("review", " Review") + ",,\n\n"),
        ("a.csv", saved([["review"], *([text] for text in TEXTS)], delimiter=";")),
        ("a.csv.gz", gzip.compress(saved().encode())),
        ("a.tsv", saved(delimiter="\t").encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_a_table_gives_its_column_however_it_was_saved(tmp_path, name, content):
    assert column(tmp_path, name, content) == TEXTS


@pytest.mark.parametrize("texts", [['"Well," he said', "no"], ['"It opens here', "goes on", 'and closes here"']])
def test_a_quotation_mark_is_text_in_a_tsv_that_quotes_no_cell(tmp_path, texts):
    assert column(tmp_path, "a.tsv", "id\treview\n" + "".join(f"1\t{each}\n" for each in texts)) == texts


def test_the_encoding_holds_for_a_table(tmp_path):
    assert column(tmp_path, "a.csv", saved().encode("cp1252"), encoding="cp1252") == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,body\n1,a\n", "has no column named 'review'. It starts 'id,body'"),
        ("kind,body\nreview,a\n", "has no column named 'review'"),
        ("review,review\na,b\n", "has 2 columns named"),
        ("id,review\n1,a\n2,good, but long\n", "line 3, has 3 cells for 2 columns"),
        ("id,review\n1,two\nlines\n", "line 3, has 1 cells for 2 columns"),
        ('id,review\n1,"cut sho', "line 2, is not a row of a table"),
    ],
)
def test_a_table_that_may_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(rp.RelposError, match=message):
        column(tmp_path, "a.csv", content)


@pytest.mark.parametrize(
    ("options", "idle", "used"),
    [
        ({"text_field": "body"}, ["a.txt", "a.bin"], "a.csv"),
        ({"encoding": "latin-1"}, ["a.parquet", "a.bin"], "a.jsonl"),
        ({"encoding": "raw"}, ["a.parquet", "a.jsonl"], "a.csv"),
        ({"dtype": "uint32"}, ["a.txt"], "a.bin"),
    ],
)
def test_a_setting_is_refused_unless_some_file_is_read_by_it(tmp_path, monkeypatch, options, idle, used):
    monkeypatch.chdir(write(tmp_path, dict.fromkeys([*idle, used], "")))
    for source in [*idle, "task:copy"]:
        with pytest.raises(rp.RelposError, match=f"data.{next(iter(options))} = .* has no effect on {source}"):
            refuse_idle_settings(DataConfig(source=source, **options))
        refuse_idle_settings(DataConfig(source=source, **options), also=used)
    refuse_idle_settings(DataConfig(mixture=((idle[0], 1), (used, 1)), **options))


def test_such_a_setting_is_refused_in_training_and_in_evaluation(tmp_path, settings):
    with pytest.raises(rp.RelposError, match="text_field = body has no effect"):
        rp.train(tmp_path, settings | {"data.text_field": "body"})
    rp.train(tmp_path, settings)
    with pytest.raises(rp.RelposError, match="text_field = body has no effect"):
        rp.evaluate(tmp_path, {"data.text_field": "body"})
