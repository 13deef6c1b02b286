import csv
import io

import numpy as np
import pandas as pd
import pytest

from secagg.config.data import Data
from secagg.data.tables import files as table_files
from secagg.data.tables import text as table_text
from secagg.data.tables.reader import infer_schema, load_table
from secagg.errors import ConfigError
from secagg.training.predict import write_predictions

CLEAN = """id,age,body mass,ward,outcome
007,61,70.5,North,yes
008,,1234.25,south,no
009,45,-0.125,,no
010,50,81,NA,yes
"""
COLUMNS = {"age": "number", "body mass": "number", "ward": ["na", "north", "south"]}
NUMBERS = [[61, 70.5], [np.nan, 1234.25], [45, -0.125], [50, 81]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def save(tmp_path):
    def save(content, name="site.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def read(path, **keys):
    data = Data(**{"name": "table", "label": "outcome", "drop": ["id"], **keys})
    schema = infer_schema(data, [path])
    return schema, load_table(data, schema, path)


def check_is_clean(schema, table):
    assert list(schema.columns.items()) == list(COLUMNS.items())
    assert schema.classes == ["no", "yes"]
    np.testing.assert_array_equal(table.numbers, NUMBERS)
    assert table.codes.tolist() == [[1], [2], [-1], [0]]
    assert table.labels.tolist() == [1, 0, 0, 1]


def each_line(change):
    return "".join(f"{change(line)}\n" for line in CLEAN.splitlines())


def column(cells, labels="ab", separator=";"):
    rows = [(n, cell, labels[n % len(labels)]) for n, cell in enumerate(cells)]
    return "".join(separator.join(map(str, row)) + "\n" for row in [("id", "x", "outcome"), *rows])


SAVED = {
    "clean": CLEAN,
    "decimal-commas": GERMAN,
    "thousands": GERMAN.replace("1234", "1.234"),
    "quoted-thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bom-crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank-rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n \n"),
    "trailing-columns": each_line(lambda line: line + ",,"),
    "title": "Outcome\nExported 1 May, by ward\n\n" + CLEAN,
    "sep-line": "sep=;\n" + GERMAN,
    "case-and-spaces": CLEAN.upper().replace(",", " , ").replace("Y M", "Y\u00a0 M"),
    "index": each_line(lambda line: ("," if line.startswith("id") else "1,") + line),
    "reordered": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "not-available": CLEAN.replace("008,", "008,N/A"),
    "full-width": CLEAN.replace("70.5", "\uff17\uff10\uff0e\uff15"),
    "invisible": CLEAN.replace("age", "\u200bage").replace("61", "\u200e61"),
    "spaced-quotes": CLEAN.replace(",", ", ").replace("1234.25", '"1,234.25"'),
    "spaced-thousands": GERMAN.replace("1234", "1\u202f234"),
    "trailing-header": CLEAN.replace("outcome", "outcome,,"),
    "minus-sign": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(save, form):
    check_is_clean(*read(save(SAVED[form])))


def test_parquet_reads_as_the_csv_does(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, na_values=[""])
    frame = frame.astype({"age": "Int64", "ward": "category"}).set_axis([9, 3, 5, 1])
    frame.to_parquet(tmp_path / "site.parquet")
    check_is_clean(*read(tmp_path / "site.parquet"))


def test_npz_gives_a_column_for_each_of_a_matrix_and_refuses_pickles(tmp_path):
    np.savez(path := tmp_path / "site.npz", x=NUMBERS, outcome=[1.0, 0, 0, 1])
    schema, table = read(path, drop=[])
    assert (list(schema.columns), schema.classes) == (["x0", "x1"], ["0", "1"])
    np.testing.assert_array_equal(table.numbers, NUMBERS)
    np.savez(path, outcome=np.array([{}, {}]))
    with pytest.raises(ConfigError, match="pickled"):
        read(path)


def test_no_path_is_the_breast_cancer_set():
    schema, table = read(None, label=None, drop=[])
    assert (schema.label, schema.classes) == ("diagnosis", ["benign", "malignant"])
    assert (table.numbers.shape, table.labels.sum()) == ((569, 30), 212)
    assert table.numbers[0, list(schema.columns).index("worst area")] == 2019


REFUSED = {
    "limit": (CLEAN.replace("45", "<5"), r'line 4, column "age": "<5" is not a number.*missing'),
    "superscript": (CLEAN.replace("45", "10²"), "line 4.*not a number"),
    "infinity": (CLEAN.replace("81", "inf"), "line 5.*infinite"),
    "overflow": (CLEAN.replace("81", "1e999"), "line 5.*infinite"),
    "open-comma": (column(["1,234", "5"]), r"line 2.*data\.reading\.decimal"),
    "open-point": (column(["5", "1.234"]), r"line 3.*data\.reading\.decimal"),
    "two-marks": (column(["1,5", "2.5"]), "line 3.*decimal mark"),
    "units": (column(["12 kg", "13 kg"]), "with a unit"),
    "dates": (column(["2024-01-02", "2024-01-03"]), r"date.*data\.drop"),
    "identifiers": (column([f"p{n}" for n in range(30)]), r"very many.*data\.drop"),
    "empty-column": (column(["", ""]), r"is empty.*data\.drop"),
    "same-header": (CLEAN.replace("ward", "AGE "), 'both called "age"'),
    "short-row": (CLEAN.replace("45,", ""), "line 4 has 4 cells"),
    "long-row": (CLEAN.replace("70.5", "70,5"), "line 2 has 6 cells"),
    "unnamed": (CLEAN.replace("ward", ""), "no name"),
    "open-quote": (CLEAN.replace("south,", 'south,"'), "line 3 has a quote"),
    "stray-quotes": (CLEAN.replace("North", '"North').replace("NA", '"NA'), "line 2 has a quote"),
    "after-two-lines": (CLEAN.replace("North", '"a\nb"').replace("45,", ""), "line 5 has 4 cells"),
    "past-the-header": (
        each_line(lambda line: line + ",").replace("no,", "no,1"),
        r"line 3.*no name.*data\.reading\.separator",
    ),
    "infinity-among-commas": (column(["1,5", "-Infinity"]), "line 3.*infinite"),
    "utf-16": (CLEAN.encode("utf-16-le"), r"data\.reading\.encoding"),
    "header-again": (CLEAN + CLEAN, "line 6 repeats the header"),
    "two-headers": ("a,b,c,d,e\n" + CLEAN, r"data\.reading\.header"),
    "totals": (CLEAN + "Total,156,1385.6,,\n", "line 6.*totals"),
    "no-label": (CLEAN.replace("NA,yes", "NA,"), "line 5.*no label"),
    "unclear-label": (CLEAN.replace("NA,yes", "NA,NA"), r"data\.classes"),
    "one-class": (CLEAN.replace("yes", "no"), 'only the value "no"'),
    "few-numbers": (column([1, 2, 3], "123"), r"data\.predict"),
    "label-column": (CLEAN.replace("outcome", "died"), 'no column "outcome".*"ward", "died"'),
    "dropped-column": (CLEAN.replace("id", "nr"), r'data\.drop: there is no column "id"'),
    "empty": ("", "empty"),
    "header-only": (CLEAN.splitlines()[0], "no rows"),
    "cp1252": (CLEAN.replace("south", "süd").encode("cp1252"), r"data\.reading\.encoding"),
    "escape": (CLEAN.replace("45", "\x1b" + "x" * 99), r'"\?x{39}\.\.\."'),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(save, fault):
    content, message = REFUSED[fault]
    with pytest.raises(ConfigError, match=message) as refusal:
        read(save(content))
    assert "site.csv" in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "as .CSV"), ("a.parquet", "cannot be"), ("a.npz", "damaged")]
)
def test_other_formats_are_not_read_as_text(save, name, message):
    with pytest.raises(ConfigError, match=message):
        read(save(CLEAN, name))


