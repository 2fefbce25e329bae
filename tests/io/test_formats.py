"""Tests of reading documents, text encodings and third-party file formats."""

import json
import os
import tracemalloc
import zipfile

import biom
import h5py
import openpyxl
import pandas as pd
import polars
import pyreadstat
import pytest
from samples import (
    REVIEWS,
    add_ids,
    assert_data_equals,
    fit_one_cluster,
    make_answers,
    make_counts,
    write_and_read,
)

import urnmix as um

pytestmark = pytest.mark.filterwarnings("ignore::urnmix.DataWarning")


@pytest.mark.parametrize("name", ["docs.txt", "docs.csv"])
@pytest.mark.parametrize(
    "lines",
    [
        REVIEWS,
        [f"{text}, and {other.lower()}" for text, other in zip(REVIEWS, REVIEWS[::-1])],
        ["Well, it works fine", "Sadly, it broke at once", "Yes, I like the colour"],
        [*REVIEWS[:2], "", *REVIEWS[2:]],
        ['"Great," she said to me', 'A 5" screen is small', *REVIEWS],
        ["机器学习是人工智能的一个分支", "今天的天气非常好，我们去公园"],
    ],
)
def test_each_line_is_one_unmodified_document_in_file_order(tmp_path, name, lines):
    for header in ("", "text\n"):
        assert write_and_read(tmp_path, header + "\n".join(lines) + "\n", name).texts == lines


def test_unpaired_quote_in_tsv_is_literal_text(tmp_path):
    for texts in (['"Great product', *REVIEWS[1:]], ['"Great', REVIEWS[1], 'a small one of 5"']):
        text = "id\ttext\n" + "".join(f"d{n}\t{document}\n" for n, document in enumerate(texts))
        assert write_and_read(tmp_path, text, "docs.tsv").texts == texts
    quoted = pd.DataFrame({"id": list("ab"), "text": ['one "two"\nthree', "four"]})
    assert write_and_read(tmp_path, quoted.to_csv(sep="\t", index=False), "docs.tsv").texts == list(
        quoted.text
    )


def test_na_is_an_empty_document_and_ids_are_preserved(tmp_path):
    data = write_and_read(tmp_path, "doc_id,text\n007,Great product\n8,NA\n9,The battery died\n")
    assert "na" not in data.features and data.texts[1] == "" and list(data.ids) == ["007", "8", "9"]


def test_large_integer_ids_with_null_are_exact(tmp_path):
    ids = [2**60 + 1, 2**60 + 2, None]
    frame = polars.DataFrame({"id": ids, "text": REVIEWS[:3]})
    frame.write_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        assert list(um.read(source).ids) == [str(ids[0]), str(ids[1]), ""]


def test_read_directory_reports_skipped_files_and_encodings(tmp_path):
    for index in range(3):
        text = "The senator’s café opened – at last"
        (tmp_path / f"{index}.txt").write_bytes(text.encode("utf-8" if index else "cp1252"))
    (tmp_path / "scan.pdf").write_bytes(b"%PDF")
    with pytest.warns(um.DataWarning, match=r"left out 1 others \(1 .pdf\)"):
        data = um.read(tmp_path)
    assert data.texts == [text] * 3 and "utf-8 (2 files), cp1252 (1 files)" in str(data)


def test_pattern_extracts_columns_from_file_paths(tmp_path):
    for name in ["Smith/05Jan2024_1.txt", "Jones/31Dec2023_2.txt"]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("tax budget")
    data = um.read(tmp_path, pattern="{author}/{date:%d%b%Y}_{}.txt", covariates="author")
    assert list(data.column("author")) == ["Jones", "Smith"] and data.covariates == ["author"]
    assert list(data.column("date")) == [pd.Timestamp("2023-12-31"), pd.Timestamp("2024-01-05")]
    with pytest.raises(um.DataError, match="does not fit 'Jones"):
        um.read(tmp_path, pattern="{date:%Y}.txt")


@pytest.mark.parametrize(
    "date_strings",
    [
        "31/01/2024 01/02/2024",
        "1/31/2024 2/1/2024",
        "31.1.2024 1.2.2024",
        "31-Jan-2024 1-Feb-2024",
        "2024-01-31 2024-02-01",
    ],
)
def test_date_column_is_parsed_and_ambiguous_order_raises(date_strings):
    data = um.read({"text": REVIEWS[:2], "date": date_strings.split()})
    assert list(data.column("date")) == [pd.Timestamp("2024-01-31"), pd.Timestamp("2024-02-01")]
    with pytest.raises(um.DataError, match="day or the month first"):
        um.read({"text": REVIEWS[:2], "date": ["01/02/2024", "03/04/2024"]}).column("date")


