"""Tables as people save them."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.about import About
from genk8s_trainers.families.jump.data_config import TableConfig
from genk8s_trainers.families.jump.results import as_csv
from genk8s_trainers.families.jump.sources.binary_tables import read_array
from genk8s_trainers.families.jump.sources.text_tables import read_text_table
from tests.families.jump.reading import read

NAMES, VALUES = ["a", "café", "c"], [[0, 1.5, 2], [1200, 0, 3], [7, 0.25, 0]]
CLEAN = "a,café,c\n0,1.5,2\n1200,0,3\n7,0.25,0\n"
SAVED = {
    "clean": CLEAN,
    "bom, crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16, tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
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
    "total and note": "who,a,café,c\nx,0,1.5,2\ny,1200,0,3\nz,7,0.25,0\nTotal,1207,1.75,5\nSource: a survey\n",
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
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", r"row 3, column 3 \('c'\): the value is missing"),
        ("a,b\n1,x\n3,4\n5,6\n", r"row 2, column 2 \('b'\): 'x' is not a number"),
        ("a,b\nkg,m\n1,2\n3,4\n", r"row 2, column 1 \('a'\): 'kg' is not a number"),
        ("a,b\n1,$2\n3,$4\n", r"row 2, column 2 \('b'\): '\$2' is not a number"),
        ("a,b\n1,2\n3,1e400\n", "row 3, column 2 .* too large"),
        ("a;b\n1,5;2\n3;4.5\n", "row 3, column 2 .* another decimal mark"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3: it has more cells"),
        ("k,a,b\nx,1,2\nTotal,1,2\ny,3,4\n", "row 3: 'Total' looks like"),
        ("a,b\nx,y\nz,w\n", "no column of numbers"),
        ("a,b\n", "no row of numbers"),
        ("\n\n", "is empty"),
        (b"PK\x03\x04", "Save it as CSV"),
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
    content = as_csv(sparse.csr_array(values), About("table", [len(names)], names), range(len(values)))
    table = read_text_table("samples.csv", content, TableConfig())
    assert (table.names, table.values.toarray().tolist()) == (names, values.tolist())


def test_a_name_that_would_run_as_a_formula_is_written_as_text():
    names = ["=1+1", "+a", "-b", "@c", " =d", "e=f", "g,h"]
    content = as_csv(sparse.csr_array(np.ones((1, 7))), About("table", [7], names), [0])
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


@pytest.mark.parametrize("name", ["Total Result", "Gesamtergebnis", "Total sales", "Sales total"])
def test_a_last_row_named_as_a_total_is_left_out(tmp_path, name):
    rows = [*labelled(r5="Total Recall", r39="Summer"), [name, 900, 800, 700]]
    assert read_text(tmp_path, lines(rows))[1] == COUNTS


def test_a_last_row_of_sums_is_left_out_whatever_its_label(tmp_path):
    sums = np.sum(COUNTS, 0).tolist()
    for rows in ([*labelled(), ["", *sums]], [*labelled(), ["Alle", *sums]], [*COUNTS, sums]):
        assert read_text(tmp_path, lines(rows))[1] == COUNTS
    assert read_text(tmp_path, lines([*COUNTS, [900, 800, 700]]))[1] == [*COUNTS, [900, 800, 700]]


def test_falling_years_beside_an_id_are_names(tmp_path):
    content = "id,2023,2022,2021\n" + lines([at, *row] for at, row in enumerate(COUNTS))
    assert read_text(tmp_path, content) == (["2023", "2022", "2021"], COUNTS)


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "index"])
def test_the_index_of_joined_tables_is_left_out(tmp_path, name):
    header, body = f"{name},a,b,c\n", lines([at, *row] for at, row in enumerate(COUNTS))
    (tmp_path / "1.csv").write_text(header + body)
    (tmp_path / "2.csv").write_text(header + lines([3 * at, *row] for at, row in enumerate(COUNTS)))
    assert read(tmp_path)[1].tolist() == COUNTS * 2
    assert read_text(tmp_path, header + body * 2) == (["a", "b", "c"], COUNTS * 2)
    assert read_text(tmp_path, "hour" + header.removeprefix(name) + body * 2)[0] == ["hour", "a", "b", "c"]
