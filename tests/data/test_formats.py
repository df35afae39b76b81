"""WebDataset, Parquet and described folders keep their labels, class names, splits and captions."""

import csv
import io
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from genk8s_trainers.config import Config, DataConfig
from genk8s_trainers.data import Item, PreparedData, Preparer, Source, open_data
from genk8s_trainers.data.images import PicturePreparer, labelled_items, parquet
from genk8s_trainers.data.prepare import Preparation
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import open_store
from tests.data.preparing import grey, prepare, write_files
from tests.data.test_sources import tarred, zipped
from tests.families.jump.reading import read as read_for_jump
from tests.support.painter import PAINTER
from tests.support.programs import invoke
from tests.support.training import train

CLASSES = ["cat", "dog"]
SPLITS = {"train": range(12), "val": range(12, 16)}


def caption(number):
    return f'Café {number}, "au lait";\nhot'


def rows(split):
    return [{"file_name": f"{n}.png", "label": CLASSES[n % 2], "text": caption(n)} for n in SPLITS[split]]


def in_class_folders(folder):
    for split, numbers in SPLITS.items():
        for n in numbers:
            stem = f"{split}/{CLASSES[n % 2]}/{n}"
            write_files(folder, {f"{stem}.png": grey(n), f"{stem}.txt": caption(n).encode() + b"\r\n"})


def write_shards(pattern, samples):
    pattern.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(str(pattern), maxcount=5, verbose=0) as writer:
        for sample in samples:
            writer.write(sample)


def as_webdataset(folder):
    for split, numbers in SPLITS.items():
        samples = ({"__key__": str(n), "png": grey(n), "cls": n % 2, "txt": caption(n)} for n in numbers)
        write_shards(folder / f"pets-{split}-%06d.tar", samples)
    write_files(folder, {"classnames.txt": b"cat\ndog\n", "cover.png": grey(99)})


def as_webdataset_with_json(folder):
    for split, numbers in SPLITS.items():
        notes = {n: {"label": n % 2, "class_name": CLASSES[n % 2], "caption": caption(n), "width": 4} for n in numbers}
        samples = ({"__key__": str(n), "png": grey(n), "json": notes[n]} for n in numbers)
        write_shards(folder / split / "%05d.tar", samples)
        pq.write_table(pa.table({"url": ["a"], "width": [4]}), folder / split / "00000.parquet")
        (folder / split / "00000_stats.json").write_text("{}")


def write_parquet(path, numbers, names=CLASSES, **columns):
    images = [{"bytes": grey(n), "path": f"{n}.png"} for n in numbers]
    table = datasets.Dataset.from_dict({"image": images, "label": [n % 2 for n in numbers], **columns})
    table = table.cast_column("image", datasets.Image()).cast_column("label", datasets.ClassLabel(names=names))
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(path, batch_size=3)


def as_parquet(folder):
    parts = {
        "train-00000-of-00002": range(7),
        "train-00001-of-00002": range(7, 12),
        "val-00000-of-00001": range(12, 16),
    }
    for name, numbers in parts.items():
        write_parquet(folder / f"data/{name}.parquet", numbers, text=list(map(caption, numbers)))
    write_files(folder, {"README.md": b"# Pets", "figure.png": grey(99)})


def with_jsonl(folder):
    for split, numbers in SPLITS.items():
        lines = "\r\n\r\n".join(map(json.dumps, rows(split)))
        write_files(folder / split, {f"{n}.png": grey(n) for n in numbers} | {"metadata.jsonl": lines.encode()})
    write_files(folder, {"cover.png": grey(99)})


def with_csv(folder):
    writer = csv.writer(text := io.StringIO(), delimiter=";")
    writer.writerows([["Our pets"], [], ["File Name", "Label", "Caption", "Split"]])
    for split in SPLITS:
        writer.writerows(
            [f"images\\{row['file_name'].upper()}", row["label"], row["text"], split] for row in rows(split)
        )
        writer.writerow([""] * 4)
    images = zipped({f"{n}.png": grey(n) for n in range(16)})
    write_files(folder, {"Metadata.CSV": text.getvalue().encode("utf-8-sig"), "images.zip": images})


FORMS = [in_class_folders, as_webdataset, as_webdataset_with_json, as_parquet, with_jsonl, with_csv]


def records(split):
    return sorted((int(each["pixels"][0, 0, 0]), int(each["label"]), each.get("caption")) for each in split.scan())


@pytest.mark.parametrize("write", FORMS)
def test_every_form_gives_the_same_records(write, location, tmp_path):
    write(folder := tmp_path / "form")
    for path in folder.rglob("*.*"):
        open_store(location).write(str(path.relative_to(folder)), path.read_bytes())
    data = prepare(location, tmp_path / "data", held_out=0.5)
    assert data.info["classes"] == CLASSES
    assert [records(data.train), records(data.held_out)] == [
        [(n, n % 2, caption(n)) for n in numbers] for numbers in SPLITS.values()
    ]
    in_class_folders(tmp_path / "plain")
    assert data.fingerprint == prepare(tmp_path / "plain", tmp_path / "reference").fingerprint


