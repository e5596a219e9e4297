"""Each label file gets its own image's size, and each header format is read."""

import json
import struct

import pytest

import anchorcore as ac
from anchorcore.files import SkippedWarning

ROW = "0 0.5 0.5 1 1\n"
SIZES = {"a.jpg": (10, 20), "a.jpg.png": (30, 40), "a.jpg.png.jpg": (50, 60), "a.1.jpg": (70, 80)}
LABELS = {f"labels/{name[:-4]}.txt": ROW * (i + 1) for i, name in enumerate(SIZES)}


def get_sizes_by_row_count(data):
    row_counts = [(data.image_index == i).sum() for i in range(data.num_images)]
    return [
        tuple(size) for _, size in sorted(zip(row_counts, data.image_sizes.tolist(), strict=True))
    ]


@pytest.mark.parametrize("entry_point", ["", "train.txt"])
def test_label_file_pairs_with_image_minus_last_suffix(write_files, tmp_path, entry_point):
    write_files(LABELS | {f"images/{name}": size for name, size in SIZES.items()})
    if entry_point:
        write_files({entry_point: "\n".join(f"./images/{name}" for name in SIZES)})
    assert get_sizes_by_row_count(ac.read_labels(tmp_path / entry_point)) == list(SIZES.values())


def test_size_mapping_pairs_with_name_minus_last_suffix(write_files):
    data = ac.read_labels(write_files(LABELS).parent, image_sizes=SIZES)
    assert get_sizes_by_row_count(data) == list(SIZES.values())


@pytest.mark.parametrize("options", [{}, {"image_sizes": {"a.jpg": (10, 20)}}])
def test_orphan_label_file_does_not_take_paired_image(write_files, tmp_path, options):
    write_files({"a.txt": ROW, "a.jpg.txt": ROW * 2} | ({} if options else {"a.jpg": (10, 20)}))
    with pytest.warns(SkippedWarning, match=r"a\.jpg\.txt"):
        assert len(ac.read_labels(tmp_path, **options).boxes) == 1


def test_label_file_may_append_to_whole_image_name(write_files):
    path = write_files({"a.png.txt": ROW, "a.jpg": (1, 2), "a.png": (3, 4)})
    assert ac.read_labels(path).image_sizes.tolist() == [[3, 4]]


def test_images_with_one_stem_share_label_file(write_files):
    data = ac.read_labels(write_files({"a.txt": ROW, "a.jpg": (10, 20), "a.png": (30, 40)}).parent)
    assert data.boxes.tolist() == [[0, 0, 20, 10], [0, 0, 40, 30]]


@pytest.mark.parametrize("missing_name", ["a.png", "camera2/a.jpg"])
def test_missing_image_does_not_take_listed_image(write_files, missing_name):
    images = [{"id": 1, "file_name": missing_name}, {"id": 2, "file_name": "a.jpg"}]
    path = write_files({"a.json": json.dumps({"images": images}), "a.jpg": (10, 20)})
    assert ac.read_labels(path).image_sizes.tolist() == [[0, 0], [10, 20]]


def encode_multiband_tiff():
    tags = {256: 20, 257: 10, 258: 32, 262: 1, 277: 13, 339: 3}  # 13 float32 bands
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def encode_heic():
    def encode_box(kind, *payloads):
        return struct.pack(">I", 8 + sum(map(len, payloads))) + kind + b"".join(payloads)

    extents = encode_box(b"ipco", encode_box(b"ispe", struct.pack(">III", 0, 20, 10)))
    associations = encode_box(b"ipma", struct.pack(">IIHBB", 0, 1, 1, 1, 1))
    primary_item = encode_box(b"pitm", struct.pack(">IH", 0, 1))
    metadata = encode_box(
        b"meta", bytes(4), primary_item, encode_box(b"iprp", extents, associations)
    )
    return encode_box(b"ftyp", b"heic", bytes(4), b"mif1heic") + metadata


@pytest.mark.parametrize(
    ("name", "encode"), [("a.tif", encode_multiband_tiff), ("a.heic", encode_heic)]
)
def test_reads_size_of_image_that_pillow_cannot_open(write_files, name, encode):
    path = write_files({"a.txt": ROW, name: encode()})
    assert ac.read_labels(path).image_sizes.tolist() == [[10, 20]]


def test_label_file_does_not_take_image_of_other_split(write_files, tmp_path):
    write_files({"labels/train/a.txt": ROW, "labels/val/a.txt": ROW, "raw/train/a.jpg": (10, 20)})
    with pytest.warns(SkippedWarning, match=r"val.a\.txt"):
        assert ac.read_labels(tmp_path / "labels", images=tmp_path / "raw/train").num_images == 1
