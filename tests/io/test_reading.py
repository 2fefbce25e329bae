"""Tests of `urnmix.read` on tables, matrices, texts and arbitrary input."""

import gzip
import json

import numpy as np
import pandas as pd
import polars
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import io, sparse

import urnmix as um

pytestmark = pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
REFERENCE_CSV = "id,a,b,c\n007,1,0,12\nNA,0,1,1500\nx3,1,1,3\nx4,0,0,7\nx5,2,0,0\n"
COUNTS = np.array([[1, 0, 12], [0, 1, 1500], [1, 1, 3], [0, 0, 7], [2, 0, 0]])
IDS = ["007", "NA", "x3", "x4", "x5"]
FRAME = pd.DataFrame(COUNTS, columns=list("abc")).assign(id=IDS)


def read_from_text(tmp_path, text, name="table.csv", **read_options):
    (tmp_path / name).write_bytes(text.encode("utf-8", "replace"))
    return um.read(tmp_path / name, **read_options)


def assert_matches_reference(data):
    """Assert that `data` has the counts, feature names and ids of REFERENCE_CSV."""
    np.testing.assert_array_equal(data.matrix.toarray(), COUNTS)
    assert [name.lower() for name in data.features] == list("abc") and list(data.ids) == IDS


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE_CSV,
        "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace("\n", "\r"),
        REFERENCE_CSV.replace(",", ";").replace(";12", ";12,0"),
        REFERENCE_CSV.replace(",", "\t"),
        REFERENCE_CSV.replace(",", ", "),
        REFERENCE_CSV.replace("id,a,b,c", "ID ,A ,B ,C "),
        REFERENCE_CSV.replace("id,", ","),
        REFERENCE_CSV.replace("id,", ""),
        REFERENCE_CSV.replace("\n", ",\n"),
        REFERENCE_CSV.replace("\nx3", "\n\n   \nx3") + ",,,\n\n,,,\n",
        REFERENCE_CSV.replace("1500", "1.5E+03"),
        REFERENCE_CSV.replace("1500", "1\xa0500"),
        REFERENCE_CSV.replace("\nx3", "\n,,,\nx3"),
        "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
        "Counts, second wave\n\n" + REFERENCE_CSV,
        "Counts,,,\n,,,\n" + REFERENCE_CSV,
        "Exported:,2024-01-01\nBy:,the lab\n" + REFERENCE_CSV,
        ",first,,second\n" + REFERENCE_CSV,
        REFERENCE_CSV + "Total,4,2,1522\n",
    ],
)
def test_csv_variants_are_read_identically(tmp_path, text):
    assert_matches_reference(read_from_text(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        (REFERENCE_CSV.replace("x3,1,1,3", "x3,1,1"), "Row 4 has 3 cell"),
        (REFERENCE_CSV.replace("x3", '"x3'), "quotation mark"),
        (REFERENCE_CSV.replace("1500", '"1,500"'), r"'c', row 2.*'1,500'"),
        ("a,b,c\n" + "".join(f'1,2,"1,5{n:02}"\n' for n in range(12)), "'1,500'"),
        (REFERENCE_CSV.replace("1500", "2.000"), "thousands"),
        (REFERENCE_CSV.replace("1500", "#DIV/0!"), r"'c', row 3 of the file.*#DIV"),
        (REFERENCE_CSV.replace("c\n", "c\n,kg,kg,m\n"), "row of units"),
        (REFERENCE_CSV.replace("b,c", "b,b"), "More than one column"),
        ("4,7,9\n1,2,3\n", "names or data"),
    ],
)
def test_ambiguous_file_error_names_the_cause(tmp_path, text, message):
    with pytest.raises(um.DataError, match=message):
        um.fit_em(um.MultinomialMixture(1), read_from_text(tmp_path, text))


def test_headerless_table_retains_first_row(tmp_path):
    data = read_from_text(tmp_path, "1,0,1\n0,,1\n,,\n1,1,0\n")
    assert data.shape == (4, 3) and data.n_missing == 4


def test_none_is_a_level_and_not_a_missing_value(tmp_path):
    data = read_from_text(tmp_path, "pain,cough\nNone,mild\nMild,none\nn/a,NONE\n")
    fit = um.fit_em(um.CategoricalMixture(1), data)
    assert (
        fit.levels == {"pain": ["Mild", "None"], "cough": ["mild", "none"]} and data.n_missing == 1
    )


def test_table_formats_are_read_identically(tmp_path):
    FRAME.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    FRAME.to_parquet(tmp_path / "t.parquet")
    FRAME.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    (tmp_path / "T.CSV.GZ").write_bytes(gzip.compress(REFERENCE_CSV.encode()))
    for path in tmp_path.iterdir():
        assert_matches_reference(um.read(path))
    assert_matches_reference(um.read(FRAME.set_index("id").astype(pd.SparseDtype(int, 0))))
    assert_matches_reference(um.read(polars.from_pandas(FRAME)))
    FRAME.set_index("id").T.to_csv(tmp_path / "transposed.csv")
    assert_matches_reference(um.read(tmp_path / "transposed.csv", transpose=True))
    assert_matches_reference(um.read(FRAME.melt("id"), long=["id", "variable", "value"]))