def test_the_reading_keys_settle_what_the_file_leaves_open(save):
    text = "a:b:c\n" + column(["1.234", "?", "-99,0"], "äb", ":")
    reading = {"separator": ":", "decimal": ",", "header": 2, "encoding": "cp1252"}
    _, table = read(save(text.encode("cp1252")), reading=reading | {"missing": ["?", "-99"]})
    np.testing.assert_array_equal(table.numbers.ravel(), [1234, np.nan, np.nan])


@pytest.mark.parametrize(("last", "values"), [("0,5", [7, 1001, 0.5]), ("0.5", [7, 1.001, 0.5])])
def test_a_later_chunk_settles_the_decimal_mark(save, monkeypatch, last, values):
    monkeypatch.setattr(table_text, "CHUNK_CELLS", 1)
    monkeypatch.setattr(table_text, "FEWEST_ROWS", 0)
    assert read(save(column(["7", "1.001", last])))[1].numbers.ravel().tolist() == values


def test_a_column_that_shows_no_decimal_mark_takes_the_labels(save):
    _, table = read(save(column(["1.234", "7", "8"], ["0,5", "1,5", "2"])))
    assert (table.numbers.ravel().tolist(), table.labels.tolist()) == ([1234, 7, 8], [0.5, 1.5, 2])