@pytest.mark.parametrize("family", ["randar", "vq", "ebm", "flowsr", "jump"])
def test_every_image_family_takes_every_form(family, tmp_path):
    settings = {"flowsr": ["model.num_classes=2"], "jump": ["diffusion.logsnr_end=-7"]}.get(family, [])
    fingerprints = set()
    for write in FORMS:
        write(source := tmp_path / write.__name__)
        result = invoke("prepare", family, source, "--out", f"{source}-out", "--preset", "tiny", "--json", *settings)
        report = json.loads(result.stdout)
        assert report["source"]["classes"] == [{"name": name, "train": 6, "held_out": 2} for name in CLASSES]
        assert report["contact_sheet"]
        fingerprints.add(report["fingerprint"])
    assert len(fingerprints) == 1
    assert {each["caption"] for each in PreparedData(report["out"]).train.scan()} == set(map(caption, range(12)))
    run = train(
        tmp_path / "run", f"data.path={report['out']}", "train.steps=1", *settings, family=family, preset="tiny"
    )
    assert run.training.state.step == 1


def test_batches_hold_captions_only_for_a_model_that_asks(tmp_path):
    as_parquet(source := tmp_path / "source")
    config = Config(data=DataConfig(path=str(source)))
    assert open_data(config, PicturePreparer()).train.batch(np.arange(2)).keys() == {"pixels", "label"}
    batch = open_data(config, PicturePreparer(captions=True)).train.batch(np.arange(2))
    assert batch["caption"] == [caption(int(value)) for value in batch["pixels"][:, 0, 0, 0]]
    config.data.captions = False
    with pytest.raises(UserError, match="have no captions"):
        open_data(config, PicturePreparer(captions=True))
    report = json.loads(invoke("prepare", PAINTER, source, "--out", tmp_path / "own", "--json").stdout)
    assert (report["train"], report["held_out"], report["info"]["classes"]) == (12, 4, CLASSES)


def test_a_preparer_of_ones_own_may_store_text(tmp_path):
    class Words(Preparer):
        kind = "words"

        def items(self, source):
            return [Item(word) for word in ("", "naïve", "猫")]

        def load(self, item):
            return [{"word": item.name, "length": np.array(len(item.name))}]

    batch = prepare(tmp_path, tmp_path / "data", Words()).train.batch(np.arange(3))
    assert dict(zip(batch["word"], batch["length"].tolist(), strict=True)) == {"": 0, "naïve": 5, "猫": 1}


def test_labels_keep_their_numbers_and_an_unlabelled_test_split_is_passed_over(tmp_path):
    write_parquet(tmp_path / "hub/train-00000-of-00001.parquet", range(4), ["zebra", "crane", "ant"])
    table = pq.read_table(tmp_path / "hub/train-00000-of-00001.parquet")
    unlabelled = table.set_column(1, table.schema.field(1), pa.array([-1] * 4))
    pq.write_table(unlabelled, tmp_path / "hub/test-00000-of-00001.parquet")
    data = prepare(tmp_path / "hub", tmp_path / "data")
    assert data.info["classes"] == ["zebra", "crane", "ant"]
    assert (records(data.train), len(data.held_out)) == ([(n, n % 2, None) for n in range(4)], 0)

    write_shards(tmp_path / "wds/%05d.tar", ({"__key__": str(n), "png": grey(n), "cls": n} for n in (10, 2)))
    data = prepare(tmp_path / "wds", tmp_path / "numbered")
    assert (data.info["classes"], records(data.train)) == (list(map(str, range(11))), [(2, 2, None), (10, 10, None)])
    (tmp_path / "wds/classes.txt").write_text("\n".join(["a", "crane", "crane", *"bcdefghi"]))
    assert prepare(tmp_path / "wds", tmp_path / "named").info["classes"][:4] == ["a", "crane (1)", "crane (2)", "b"]


def test_shards_are_not_classes_and_may_repeat_their_keys(tmp_path):
    samples = ({"__key__": str(n % 5), "png": grey(n), "depth.png": grey(99), "txt": str(n)} for n in range(12))
    write_shards(tmp_path / "wds/laion-%04d.tar", samples)
    data = prepare(tmp_path / "wds", tmp_path / "data")
    assert (data.info["classes"], records(data.train)) == (["."], [(n, 0, str(n)) for n in range(12)])
    assert {each[0] for each in records(prepare(tmp_path / "wds", tmp_path / "d", image_column="depth.png").train)} == {
        99
    }


def test_labels_in_a_bucket_cost_no_request_each(bucket, proxy, tmp_path):
    members = {f"{n}.{kind}": content for n in range(200) for kind, content in (("png", grey(n)), ("cls", b"1"))}
    open_store(bucket).write("wds/train-000.tar", tarred(members))
    requests = []
    proxy.rule = requests.append
    assert len(labelled_items(Source(f"{bucket}/wds"))[0]) == 200
    assert 0 < len(requests) < 10