def test_workbook_with_two_tables_requires_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        FRAME.to_excel(writer, sheet_name="wave 1", index=False)
        FRAME[:2].to_excel(writer, sheet_name="wave 2", index=False)
    with pytest.raises(um.DataError, match="'wave 1', 'wave 2'"):
        um.read(tmp_path / "t.xlsx")
    assert_matches_reference(um.read(tmp_path / "t.xlsx", sheet="wave 1"))


def test_matrix_formats_are_read_identically(tmp_path):
    io.mmwrite(tmp_path / "m.mtx", sparse.coo_array(COUNTS))
    (tmp_path / "vocab.txt").write_text("a\nb\nc\n")
    (tmp_path / "doc_ids.txt").write_text("\n".join(IDS))
    (tmp_path / "m.dat").write_text("2 2:12 0:1\n2 1:1 2:1500\n3 0:1 1:1 2:3\n1 2:7\n1 0:2\n")
    assert_matches_reference(um.read(tmp_path / "m.mtx"))
    assert_matches_reference(um.read(tmp_path / "m.dat"))
    assert um.read(tmp_path / "m.mtx", exclude="b").features == ["a", "c"]
    with pytest.raises(um.DataError, match="3 names, but the matrix has 5"):
        um.read(tmp_path / "m.mtx", transpose=True)


def test_read_raises_for_oversized_matrix_market_header(tmp_path):
    with pytest.raises(um.DataError, match=r"memory|claims"):
        read_from_text(
            tmp_path,
            "%%MatrixMarket matrix coordinate integer general\n2000000000 2000000000 1\n1 1 1\n",
            "m.mtx",
        )


def test_read_directory_of_text_files(tmp_path):
    (tmp_path / "old").mkdir()
    for name, text in {"b.txt": "Taxes and taxing", "old/a.TXT": "", ".hidden.txt": "x"}.items():
        (tmp_path / name).write_text(text)
    data = um.read(tmp_path, stem="english", ngrams=2)
    assert list(data.ids) == ["b.txt", "old/a.TXT"] and data.texts[0] == "Taxes and taxing"
    assert data.to_frame().iloc[0].to_dict() == {"taxes": 2, "taxes taxes": 1}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("हिन्दी भाषा", ["भाषा", "हिन्दी"]),
        ("Café cafe\u0301 ÉTÉ", ["café", "été"]),
        ("Налоги и бюджет", ["бюджет", "налоги"]),
        ("机器学习 ok", ["ok", "器学", "学习", "机器"]),
    ],
)
def test_tokenizer_handles_non_ascii_scripts(text, words):
    assert um.read([text]).features == words


def test_token_lists_are_not_normalized():
    assert um.read([["The", "C++"], ["a"]]).features == ["C++", "The", "a"]


def test_fit_does_not_modify_input_matrix():
    matrix = sparse.csr_array(([1.0, 0, 2, 1], [2, 0, 1, 1], [0, 2, 4]), shape=(2, 3))
    um.fit_em(um.MultinomialMixture(1), matrix)
    assert matrix.data.tolist() == [1, 0, 2, 1] and matrix.indices.tolist() == [2, 0, 1, 1]


def test_frequency_column_is_inferred_only_when_rows_are_unique():
    frame = pd.DataFrame({"a": [0, 1, 1], "b": [1, 0, 1], "Freq": [10, 3, 7]})
    assert um.read(frame).weights.tolist() == [10, 3, 7]
    assert um.read(frame, include="freq").features == ["a", "b", "Freq"]
    with pytest.raises(um.DataError, match="frequency weights"):
        um.read(frame.assign(b=1))
    assert um.read(frame.assign(b=1), weights="freq").weights.tolist() == [10, 3, 7]


def assert_valid_or_data_error(read_data):
    """Assert that `read_data()` and fits to its result are valid or raise only DataError."""
    try:
        data = read_data()
    except um.DataError:
        return
    assert len(data.ids) == len(data) > 0 and len(data.features) == data.shape[1] > 0
    for family in (um.MultinomialMixture, um.BernoulliMixture, um.CategoricalMixture):
        try:
            assert np.isfinite(um.fit_em(family(1, 1.0), data).log_likelihood)
        except um.DataError:
            continue