def test_total_is_a_category_unless_only_the_last_row_has_it(save, monkeypatch):
    monkeypatch.setattr(table_text, "CHUNK_CELLS", 1)
    monkeypatch.setattr(table_text, "FEWEST_ROWS", 0)
    schema, _ = read(save("x,outcome\ntotal,a\npartial,b\ntotal,a\n"), drop=[])
    assert schema.columns == {"x": ["partial", "total"]}


@pytest.mark.parametrize("name", ["site.parquet", "site.npz"])
def test_rows_are_counted_across_chunks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(table_files, "CHUNK_ROWS", 2)
    columns = {"x": [1, 2, 3, np.inf], "outcome": list("abab")}
    pd.DataFrame(columns).to_parquet(tmp_path / "site.parquet")
    np.savez(tmp_path / "site.npz", **columns)
    with pytest.raises(ConfigError, match=r'row 4, column "x".*infinite'):
        read(tmp_path / name, drop=[])


def test_a_numeric_label_is_classes_or_a_number(save):
    assert read(save(column([1, 2, 3], ["1", "0", "1.0"])))[0].classes == ["0", "1"]
    path = save(column([1, 2, 3], ["10", "9", "2"]))
    assert read(path, predict="class")[0].classes == ["2", "9", "10"]
    assert read(path, predict="number")[1].labels.tolist() == [10, 9, 2]
    schema, table = read(save(column([1, 2, 3], ["1,5", "2", "1,250"])))
    assert (schema.classes, table.labels.tolist()) == (None, [1.5, 2, 1.25])


def test_what_is_declared_is_taken_as_given(save):
    schema, table = read(save(CLEAN), classes=["Yes", "No"], columns={"AGE": ["45", "50", "61"]})
    assert (schema.classes, table.labels.tolist()) == (["yes", "no"], [0, 1, 1, 0])
    assert table.codes[:, 0].tolist() == [2, -1, 0, 1]
    with pytest.raises(ConfigError, match=r'line 3.*"south" is none of.*data\.columns'):
        read(save(CLEAN), columns={"ward": ["north", "na"]})
    with pytest.raises(ConfigError, match=r'line 3.*"no" is none of.*data\.classes'):
        read(save(CLEAN), classes=["yes", "maybe"])


def test_the_schema_covers_every_site(save):
    data = Data(name="table", label="outcome", drop=["id"])
    paths = [save(column("pq", "a"), "1.csv"), save(column("Qr", "b"), "2.csv")]
    schema = infer_schema(data, paths)
    assert (schema.columns, schema.classes) == ({"x": ["p", "q", "r"]}, ["a", "b"])
    with pytest.raises(ConfigError, match=r"1\.csv: it lacks.*data\.drop"):
        infer_schema(data, [paths[0], save(CLEAN)])


def test_groups_and_parts_are_numbered_by_value(save):
    text = "id,site,x,outcome\nB,10,1,a\n,9,2,b\n b ,10,3,a\n,2,4,b\na,9,5,a\n"
    schema, table = read(save(text), drop=[], group="ID", split="column", by="site")
    assert list(schema.columns) == ["x"]
    assert (table.groups.tolist(), table.parts.tolist()) == ([1, 2, 1, 3, 0], [2, 1, 2, 0, 1])
    with pytest.raises(ConfigError, match=r"line 5.*data\.by"):
        read(save(text.replace(",2,4", ",,4")), split="column", by="site")


def test_rows_to_predict_need_only_features_and_keep_their_identifiers(save):
    schema, _ = read(save(CLEAN))
    data = Data(name="table", drop=["id", "name"], group="family")
    path = save('ward,ID,note,age,body mass\n\nsouth,007,"a\nb",1,2\nnorth,08,,3,4\n')
    table = load_table(data, schema, path, labelled=False)
    assert table.identifiers.to_dict("list") == {"row": [3, 5], "ID": ["007", "08"]}
    assert (table.numbers.tolist(), table.labels) == ([[1, 2], [3, 4]], None)


