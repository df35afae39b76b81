"""Texts, ratings and images, in small files with the layouts of the published sets."""

import gzip
import pickle
import shutil
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image
from scipy import sparse

from genk8s_trainers.errors import UserError
from tests.families.jump.reading import read

TEXTS = ["The café sells apples, apples.", "A cafe and pears", "Pears or apples?", "Nothing rare"]
WORDS, COUNTS = ["apples", "cafe", "pears"], [[2, 1, 0], [0, 1, 1], [1, 0, 1], [0, 0, 0]]
PIXELS = np.random.default_rng(0).integers(256, size=(3, 3, 32, 32), dtype=np.uint8)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def assert_bags(path, layout, *overrides):
    info, rows = read(path, *overrides)
    assert (info["form"], info["layout"], info["names"], rows.tolist()) == ("documents", layout, WORDS, COUNTS)


def test_a_folder_of_texts(tmp_path):
    encodings = ("utf-8-sig", "utf-8", "utf-8-sig", "utf-8")
    files = {f"{n}.TXT": text.encode(encoding) for n, (text, encoding) in enumerate(zip(TEXTS, encodings, strict=True))}
    assert_bags(write(tmp_path, files | {"README.md": "apples"}), "texts")
    with pytest.raises(UserError, match=r"data\.text\.min_df"):
        read(tmp_path, "data.text.min_df=3")


def test_texts_in_another_encoding_are_refused_until_it_is_named(tmp_path):
    write(tmp_path, {f"{n}.txt": text.encode("cp1252") for n, text in enumerate(TEXTS)})
    with pytest.raises(UserError, match=r"0\.txt is not text in the encoding UTF-8"):
        read(tmp_path)
    assert_bags(tmp_path, "texts", "data.encoding=cp1252")


def test_a_column_of_texts(tmp_path):
    write(tmp_path, {"t.csv": "Reviews\nid;body\n" + "".join(f'{n};"{text}\n"\n' for n, text in enumerate(TEXTS))})
    assert_bags(tmp_path, "texts", "data.text.column=body")
    with pytest.raises(UserError, match="Did you mean 'body'"):
        read(tmp_path, "data.text.column=Body")
    with pytest.raises(UserError, match="row 2: it has more"):
        read(write(tmp_path, {"t.csv": "body\n" + "apples, pears\n" * 9}), "data.text.column=body")


def test_nips(tmp_path):
    papers = "id,year,paper_text\n" + "".join(f'{n},1987,"{text}"\n' for n, text in enumerate(TEXTS))
    archive = zipped(tmp_path / "nips-papers.zip", {"papers.csv": papers, "authors.csv": "id,name\n1,x\n"})
    assert_bags(archive, "nips", "data.text.min_df=2")


def test_newsgroups_lose_headers_quotes_and_signatures(tmp_path):
    post = "From: apples\nSubject: pears\n\nAnn writes: cafe\n> pears\n{}\n--\napples"
    files = {f"20news-bydate-train/sci.med/{n}": post.format(text).encode("latin-1") for n, text in enumerate(TEXTS)}
    archive = shutil.make_archive(tmp_path / "20news-bydate", "gztar", write(tmp_path / "raw", files))
    assert_bags(archive, "20news", "data.text.min_df=2")


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_originals_counts_and_vocabulary(tmp_path, protocol):
    sparse.save_npz(tmp_path / "20news-bydate_all.npz", sparse.csr_matrix(COUNTS))
    sparse.save_npz(tmp_path / "20news-bydate_test.npz", sparse.csr_matrix(COUNTS[:1]))
    vocabulary = {"pears": np.int64(2), "apples": np.int64(0), "cafe": 1}
    assert_bags(write(tmp_path, {"20news-bydate_vocab.pkl": pickle.dumps(vocabulary, protocol)}), "words")


def test_a_pickle_is_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    write(tmp_path, {"data_batch_1": pickle.dumps({"data": PIXELS.reshape(3, -1), "labels": Touch()})})
    with pytest.raises(UserError, match=r"io\.open.* could run code"):
        read(tmp_path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1)[2:])