CELL_FRAGMENTS = [
    "a",
    "b",
    "id",
    "text",
    "1",
    "0",
    "2.5",
    "-1",
    "inf",
    "yes",
    "Total",
    " ",
    '"',
    "é",
    "\0",
    "1e400",
]
CELL_STRATEGY = st.lists(st.sampled_from(CELL_FRAGMENTS), max_size=2).map("".join)
JSON_VALUE_STRATEGY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | CELL_STRATEGY,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(CELL_STRATEGY, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=300)
@given(
    st.lists(st.lists(CELL_STRATEGY, max_size=4), max_size=6),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_arbitrary_delimited_text_is_valid_or_raises_data_error(
    tmp_path, rows, separator, transpose
):
    text = "\n".join(separator.join(row) for row in rows)
    assert_valid_or_data_error(lambda: read_from_text(tmp_path, text, transpose=transpose))


@settings(max_examples=200)
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["a", "b", "id", "text"]), JSON_VALUE_STRATEGY)
        | JSON_VALUE_STRATEGY,
        max_size=4,
    )
)
def test_arbitrary_json_lines_are_valid_or_raise_data_error(tmp_path, records):
    assert_valid_or_data_error(
        lambda: read_from_text(tmp_path, "\n".join(map(json.dumps, records)), "t.jsonl")
    )


@given(st.lists(st.lists(CELL_STRATEGY, min_size=3, max_size=3), max_size=5))
def test_arbitrary_long_table_is_valid_or_raises_data_error(rows):
    assert_valid_or_data_error(
        lambda: um.read(pd.DataFrame(rows, columns=list("rfc")), long=list("rfc"))
    )


@settings(max_examples=150)
@given(
    st.text("0123: \n-", max_size=16),
    st.sampled_from(["", "%%MatrixMarket matrix coordinate integer general\n"]),
)
def test_arbitrary_matrix_text_is_valid_or_raises_data_error(tmp_path, text, banner):
    assert_valid_or_data_error(
        lambda: read_from_text(tmp_path, banner + text, "m.mtx" if banner else "m.dat")
    )


@given(
    st.binary(max_size=40),
    st.sampled_from([".csv", ".csv.gz", ".xlsx", ".parquet", ".mtx", ".jsonl"]),
)
def test_arbitrary_bytes_are_valid_or_raise_data_error(tmp_path, content, suffix):
    (tmp_path / f"t{suffix}").write_bytes(content)
    assert_valid_or_data_error(lambda: um.read(tmp_path / f"t{suffix}"))


def test_survey_with_comment_column_is_not_read_as_corpus():
    frame = pd.DataFrame(
        np.random.default_rng(0).choice(["yes", "no"], (40, 4)), columns=[*"abc", "content"]
    )
    frame.loc[:2, "comments"] = [f"remark {n} " * 40 for n in range(3)]
    assert um.read(frame).features == [*"abc", "content"]


def test_first_line_of_document_file_is_not_a_header(tmp_path):
    lines = [f"document number {n} is about taxes and rivers" for n in range(5)]
    assert read_from_text(tmp_path, "\n".join(lines), "docs.txt").texts == lines


def test_label_column_and_non_consecutive_ids_are_excluded():
    counts = pd.DataFrame(np.random.default_rng(0).poisson(3, (30, 3)), columns=list("abc"))
    metadata = pd.DataFrame({"visit": 1000 + np.arange(30) ** 2, "label": [0, 1] * 15})
    assert um.read(metadata.join(counts)).features == list("abc")


def test_checkbox_columns_and_nested_json_raise(tmp_path):
    checkboxes = pd.DataFrame(np.random.default_rng(0).choice(["x", ""], (20, 4)))
    with pytest.raises(um.DataError, match="If those mean no"):
        um.fit_em(um.BernoulliMixture(2), checkboxes)
    with pytest.raises(um.DataError, match="records"):
        read_from_text(tmp_path, FRAME.to_json(), "t.json")


def test_true_false_and_not_given_remain_three_levels():
    fit = um.fit_em(um.CategoricalMixture(1), {"a": list("TFN"), "b": list("NTF")})
    assert fit.levels["a"] == list("FNT") and len(fit.predict({"a": "T", "b": "N"})) == 1


def test_like_reuses_read_options_of_the_fit(tmp_path):
    FRAME.set_index("id").T.assign(taxonomy=list("xyz")).to_csv(tmp_path / "transposed.csv")
    fit = um.fit_em(
        um.MultinomialMixture(1),
        um.read(tmp_path / "transposed.csv", transpose=True, exclude="taxonomy"),
    )
    assert_matches_reference(um.read(tmp_path / "transposed.csv", like=fit))
    with_age = FRAME.assign(age=[30, None, 50, 41, 62])
    fit = um.fit_em(
        um.MultinomialMixture(2), um.read(with_age, covariates="age", drop_incomplete=True), seed=1
    )
    assert list(um.read(with_age, like=fit, drop_incomplete=True).ids) == list(fit.ids)
