"""Tables as people save them."""

import datetime
import gzip
import io
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump import FAMILY
from genk8s_trainers.families.jump.data_config import JumpDataConfig, TableConfig
from genk8s_trainers.families.jump.metadata import DataMetadata
from genk8s_trainers.families.jump.outputs import as_csv
from genk8s_trainers.families.jump.prepare import JumpPreparer
from genk8s_trainers.families.jump.sources.binary_tables import read_array
from genk8s_trainers.families.jump.sources.text_tables import read_table
from tests.families.jump.reading import read

NAMES, VALUES = ["a", "café", "c"], [[0, 1.5, 2], [1200, 0, 3], [7, 0.25, 0]]
CLEAN = "a,café,c\n0,1.5,2\n1200,0,3\n7,0.25,0\n"
SAVED = {
    "clean": CLEAN,
    "bom, crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "dates": "a,day,café,c\n0,31.01.2024,1.5,2\n1200,01.02.2024,0,3\n7,02.02.2024,0.25,0\n",
    "repeated header": CLEAN.replace("\n7", "\na,café,c\n7"),
    "gzip": gzip.compress(CLEAN.encode()),
    "decimal commas": "a;café;c\n0;1,5;2\n1.200;0;3\n7;0,25;0\n",
    "quoted": '"a","café","c"\n"0","1.5","2"\n"1,200","0","3"\n"7","0.25","0"',
    "declared": "sep=|\n" + CLEAN.replace(",", "|"),
    "title": "Sales, March\n\n" + CLEAN,
    "padded title, empty rows": "Sales 2024,,\n,,\n" + CLEAN.replace("\n1200", "\n,,\n\n1200") + ",,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "empty column": "a,café,later,c\n0,1.5,,2\n1200,0,,3\n7,0.25,,0\n",
    "id and text": 'user_id,a,note,café,c\n9,0,"x, y",1.5,2\n4,1200,,0,3\n5,7,z,0.25,0\n',
    "pandas' index": ",a,café,c\n0,0,1.5,2\n1,1200,0,3\n2,7,0.25,0\n",
    "R's row names": "a\tcafé\tc\nx\t0\t1.5\t2\ny\t1200\t0\t3\nz\t7\t0.25\t0\n",
    "labels": "who,a,café,c\nx,0,1.5,2\ny,1200,0,3\nz,7,0.25,0\n",
    "numpy's savetxt": "# a café c\n0e0 1.5e0 2e0\n1.2e3 0e0 3e0\n7e0 2.5e-1 0e0\n",
}