def test_each_row_group_is_read_once_although_they_do_not_all_fit(tmp_path, monkeypatch):
    write_parquet(tmp_path / "hub/train.parquet", range(120))
    monkeypatch.setattr(parquet, "BUNDLE_BYTES", 2000)
    reads, images = [], parquet._Table.images
    monkeypatch.setattr(parquet._Table, "images", lambda table, group: reads.append(group) or images(table, group))
    preparation = Preparation(preparer := PicturePreparer(), str(tmp_path / "hub"), DataConfig())
    assert len({item.bundle for item in preparation.items}) > 4
    assert sorted(int(preparer.load(item)[0]["pixels"][0, 0, 0]) for item in preparation.items) == list(range(120))
    assert sorted(reads) == list(range(40))


def test_unclear_columns_are_refused_with_the_setting(tmp_path):
    images = [{"bytes": grey(n), "path": None} for n in range(4)]
    columns = {"before": images, "after": images[::-1], "fine_label": [0, 1, 2, 3], "coarse_label": [0, 0, 1, 1]}
    pq.write_table(pa.table(columns), source := tmp_path / "set.parquet")
    with pytest.raises(UserError, match=r"before, after.*data\.image_column"):
        prepare(source, tmp_path / "data")
    with pytest.raises(UserError, match=r"fine_label, coarse_label.*data\.label_column"):
        prepare(source, tmp_path / "data", image_column="after")
    with pytest.raises(UserError, match="coarse_label"):
        prepare(source, tmp_path / "data", image_column="after", label_column="coarse_lable")
    data = prepare(source, tmp_path / "data", image_column="after", label_column="coarse_label")
    assert records(data.train) == [(0, 1, None), (1, 1, None), (2, 0, None), (3, 0, None)]


IMAGES = {f"{n}.png": grey(n) for n in range(4)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.jsonl", b'{"file_name": "0.png", "text": "a"}\n{"file', r"Line 2 of metadata\.jsonl"),
        ("metadata.jsonl", b'{"file_name": "0.png", "label": [1, 2]}', "not one class"),
        ("metadata.csv", b"file_name,text\n0.png,a cat, asleep\n", r"line 2 of metadata\.csv.*double quotes"),
        ("metadata.csv", "file_name,text\n0.png,café\n".encode("cp1252"), "Save it as UTF-8"),
        ("metadata.csv", b"photo_ref;label\n0.png;cat\n", r"data\.image_column"),
        ("metadata.csv", b"file_name,label\n0.png,cat\n0.png,dog\n", "a second label"),
        ("metadata.csv", b"file_name,label\n0.png,cat\n", "3 images without a label"),
        ("metadata.csv", b"file_name,split\n0.png,fold 3\n", "has the split 'fold 3'"),
        ("metadata.csv", b"file_name,text\na.png,a\nb.png,b\n", r"listed in metadata\.csv, but is not there"),
        ("metadata.csv", b"file_name,label\n", "has no rows"),
        ("train.parquet", b"PAR1 and no more", "not a whole Parquet"),
    ],
    ids=range(11),
)
def test_bad_descriptions_are_refused_with_the_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(write_files(tmp_path / "source", IMAGES | {name: content}), tmp_path / "data")


@pytest.mark.parametrize(
    ("files", "captions"),
    [
        ({"0.TXT": b"\xef\xbb\xbfa", "1.png.txt": b"b", "2.caption": b"c", "notes.txt": b"x"}, ["a", "b", "c", ""]),
        ({"metadata.csv": b"image,caption\n0,a\n0,b\n/home/me/1.png,c\n"}, ["a\nb", "c", "", ""]),
        ({f"{n}.txt": b"0 0.5 0.5 0.1 0.2\n1 0.1 0.1 0.1 0.1\n" for n in range(4)}, [None] * 4),
    ],
    ids=["beside", "repeated rows", "boxes"],
)
def test_captions_as_people_save_them(files, captions, tmp_path):
    data = prepare(write_files(tmp_path / "source", IMAGES | files), tmp_path / "data")
    assert [each[2] for each in records(data.train)] == captions


def test_typed_labels_in_another_case_or_marked_as_missing_add_no_class(tmp_path):
    table = b"file_name,label\n0.png,cat\n1.png, Cat \n2.png,N/A\n3.png,dog\n4.png,cat\n"
    source = write_files(tmp_path / "source", IMAGES | {"4.png": grey(4), "metadata.csv": table})
    data = prepare(source, tmp_path / "data")
    assert data.info["classes"] == CLASSES
    assert records(data.train) == [(0, 0, None), (1, 0, None), (3, 1, None), (4, 0, None)]


def test_jump_still_reads_a_table_that_is_called_metadata(tmp_path):
    write_files(tmp_path, {"metadata.csv": b"visits,sales\n1,2\n5,3\n", "plot.png": grey(1)})
    assert read_for_jump(tmp_path)[1].tolist() == [[1, 2], [5, 3]]
