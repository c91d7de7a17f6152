import gzip
import io
import shutil
import tarfile
import tracemalloc
import zipfile

import pytest

from nearkin.errors import InputError, LimitError
from nearkin.formats.archives import is_directory_or_archive, read_text_files


@pytest.mark.parametrize("kind", [None, "zip", "tar", "gztar"])
def test_directories_and_archives_give_the_same_files(tmp_path, write_file, kind):
    (tmp_path / "gt/deep").mkdir(parents=True)
    for name, content in {
        "deep/b.TXT": "\ufeffé\n",
        "a.txt": "",
        "._a.txt": b"\xff",
        "c.jpg": b"\xff",
    }.items():
        write_file(f"gt/{name}", content)
    path = tmp_path / "gt"
    if kind:
        path = tmp_path / shutil.make_archive(tmp_path / "packed", kind, path)
    assert is_directory_or_archive(path)
    assert not is_directory_or_archive(tmp_path / "gt/a.txt")
    assert read_text_files(path) == {"a.txt": "", "b.TXT": "é\n"}


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
class TestArchives:
    def test_member_paths_are_not_extracted(self, tmp_path, name):
        path = write_archive(tmp_path / name, {f"../{tmp_path.name}/a.txt": b"1", f"{tmp_path}/b.txt": b"2"})
        assert read_text_files(path) == {"a.txt": "1", "b.txt": "2"}
        assert list(tmp_path.iterdir()) == [path]

    def test_unpacked_size_is_limited(self, tmp_path, name, small_unpack_limit):
        with pytest.raises(LimitError, match="unpacks to more"):
            read_text_files(write_archive(tmp_path / name, {"a.txt": b" " * 200_000}))

    def test_members_are_limited(self, tmp_path, name, monkeypatch):
        monkeypatch.setattr("nearkin.limits.ARCHIVE_MEMBERS", 2)
        with pytest.raises(LimitError, match="more than 2 files"):
            read_text_files(write_archive(tmp_path / name, dict.fromkeys("abc", b"")))

    @pytest.mark.parametrize(
        ("members", "cause"),
        [
            ({"x/a.txt": b"1", "y/a.txt": b"2"}, r"two different files named a\.txt"),
            ({"a.jpg": b""}, r"no \.txt files"),
            ({"b.txt": b"\xe9"}, r"b\.txt holds .* not UTF-8"),
        ],
    )
    def test_bad_members(self, tmp_path, name, members, cause):
        with pytest.raises(InputError, match=cause):
            read_text_files(write_archive(tmp_path / name, members))


def test_links_in_a_tar_are_not_followed(tmp_path, write_file):
    path = write_archive(tmp_path / "a.tar", {"a.txt": b"1"})
    with tarfile.open(path, "a") as archive:
        for name, kind in (("soft.txt", tarfile.SYMTYPE), ("hard.txt", tarfile.LNKTYPE)):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, str(write_file("other.txt", "private"))
            archive.addfile(link)
    assert read_text_files(path) == {"a.txt": "1"}


def test_a_damaged_tar_header_is_not_taken_for_the_end(tmp_path, write_file):
    content = write_archive(tmp_path / "a.tar", {"a.txt": b"1", "b.txt": b"2"}).read_bytes()
    for damaged in (content.replace(b"b.txt", b"c.txt"), content[:1024], content[:1100]):
        with pytest.raises(InputError, match="damaged"):
            read_text_files(write_file("b.tar", damaged))


def encode_tar_entry(entry_type, content=b"", name="a.txt"):
    header = tarfile.TarInfo(name)
    header.type, header.size = entry_type, len(content)
    return header.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def encode_pax_header(records, entry_type=tarfile.XHDTYPE):
    """Encode pax records, each padded so that its length has seven digits."""
    lines = [f" {key}={value}\n".encode() for key, value in records.items()]
    return encode_tar_entry(entry_type, b"".join(b"%07d%s" % (7 + len(line), line) for line in lines))


def encode_sparse_header(block_count):
    """Encode the header of an old GNU sparse file, whose map continues in `block_count` blocks."""
    header = bytearray(encode_tar_entry(tarfile.GNUTYPE_SPARSE))
    header[482], header[148:156] = 1, b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header) + (b"00000000001\0" * 42 + b"\1").ljust(512, b"\0") * block_count + bytes(512)


EMPTY_MEMBER = encode_tar_entry(tarfile.REGTYPE)
OVERSIZED_HEADERS = {
    "long name": lambda: encode_tar_entry(tarfile.GNUTYPE_LONGNAME, b"a" * 8_000_000),
    "long link": lambda: encode_tar_entry(tarfile.GNUTYPE_LONGLINK, b"a" * 8_000_000),
    "pax record": lambda: encode_pax_header({"path": "a" * 8_000_000}),
    "chained pax headers": lambda: encode_pax_header({"comment": "a" * 50_000}) * 160,
    "a large header on every member": lambda: (
        (encode_pax_header({"comment": "a" * 50_000}) + EMPTY_MEMBER) * 160
    ),
    "global pax header": lambda: encode_pax_header(dict.fromkeys(range(2000), ""), tarfile.XGLTYPE),
    "old sparse map": lambda: encode_sparse_header(16_000),
    "pax sparse map": lambda: (
        encode_pax_header({"GNU.sparse.major": 1, "GNU.sparse.minor": 0})
        + encode_tar_entry(tarfile.REGTYPE, b"4000000\n" + b"1\n" * 4_000_000)
    ),
}


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("kind", OVERSIZED_HEADERS)
def test_oversized_tar_headers_are_rejected_before_they_are_read(write_file, kind, position):
    content = EMPTY_MEMBER * position + OVERSIZED_HEADERS[kind]() + EMPTY_MEMBER + bytes(1024)
    path = write_file("a.tgz", gzip.compress(content, 1))
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match=r"a\.tgz has tar headers past the limit"):
            read_text_files(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_many_ordinary_pax_headers_are_within_the_limit(write_file):
    members = [
        encode_pax_header({"path": f"{'deep/' * 100}{index}.txt"}) + encode_tar_entry(tarfile.REGTYPE, b"1")
        for index in range(400)
    ]
    git_header = encode_pax_header({"comment": "0" * 40}, tarfile.XGLTYPE)
    path = write_file("a.tar", git_header + b"".join(members) + bytes(1024))
    assert read_text_files(path) == {f"{index}.txt": "1" for index in range(400)}


def test_skipped_tar_members_count_as_unpacked(write_file, small_unpack_limit):
    # A sparse member reports the size that its header claims, and not the bytes that it occupies.
    sparse_header = encode_pax_header({"GNU.sparse.map": "0,1", "GNU.sparse.size": 1})
    content = sparse_header + encode_tar_entry(tarfile.REGTYPE, bytes(200_000)) + EMPTY_MEMBER + bytes(1024)
    with pytest.raises(LimitError, match="unpacks to more"):
        read_text_files(write_file("a.tgz", gzip.compress(content)))
