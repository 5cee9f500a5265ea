"""Excel workbooks."""

import datetime
import io
import sys
import zipfile

import openpyxl
import openpyxl.drawing.image
import pytest
from PIL import Image

from mmprep.errors import SettingsError
from tests.support.pipeline import ingest, rejects
from tests.support.samples import ingested, outline, records_in

HEADER = ["Image", "Question ", "ANSWER"]


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def read(book, tmp_path, **settings):
    book.save(tmp_path / "a.xlsx")
    samples = ingested(tmp_path / "a.xlsx", check_media=False, **settings)
    return {sample["id"]: " ".join(outline(sample)) for sample in samples}


def test_a_sheet_as_people_lay_it_out(tmp_path):
    rows = [["Our photos"], [], HEADER, ["a.jpg", "Two\nlines?", 4], [None, "And?", "No"], []]
    book = workbook(photos=[[None, *row] for row in [*rows, HEADER, ["b.jpg", "Which?", "B"]]])
    book["photos"].merge_cells("B4:B5")
    book["photos"]["Z900"].number_format = "0.00"
    assert read(book, tmp_path) == {
        "a.xlsx:4": "user: [image a.jpg] Two\\nlines? assistant: 4",
        "a.xlsx:5": "user: [image a.jpg] And? assistant: No",
        "a.xlsx:8": "user: [image b.jpg] Which? assistant: B",
    }
    (tmp_path / "~$a.xlsx").write_text("a lock")
    assert ingest(tmp_path, tmp_path / "folder", check_media=False).counts.kept == 3


def test_a_cell_is_the_text_that_it_shows(tmp_path):
    cells = [
        (7, "000", "007"),
        (0.5, "0%", "50%"),
        (1.5, "0.00", "1.50"),
        (1.256, "0.0", "1.256"),
        (-3.0, "General", "-3"),
        (1e-7, "General", "0.0000001"),
        (1200, "#,##0", "1200"),
        (True, "General", "TRUE"),
        ("007", "@", "007"),
        ("a_x000D_\nb", "General", "a\r\nb"),
        (datetime.datetime(2024, 3, 1), "d/m/yy", "2024-03-01"),
        (datetime.time(0, 1, 30), "h:mm:ss", "00:01:30"),
    ]
    book = workbook(a=[["text"], *([value] for value, _, _ in cells)])
    for row, (_, number_format, _) in enumerate(cells, 2):
        book["a"].cell(row, 1).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert [r["text"] for _, r in records_in(tmp_path / "a.xlsx")] == [text for _, _, text in cells]


def test_a_formula_is_its_saved_result_and_an_error_rejects_its_row(tmp_path):
    rows = [["a.jpg", "Q", "=1+1"], ["a.jpg", "Q", "=2+2"], ["#N/A", "Q", "A"]]
    workbook(a=[HEADER, *rows]).save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as new:
        for name in old.namelist():
            data = old.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            new.writestr(name, data.replace(b"1+1</f><v>", b"1+1</f><v>2"))
    (sample,) = ingested(tmp_path / "a.xlsx", check_media=False, max_rejects=1)
    assert outline(sample)[1] == "assistant: 2"
    unsaved, error = (reject["message"] for reject in rejects(tmp_path / "out"))
    assert ("C3 holds a formula without" in unsaved, "A4 holds #N/A" in error) == (True, True)


def test_of_several_sheets_one_must_be_chosen(tmp_path):
    book = workbook(train=[["text", "n"], ["a", "[1]"], ["b", "[]"]], test=[["text"], ["c"]])
    with pytest.raises(SettingsError, match=r"sheets 'train', 'test'; .* --subset NAME"):
        read(book, tmp_path)
    with pytest.raises(SettingsError, match="did you mean 'train'"):
        read(book, tmp_path, subset="trian")
    assert list(read(book, tmp_path, subset="train", where="len(n) > 0")) == ["a.xlsx#train:2"]
    assert list(read(book, tmp_path, subset="*"))[1:] == ["a.xlsx#train:3", "a.xlsx#test:2"]
    book["train"].sheet_state = "hidden"
    assert read(book, tmp_path) == {"a.xlsx#test:2": "document: c"}


def test_pasted_pictures_are_not_lost_in_silence(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    book = workbook(a=[HEADER, [None, "What is this?", "Black"]])
    book["a"].add_image(openpyxl.drawing.image.Image(tmp_path / "a.png"), "A2")
    with pytest.raises(SettingsError, match="holds pasted pictures"):
        read(book, tmp_path)


def test_a_damaged_workbook_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    (tmp_path / "a.xlsx").write_bytes(b"PK\3\4 cut")
    with pytest.raises(SettingsError, match="cannot be read as an Excel workbook"):
        ingested(tmp_path / "a.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(SettingsError, match=r"mmprep\[excel\]"):
        ingested(tmp_path / "a.xlsx")