def read_text(folder, content, *overrides):
    (folder / "T.CSV").write_bytes(content if isinstance(content, bytes) else content.encode())
    info, rows = read(folder / "T.CSV", *overrides)
    return info["names"], rows.tolist()


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read_text(tmp_path, SAVED[form]) == (NAMES, VALUES)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Title\n\na,b\n1,2\n3,-4\n", r"row 5, column 2 \('b'\): the value is -4, below 0"),
        ("a,b\n1,2\n3,\n5,6\n", r"row 3, column 2 \('b'\): the value is missing"),
        ("a,b\n1,NA\n3,NA\n5,6\n", r"row 2, column 2 \('b'\): the value is missing"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "row 3: it has more or fewer cells"),
        ("a,b\n1,x\n3,4\n5,6\n", r"row 2, column 2 \('b'\): 'x' is not a number"),
        ("a,b\nkg,m\n1,2\n3,4\n", r"row 2, column 1 \('a'\): 'kg' is not a number"),
        ("a,b\n1,$2\n3,$4\n", r"row 2, column 2 \('b'\): '\$2' is not a number"),
        ("a,b\n1,2\n3,1e400\n", "row 3, column 2 .* too large"),
        ("a;b\n1,5;2\n3;4.5\n", "row 3, column 2 .* another decimal mark"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3: it has more or fewer cells"),
        ("k,a,b\nx,1,2\ny,3,4\nSubtotal,4,6\nz,3,4\n", "row 4: 'Subtotal' holds the sums"),
        ("k,a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "row 4: 'Total' holds the sums"),
        ("a,b\n1,2\n3,4\nSource: a survey\n", "row 4: .*\nRemove it if it is a note"),
        ("k,a,b\nx,1,2\ny,3,4\nz,,\n", "row 4, column 2 .* is missing"),
        ("a,b\n1,2 kg\n3,4 kg\n", "row 2, column 2 .* '2 kg' is not a number"),
        ('k,a\n"x\ny",1\n\n \nz,-2\n', "row 5, column 2"),
        ('a,k\n1,x\n2,"y\n', "row 3: a quote opens"),
        ("1,2\n3,0,5\n6,9,8\n4,1,1\n", "row 1: it has more or fewer cells"),
        ("x,5\n3,0\n6,9\n", "Row 1 .* could be column names or values"),
        ("a,b\nx,y\nz,w\n", "no column of numbers"),
        ("a,b\n", "no row of numbers"),
        ("\n\n", "is empty"),
        (b"PK\x03\x04", "cannot be read as a workbook"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(tmp_path, content, words):
    with pytest.raises(UserError, match=words):
        read_text(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "setting", "expected"),
    [
        ("a;b\n1.250;2\n3;4\n", "decimal=comma", (["a", "b"], [[1250, 2], [3, 4]])),
        ("a;b\n1,250;2\n3;4\n", "decimal=comma", (["a", "b"], [[1.25, 2], [3, 4]])),
        ("x\n1,5\n2,25\n3,5\n", "separator=semicolon", (["x"], [[1.5], [2.25], [3.5]])),
        ("1,5\n2,25\n", "separator=comma", ([], [[1, 5], [2, 25]])),
        ("2019,2020,2021\n5,0,2\n1,1,7\n", "header=true", (["2019", "2020", "2021"], [[5, 0, 2], [1, 1, 7]])),
        ("a\tb\n1.250\t980\n12\t2.400\n", "decimal=comma", (["a", "b"], [[1250, 980], [12, 2400]])),
        ("Anzahl\n1.250\n980\n", "decimal=comma", (["Anzahl"], [[1250], [980]])),
        ("2023,2022,2021\n5,0,2\n1,1,7\n", "header=true", (["2023", "2022", "2021"], [[5, 0, 2], [1, 1, 7]])),
        ("2020,2023,2010\n5,0,2\n1,1,7\n", "header=true", (["2020", "2023", "2010"], [[5, 0, 2], [1, 1, 7]])),
        ("shop_id,a\n1,2\n1,3\n", "ignore=", None),
    ],
)
def test_an_ambiguous_table_names_the_setting_that_decides(tmp_path, content, setting, expected):
    with pytest.raises(UserError, match=f"data.table.{setting}"):
        read_text(tmp_path, content)
    if expected:
        assert read_text(tmp_path, content, f"data.table.{setting}") == expected
    else:
        assert read_text(tmp_path, content, "data.table.ignore=shop_id") == (["a"], [[2], [3]])
        assert read_text(tmp_path, content, "data.table.keep=shop_id")[0] == ["shop_id", "a"]


@given(arrays(np.float32, st.tuples(st.integers(1, 5), st.integers(1, 4)), elements=st.integers(0, 10**6).map(float)))
def test_what_is_written_reads_back(values):
    names = [f"x{column}" for column in range(values.shape[1])]
    content = as_csv(sparse.csr_array(values), DataMetadata("table", [len(names)], names), range(len(values)))
    table = read_table("samples.csv", content, JumpDataConfig())
    assert (table.names, table.values.toarray().tolist()) == (names, values.tolist())


def test_a_name_that_would_run_as_a_formula_is_written_as_text():
    names = ["=1+1", "+a", "-b", "@c", " =d", "e=f", "g,h"]
    content = as_csv(sparse.csr_array(np.ones((1, 7))), DataMetadata("table", [7], names), [0])
    assert content.decode().splitlines()[0] == "'=1+1,'+a,'-b,'@c,' =d,e=f,\"g,h\""


def test_binary_tables(tmp_path):
    values = np.array(VALUES)
    np.save(tmp_path / "t.npy", np.asfortranarray(values))
    np.savez_compressed(tmp_path / "dense.npz", values)
    sparse.save_npz(tmp_path / "sparse.npz", sparse.coo_matrix(values))
    columns = {"id": [7, 3, 5], "who": ["x", "y", "z"], "a": values[:, 0], "café": ["1.5", "0", ".25"], "c": [2, 3, 0]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    for path in tmp_path.iterdir():
        info, rows = read(path)
        assert (info["names"], rows.tolist()) == (NAMES if path.suffix == ".parquet" else [], VALUES)
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(UserError, match="not a whole"):
            read(path)


def test_bad_binary_tables(tmp_path):
    pyarrow.parquet.write_table(pa.table({"a": [1, 2], "b": [3, None]}), tmp_path / "null.parquet")
    sparse.save_npz(tmp_path / "negative.npz", sparse.csc_array([[0, 1], [0, 0], [-2, 0]]))
    sparse.save_npz(tmp_path / "wide.npz", sparse.csr_array((1, 10**9)))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "cube.npy", np.ones((2, 2, 2)))
    for name, words in {
        "null.parquet": r"row 2, column 2 \('b'\): the value is missing",
        "negative.npz": "row 3, column 1: the value is -2",
        "wide.npz": "1,000,000 columns",
        "objects.npy": "could run code",
        "cube.npy": "rows by columns",
    }.items():
        with pytest.raises(UserError, match=words):
            read(tmp_path / name)


def test_a_sparse_table_is_never_made_dense():
    sparse.save_npz(file := io.BytesIO(), sparse.eye_array(200_000, format="csr"))
    assert read_array("eye.npz", file.getvalue(), TableConfig()).values.nnz == 200_000


def test_a_folder_holds_the_parts_of_one_table_and_strays(tmp_path):
    for name, content in {"1.csv": CLEAN, "2.csv": SAVED["title"], "notes.txt": "Hello", "._1.csv": "\0"}.items():
        (tmp_path / name).write_text(content)
    assert read(tmp_path)[1].tolist() == VALUES * 2
    (tmp_path / "3.csv").write_text("x,y\n1,2\n")
    with pytest.raises(UserError, match="not parts of one table"):
        read(tmp_path)


COUNTS = np.random.default_rng(0).poisson(3, (40, 3)).tolist()


def lines(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def labelled(**labels):
    return [["n", "a", "b", "c"], *([labels.get(f"r{at}", f"item{at}"), *row] for at, row in enumerate(COUNTS))]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("0\n0\n3\n0\n", [[0], [3], [0]]),
        ("0,1,2\n0,1,2\n5,0,0\n", [[0, 1, 2], [5, 0, 0]]),
        ("0,1,2,\n0,1,2,\n5,0,0,\n", [[0, 1, 2], [5, 0, 0]]),
        ("a,1\n5,1\n6,2\na,1\n7,3\n", [[5, 1], [6, 2], [7, 3]]),
    ],
)
def test_only_a_header_with_a_word_is_skipped_where_it_repeats(tmp_path, content, expected):
    assert read_text(tmp_path, content, "data.table.header=true")[1] == expected


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("later", [{}, {"r6": 'pipe 12"'}, {"r30": 'pipe 12"'}, {"r30": '"Other'}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_stray_quote_is_refused_with_its_row(tmp_path, separator, later, order):
    with pytest.raises(UserError, match="row 7: a quote opens"):
        read_text(tmp_path, lines((row[::order] for row in labelled(r5='"Big one', **later)), separator))


@pytest.mark.parametrize("separator", "\t,;")
def test_quoted_line_breaks_and_inch_marks_are_read(tmp_path, separator):
    rows = labelled(r5='"Big, red, old, fine\none"', r9='pipe 12"', r39='"a\n\nb"')
    assert read_text(tmp_path, lines(rows, separator).rstrip())[1] == COUNTS


@pytest.mark.parametrize("name", ["Total", "Sum", "Gesamtergebnis", "Total Recall", "Sales total"])
def test_no_row_is_left_out_for_its_label(tmp_path, name):
    rows = [*labelled(r5=name), [name, 900, 800, 700]]
    assert read_text(tmp_path, lines(rows))[1] == [*COUNTS, [900, 800, 700]]


def test_a_last_row_of_sums_is_left_out_whatever_its_label(tmp_path):
    sums = np.sum(COUNTS, 0).tolist()
    for rows in (
        [*labelled(), ["", *sums]],
        [*labelled(), ["Alle", *sums]],
        [*COUNTS, sums],
        [*COUNTS, ["Total", *sums[1:]]],
    ):
        assert read_text(tmp_path, lines(rows))[1] == COUNTS
    assert read_text(tmp_path, lines([*COUNTS, [900, 800, 700]]))[1] == [*COUNTS, [900, 800, 700]]


def test_falling_years_next_to_an_id_are_names(tmp_path):
    content = "id,2023,2022,2021\n" + lines([at, *row] for at, row in enumerate(COUNTS))
    assert read_text(tmp_path, content) == (["2023", "2022", "2021"], COUNTS)
    assert read_text(tmp_path, "Unit:,tonnes,,\n" + content) == (["2023", "2022", "2021"], COUNTS)


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "index"])
def test_the_index_of_joined_tables_is_left_out(tmp_path, name):
    header, body = f"{name},a,b,c\n", lines([at, *row] for at, row in enumerate(COUNTS))
    (tmp_path / "1.csv").write_text(header + body)
    (tmp_path / "2.csv").write_text(header + lines([3 * at, *row] for at, row in enumerate(COUNTS)))
    assert read(tmp_path)[1].tolist() == COUNTS * 2
    assert read_text(tmp_path, header + body * 2) == (["a", "b", "c"], COUNTS * 2)
    assert read_text(tmp_path, "hour" + header.removeprefix(name) + body * 2)[0] == ["hour", "a", "b", "c"]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le", "shift_jis"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding):
    content = lines([["Продажи", "Заказы", "Дни"], *COUNTS] if encoding != "utf-16-le" else labelled()).encode(encoding)
    with pytest.raises(UserError, match=r"not text in the encoding UTF-8.* data\.encoding="):
        read_text(tmp_path, content)
    names = ["a", "b", "c"] if encoding == "utf-16-le" else ["Продажи", "Заказы", "Дни"]
    assert read_text(tmp_path, content, f"data.encoding={encoding}") == (names, COUNTS)


@pytest.mark.parametrize(
    "override",
    ["data.encoding=rot13", "data.encoding=klingon", "model.base_dim=1e9", "model.num_layers=1e6", "eval.count=1e12"],
)
def test_an_absurd_setting_is_refused_with_the_config(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        FAMILY.resolve("tiny", None, [override])


def test_the_recipe_of_version_1_is_kept_until_a_new_setting_is_used():
    """The recipe decides the identity of prepared data, by which a run finds them again."""
    stored = {
        "table": {"separator": None, "decimal": None, "header": None, "ignore": [], "keep": []},
        "text": {"column": None, "min_df": None, "max_df": 0.8, "max_words": 65536, "stop_words": True},
        "image_size": 32,
        "layout": "table",
    }
    assert json.dumps(JumpPreparer(JumpDataConfig()).recipe()) == json.dumps(stored)
    JumpPreparer(JumpDataConfig()).check_recipe(stored, "DATA")
    for settings in (JumpDataConfig(encoding="cp1251"), JumpDataConfig(table=TableConfig(sheet="B"))):
        assert JumpPreparer(settings).recipe() != stored
        with pytest.raises(UserError, match="was prepared with"):
            JumpPreparer(settings).check_recipe(stored, "DATA")


def test_booleans_are_0_and_1(tmp_path):
    assert read_text(tmp_path, "a,sold\n5,TRUE\n2,false\n4,True\n") == (["a", "sold"], [[5, 1], [2, 0], [4, 1]])


@pytest.mark.parametrize(
    ("name", "first", "step"),
    [
        ("x", 20240101, 0),
        ("x", 202401, 0),
        ("x", 1706659200, 3600),
        ("x", 45300, 7),
        ("order_date", 31012024, 0),
        ("Year", 2024, 0),
    ],
)
def test_a_date_written_as_a_number_is_not_taken_for_a_count(tmp_path, name, first, step):
    content = lines([["a", name, "b", "c"], *([a, first + step * at, b, c] for at, (a, b, c) in enumerate(COUNTS))])
    with pytest.raises(UserError, match=f"'{name}' .* looks like dates"):
        read_text(tmp_path, content)
    assert read_text(tmp_path, content, f"data.table.ignore={name}") == (["a", "b", "c"], COUNTS)
    assert read_text(tmp_path, content, f"data.table.keep={name}")[1][0][1] == np.float32(first)


def test_large_counts_are_not_taken_for_dates(tmp_path):
    rows = np.random.default_rng(0).integers(30_001, 60_000, (40, 2)).tolist()
    assert read_text(tmp_path, lines([["updates", "visits"], *rows]))[1] == rows


def test_the_types_of_parquet(tmp_path):
    columns = {
        "day": [datetime.date(2024, 1, day) for day in (1, 5, 9)],
        "took": [datetime.timedelta(days) for days in (1, 5, 9)],
        "tags": [[1], [], [2]],
        "sold": [True, False, True],
        "price": pa.array(["1.250", "0", "2"]).cast(pa.decimal128(6, 3)),
        "size": pa.array([4, 4, 7]).dictionary_encode(),
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    info, rows = read(tmp_path)
    assert (info["names"], rows.tolist()) == (["sold", "price", "size"], [[1, 1.25, 4], [0, 0, 4], [1, 2, 7]])


def write_workbook(path, **sheets):
    """The least that a spreadsheet opens. A date is a count of days whose style has a date's format."""

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        if isinstance(value, datetime.date):
            return f'<c s="1"><v>{(value - datetime.date(1899, 12, 30)).days}</v></c>'
        return f'<c t="b"><v>{value:d}</v></c>' if isinstance(value, bool) else f"<c><v>{value}</v></c>"

    kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    listed = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    links = "".join(f'<Relationship Id="{n}" Type="{kinds}/worksheet" Target="worksheets/{n}.xml"/>' for n in sheets)
    main = f'<Relationship Id="a" Type="{kinds}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{kinds}"><sheets>{listed}</sheets></workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        book.writestr(
            "xl/styles.xml", '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs></styleSheet>'
        )
        for name, rows in sheets.items():
            body = rows if isinstance(rows, str) else "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{body}</sheetData></worksheet>")
    return path


def test_a_workbook_reads_as_its_csv_does(tmp_path):
    day = datetime.date(2024, 1, 31)
    body = [[7, day, 1.125, True, "3"], [], [3, day, 1200, False, 0], [5, day, 0, True, 2]]
    write_workbook(tmp_path / "T.XLSX", Empty=[], Sales=[[], ["Sales 2024"], [], ["id", "when", *NAMES], *body])
    (tmp_path / "~$T.XLSX").write_bytes(b"lock")
    for overrides in ([], ["data.table.decimal=comma"]):
        info, rows = read(tmp_path, *overrides)
        assert (info["names"], rows.tolist()) == (NAMES, [[1.125, 1, 3], [1200, 0, 0], [0, 1, 2]])
    (tmp_path / "export.csv").write_text(CLEAN)
    assert read(tmp_path)[1].tolist() == VALUES


def test_a_workbook_of_several_sheets_needs_a_choice(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", A=[NAMES, *VALUES], B=[[], ["x"], [1], [-2]])
    assert read(path, "data.table.sheet=A")[1].tolist() == VALUES
    for overrides, words in [
        ([], "several sheets: 'A', 'B'"),
        (["data.table.sheet=B"], "row 4, column 1"),
        (["data.table.sheet=C"], "Unknown sheet"),
    ]:
        with pytest.raises(UserError, match=words):
            read(path, *overrides)


@pytest.mark.parametrize("content", ["n\n4\n2\n", "n,\n4,\n2,\n", "sep=;\nn\n4\n2\n", "Sales\n\nn\n4\n2\n"])
def test_a_single_column_keeps_its_name(tmp_path, content):
    assert read_text(tmp_path, content) == (["n"], [[4], [2]])


@pytest.mark.parametrize("title", ["sep=,", "Sales", "Unit:,tonnes,"])
def test_a_title_above_a_table_without_names_is_no_header(tmp_path, title):
    assert read_text(tmp_path, f"{title}\n{lines(VALUES)}") == ([], VALUES)
