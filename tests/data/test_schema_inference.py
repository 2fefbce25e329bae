"""Regression tests of schema inference: each table is read correctly or raises DataError."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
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
from urnmix.data.schema_inference import HEURISTICS, apply_heuristics

pytestmark = pytest.mark.filterwarnings("ignore::urnmix.DataWarning")
RNG = np.random.default_rng(1)


def test_docs_list_every_inference_rule():
    documentation = (Path(__file__).parents[2] / "docs/input.md").read_text()
    for rule in HEURISTICS:
        options = ", ".join(f"`{name}`" for name in rule.option.split(", ") if name)
        assert f"| {rule.evidence} | {rule.outcome} | {options} |" in documentation


def test_sorted_column_of_distinct_counts_is_a_feature(tmp_path):
    frame = make_counts().assign(A=RNG.permutation(90)[:24]).sort_values("A")
    assert_data_equals(write_and_read(tmp_path, frame), frame)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("sample", 1001 + RNG.permutation(60)),
        ("x", 1001 + RNG.permutation(60)),
        ("x", RNG.permutation(70)[:60]),
        ("x", 10**17 + RNG.permutation(60)),
        ("year", RNG.integers(2015, 2021, 60)),
        ("Jahr", RNG.integers(2015, 2021, 60)),
        ("wave", [3] * 60),
        ("day", RNG.choice([20240131, 20240201], 60)),
        ("when", RNG.choice(["31/01/2024", "01/02/2024"], 60)),
        ("householdID", RNG.integers(1, 9, 60)),
    ],
)
def test_metadata_columns_are_excluded_unless_included(tmp_path, name, values):
    frame = make_counts(60)
    with_metadata = frame.copy()
    with_metadata.insert(1, name, values)
    data = write_and_read(tmp_path, with_metadata)
    assert_data_equals(data, frame)
    assert (
        name in data.set_aside
        and name in write_and_read(tmp_path, with_metadata, include=name).features
    )


@pytest.mark.parametrize("name", ["COVID", "LIPID", "paid", "patient", "sample", "total", "year"])
def test_count_column_is_a_feature_regardless_of_name(tmp_path, name):
    frame = make_counts(60).rename(columns={"B": name})
    assert_data_equals(write_and_read(tmp_path, frame), frame)


@pytest.mark.parametrize("name", ["Total", "Insgesamt"])
def test_total_rows_and_columns_are_detected_by_their_sums(tmp_path, name):
    frame = make_counts(12, 5)
    table = add_ids(frame)
    total_row = {"id": name, **frame.sum()}
    subtotal_blocks = [
        pd.concat([part, pd.DataFrame([{"id": f"part {n}", **part.iloc[:, 1:].sum()}])])
        for n, part in table.groupby(table.index // 4)
    ]
    variants = [
        table.assign(**{name: frame.sum(axis=1)}),
        table.assign(ab=frame.A + frame.B, cde=frame.C + frame.D + frame.E, all=frame.sum(axis=1)),
        pd.concat([pd.DataFrame([total_row]), table]),
        pd.concat([table[:5], pd.DataFrame([total_row]), table[5:]]),
        pd.concat(subtotal_blocks),
        pd.concat(subtotal_blocks)[::-1].pipe(
            lambda reversed_table: pd.concat(
                [part[::-1] for _, part in reversed_table.groupby(np.arange(15) // 5)][::-1]
            )
        ),
        pd.concat([*subtotal_blocks, pd.DataFrame([total_row])]).pipe(
            lambda stacked: stacked.assign(all=stacked.iloc[:, 1:].sum(axis=1))
        ),
    ]
    for variant in variants:
        assert_data_equals(write_and_read(tmp_path, variant), frame)
    assert len(write_and_read(tmp_path, variants[2], keep_rows=2)) == 13


def test_random_counts_are_not_detected_as_totals():
    for seed in range(300):
        frame = make_counts(4 + seed % 20, 3 + seed % 5, [0.5, 2, 8][seed % 3], seed)
        assert um.read(frame).shape == frame.shape


@pytest.mark.parametrize(
    ("levels", "extra_headers"),
    [
        ([1, 2], 'Age?,Happy?\n"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}"\n'),
        (["Agree", "Neutral", "Disagree"], "Response,Response\n"),
        ([1, 2, 3], "How old are you?,Are you happy?\n"),
        ([1, 2, 3], "Q1,Q2\n"),
    ],
)
def test_extra_header_rows_are_dropped(tmp_path, levels, extra_headers):
    frame = make_answers(levels, column_count=2)
    assert_data_equals(
        write_and_read(tmp_path, frame.to_csv(index=False).replace("\n", "\n" + extra_headers, 1)),
        frame,
    )


def test_read_raises_for_anomalous_row(tmp_path):
    frame = make_answers([1, 2, 3])
    frame.loc[7] = "refused"
    with pytest.raises(um.DataError, match=r"Row 9.*skip_rows=\[9\].*keep_rows"):
        write_and_read(tmp_path, frame)
    assert len(write_and_read(tmp_path, frame, skip_rows=9)) == 39
    assert len(write_and_read(tmp_path, frame, keep_rows=[9])) == 40
    assert write_and_read(tmp_path, frame, missing="refused").n_missing == 4


def test_survey_platform_metadata_is_excluded(tmp_path):
    frame = make_answers([1, 2])
    import_ids = [
        f'{{"ImportId":"{name}"}}'
        for name in ["progress", "_recordId", "QID1", "QID2", "QID3", "QID4"]
    ]
    body = frame.assign(Progress=[100, 50] * 20, Key=[f"R_{n}" for n in range(40)]).iloc[
        :, [4, 5, 0, 1, 2, 3]
    ]
    header_rows = pd.DataFrame(
        [["Progress", "Response ID", *"abcd"], import_ids], columns=body.columns
    )
    data = write_and_read(tmp_path, pd.concat([header_rows, body]))
    assert_data_equals(data, frame)
    assert data.ids[0] == "R_0" and data.schema.labels["Q2"] == "b"


@pytest.mark.parametrize(
    "frame",
    [
        add_ids(make_counts()),
        make_answers(["Agree", "Neutral"]),
        pd.DataFrame({"a": range(5), "b": REVIEWS[::-1]}),
    ],
)
def test_first_row_of_headerless_file_is_data(tmp_path, frame):
    assert len(write_and_read(tmp_path, frame.to_csv(index=False, header=False))) == len(frame)


def test_footnote_rows_are_dropped(tmp_path):
    frame = make_counts()
    for footnote in ["\nSource: the lab\n", "Counts are per sample,,\n", ",,\n* rounded down,,\n"]:
        assert_data_equals(write_and_read(tmp_path, frame.to_csv(index=False) + footnote), frame)


@pytest.mark.parametrize("code", [-99, -1, 9, 99])
@pytest.mark.parametrize("container", [pd.DataFrame, np.asarray])
def test_fit_raises_for_suspected_missing_value_code(code, container):
    clean = make_answers([1, 2, 3, 4, np.nan]).astype(float)
    coded = container(clean.fillna(code))
    with pytest.raises(um.DataError, match=f"missing={code}.*not_missing={code}"):
        fit_one_cluster(um.CategoricalMixture, coded)
    fit = fit_one_cluster(um.CategoricalMixture, um.read(coded, missing=code))
    assert fit.log_likelihood == pytest.approx(
        fit_one_cluster(um.CategoricalMixture, clean).log_likelihood
    )
    assert fit.score_samples(coded).sum() == pytest.approx(fit.log_likelihood)
    fit_with_code = fit_one_cluster(um.CategoricalMixture, um.read(coded, not_missing=code))
    assert all(len(levels) == 5 for levels in fit_with_code.levels.values())


@pytest.mark.parametrize(
    "levels", [[-2, -1, 0, 1, 2], [-1, 1], [-1, 0, 1], range(11), [0, 2, 4, 8]]
)
def test_ordinary_scale_is_accepted(levels):
    assert fit_one_cluster(um.CategoricalMixture, make_answers(list(levels), 60)).converged


def test_missing_markers_apply_per_column_and_na_can_be_a_level(tmp_path):
    frame = make_answers(["EU", "NA", "9"], column_count=2)
    data = write_and_read(tmp_path, frame, not_missing={"q1": "NA"}, missing={"Q2": [9]})
    assert fit_one_cluster(um.CategoricalMixture, data).levels == {
        "Q1": ["9", "EU", "NA"],
        "Q2": ["EU"],
    }
    with pytest.raises(um.DataError, match="no column 'q3'"):
        write_and_read(tmp_path, frame, missing={"Q3": 9})


def test_checkbox_and_sign_columns_among_yes_no_items(tmp_path):
    frame = make_answers(["yes", "no"], 100)
    is_checked = np.arange(100) < 49
    sign_fit = fit_one_cluster(
        um.BernoulliMixture,
        write_and_read(tmp_path, frame.assign(t=np.where(is_checked, "+", "-"))),
    )
    assert sign_fit.components[0, -1] == pytest.approx(0.49)
    for checked_value in ("1", "x", "Apples"):
        with_checkbox = frame.assign(t=np.where(is_checked, checked_value, ""))
        with pytest.raises(um.DataError, match=r"'t'.*not_missing.*missing"):
            fit_one_cluster(um.BernoulliMixture, write_and_read(tmp_path, with_checkbox))
        for markers in ("", {"t": ""}):
            fit = fit_one_cluster(
                um.BernoulliMixture, write_and_read(tmp_path, with_checkbox, not_missing=markers)
            )
            assert fit.components[0, -1] == pytest.approx(0.49)
        assert (
            fit_one_cluster(
                um.BernoulliMixture, write_and_read(tmp_path, with_checkbox, missing="")
            ).components[0, -1]
            > 0.99
        )


def test_case_sensitive_preserves_levels_that_differ_only_in_case(tmp_path):
    text = "a,b\nAA,Bb\nAa,bb\naa,BB\n"
    with pytest.raises(um.DataError, match="case_sensitive"):
        write_and_read(tmp_path, text)
    fit = fit_one_cluster(
        um.CategoricalMixture, write_and_read(tmp_path, text, case_sensitive=True)
    )
    assert fit.levels["a"] == ["AA", "Aa", "aa"] and np.allclose(fit.components, 1 / 3)
    assert fit.score_samples({"a": ["aa"], "b": ["BB"]}) == pytest.approx(np.log(1 / 9))


@pytest.mark.parametrize(
    ("yes", "no"),
    [
        ("Checked", "Unchecked"),
        ("Agree", "Disagree"),
        ("Ja", "Nein"),
        ("detected", "not detected"),
        ("high", "low"),
    ],
)
def test_positive_level_is_encoded_as_one_and_displayed(yes, no):
    frame = make_answers([yes, no, no, no])
    if yes == "high":
        frame = frame.astype(pd.CategoricalDtype([no, yes], ordered=True))
    fit = fit_one_cluster(um.BernoulliMixture, frame)
    np.testing.assert_allclose(fit.components[0], (frame == yes).mean())
    assert f"Q1={yes}" in str(fit) and f"Q1={yes}" in str(um.describe(fit))
    inverted_fit = fit_one_cluster(um.BernoulliMixture, um.read(frame, positive={"Q1": no}))
    assert inverted_fit.components[0, :2] == pytest.approx(
        [1 - fit.components[0, 0], fit.components[0, 1]]
    )


def test_zero_can_be_the_positive_level():
    frame = make_answers([0, 1, 1, np.nan]).astype(float)
    fit = fit_one_cluster(um.BernoulliMixture, um.read(frame, positive=0))
    np.testing.assert_allclose(fit.components[0], 1 - frame.mean())
    with pytest.raises(um.DataError, match="positive= names 'maybe'"):
        fit_one_cluster(um.BernoulliMixture, um.read(frame, positive="maybe"))


def test_measurements_among_items_raise(tmp_path):
    frame = make_answers([0, 1], 80).assign(
        age=RNG.integers(18, 80, 80), income=RNG.integers(20, 90, 80) * 1000
    )
    data = write_and_read(tmp_path, frame)
    for operation in (
        lambda: apply_heuristics(data, "model"),
        lambda: fit_one_cluster(um.MultinomialMixture, data),
        lambda: fit_one_cluster(um.CategoricalMixture, data),
    ):
        with pytest.raises(um.DataError, match=r"'age', 'income'.*exclude"):
            operation()
    assert fit_one_cluster(
        um.MultinomialMixture, um.read(frame, include=["age", "income"])
    ).converged


def test_read_raises_for_short_texts_with_numeric_columns(tmp_path):
    frame = make_counts(30, 2).set_axis(["likes", "retweets"], axis=1)
    frame = frame.assign(
        tweet_id=10**18 + np.arange(30) * 7, tweet=[f"{REVIEWS[n % 5]} no{n}" for n in range(30)]
    )
    with pytest.raises(um.DataError, match=r"text='tweet'.*exclude='tweet'"):
        write_and_read(tmp_path, frame)
    assert write_and_read(tmp_path, frame, text="tweet").ids[1] == str(10**18 + 7)


def test_real_data_sets_are_read_without_options(real):
    for path in [*real.glob("*/*.csv"), *real.glob("[fls]*/docs.jsonl.gz")]:
        if path.stem in (path.parent.name, "sequences", "covariates", "docs.jsonl"):
            data = um.read(path)
            rows = pd.read_csv(path) if path.suffix == ".csv" else pd.read_json(path, lines=True)
            assert len(data) == len(rows), path
    assert um.read(real / "dentistry/dentistry.csv").weights.sum() == 3869
    assert um.read(real / "twins/twins.csv").shape == (278, 130)
    assert len(um.read(real / "election/election.csv").features) == 17


@st.composite
def generate_tables(draw):
    """Draw a table with metadata columns; return it, its feature names and a random generator."""
    row_count = draw(st.integers(12, 40))
    seed = draw(st.integers(0, 999))
    rng = np.random.default_rng(seed)
    base_frames = [
        make_counts(row_count, 4, 3, seed),
        make_counts(row_count, 4, 200, seed),
        make_answers(["né", "été", "où", ""], row_count, 4, seed),
    ]
    frame = draw(st.sampled_from(base_frames))
    extra_columns = {
        "year": rng.integers(2000, 2010, row_count),
        "number": 500 + rng.permutation(row_count),
        "label": rng.choice(["red", "blue"], row_count),
        "seen": rng.choice(["2024-01-31", "2024-02-01"], row_count),
    }
    if frame is base_frames[1]:
        extra_columns["all"] = frame.sum(axis=1)
    selected_names = draw(st.sets(st.sampled_from(sorted(extra_columns))))
    return (
        add_ids(frame.assign(**{name: extra_columns[name] for name in sorted(selected_names)})),
        list(frame),
        rng,
    )


@given(
    generate_tables(),
    st.sampled_from(
        ["csv", "tsv", "cp1252", "utf-16", "xlsx", "parquet", "jsonl", "sav", "dta", "frame"]
    ),
    st.booleans(),
)
def test_read_is_invariant_to_order_format_and_encoding(tmp_path, table, file_format, should_sort):
    import pyreadstat

    frame, features, rng = table
    reordered = (
        frame.sort_values(rng.choice(frame.columns))
        if should_sort
        else frame.sample(frac=1, random_state=1)
    )
    reordered = reordered[rng.permutation(frame.columns)].infer_objects()
    path = tmp_path / f"table.{file_format}"
    if file_format in ("csv", "tsv", "cp1252", "utf-16"):
        path = tmp_path / "table.txt"
        encoding = "utf-8" if "sv" in file_format else file_format
        reordered.to_csv(
            path, index=False, sep="," if file_format == "csv" else "\t", encoding=encoding
        )
    elif file_format in ("sav", "dta"):
        getattr(pyreadstat, f"write_{file_format}")(reordered.rename(columns={"all": "both"}), path)
    elif file_format == "jsonl":
        reordered.to_json(path, orient="records", lines=True)
    elif file_format != "frame":
        {"xlsx": reordered.to_excel, "parquet": reordered.to_parquet}[file_format](
            path, index=False
        )
    data = um.read(reordered if file_format == "frame" else path)
    assert sorted(data.features) == features and list(data.ids) == list(reordered["id"])
    actual = data.to_frame().loc[frame["id"], features].fillna("")
    assert actual.to_numpy().tolist() == frame[features].to_numpy().tolist()


def test_empty_column_is_excluded_from_file_and_accepted_in_frame(tmp_path):
    frame = make_answers([1, 2, 3])
    assert_data_equals(write_and_read(tmp_path, frame.assign(email=np.nan)), frame)
    assert fit_one_cluster(um.CategoricalMixture, frame.assign(email=np.nan)).converged


@pytest.mark.parametrize(
    "values",
    [
        ["Great survey thanks", "Too long for me", "none", *[""] * 37],
        [f"10.2.3.{n}" for n in range(40)],
        [1] * 40,
        RNG.integers(10**5, 10**8, 40),
    ],
)
def test_comment_address_constant_and_id_columns_are_excluded(tmp_path, values):
    frame = make_answers(["never", "sometimes", "often"])
    assert_data_equals(write_and_read(tmp_path, frame.assign(extra=values)), frame)


def test_stata_missing_codes_are_missing_values(tmp_path):
    frame = make_answers(["1", "2", "3", ".a", ".b"])
    assert write_and_read(tmp_path, frame).n_missing == frame.isin([".a", ".b"]).sum().sum()


def test_digits_with_underscore_are_not_parsed_as_numbers(tmp_path):
    frame = make_counts(300)
    data = write_and_read(tmp_path, frame.assign(key=[f"{n}_{n % 7}" for n in range(300)]))
    assert_data_equals(data, frame)
    assert data.ids[1] == "1_1"


@pytest.mark.parametrize("statistics", [["mean", "std"], ["sum", "max"], ["median", "min"]])
def test_summary_statistic_rows_are_dropped(tmp_path, statistics):
    frame = make_counts()
    summary = frame.agg(statistics).round(2).rename_axis("id").reset_index()
    assert_data_equals(write_and_read(tmp_path, pd.concat([add_ids(frame), summary])), frame)
    with_max_row = pd.concat([frame, frame.agg(["max"])])
    for last_id in ("S24", "Max"):
        assert_data_equals(
            write_and_read(tmp_path, add_ids(with_max_row).replace("S24", last_id)), with_max_row
        )


def test_row_of_rare_valid_answers_is_retained(tmp_path):
    frame = pd.DataFrame({"Q1": [*"aaabbbc"], "Q2": [*"bbbccca"], "Q3": [*"cccaaab"]})
    assert_data_equals(write_and_read(tmp_path, frame), frame)


def test_id_column_is_detected_in_three_row_table(tmp_path):
    frame = make_counts(3).assign(plot=["north", "south", "east"])
    assert list(write_and_read(tmp_path, frame).ids) == ["north", "south", "east"]


def test_merged_cells_in_non_feature_column_are_accepted(tmp_path):
    frame = make_counts(6)
    frame.set_axis(
        pd.MultiIndex.from_product([["north", "south"], [*"xyz"]], names=["region", "plot"])
    ).to_excel(tmp_path / "t.xlsx")
    assert_data_equals(um.read(tmp_path / "t.xlsx"), frame)


@pytest.mark.parametrize("index_name", ["", "Representative_Sequence"])
def test_table_with_taxa_as_rows_is_transposed(tmp_path, index_name):
    names = [f"M7_{n}" if index_name else f"ASV_{n}" for n in range(24)]
    frame = make_counts().set_axis(names)
    assert_data_equals(
        write_and_read(tmp_path, frame.rename_axis(index_name).reset_index()), frame.T
    )


def test_taxon_id_and_proportion_columns_are_not_samples(tmp_path):
    frame = make_counts().set_axis([f"k__Bacteria|g__{n}" for n in range(24)])
    proportions = (frame / frame.sum()).round(5).add_suffix("_frac")
    table = frame.join(proportions).assign(NCBI_tax_id=range(500, 524)).rename_axis("clade_name")
    assert_data_equals(write_and_read(tmp_path, table.reset_index()), frame.T)


def test_fit_raises_for_non_taxon_column_among_taxa(tmp_path):
    frame = make_counts(12, 9).set_axis([*(f"Otu{n}" for n in range(8)), "Unassigned"], axis=1)
    assert fit_one_cluster(um.MultinomialMixture, frame).converged
    assert_data_equals(write_and_read(tmp_path, frame.assign(numOtus=9)), frame)
    with pytest.raises(um.DataError, match=r"'days'.*exclude"):
        fit_one_cluster(um.MultinomialMixture, frame.assign(days=[0, 14, 28] * 4))


def test_large_counts_are_not_inferred_as_ids_or_years(tmp_path):
    frame = make_counts(30).assign(D=np.linspace(20_000, 60_000, 30, dtype=int))
    with pytest.raises(um.DataError, match=r"'D'.*include=.*id="):
        write_and_read(tmp_path, frame)
    assert_data_equals(write_and_read(tmp_path, frame, include="D"), frame)
    for table in (frame.assign(E=frame.A * 1001), frame.assign(D=[1900, 1990, 2080] * 10)):
        assert_data_equals(write_and_read(tmp_path, table), table)


def test_word_columns_with_reserved_names_are_features(tmp_path):
    words = "id group label weight n tax war oil farm bank"
    frame = make_counts(50, 10, 2).set_axis(words.split(), axis=1)
    assert_data_equals(write_and_read(tmp_path, frame), frame)
    labelled = frame.assign(label=[0, 1] * 25, id=np.arange(50) // 2 + 1)
    assert set(write_and_read(tmp_path, labelled).set_aside) == {"label", "id"}


def test_json_ids_are_preserved(tmp_path):
    texts = pd.Series(REVIEWS * 2).add_prefix("d")
    for content in (texts.to_json(), texts.to_frame("text").to_json(orient="split")):
        data = write_and_read(tmp_path, content, "t.json")
        assert data.texts == list(texts) and list(data.ids) == list(texts.index)


def test_repeated_pandas_index_columns_are_excluded(tmp_path):
    frame = make_counts()
    assert_data_equals(
        write_and_read(tmp_path, frame.reset_index(names="Unnamed: 0").to_csv()), frame
    )
