"""Tests that small inputs that expand beyond the size limit raise before allocating memory."""

import gzip
import zipfile

import openpyxl
import pytest

import urnmix as um
from urnmix.io import decompression_limits


def write_workbook(path, outlying_cell, sheet_name="answers"):
    """Write a 20 x 3 table, plus a 1 at `outlying_cell` of `sheet_name`, and return `path`."""
    workbook = openpyxl.Workbook()
    workbook.active.title = "answers"
    workbook.active.append(["a", "b", "c"])
    for row in range(20):
        workbook.active.append([row % 2, row // 10, row // 3 % 2])
    if sheet_name not in workbook:
        workbook.create_sheet(sheet_name)
    workbook[sheet_name][outlying_cell] = 1
    workbook.save(path)
    return path


@pytest.mark.parametrize("limit", ["constant", "memory"])
def test_read_raises_for_gzip_file_over_size_limit(tmp_path, monkeypatch, limit):
    path = tmp_path / "large.csv.gz"
    path.write_bytes(gzip.compress(b"1,0\n" * 2**22) * 256)
    if limit == "constant":
        monkeypatch.setattr(decompression_limits, "MAX_UNPACKED_BYTES", 10**8)
    else:
        monkeypatch.setattr(decompression_limits, "get_available_bytes", lambda: 5e8)
    with pytest.raises(um.DataError, match=r"unpacks to over 0\.1 GB"):
        um.read(path)


@pytest.mark.parametrize("extension", ["xlsx", "ods", "npz", "qza"])
def test_read_raises_for_archive_over_size_limit(tmp_path, extension):
    path = tmp_path / f"large.{extension}"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("content", "")
        archive.infolist()[0].file_size = 3 * 10**9
    with pytest.raises(um.DataError, match=r"unpacks to 3\.0 GB, and the limit"):
        um.read(path)


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576"])
def test_error_locates_outlying_cell_beyond_size_limit(tmp_path, cell):
    with pytest.raises(um.DataError, match=r"row 1,048,576 .* delete the stray cell"):
        um.read(write_workbook(tmp_path / "answers.xlsx", cell))


@pytest.mark.parametrize(("cell", "row"), [("Z5000", 5000), ("B300", 300), ("C60", 60)])
def test_read_raises_for_cell_far_below_table(tmp_path, cell, row):
    path = write_workbook(tmp_path / "answers.xlsx", cell)
    with pytest.raises(um.DataError, match=rf"stray cell.*skip_rows=\[{row}\]"):
        um.read(path)
    assert um.read(path, skip_rows=[row]).shape == (20, 3)


def test_read_raises_for_cell_far_right_of_table(tmp_path):
    with pytest.raises(um.DataError, match=r"column 16,384 .* stray cell"):
        um.read(write_workbook(tmp_path / "answers.xlsx", "XFD5"))


def test_outlying_cell_in_another_sheet_is_ignored(tmp_path):
    path = write_workbook(tmp_path / "answers.xlsx", "XFD1048576", "notes")
    assert um.read(path, sheet="answers").shape == (20, 3)


def test_outlying_cell_in_ods_file_is_detected_before_loading(tmp_path):
    cell = '<t:table-cell o:value-type="float" o:value="1"/>'
    content = f"""<o:document-content xmlns:o="urn:oasis:names:tc:opendocument:xmlns:office:1.0"
        xmlns:t="urn:oasis:names:tc:opendocument:xmlns:table:1.0"><t:table t:name="answers">
        <t:table-row>{cell * 3}</t:table-row><t:table-row t:number-rows-repeated="1048574"/>
        <t:table-row><t:table-cell t:number-columns-repeated="78"/>{cell}</t:table-row>
        </t:table></o:document-content>"""
    path = tmp_path / "answers.ods"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("content.xml", content)
    with pytest.raises(um.DataError, match="row 1,048,576 and column 79"):
        um.read(path)


def test_compare_k_raises_for_frequencies_too_large_to_expand():
    data = um.read([[0, 1], [1, 1], [1, 0]], weights=[6 * 10**8] * 3, exact_weights=True)
    with pytest.raises(um.DataError, match="1,800,000,000 observations"):
        um.compare_k(um.BernoulliMixture(1), data, [1, 2])