def test_predictions_hold_no_formula_and_numbers_stay_numbers(tmp_path):
    identifiers = pd.DataFrame({"row": [2, 3, 4], "=id": ["@a", "007", "\r=1"]})
    columns = {"class": np.array(["-1+1", "+ve", "-1"]), "value": np.array([-1.5, 2, 0])}
    write_predictions(path := tmp_path / "out.csv", identifiers, columns)
    assert list(csv.reader(io.StringIO(path.read_bytes().decode(), newline=""))) == [
        ["\ufeffrow", "'=id", "class", "value"],
        ["2", "'@a", "'-1+1", "-1.5"],
        ["3", "007", "'+ve", "2.0"],
        ["4", "'\r=1", "-1", "0.0"],
    ]


NAMES = ["id", "age", "body mass", "ward", "outcome"]
HEADLESS = CLEAN.partition("\n")[2]


@pytest.mark.parametrize(
    ("content", "more"),
    [
        (HEADLESS, {}),
        (GERMAN.partition("\n")[2], {}),
        ("Ward list,,,,\n\n" + each_line(lambda line: line).partition("\n")[2], {}),
        (HEADLESS.replace("\n", ",,\n"), {}),
        (SAVED["reordered"].upper(), {}),
        ("a,b,c,d,e\n" + HEADLESS, {"header": 1}),
    ],
    ids=["plain", "semicolons", "title", "empty columns", "has a header", "renamed"],
)
def test_the_config_can_name_the_columns(save, content, more):
    check_is_clean(*read(save(content), reading={"names": NAMES, **more}))


def test_a_file_with_no_header_says_which_key_names_its_columns(save):
    with pytest.raises(ConfigError, match=r"list its columns in data\.reading\.names"):
        read(save(HEADLESS))
    with pytest.raises(ConfigError, match=r"line 1 has 5 cells, and data\.reading\.names has 4"):
        read(save(HEADLESS), reading={"names": NAMES[1:]})


@pytest.mark.parametrize("spelt", [("yes.", "no."), ("y", "n"), ("1", "0")])
def test_labels_that_one_site_spells_its_own_way_are_shown_with_their_sites(save, spelt):
    odd = CLEAN.replace("yes", spelt[0]).replace(",no\n", f",{spelt[1]}\n")
    data = Data(name="table", label="outcome", drop=["id"], predict="class")
    paths = [save(CLEAN, "a.csv"), save(CLEAN, "b.csv"), save(odd, "c.csv")]
    with pytest.raises(ConfigError) as error:
        infer_schema(data, paths)
    assert f'"{spelt[1]}", "{spelt[0]}" in {paths[2]}' in str(error.value)
    assert f'"no", "yes" in {paths[0]}, {paths[1]}' in str(error.value)
    declared = data.model_copy(update={"classes": ["no", "yes", *spelt]})
    assert len(infer_schema(declared, paths).classes) == 4


def test_in_one_file_the_column_of_sites_shows_who_spells_a_label_how(save):
    path = save("site,x,outcome\na,1,yes\na,2,no\nb,3,yes.\nb,4,no\n")
    with pytest.raises(ConfigError, match=r'"yes" in site a; "yes\." in site b'):
        read(path, drop=[], split="column", by="site")


def test_signs_and_sites_that_lack_a_class_are_no_misspelling(save):
    data = Data(name="table", label="outcome", drop=["id"])
    files = {"a": ("a+", "a-"), "b": ("a-", "a"), "c": ("<=5", "<=5"), "d": (">5", ">5")}
    paths = [save(column("12", labels), name) for name, labels in files.items()]
    assert len(infer_schema(data, paths).classes) == 5


def test_a_wide_table_is_read_in_few_chunks_and_a_wider_one_is_refused(save, monkeypatch):
    monkeypatch.setattr(table_text, "CHUNK_CELLS", 6)
    with table_files.open_sheet(save(CLEAN), Data().reading, {"outcome": ""}) as sheet:
        assert [chunk.shape for chunk in sheet.chunks] == [(4, 5)]
    check_is_clean(*read(save(CLEAN)))
    with pytest.raises(ConfigError, match="16,001 columns, and the limit is 16,000"):
        read(save(",".join(f"c{n}" for n in range(16_001)) + "\n"))