def test_non_utf8_file_name_survives_save_and_load(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / os.fsdecode(b"caf\xe9.txt")).write_text("tax budget")
    fit = fit_one_cluster(um.MultinomialMixture, um.read(tmp_path / "in"))
    um.save(fit, tmp_path / "fit.nc")
    assert list(um.load(tmp_path / "fit.nc").ids) == list(fit.ids) and fit.ids[0].startswith("caf")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
def test_summary_reports_detected_encoding(tmp_path, encoding):
    frame = make_answers(["très", "peu"])
    data = write_and_read(tmp_path, frame.to_csv(index=False, sep="\t"), "t.txt", encoding)
    assert_data_equals(data, frame)
    assert f"Encoding: {encoding.removesuffix('-sig')}." in str(data)


def test_encoding_argument_overrides_detection(tmp_path):
    (tmp_path / "t.csv").write_bytes("id,text\n1,Налоги и бюджет\n".encode("cp1251"))
    assert um.read(tmp_path / "t.csv", encoding="cp1251").texts == ["Налоги и бюджет"]
    with pytest.raises(um.DataError, match="encoding="):
        um.read(tmp_path / "t.csv", encoding="utf-8")


def test_text_column_is_detected_in_two_column_chinese_table(tmp_path):
    texts = ["机器学习是人工智能的一个分支", "今天的天气非常好我们去公园", "这个产品的质量很不错"]
    assert write_and_read(tmp_path, pd.DataFrame({"编号": [1, 2, 3], "内容": texts})).texts == texts


def test_unused_columns_may_have_duplicate_names(tmp_path):
    text = "note,text,note\n" + "".join(f"a,{review},b\n" for review in REVIEWS)
    assert write_and_read(tmp_path, text).texts == REVIEWS


def test_read_raises_for_spreadsheet_errors_and_merged_cells(tmp_path):
    path = tmp_path / "t.xlsx"
    make_answers([1, 2]).to_excel(path, index=False)
    workbook = openpyxl.load_workbook(path)
    workbook.active["B5"] = "#REF!"
    workbook.save(path)
    with pytest.raises(um.DataError, match=r"'Q2', row 5.*#REF!"):
        um.read(path)
    assert um.read(path, missing="#REF!").n_missing == 1
    workbook.active.merge_cells("A7:A8")
    workbook.save(path)
    with pytest.raises(um.DataError, match=r"'Q1', row 8.*merged"):
        um.read(path, missing="#REF!")


def test_read_space_delimited_table(tmp_path):
    frame = make_counts()
    table = add_ids(frame)
    for text in (table.to_csv(index=False, sep=" "), table.to_string(index=False)):
        assert_data_equals(write_and_read(tmp_path, text, "t.txt"), frame)
    with pytest.raises(um.DataError, match="documents, or a table"):
        write_and_read(
            tmp_path, make_answers(["agree", "neutral"]).to_csv(index=False, sep=" "), "t.txt"
        )


def test_feature_tables_are_read_with_samples_as_rows(tmp_path):
    frame = make_counts(6, 5).add_prefix("t").set_axis([f"S{n}" for n in range(6)])
    lineages = [f"k__Bacteria; p__{name}" for name in frame]
    table = frame.T.astype(float).assign(taxonomy=lineages).rename_axis("#OTU ID")
    (tmp_path / "t.tsv").write_text("# Constructed from biom file\n" + table.to_csv(sep="\t"))
    observation_metadata = [{"taxonomy": lineage.split("; ")} for lineage in lineages]
    biom_table = biom.Table(
        frame.T.to_numpy(), list(frame), list(frame.index), observation_metadata
    )
    (tmp_path / "old.biom").write_text(biom_table.to_json("test"))
    with h5py.File(tmp_path / "new.biom", "w") as file:
        biom_table.to_hdf5(file, "test")
    with zipfile.ZipFile(tmp_path / "t.qza", "w") as archive:
        archive.write(tmp_path / "new.biom", "1234/data/feature-table.biom")
    for path in tmp_path.iterdir():
        data = um.read(path)
        assert_data_equals(data, frame)
        assert list(data.ids) == list(frame.index) and data.schema.labels["tA"] == lineages[0]
    assert len(um.read(tmp_path / "t.tsv", transpose=False)) == 5


