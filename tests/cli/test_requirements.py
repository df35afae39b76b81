import pytest

from genk8s.submission.image_contents import image_packages
from genk8s.submission.requirements import resolve_requirements
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family.requirements_lock import upload_lock
from tests.support.package_index import PackageIndex

TORCH = image_packages("base")["torch"].version


@pytest.fixture
def index(monkeypatch):
    with PackageIndex() as served:
        served.configure(monkeypatch)
        yield served


@pytest.fixture
def resolve(tmp_path, index):
    def call(text, image="base"):
        (tmp_path / "requirements.txt").write_bytes(text.encode())
        return resolve_requirements(tmp_path / "requirements.txt", str(tmp_path / "run"), image)

    return call


def versions(lock):
    return {package.name: package.version for package in lock.packages}


def test_the_images_packages_are_neither_fetched_nor_replaced(index, resolve):
    index.add("torch", "99.0")
    index.add("vision", "1.0", requires=[f"torch=={TORCH}", "fsspec[http]"], files={"seeing/__init__.py": ""})
    index.add("vision", "2.0", requires=["torch==99.0"])
    index.add("aiohttp")
    lock = resolve("torch\nNumPy>=1\ngenk8s\nvision\n")
    assert versions(lock) == {"aiohttp": "1.0", "vision": "1.0"}
    assert lock.packages[1].modules == ["seeing"]
    assert not [path for path in index.requests if "numpy" in path or "genk8s" in path or "/files/torch" in path]


def test_a_package_of_this_machine_is_locked_unless_the_image_has_it(index, resolve):
    index.add("transformers")
    assert versions(resolve("transformers")) == {"transformers": "1.0"}
    assert versions(resolve("transformers", "randar")) == {}


def test_a_file_as_people_write_it_is_resolved_for_the_pods_platform(index, resolve, tmp_path, monkeypatch):
    monkeypatch.setenv("GENK8S_IMAGE_PYTHON", "3.14")
    index.add("tool", extras=["fast"], requires=["speed; extra == 'fast'", "backport; python_version < '3.14'"])
    index.add("speed", "1.0", tag="cp314-cp314-manylinux_2_28_x86_64")
    index.add("speed", "2.0", tag="cp311-cp311-manylinux_2_28_x86_64")
    with PackageIndex() as extra, PackageIndex() as links:
        extra.add("new")
        links.add("linked", "1.0")
        links.add("linked", "2.0")
        (tmp_path / "more").mkdir()
        (tmp_path / "more/other.txt").write_text(f"-f {links.root}/links/\nlinked\n-c limits.txt\n")
        (tmp_path / "more/limits.txt").write_text("linked<2\n")
        lock = resolve(
            f"\ufeff# Ours\r\n--extra-index-url {extra.url}\r\ntool[fast]  # why\r\n\r\n-r more/other.txt\r\n"
            "new; python_version == '3.14'\r\nwindows-only; sys_platform == 'win32'\r\n"
        )
    assert versions(lock) == {"linked": "1.0", "new": "1.0", "speed": "1.0", "tool": "1.0"}
    assert lock.index == {"extra-index-url": [extra.url], "find-links": [f"{links.root}/links/"]}


def test_a_run_keeps_its_lock_until_the_file_changes(index, resolve, tmp_path, capsys):
    run = str(tmp_path / "run")
    index.add("tool")
    (tmp_path / "other.txt").write_text("tool\n")
    first = resolve("-r other.txt")
    assert resolve_requirements(None, run, "base") is None
    assert not (tmp_path / "run").exists()
    upload_lock(first, run, is_latest=True)

    index.add("tool", "2.0")
    index.requests.clear()
    assert resolve("# A comment\n-r other.txt") == resolve_requirements(None, run, "base") == first
    assert not index.requests

    (tmp_path / "other.txt").write_text("tool>=1\n")
    second = resolve("-r other.txt")
    assert versions(second) == {"tool": "2.0"}
    assert "has changed" in capsys.readouterr().err
    upload_lock(second, run, is_latest=False)
    assert resolve_requirements(None, run, "base") == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torch==1.0", f"it lists torch==1.0; the image has torch {TORCH}"),
        ("old", f"old 1.0 depends on torch<2; the image has torch {TORCH}"),
        ("difusers", "No matching distribution found for difusers, on Linux with Python"),
        ("old==7", "The newest are 1.0"),
        ("compiled", "compiled has no wheel, and its build fails: .*No module named 'nvcc'"),
        ("old\n-e .", r"\(line 2\) needs a path .* --code"),
        ("./vendored-1.0-py3-none-any.whl", "needs a path .* --code"),
        ("--find-links wheels\nold", "Pods cannot reach --find-links"),
        ("git+{root}/repository.git@main", "the image has no git.*archive"),
        ("old = 1", "Invalid requirement"),
        ("-r absent.txt", "absent.txt"),
    ],
)
def test_what_pods_cannot_install_is_refused(index, resolve, text, message):
    index.add("torch", "1.0")
    index.add("old", requires=["torch<2"])
    index.add_source("compiled", backend="import nvcc")
    with pytest.raises(UserError, match=message):
        resolve(text.format(root=index.root))


@pytest.mark.parametrize("line", ["-i http://me:${{WORD}}@{host}/simple", "tool @ http://me:sesame@{host}/tool.zip"])
def test_a_password_in_the_file_is_refused(index, resolve, monkeypatch, line):
    monkeypatch.setenv("WORD", "sesame")
    with pytest.raises(UserError, match="--secret") as refusal:
        resolve(line.format(host=index.root.removeprefix("http://")))
    assert "sesame" not in refusal.value.args[0]
    assert not index.requests


def test_a_password_in_pips_configuration_is_used_and_not_stored(index, resolve, monkeypatch, capsys):
    index.add("tool")
    index.login = "me:sesame"
    with pytest.raises(UserError, match="The index refuses"):
        resolve("tool")
    monkeypatch.setenv("PIP_INDEX_URL", index.url.replace("//", "//me:sesame@"))
    assert resolve("tool").packages[0].modules == ["tool"]
    # With nothing to resolve, pip asks no index.
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:sesame@index.invalid/simple")
    assert resolve("").index == {"index-url": ["https://index.invalid/simple"]}
    assert "sesame" not in capsys.readouterr().err


def test_an_index_that_is_down_is_not_the_users_mistake(index, resolve):
    index.failures = 9
    with pytest.raises(Genk8sError, match="502") as failure:
        resolve("tool")
    assert not isinstance(failure.value, UserError)


def test_with_a_custom_image_it_resolves_beside_the_base_and_says_so(index, resolve, capsys):
    url = index.add("tool", requires=["torch"])
    (package,) = resolve(f"tool @ {url}", None).packages
    assert package.url == f"{url}#sha256={index.digest(url)}"
    assert "unknown" in capsys.readouterr().err


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a file"):
        resolve_requirements(tmp_path / "absent.txt", None, "base")