def test_a_cifar_batch_in_any_binary_protocol(tmp_path, protocol):
    content = pickle.dumps({"data": PIXELS.reshape(3, -1), "labels": [1, 2, 3]}, protocol)
    assert np.array_equal(read(write(tmp_path, {"data_batch_1": content}))[1], PIXELS)
    with pytest.raises(UserError, match="not a whole pickle"):
        read(write(tmp_path, {"data_batch_1": content[:-50]}))


@pytest.mark.parametrize(
    "files",
    [
        {"ml-1m/ratings.dat": "1::3::5::9\n3::1::2.5::9\n", "ml-1m/users.dat": "1::F", "ml-1m/README": "x"},
        {"ml-20m/ratings.csv": "userId,movieId,rating,timestamp\r\n1,3,5,9\r\n3,1,2.5,9\r\n", "ml-20m/tags.csv": "x"},
    ],
)
def test_movielens(tmp_path, files):
    info, rows = read(zipped(tmp_path / "ml.zip", files))
    assert (info["form"], rows.tolist()) == ("ratings", [[0, 0, 5], [0, 0, 0], [2.5, 0, 0]])


def test_a_bad_rating_is_refused_with_its_row(tmp_path):
    with pytest.raises(UserError, match="row 2"):
        read(write(tmp_path, {"ratings.dat": "1::3::5::9\n3::1::-2::9\n"}))


def test_mnist_packed_and_unpacked_counts_once(tmp_path):
    content = struct.pack(">4I", 2051, 2, 28, 28) + bytes([7] * 784 + [200] * 784)
    files = {"train-images-idx3-ubyte": content, "train-images-idx3-ubyte.gz": gzip.compress(content)}
    info, images = read(write(tmp_path, files | {"train-labels-idx1-ubyte": b"x"}))
    assert (info["shape"], images.mean((1, 2, 3)).tolist()) == ([1, 32, 32], [7, 200])
    with pytest.raises(UserError, match="not a whole MNIST"):
        read(write(tmp_path / "cut", {"train-images-idx3-ubyte": content[:-1]}))


def test_cifar_in_both_versions(tmp_path):
    flat = PIXELS.tobytes()
    # As Python 2 wrote it, with the array's bytes as a string.
    state = b"(K\x01K\x03M\x00\x0c\x86cnumpy\ndtype\nU\x02u1\x85R\x89T" + struct.pack("<I", len(flat)) + flat + b"tb"
    python2 = b"\x80\x02}q\x01(U\x04datacnumpy.core.multiarray\n_reconstruct\n)R" + state + b"U\x06labels](K\x01eu."
    binary = b"".join(b"\x01" + image.tobytes() for image in PIXELS)
    for name, content in {"data_batch_1": python2, "data_batch_1.bin": binary}.items():
        folder = write(tmp_path / f"{len(name)}", {f"cifar/{name}": content, "cifar/batches.meta.txt": "cat"})
        assert np.array_equal(read(shutil.make_archive(folder, "gztar", folder))[1], PIXELS)


def test_celeba_is_cropped_to_the_face(tmp_path):
    image = Image.new("RGB", (178, 218))
    image.paste((9, 99, 199), (25, 57, 153, 185))
    image.save(tmp_path / "face.png")
    folder = write(tmp_path / "set", {"list_eval_partition.txt": "000001.jpg 0"})
    zipped(folder / "img_align_celeba.zip", {"img_align_celeba/000001.png": (tmp_path / "face.png").read_bytes()})
    _, images = read(folder)
    assert images.shape == (1, 3, 64, 64)
    assert (images[0].T == (9, 99, 199)).all()


def test_dsprites_are_kept_as_bits(tmp_path):
    sprites = np.random.default_rng(0).integers(2, size=(70, 64, 64), dtype=np.uint8)
    np.savez_compressed(tmp_path / "dsprites_ndarray_64x64.npz", imgs=sprites, metadata=np.array({}))
    assert np.array_equal(np.unpackbits(read(tmp_path)[1], axis=-1)[:, 0], sprites)