@pytest.mark.parametrize("extension", ["sav", "dta"])
def test_spss_and_stata_labels_level_order_and_missing_values(tmp_path, extension):
    frame = make_answers([1, 2, 3], column_count=2).astype(int).assign(Q2=[1, 2, 2, 2] * 10)
    labels = {"Q1": {1: "low", 2: "middle", 3: "high"}, "Q2": {1: "Yes", 2: "No"}}
    write_options = {"variable_value_labels": labels, "column_labels": ["How much?", "Ever?"]}
    if extension == "sav":
        frame.loc[0, "Q1"] = 9
        pyreadstat.write_sav(frame, tmp_path / "t.sav", missing_ranges={"Q1": [9]}, **write_options)
    else:
        frame = frame.astype({"Q1": object})
        frame.loc[0, "Q1"] = "a"
        pyreadstat.write_dta(
            frame, tmp_path / "t.dta", missing_user_values={"Q1": ["a"]}, **write_options
        )
    data = um.read(tmp_path / f"t.{extension}")
    assert data.n_missing == 1 and data.schema.labels == {"Q1": "How much?", "Q2": "Ever?"}
    assert fit_one_cluster(um.CategoricalMixture, data).levels == {
        "Q1": ["low", "middle", "high"],
        "Q2": ["Yes", "No"],
    }
    assert fit_one_cluster(um.BernoulliMixture, data.select_features(["Q2"])).components[
        0, 0
    ] == pytest.approx(0.25)


@pytest.mark.parametrize(
    "content", [{"text": REVIEWS}, REVIEWS, {"n": 5, "data": [{"text": text} for text in REVIEWS]}]
)
def test_json_lists_are_read_as_documents(tmp_path, content):
    assert write_and_read(tmp_path, json.dumps(content), "t.json").texts == REVIEWS


def test_token_count_pairs_are_read_as_counts():
    token_counts = [[("tax", 3), ("debt", 1)], [("debt", 2)]]
    for source in (token_counts, pd.DataFrame({"tokens": token_counts})):
        assert_data_equals(um.read(source), pd.DataFrame({"debt": [1, 2], "tax": [3, 0]}))


def test_integer_matrix_market_values_are_not_truncated(tmp_path):
    text = "%%MatrixMarket matrix coordinate integer general\n2 2 2\n1 1 {}\n2 2 4\n"
    assert write_and_read(tmp_path, text.format("1e3"), "m.mtx").matrix[0, 0] == 1000
    with pytest.raises(um.DataError, match=r"2\.7"):
        fit_one_cluster(
            um.MultinomialMixture, write_and_read(tmp_path, text.format("2.7"), "m.mtx")
        )


def test_csv_peak_memory_is_below_five_times_file_size(tmp_path):
    path = tmp_path / "t.csv"
    add_ids(make_counts(20_000, 100, 2).set_axis(range(100), axis=1).add_prefix("w")).to_csv(
        path, index=False
    )
    tracemalloc.start()
    data = um.read(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.shape == (20_000, 100) and peak_bytes < 5 * path.stat().st_size


def test_default_stop_words_are_function_words_only():
    text = "I don't think they'll pay the bill's interest, or fire 1,000 of the system’s staff https://t.co/a1b"
    assert um.read([text]).features == [
        "bill",
        "fire",
        "interest",
        "pay",
        "staff",
        "system",
        "think",
    ]
    assert um.read(["Don't, don’t, DON'T"], stop_words=None).features == ["don't"]


def test_custom_stop_words_are_tokenized_and_extend_the_default():
    text = "Aujourd’hui il pleut peut-être"
    assert um.read([text], stop_words=["aujourd'hui", "peut-être"]).features == ["il", "pleut"]
    assert um.read(["The senator and the tax"], stop_words=["english", "senator"]).features == [
        "tax"
    ]
    assert um.read(["L'impôt et les impôts de l'impôt"], stem="french").features == ["impôt"]


@pytest.mark.parametrize(
    "variants", [["می\u200cخواهم", "میخواهم"], ["ශ්\u200dරී", "ශ්රී"], ["Straße", "STRASSE"]]
)
def test_unicode_variants_normalize_to_one_token(variants):
    assert um.read(variants).matrix.toarray().tolist() == [[1], [1]]


def test_stems_display_most_frequent_word_and_match_new_forms():
    fit = fit_one_cluster(
        um.MultinomialMixture, um.read(["policies policies policy", "rivers"], stem="english")
    )
    assert fit.features == ["policies", "rivers"]
    assert fit.score_samples(["policy river"]) == fit.score_samples(["policies rivers"])
